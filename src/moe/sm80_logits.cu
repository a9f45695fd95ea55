// Logits without tensor cores: for a few tokens, where only latency counts, and for FP32 weights.
// A block takes four tokens and four outputs, and its threads share out K.
#include "device/chain.cuh"
#include "device/memory.cuh"
#include "device/vector.cuh"
#include "moe/kernels.h"

namespace rf {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kTile = 4;
constexpr int kStep = kThreads * kVectorSize;
// Left to choose, as zero does, the compiler for sm_100 spills to fit a third block.
#if __CUDA_ARCH__ == 1000
constexpr int kBlocksPerSm = 2;
#else
constexpr int kBlocksPerSm = 0;
#endif

// A row past the matrix's end repeats the last, and its results are dropped.
template <rafter_dtype kType>
__device__ const Vector<kType> *vector_at(const rf_dense_matrix &matrix, int64_t row, int64_t rows,
                                          int64_t column) {
  return Vector<kType>::address(matrix.data, rf_min(row, rows - 1) * matrix.row_stride + column);
}

// Leaves in each lane the warp's total of value number lane / 2. Each step halves the values that
// a lane keeps, so it takes 16 shuffles and not 80.
__device__ float sum_across_warp(float (&values)[kTile * kTile]) {
#pragma unroll
  for (int kept = kTile * kTile / 2; kept >= 1; kept /= 2) {
    const bool upper = lane_index() & 2 * kept;
#pragma unroll
    for (int i = 0; i < kTile * kTile / 2; i++)
      if (i < kept)
        values[i] = (upper ? values[i + kept] : values[i]) +
                    __shfl_xor_sync(~0u, upper ? values[i] : values[i + kept], 2 * kept);
  }
  return values[0] + __shfl_xor_sync(~0u, values[0], 1);
}

template <rafter_dtype kType, rafter_dtype kWeightType>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) logits_kernel(const rf_logits_problem p) {
  __shared__ float warp_sums[kWarps][kTile * kTile];
  const unsigned output_tiles = (p.outputs + kTile - 1) / kTile;
  const int64_t first_token = (int64_t)(blockIdx.x / output_tiles) * kTile;
  const int first_output = (int)(blockIdx.x % output_tiles) * kTile;
  const int first_column = (int)threadIdx.x * kVectorSize;

  if (first_token == 0)
    for (int64_t column = first_column; column < p.k; column += kStep)
      for (int i = 0; i < kTile; i++)
        prefetch_l2(vector_at<kWeightType>(p.weights, first_output + i, p.outputs, column));
  await_turn();

  float sums[kTile * kTile] = {};
  for (int64_t column = first_column; column < p.k; column += kStep) {
    Vector<kType> x[kTile];
    Vector<kWeightType> weights[kTile];
#pragma unroll
    for (int i = 0; i < kTile; i++) {
      x[i] = *vector_at<kType>(p.x, first_token + i, p.tokens, column);
      weights[i] = *vector_at<kWeightType>(p.weights, first_output + i, p.outputs, column);
    }
#pragma unroll
    for (int j = 0; j < kVectorSize; j++)
#pragma unroll
      for (int i = 0; i < kTile * kTile; i++) sums[i] += x[i / kTile][j] * weights[i % kTile][j];
  }
  const float warp_sum = sum_across_warp(sums);
  if (lane_index() % 2 == 0) warp_sums[threadIdx.x / kWarpSize][lane_index() / 2] = warp_sum;
  __syncthreads();

  const int64_t token = first_token + threadIdx.x / kTile;
  const int output = first_output + (int)threadIdx.x % kTile;
  if (threadIdx.x >= kTile * kTile || token >= p.tokens || output >= p.outputs) return;
  float logit = p.bias.dtype ? load_float(p.bias.data, output, p.bias.dtype) : 0;
  for (const auto &of_warp : warp_sums) logit += of_warp[threadIdx.x];
  static_cast<float *>(p.logits.data)[token * p.logits.row_stride + output] = logit;
}

template <rafter_dtype kType>
rafter_status launch_logits(const rf_logits_problem &p, bool overlap, rafter_stream stream) {
  const Launch shape =
      chained(rf_ceil_div(p.tokens, kTile) * rf_ceil_div(p.outputs, kTile), kThreads, overlap);
  return p.weights.dtype == RAFTER_F32
             ? launch<logits_kernel<kType, RAFTER_F32>>("computing logits", shape, stream, p)
             : launch<logits_kernel<kType, kType>>("computing logits", shape, stream, p);
}

} // namespace
} // namespace rf

rafter_status rf_logits_launch(const rf_logits_problem *problem, bool overlap,
                               rafter_stream stream) {
  return problem->x.dtype == RAFTER_F16 ? rf::launch_logits<RAFTER_F16>(*problem, overlap, stream)
                                        : rf::launch_logits<RAFTER_BF16>(*problem, overlap, stream);
}
