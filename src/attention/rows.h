/* One token's row of one head, in double precision: what the two references are built from. */
#pragma once

#include "attention/problem.h"
#include "formats/codec.h"

static inline void rf_decode_row(const void *data, int64_t at, int64_t stride, rafter_dtype dtype,
                                 int dim, double *row) {
  for (int d = 0; d < dim; d++) row[d] = rf_load_double(data, at + d * stride, dtype);
}

/* Naming the dtype takes the choice of it out of the loop, which is then several times faster. */
static inline void rf_load_row(const rf_head_tensor *tensor, int index, int token, int head,
                               int dim, int64_t stride, double *row) {
  const int64_t at = rf_row_offset(tensor, index, token, head);
  switch (tensor->dtype) {
  case RAFTER_F32: rf_decode_row(tensor->data, at, stride, RAFTER_F32, dim, row); break;
  case RAFTER_F16: rf_decode_row(tensor->data, at, stride, RAFTER_F16, dim, row); break;
  case RAFTER_BF16: rf_decode_row(tensor->data, at, stride, RAFTER_BF16, dim, row); break;
  default: rf_decode_row(tensor->data, at, stride, RAFTER_F8_E4M3, dim, row); break;
  }
}

static inline void rf_store_row(const rf_head_tensor *tensor, int index, int token, int head,
                                int dim, const double *row) {
  const int64_t at = rf_row_offset(tensor, index, token, head);
  for (int d = 0; d < dim; d++) rf_store_double(tensor->data, at + d, tensor->dtype, row[d]);
}

static inline double rf_dot_rows(const double *a, const double *b, int dim) {
  double sums[4] = {0};
  for (int d = 0; d < dim; d += 4)
    for (int lane = 0; lane < 4; lane++) sums[lane] += a[d + lane] * b[d + lane];
  return sums[0] + sums[1] + sums[2] + sums[3];
}
