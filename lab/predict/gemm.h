/* The time of a matrix product, and why. */
#pragma once

#include "lab/predict/prediction.h"

/* [M, K] activations times [N, K] weights, into 16 bits. Sizes are from 1 to INT32_MAX. */
typedef struct rf_gemm_shape {
  int64_t m, n, k;
  int64_t batch; /* Products with weights of their own; zero is one. */
  /* Equal, but that 16-bit activations may meet narrower weights. A vendor's time for FP4
   * activations includes quantising them. */
  rf_precision activations, weights;
} rf_gemm_shape;

/* One way to cut a product into blocks. */
typedef struct rf_gemm_tile {
  int m, n; /* Tokens and weight rows. */
  int k_splits;
  int sms;      /* That work on one tile: two for a pair on sm_100, else one. */
  bool swap_ab; /* The weights are the instruction's M side, and the tokens its N. */
} rf_gemm_tile;

typedef struct rf_gemm_explanation {
  rf_prediction prediction;
  rf_precision product; /* What the tensor cores multiply in. */
  rf_gemm_tile tile;    /* The best one. */
  char plan[64];        /* Its name, such as "m128n256-k1" or the planner's. */
  double waves;         /* Its blocks over the SMs, unrounded. */
  /* Quantisation, as shares up to 1: of the tiles' area that is output, and of the SMs' turns that
   * have a block. */
  double tile_efficiency, wave_efficiency;
  /* The tipping points: the fewest tokens for which these weights take the tensor cores longer
   * than memory, both at their peaks (zero if they never do), and the instruction width N from
   * which arithmetic takes longer than the feed from shared memory. */
  int64_t tipping_m;
  double tipping_instruction_n;
  /* The best tile of each operand order; NaN if the family has no such kernel for this product. */
  double swapped_us, unswapped_us;
  double swap_gain;        /* unswapped_us / swapped_us */
  double swap_tensor_gain; /* The same ratio of the tensor cores' cycles alone. */
} rf_gemm_explanation;

/* Fails if the family has no kernel for the product on this GPU, and says why. */
rafter_status rf_predict_gemm(const rf_target *target, const rf_gemm_shape *shape,
                              rf_prediction *prediction);

/* Some fifty times slower. */
rafter_status rf_explain_gemm(const rf_target *target, const rf_gemm_shape *shape,
                              rf_gemm_explanation *explanation);
