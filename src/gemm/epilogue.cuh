// What turns a GEMM's accumulators into outputs, on every GPU back end.
#pragma once

#include "device/half.cuh"
#include "gemm/problem.h"

namespace rf {

// An output is accumulator * scale + bias, where both depend on the column alone.
struct ColumnTransform {
  float scale, bias;

  __device__ float operator()(float accumulator) const { return fmaf(accumulator, scale, bias); }

  __device__ ColumnTransform from_lane(int lane) const {
    return {__shfl_sync(~0u, scale, lane), __shfl_sync(~0u, bias, lane)};
  }
};

// `remainder` is the factor that unpacking left out. A column past N gets the last one's.
__device__ inline ColumnTransform column_transform(const rf_gemm_problem &problem, int64_t batch,
                                                   int64_t column, float remainder) {
  column = rf_min(column, problem.n - 1);
  // All the loads come first, so that they are in flight together.
  const rf_dense_matrix &bias = problem.bias;
  const float of_b = rf_row_scale_at(&problem.b.global_scale, batch, column);
  const float of_call = rf_row_scale_at(&problem.scale, batch, column);
  const float of_a =
      rf_gemm_is_w4a4(&problem) ? rf_row_scale_at(&problem.a_fp4.global_scale, batch, 0) : 1.0f;
  const float offset = bias.dtype == RAFTER_DTYPE_NONE
                           ? 0.0f
                           : load_float(bias.data, batch * bias.batch_stride + column, bias.dtype);
  return {remainder * of_b * of_call * of_a, offset};
}

// Where a row's preactivation for a column of `out` is kept: its gate's, if it has one.
__device__ inline uint16_t *preactivation_at(const rf_gemm_problem &problem, int64_t row,
                                             int64_t column) {
  const rf_dense_matrix &kept = problem.preactivations;
  return static_cast<uint16_t *>(kept.data) + row * kept.row_stride +
         (column << rf_gemm_is_gated(&problem));
}

__device__ inline uint32_t pack_preactivations(const rf_gemm_problem &problem, float first,
                                               float second) {
  return problem.preactivations.dtype == RAFTER_BF16 ? pack_pair<RAFTER_BF16>(first, second)
                                                     : pack_pair<RAFTER_F16>(first, second);
}

// An activation without a gate ignores `gate`.
__device__ inline void keep_preactivation(const rf_gemm_problem &problem, int64_t row,
                                          int64_t column, float gate, float up) {
  uint16_t *to = preactivation_at(problem, row, column);
  const uint32_t pair = pack_preactivations(problem, gate, up);
  if (rf_gemm_is_gated(&problem))
    *reinterpret_cast<uint32_t *>(to) = pair;
  else
    *to = pair >> 16;
}

// Adds four FP32 partial sums, as shared memory holds them.
__device__ inline void add_bits(float *totals, uint4 part) {
  totals[0] += __uint_as_float(part.x);
  totals[1] += __uint_as_float(part.y);
  totals[2] += __uint_as_float(part.z);
  totals[3] += __uint_as_float(part.w);
}

} // namespace rf
