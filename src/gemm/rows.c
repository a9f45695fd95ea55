#include "gemm/rows.h"

#include "formats/codec.h"

static int64_t index_of(const rf_dense_matrix *matrix, int64_t batch, int64_t row, int64_t column) {
  return batch * matrix->batch_stride + (matrix->k_strided ? column * matrix->row_stride + row
                                                           : row * matrix->row_stride + column);
}

void rf_decode_weight_row(const rf_gemm_problem *weights, int64_t batch, int64_t row,
                          double *values) {
  if (rf_gemm_has_fp4_weights(weights)) {
    rf_decode_fp4_row(&weights->b, batch, row, values);
    return;
  }
  const rf_dense_matrix *b = &weights->b_dense;
  const double scale = rf_row_scale_at(&weights->b_scale, batch, row);
  for (int64_t i = 0; i < weights->k; i++)
    values[i] = rf_load_double(b->data, index_of(b, batch, row, i), b->dtype) * scale *
                rf_fp8_block_at(&weights->b_blocks, batch, row, i);
}

void rf_encode_row(const rf_dense_matrix *matrix, int64_t batch, int64_t row, int64_t count,
                   const double *values) {
  for (int64_t i = 0; i < count; i++)
    rf_store_double(matrix->data, index_of(matrix, batch, row, i), matrix->dtype, values[i]);
}
