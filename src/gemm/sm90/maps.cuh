// The shapes of the tensor maps through which the Hopper GEMMs read and write.
#pragma once

#include "device/tma.cuh"
#include "gemm/sm90/layout.h"

namespace rf::shell {

// A box is one swizzled row wide. Dimensions 2 and 3 are left for a gated product's weights.
inline TensorMapShape matrix_shape(const rf_dense_matrix &matrix, int64_t batches, int64_t rows,
                                   int64_t columns, int box_rows) {
  const int bytes = rafter_dtype_bits(matrix.dtype) / 8;
  // A dimension of size 1 has no stride, but the driver wants one.
  constexpr uint64_t kAny = 16;
  return {matrix.data,
          bytes,
          5,
          {(uint64_t)columns, (uint64_t)rows, 1, 1, (uint64_t)(matrix.batch_stride ? batches : 1)},
          {rows > 1 ? (uint64_t)matrix.row_stride * bytes : kAny, kAny, kAny,
           matrix.batch_stride ? (uint64_t)matrix.batch_stride * bytes : kAny},
          {(uint32_t)(RF_DENSE_STEP_BYTES / bytes), (uint32_t)box_rows, 1, 1, 1}};
}

// Walks the rows in the order of weight_row: 8 columns, their gates or ups, and the next 8.
inline void pair_gates_with_ups(const rf_gemm_problem &problem, TensorMapShape *shape) {
  const uint64_t row_bytes = shape->stride_bytes[0], n = problem.n;
  const uint64_t column_bytes = problem.interleaved ? 2 * row_bytes : row_bytes;
  shape->box[3] = shape->box[1] / 16;
  shape->size[1] = shape->box[1] = 8;
  shape->size[2] = shape->box[2] = 2;
  shape->size[3] = n / 16;
  shape->stride_bytes[0] = column_bytes;
  shape->stride_bytes[1] = problem.interleaved ? row_bytes : n / 2 * row_bytes;
  shape->stride_bytes[2] = 8 * column_bytes;
}

// Small boxes spare a short tile most of the rows that it does not need.
inline int box_tokens_of(const rf_gemm_problem &problem, const rf_gemm_plan &plan) {
  if (problem.a.k_strided) return RF_DENSE_SLAB;
  if (problem.groups.grouped) return (int)rf_max(plan.tile_m / 4, RF_SHELL_TOKEN_UNIT);
  return rf_shell_shares_tokens(&problem, &plan) ? plan.tile_m / 2 : plan.tile_m;
}

} // namespace rf::shell
