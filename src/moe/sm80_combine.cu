// Each token gathers its experts' rows and adds them in the order of its slots, so the sum needs no
// atomics and always has the same bits.
#include "device/chain.cuh"
#include "device/memory.cuh"
#include "device/vector.cuh"
#include "moe/kernels.h"

namespace rf {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockColumns = kThreads * kVectorSize;
constexpr int kRowsInFlight = 8;
constexpr int kResidentBlocks = 8; // Leaves the registers for those rows.

template <rafter_dtype kType>
__device__ Vector<kType> &vector_at(const rf_dense_matrix &matrix, int64_t row, int64_t column) {
  return *Vector<kType>::address(matrix.data, row * matrix.row_stride + column);
}

template <rafter_dtype kType>
__device__ void add(float (&sums)[kVectorSize], float weight, const Vector<kType> &values) {
#pragma unroll
  for (int i = 0; i < kVectorSize; i++) sums[i] += weight * values[i];
}

template <rafter_dtype kType>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    combine_kernel(const rf_combine c, const unsigned row_blocks) {
  const int64_t token = blockIdx.x / row_blocks;
  const int64_t column =
      (int64_t)(blockIdx.x % row_blocks) * kBlockColumns + (int)threadIdx.x * kVectorSize;
  const bool inside = column < c.hidden;
  await_turn();

  // Lane j looks up slot j.
  const int slot = min(lane_index(), c.top_k - 1);
  const int own_row = c.rows[token * c.top_k + slot];
  if (c.only_routed && __all_sync(~0u, own_row < 0)) return;
  const float own_weight =
      c.weights.dtype
          ? load_float(c.weights.data, token * c.weights.row_stride + slot, c.weights.dtype)
          : 1;

  float sums[kVectorSize] = {};
  for (int first = 0; first < c.top_k; first += kRowsInFlight) {
    Vector<kType> values[kRowsInFlight] = {};
    float weights[kRowsInFlight];
#pragma unroll
    for (int j = 0; j < kRowsInFlight; j++) {
      const int row = __shfl_sync(~0u, own_row, first + j);
      const float weight = __shfl_sync(~0u, own_weight, first + j);
      const bool counts = inside && first + j < c.top_k && row >= 0;
      weights[j] = counts ? weight : 0;
      if (counts) values[j] = vector_at<kType>(c.routed, row, column);
    }
#pragma unroll
    for (int j = 0; j < kRowsInFlight; j++) add(sums, weights[j], values[j]);
  }
  if (!inside) return;
  if (c.shared.dtype) {
    const float gate = c.shared_logits ? __fdividef(1, 1 + expf(-c.shared_logits[token])) : 1;
    add(sums, gate, Vector<kType>(vector_at<kType>(c.shared, token, column)));
  }
#pragma unroll
  for (const rf_dense_matrix &addend : c.addends)
    if (addend.dtype) add(sums, 1, Vector<kType>(vector_at<kType>(addend, token, column)));
  vector_at<kType>(c.out, token, column) = Vector<kType>::of(sums);
}

} // namespace
} // namespace rf

rafter_status rf_combine_launch(const rf_combine *combine, bool overlap, rafter_stream stream) {
  using namespace rf;
  const auto row_blocks = (unsigned)rf_ceil_div(combine->hidden, kBlockColumns);
  const Launch shape = chained(combine->tokens * row_blocks, kThreads, overlap);
  return combine->out.dtype == RAFTER_F16
             ? launch<combine_kernel<RAFTER_F16>>("combining", shape, stream, *combine, row_blocks)
             : launch<combine_kernel<RAFTER_BF16>>("combining", shape, stream, *combine,
                                                   row_blocks);
}
