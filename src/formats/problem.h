/* Checked calls of quantize.h, and the back ends that run them. */
#pragma once

#include "formats/convert_scales.h"

RF_BEGIN_C

/* The largest code times the largest E4M3 scale: 6 * 448. */
#define RF_NVFP4_LARGEST 2688.0F

/* The unquantised side of a call. Its sizes are those of the FP4 side. */
typedef struct rf_dense_matrix {
  char *data;
  int64_t row_bytes, batch_bytes;
  rafter_dtype dtype;
  bool aligned; /* Every row starts on a multiple of 16 bytes. */
} rf_dense_matrix;

RF_INLINE char *rf_dense_row(const rf_dense_matrix *matrix, int64_t batch, int64_t row) {
  return matrix->data + batch * matrix->batch_bytes + row * matrix->row_bytes;
}

typedef struct rf_quantize_problem {
  rf_dense_matrix input;
  rf_fp4_matrix out;
  float *computed_scales;    /* out.global_scale.values if they are an output, else NULL. */
  int64_t computed_matrices; /* How many sets of them there are: 1, or out.batch. */
} rf_quantize_problem;

/* Zero and subnormal global scales occur in checkpoints. Only zero cannot be divided by. */
RF_INLINE bool rf_can_divide_by(float global_scale) {
  return global_scale > 0 && global_scale <= 0x1.fffffep127F;
}

RF_INLINE bool rf_is_empty(const rf_fp4_matrix *matrix) {
  return matrix->batch == 0 || matrix->rows == 0 || matrix->k == 0;
}

/* Only the quantisers take an empty matrix, whose global scales they may have to write. */
void rf_quantize_cpu(const rf_quantize_problem *problem);
void rf_dequantize_cpu(const rf_fp4_matrix *input, const rf_dense_matrix *out);
void rf_convert_scales_cpu(const rf_fp4_matrix *input, const rf_fp4_matrix *out);

rafter_status rf_quantize_sm80(const rf_gpu *gpu, const rf_quantize_problem *problem,
                               rafter_stream stream);
rafter_status rf_dequantize_sm80(const rf_gpu *gpu, const rf_fp4_matrix *input,
                                 const rf_dense_matrix *out, rafter_stream stream);

RF_END_C
