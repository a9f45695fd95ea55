/* Two products in a row, (X W1^T) W2^T: as one kernel that keeps the intermediate on the SM, or as
 * two with the intermediate in device memory. */
#pragma once

#include "lab/predict/gemm.h"

/* X is [M, K], the intermediate [M, inner] and the result [M, N]. Sizes are as for a GEMM. */
typedef struct rf_chain_shape {
  int64_t m, k, inner, n;
  rf_precision precision;
} rf_chain_shape;

typedef struct rf_chain_explanation {
  rf_prediction separate, fused; /* Rafter has no fused kernel: that one is a design's cost. */
  double gain;                   /* separate.us / fused.us */
  double intermediate_bytes;     /* That fusing neither writes nor reads back. */
  const char *home;              /* Of the intermediate: "tmem" or "registers". */
  double home_bytes;             /* What an SM has there for sums. */
  int tile_m, tile_inner, tile_n;
  int passes; /* Over the first product: above one if a block cannot hold its rows of the result. */
} rf_chain_explanation;

rafter_status rf_explain_chain(const rf_target *target, const rf_chain_shape *shape,
                               rf_chain_explanation *explanation);
