/* The time of the Hopper GEMM for FP16, BF16 and FP8 operands. */
#pragma once

#include "core/gpu.h"

RF_BEGIN_C

typedef struct rf_dense_gemm_work {
  int64_t parts; /* Batches or groups, each with weights of its own. */
  double tokens; /* Of a part. */
  bool uneven;   /* That is only their mean. */
  int64_t n;
  int64_t steps; /* Of 128 bytes along K. */
  int tile_m, tile_n, splits, stages;
  bool swapped;        /* The tokens are the N side of the instruction. */
  bool paired;         /* Two blocks share each load of tokens, */
  bool shares_weights; /* or else of weights. */
  bool shares_sm;      /* The kernel starts beside the one before it. */
  bool promotes;       /* Each step's sums are added outside the tensor cores. */
  bool block_scaled;
  bool gathers;     /* Threads copy tokens or scales. */
  int output_bytes; /* For each token and weight row. */
} rf_dense_gemm_work;

double rf_dense_gemm_us(const rf_gpu *gpu, const rf_dense_gemm_work *work);

RF_END_C
