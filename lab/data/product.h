/* A matrix times two vectors in double, on the matrix's device. Checking a token of a large layer
 * would take seconds if its weights had to come to the host. */
#pragma once

#include "lab/rig.h"

RF_BEGIN_C

/* A value as exact arithmetic gives it, and as plain code in a narrow dtype does. */
typedef struct rf_twin {
  double exact, plain;
} rf_twin;

/* To FP16 or BF16. */
double rf_rounded(double value, rafter_dtype dtype);

/* Scratch memory on the rig's device. */
typedef struct rf_multiplier {
  const rf_rig *rig;
  rf_twin *input, *output;
  float *decoded;
} rf_multiplier;

/* For matrices of up to `longest` rows and columns, of which a quantised one has `most_decoded`
 * elements at most. */
rafter_status rf_multiplier_open(const rf_rig *rig, int64_t longest, int64_t most_decoded,
                                 rf_multiplier *multiplier);

/* output = weights[index] * input, both on the host. `weights` is [N, K] or [L, N, K], and if it is
 * quantised, its scales are row-major. */
rafter_status rf_multiply(const rf_multiplier *multiplier, const rafter_tensor *weights,
                          int64_t index, const rf_twin *input, rf_twin *output);

/* The same with weights[index]^T. */
rafter_status rf_multiply_transposed(const rf_multiplier *multiplier, const rafter_tensor *weights,
                                     int64_t index, const rf_twin *input, rf_twin *output);

/* The GPU's part, for a dense matrix [N, K]. */
rafter_status rf_gpu_multiply(const rafter_tensor *matrix, const rf_twin *input, rf_twin *output);

RF_END_C
