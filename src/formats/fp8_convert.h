/* To and from FP8: a checked call, and the back ends that run it. */
#pragma once

#include <float.h>

#include "formats/fp8_matrix.h"

RF_BEGIN_C

#define RF_FP8_LARGEST 448.0F

typedef struct rf_fp8_conversion {
  rf_fp8_matrix fp8;
  /* The other side, of the same sizes. Its strides count elements. */
  void *values;
  rafter_dtype dtype;
  int64_t row_stride, batch_stride;
  /* Quantising writes the block scales, or without blocks the global ones; else it reads those. */
  bool computes_scales;
  /* Optional, on the GPU, for computing one matrix's scales of 1 x 128 or of rows: the rows from
   * this one on need not be converted. */
  const int32_t *used_rows;
} rf_fp8_conversion;

/* The scale for values whose largest finite magnitude is `amax`. It can always be divided by. */
RF_INLINE float rf_fp8_scale_for(float amax) {
  const float scale = amax / RF_FP8_LARGEST;
  return scale > FLT_MIN ? scale : FLT_MIN;
}

/* The one scale by which quantising divides an element. NULL if it is the global constant. */
RF_INLINE float *rf_fp8_scale_of(const rf_fp8_matrix *fp8, int64_t batch, int64_t row,
                                 int64_t column) {
  if (fp8->blocks.values)
    return &fp8->blocks.values[rf_fp8_block_index(&fp8->blocks, batch, row, column)];
  if (!fp8->global_scale.values) return NULL;
  return (float *)&fp8->global_scale.values[rf_row_scale_index(&fp8->global_scale, batch, row)];
}

/* No size may be zero. With `overlap`, the kernels start while the one before still runs. */
void rf_fp8_quantize_cpu(const rf_fp8_conversion *conversion);
void rf_fp8_dequantize_cpu(const rf_fp8_conversion *conversion);
rafter_status rf_fp8_quantize_sm80(const rf_fp8_conversion *conversion, bool overlap,
                                   rafter_stream stream);
rafter_status rf_fp8_dequantize_sm80(const rf_fp8_conversion *conversion, rafter_stream stream);

RF_END_C
