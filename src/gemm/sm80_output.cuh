// Writes a tile from the warps' sums in shared memory. A thread keeps to one column, so stores are
// coalesced for either operand order and any alignment.
#pragma once

#include "gemm/activation.h"
#include "gemm/epilogue.cuh"
#include "gemm/sm80_config.cuh"

namespace rf::gemm80 {

// Adds the warps' shares of K in a fixed order.
template <typename C>
__device__ inline float total_at(const float *sums, int token, int column) {
  float total = sums[token * C::kSumPitch + column];
#pragma unroll
  for (int w = 1; w < C::kWarpsK; w++) total += sums[(w * C::kM + token) * C::kSumPitch + column];
  return total;
}

// Stores value_of(token) down one column of the output, whose tile is `columns` wide.
template <typename C, typename ValueOf>
__device__ inline void write_column(const rf_dense_matrix &out, const Work &work, int columns,
                                    int64_t column, ValueOf value_of) {
  const int64_t start =
      work.token_matrix * out.batch_stride + work.first_token * out.row_stride + column;
#pragma unroll 2
  for (int token = (int)threadIdx.x / columns; token < work.tokens; token += C::kThreads / columns)
    store_float(out.data, start + token * out.row_stride, out.dtype, value_of(token));
}

template <typename C>
__device__ inline void write_plain(const Params &params, const Work &work, const float *sums) {
  const rf_gemm_problem &problem = params.problem;
  const int in_tile = (int)(threadIdx.x % C::kN);
  const int64_t column = (int64_t)work.first_column + in_tile;
  if (column >= problem.n) return;
  rf_dense_matrix out = problem.out;
  ColumnTransform transform = {1, 0};
  if (params.partial_sums)
    out = {params.partial_sums + work.split * problem.batch * problem.m * problem.n, RAFTER_F32,
           problem.n, problem.m * problem.n, false};
  else
    transform = column_transform(problem, work.weight_matrix, column, remainder_of(C::kFormat));
  write_column<C>(out, work, C::kN, column,
                  [&](int token) { return transform(total_at<C>(sums, token, in_tile)); });
}

// A group's rows, with their scales and the activation, or the zeros after the last group.
template <typename C>
__device__ inline void write_grouped(const Params &params, const Work &work, const float *sums) {
  const rf_gemm_problem &problem = params.problem;
  const int gated = rf_gemm_is_gated(&problem), shift = params.pair_shift;
  const int columns = C::kN >> gated, in_tile = (int)threadIdx.x & (columns - 1);
  const int64_t column = (int64_t)(work.first_column >> gated) + in_tile;
  if (column >= rf_gemm_out_columns(&problem)) return;
  if (work.weight_matrix < 0)
    return write_column<C>(problem.out, work, columns, column, [](int) { return 0.0f; });

  const int gate_at = gated ? in_tile + (in_tile >> shift << shift) : in_tile;
  const int up_at = gate_at + (gated << shift);
  const auto transform_at = [&](int at) {
    return column_transform(problem, work.weight_matrix,
                            params.weight_row((int64_t)work.first_column + at),
                            remainder_of(C::kFormat));
  };
  const ColumnTransform gate = transform_at(gate_at), up = transform_at(up_at);
  const float *row_scales = problem.groups.row_scales;
  write_column<C>(problem.out, work, columns, column, [&](int token) {
    const float scale = row_scales ? row_scales[work.first_token + token] : 1.0f;
    const float of_gate = gate(scale * total_at<C>(sums, token, gate_at));
    const float of_up = up(scale * total_at<C>(sums, token, up_at));
    if (problem.preactivations.dtype)
      keep_preactivation(problem, work.first_token + token, column, of_gate, of_up);
    return rf_activate(problem.activation, of_gate, of_up);
  });
}

} // namespace rf::gemm80
