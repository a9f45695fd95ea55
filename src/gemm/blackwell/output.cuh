// What becomes of the sums once CUTLASS has put them in registers. Nothing here needs a Blackwell,
// so the tests run it on other GPUs.
#pragma once

#include "device/vector.cuh"
#include "gemm/blackwell/call.h"

namespace rf::blackwell {

struct Column {
  float scale, bias;
};

// A column past N gets the last one's.
__device__ inline Column column_at(const rf_cutlass_output &out, int batch, int column) {
  column = min(column, out.n - 1);
  const float of_weights = rf_row_scale_at(&out.of_weights, batch, column);
  const float of_call = rf_row_scale_at(&out.of_call, batch, column);
  return {of_weights * of_call,
          out.bias ? load_float(out.bias, batch * out.bias_stride + column, out.bias_dtype) : 0.0f};
}

struct Row {
  bool exists;
  float scale;
  int64_t start; // In the output's elements.
};

// Row `row` of a batch or a group that has `m`.
__device__ inline Row row_at(const rf_cutlass_output &out, int batch, int row, int m) {
  if (row >= m) return {};
  if (out.first_rows) row += out.first_rows[batch];
  return {true, rf_row_scale_at(&out.of_rows, batch, row),
          batch * out.batch_stride + row * out.row_stride};
}

using Patch = float[RF_PATCH_COLUMNS];

// Two NaNs that no sum is, so that a workspace does not hold them by chance.
constexpr unsigned long long kHalfIsStored = 0xFFA5C3E17F9B2D47;

// Each half of K stores its sums, and the later one adds the other's and returns true. Neither
// waits, the flags need no launch to clear them, and a sum of two is the same in either order.
__device__ inline bool join_halves(const rf_cutlass_output &out, int patch, int half, Patch &sums) {
  constexpr int kQuads = RF_PATCH_COLUMNS / 4;
  const int lane = (int)threadIdx.x % RF_PATCH_ROWS;
  const auto quad = [&](int of_half, int i) {
    return reinterpret_cast<float4 *>(out.halves) +
           ((2 * patch + of_half) * kQuads + i) * RF_PATCH_ROWS + lane;
  };
#pragma unroll
  for (int i = 0; i < kQuads; i++)
    __stcg(quad(half, i), {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
  __threadfence();
  __syncwarp();
  const bool is_later = lane == 0 && atomicExch(out.flags + patch, kHalfIsStored) == kHalfIsStored;
  if (!__any_sync(~0u, is_later)) return false;
  __threadfence();
  __syncwarp();
  if (is_later) out.flags[patch] = 0;
#pragma unroll
  for (int i = 0; i < kQuads; i++) {
    const float4 other = __ldcg(quad(1 - half, i));
    sums[4 * i] += other.x;
    sums[4 * i + 1] += other.y;
    sums[4 * i + 2] += other.z;
    sums[4 * i + 3] += other.w;
  }
  return true;
}

__device__ inline void scale_patch(const rf_cutlass_output &out, int batch, int column,
                                   float of_row, Patch &sums) {
  if (!out.bias && out.of_weights.groups == 1 && out.of_call.groups == 1) {
    const float scale = of_row * column_at(out, batch, 0).scale;
#pragma unroll
    for (float &sum : sums) sum *= scale;
    return;
  }
  // Each lane fetches two columns for the whole warp.
  const int lane = (int)threadIdx.x % RF_PATCH_ROWS;
  const Column own[] = {column_at(out, batch, column + lane),
                        column_at(out, batch, column + RF_PATCH_ROWS + lane)};
#pragma unroll
  for (int i = 0; i < RF_PATCH_COLUMNS; i++) {
    const Column &fetched = own[i / RF_PATCH_ROWS];
    sums[i] = fmaf(sums[i], of_row * __shfl_sync(~0u, fetched.scale, i % RF_PATCH_ROWS),
                   __shfl_sync(~0u, fetched.bias, i % RF_PATCH_ROWS));
  }
}

template <rafter_dtype kType>
__device__ inline void store_patch(const rf_cutlass_output &out, int64_t start, int columns,
                                   const Patch &values) {
  if (out.aligned && columns >= RF_PATCH_COLUMNS) {
#pragma unroll
    for (int i = 0; i < RF_PATCH_COLUMNS; i += kVectorSize)
      *Vector<kType>::address(out.data, start + i) =
          Vector<kType>::of(reinterpret_cast<const float (&)[kVectorSize]>(values[i]));
    return;
  }
#pragma unroll
  for (int i = 0; i < RF_PATCH_COLUMNS; i++)
    if (i < columns) store_float(out.data, start + i, kType, values[i]);
}

// A whole warp calls this, with consecutive rows from a multiple of 32. `layer` counts the batches
// or groups, and twice as fast where K is halved.
__device__ inline void finish_patch(const rf_cutlass_output &out, int layer, int row, int m,
                                    int column, Patch &sums) {
  if (row / RF_PATCH_ROWS * RF_PATCH_ROWS >= m || column >= out.n) return;
  const int batch = out.flags ? layer / 2 : layer;
  if (out.flags) {
    const int down = (m - 1) / RF_PATCH_ROWS + 1, across = (out.n - 1) / RF_PATCH_COLUMNS + 1;
    const int patch = (batch * down + row / RF_PATCH_ROWS) * across + column / RF_PATCH_COLUMNS;
    if (!join_halves(out, patch, layer % 2, sums)) return;
  }
  const Row place = row_at(out, batch, row, m);
  scale_patch(out, batch, column, place.scale, sums);
  if (place.exists) {
    const int64_t start = place.start + column;
    if (out.dtype == RAFTER_F16) store_patch<RAFTER_F16>(out, start, out.n - column, sums);
    if (out.dtype == RAFTER_BF16) store_patch<RAFTER_BF16>(out, start, out.n - column, sums);
    if (out.dtype == RAFTER_F32) store_patch<RAFTER_F32>(out, start, out.n - column, sums);
  }
  __syncwarp(); // CUTLASS's next read of tensor memory needs the whole warp.
}

// On sm_120 a thread holds pairs of columns. `column` is even.
__device__ inline void finish_pair(const rf_cutlass_output &out, const Row &row, int column,
                                   const Column (&columns)[2], float first, float second) {
  if (!row.exists || column >= out.n) return;
  first = fmaf(first, row.scale * columns[0].scale, columns[0].bias);
  second = fmaf(second, row.scale * columns[1].scale, columns[1].bias);
  const int64_t at = row.start + column;
  if (out.aligned && column + 1 < out.n && out.dtype != RAFTER_F32) {
    static_cast<uint32_t *>(out.data)[at / 2] = out.dtype == RAFTER_F16
                                                    ? pack_pair<RAFTER_F16>(first, second)
                                                    : pack_pair<RAFTER_BF16>(first, second);
    return;
  }
  store_float(out.data, at, out.dtype, first);
  if (column + 1 < out.n) store_float(out.data, at + 1, out.dtype, second);
}

} // namespace rf::blackwell
