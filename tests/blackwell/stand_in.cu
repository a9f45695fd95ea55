#include "tests/blackwell/stand_in.h"

#include "device/launch.cuh"
#include "gemm/blackwell/output.cuh"

namespace rf::blackwell {
namespace {

constexpr int kStep = 64; // Of K: one tile of scales.

__device__ float decode_e4m3(uint8_t byte) {
  return unpack_pair<RAFTER_F16>(e4m3_pair_to_f16(byte)).x;
}

// As TMA and the tensor cores see an operand: zeros beyond its ends, but a tile's padding among the
// scales, and no sign in those.
__device__ float value_at(const rf_cutlass_call &call, const rf_cutlass_operand &operand, int rows,
                          int batch, int row, int k) {
  const int64_t at = batch * operand.batch_stride + row * operand.row_stride + k;
  const auto *bytes = static_cast<const uint8_t *>(operand.data);
  if (row >= rows) return 0;
  if (call.dtype == RAFTER_F8_E4M3) return k < call.k ? decode_e4m3(bytes[at]) : 0;
  if (call.dtype != RAFTER_F4_E2M1) return k < call.k ? load_float(bytes, at, call.dtype) : 0;
  const int code = k < call.k ? bytes[at / 2] >> at % 2 * 4 & 15 : 0;
  const int halves = 0xC8643210U >> code % 8 * 4 & 15;
  const int64_t tile =
      (batch * rf_ceil_div(rows, 128) + row / 128) * rf_ceil_div(call.k, kStep) + k / kStep;
  const uint8_t scale =
      operand.scales[tile * 512 + row % 32 * 16 + row % 128 / 32 * 4 + k / 16 % 4];
  return (code & 8 ? -0.5f : 0.5f) * (float)halves * decode_e4m3(scale & 0x7F);
}

__global__ void __launch_bounds__(RF_CUTLASS_ROWS)
    stand_in(const __grid_constant__ rf_cutlass_call call, rf_cutlass_config config) {
  __shared__ float weights[kStep][RF_PATCH_COLUMNS];
  const int layer = (int)blockIdx.z, column = (int)blockIdx.x * RF_PATCH_COLUMNS;
  const int first_row = (int)blockIdx.y * RF_CUTLASS_ROWS, row = first_row + (int)threadIdx.x;
  rf_cutlass_operand a = call.a, b = call.b;
  int m = call.m, n = call.n, k = call.k;
  if (config.grouped) {
    const rf_cutlass_groups &groups = call.groups;
    a = {groups.a[layer], groups.a_strides[layer], 0, a.scales};
    b = {groups.b[layer], groups.b_strides[layer], 0, b.scales};
    m = groups.shapes[3 * layer], n = groups.shapes[3 * layer + 1],
    k = groups.shapes[3 * layer + 2];
  }
  if (first_row >= m) return;
  const int batch = layer / call.k_splits;
  const int depth = (int)rf_ceil_div(k, call.k_splits * config.k) * config.k;
  const int start = layer % call.k_splits * depth;

  Patch sums = {};
  for (int step = start; step < min(start + depth, k); step += kStep) {
    __syncthreads();
    for (int i = (int)threadIdx.x; i < kStep * RF_PATCH_COLUMNS; i += RF_CUTLASS_ROWS)
      weights[i % kStep][i / kStep] =
          value_at(call, b, n, batch, column + i / kStep, step + i % kStep);
    __syncthreads();
    Patch part = {};
#pragma unroll 1
    for (int i = 0; i < kStep && row < m; i++) {
      const float token = value_at(call, a, m, batch, row, step + i);
#pragma unroll
      for (int j = 0; j < RF_PATCH_COLUMNS; j++) part[j] += token * weights[i][j];
    }
#pragma unroll
    for (int j = 0; j < RF_PATCH_COLUMNS; j++) sums[j] += part[j];
  }

  if (config.capability == 100) return finish_patch(call.out, layer, row, m, column, sums);
  const Row place = row_at(call.out, batch, row, m);
#pragma unroll 1
  for (int j = 0; j < RF_PATCH_COLUMNS; j += 2)
    finish_pair(
        call.out, place, column + j,
        {column_at(call.out, batch, column + j), column_at(call.out, batch, column + j + 1)},
        sums[j], sums[j + 1]);
}

} // namespace
} // namespace rf::blackwell

rafter_status launch_stand_in(rf_cutlass_variant variant, const rf_cutlass_call *call,
                              rafter_stream stream) {
  const dim3 grid(rf_ceil_div(call->n, RF_PATCH_COLUMNS), rf_ceil_div(call->m, RF_CUTLASS_ROWS),
                  call->batch * call->k_splits);
  return rf::launch<rf::blackwell::stand_in>("standing in for CUTLASS", {grid, RF_CUTLASS_ROWS},
                                             stream, *call, rf_cutlass_configs[variant]);
}
