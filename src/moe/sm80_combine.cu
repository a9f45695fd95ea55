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
constexpr int kManyTokens = 2048;  // A block for each then fills the GPU.

template <rafter_dtype kType>
__device__ Vector<kType> &vector_at(const rf_dense_matrix &matrix, int64_t row, int64_t column) {
  return *Vector<kType>::address(matrix.data, row * matrix.row_stride + column);
}

template <rafter_dtype kType>
__device__ void add(float (&sums)[kVectorSize], float weight, const Vector<kType> &values) {
#pragma unroll
  for (int i = 0; i < kVectorSize; i++) sums[i] += weight * values[i];
}

// Lane j holds slot j.
struct Slot {
  int row;
  float weight;

  __device__ Slot(const rf_combine &c, int64_t token) {
    const int slot = min(lane_index(), c.top_k - 1);
    row = c.rows[token * c.top_k + slot];
    weight = c.weights.dtype
                 ? load_float(c.weights.data, token * c.weights.row_stride + slot, c.weights.dtype)
                 : 1;
  }
};

template <rafter_dtype kType>
__device__ void combine_columns(const rf_combine &c, int64_t token, int64_t first_column,
                                Slot own) {
  const int64_t column = first_column + (int)threadIdx.x * kVectorSize;
  const bool inside = column < c.hidden;
  float sums[kVectorSize] = {};
  for (int first = 0; first < c.top_k; first += kRowsInFlight) {
    Vector<kType> values[kRowsInFlight] = {};
    float weights[kRowsInFlight];
#pragma unroll
    for (int j = 0; j < kRowsInFlight; j++) {
      const int row = __shfl_sync(~0u, own.row, first + j);
      const float weight = __shfl_sync(~0u, own.weight, first + j);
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

template <rafter_dtype kType>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    combine_kernel(const rf_combine c, const unsigned row_blocks) {
  const int64_t token = blockIdx.x / row_blocks;
  const int64_t first_column = (int64_t)(blockIdx.x % row_blocks) * kBlockColumns;
  await_turn();
  const Slot own(c, token);
  if (c.only_routed && __all_sync(~0u, own.row < 0)) return;
  combine_columns<kType>(c, token, first_column, own);
}

// A block for each token, so that the many without an expert in a rank's inbox cost little.
template <rafter_dtype kType>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    combine_routed_kernel(const rf_combine c) {
  await_turn();
  const Slot own(c, blockIdx.x);
  if (__all_sync(~0u, own.row < 0)) return;
  for (int64_t first_column = 0; first_column < c.hidden; first_column += kBlockColumns)
    combine_columns<kType>(c, blockIdx.x, first_column, own);
}

template <rafter_dtype kType>
rafter_status combine(const rf_combine &c, bool overlap, rafter_stream stream) {
  if (c.only_routed && c.tokens >= kManyTokens)
    return launch<combine_routed_kernel<kType>>("combining", chained(c.tokens, kThreads, overlap),
                                                stream, c);
  const auto row_blocks = (unsigned)rf_ceil_div(c.hidden, kBlockColumns);
  return launch<combine_kernel<kType>>(
      "combining", chained(c.tokens * row_blocks, kThreads, overlap), stream, c, row_blocks);
}

} // namespace
} // namespace rf

rafter_status rf_combine_launch(const rf_combine *combine, bool overlap, rafter_stream stream) {
  return combine->out.dtype == RAFTER_F16 ? rf::combine<RAFTER_F16>(*combine, overlap, stream)
                                          : rf::combine<RAFTER_BF16>(*combine, overlap, stream);
}
