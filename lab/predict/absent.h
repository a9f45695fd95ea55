/* Arguments without data, so that Rafter's own checks and planners see a call on a GPU that is not
 * there. */
#pragma once

#include "core/context.h"
#include "lab/predict/target.h"

/* The planners read `calibration` through the context, so this stays where it was made. */
typedef struct rf_absent_gpu {
  rafter_context context;
  rf_calibration calibration;
} rf_absent_gpu;

/* The shares are of the rated clock, and of the memory's peak. */
void rf_make_absent_gpu(const rf_target *target, double clock_share, double memory_share,
                        rf_absent_gpu *gpu);

/* Its tensor points to its quantisation. */
typedef struct rf_absent_operand {
  rafter_tensor tensor;
  rafter_quantization quantization;
} rf_absent_operand;

/* Contiguous. Refuses more elements than an offset can count. */
rafter_status rf_make_absent_operand(rf_precision precision, int rank, const int64_t *shape,
                                     rf_absent_operand *operand);

/* The same, with FP4 scales in the layout that the target's tensor cores read, and FP8 ones for
 * blocks of 128 x 128 if asked. A first size of zero leaves that dimension out. */
rafter_status rf_make_absent_matrices(const rf_target *target, rf_precision precision,
                                      bool fp8_blocks, const int64_t shape[3],
                                      rf_absent_operand *operand);
