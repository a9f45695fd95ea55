// The small passes around a backward GEMM: sums of rows for biases, and copies that it can read.
#include "device/chain.cuh"
#include "device/memory.cuh"
#include "device/vector.cuh"
#include "gemm/backward/kernels.h"
#include "gemm/groups.h"

namespace rf {
namespace {

constexpr int kSumWarps = 32;
constexpr int kCopyThreads = 256;

template <rafter_dtype kType>
__device__ float element(const rf_any_matrix &matrix, int64_t batch, int64_t row, int64_t column) {
  return load_float(
      matrix.data,
      batch * matrix.batch_stride + row * matrix.row_stride + column * matrix.column_stride, kType);
}

// A block takes 32 columns of one group. Its warps take rows in turn, and their sums are added in
// the order of the warps.
template <rafter_dtype kType>
__global__ void __launch_bounds__(kSumWarps *kWarpSize)
    row_sums_kernel(const rf_row_sums s, const unsigned column_blocks) {
  __shared__ float of_warps[kSumWarps][kWarpSize];
  const int64_t group = blockIdx.x / column_blocks;
  const int64_t column =
      (int64_t)(blockIdx.x % column_blocks) * kWarpSize + threadIdx.x % kWarpSize;
  const int32_t *ends = s.groups.ends, *sources = s.groups.sources;
  const unsigned warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  await_turn();
  const int64_t first = ends && group ? ends[group - 1] : 0;
  const int64_t end = column >= s.columns ? 0 : ends ? ends[group] : s.groups.rows;
  float sum = 0;
#pragma unroll 8
  for (int64_t row = first + warp; row < end; row += kSumWarps)
    sum += (s.row_scales ? s.row_scales[row] : 1) *
           element<kType>(s.values, group, sources ? sources[row] : row, column);
  of_warps[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || column >= s.columns) return;
  for (int other = 1; other < kSumWarps; other++) sum += of_warps[other][lane];
  store_float(s.out.data, group * s.out.row_stride + column, s.out.dtype, sum);
}

// The last group also stands for the rows after it.
__device__ int group_of_row(const int32_t *ends, int groups, int64_t row) {
  int low = 0, high = groups - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (row < ends[middle])
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

// A thread writes 16 bytes.
template <rafter_dtype kFrom>
__global__ void __launch_bounds__(kCopyThreads) scaled_copy_kernel(const rf_scaled_copy c) {
  const int64_t vectors = rf_ceil_div(c.columns, kVectorSize);
  const int64_t index = (int64_t)blockIdx.x * kCopyThreads + threadIdx.x;
  const int64_t line = index / vectors, batch = line / c.rows, row = line - batch * c.rows;
  const int64_t first = (index - line * vectors) * kVectorSize;
  await_turn();
  if (batch >= c.batch) return;
  const int64_t scales = c.group_ends ? group_of_row(c.group_ends, c.groups, row) : batch;
  float values[kVectorSize];
#pragma unroll
  for (int i = 0; i < kVectorSize; i++)
    values[i] = element<kFrom>(c.from, batch, row, rf_min(first + i, c.columns - 1));
#pragma unroll
  for (int i = 0; i < kVectorSize; i++)
    values[i] *= rf_row_scale_at(&c.scale, scales, rf_min(first + i, c.columns - 1));
  if (c.to.dtype == RAFTER_F16)
    static_cast<Vector<RAFTER_F16> *>(c.to.data)[index] = Vector<RAFTER_F16>::of(values);
  else
    static_cast<Vector<RAFTER_BF16> *>(c.to.data)[index] = Vector<RAFTER_BF16>::of(values);
}

__global__ void __launch_bounds__(RF_MOST_GROUPS)
    clamp_ends_kernel(const rf_row_groups groups, int32_t *clamped) {
  await_turn();
  int end = 0;
  for (unsigned group = 0; group <= threadIdx.x; group++) end = max(end, groups.ends[group]);
  clamped[threadIdx.x] = min(end, (int)groups.rows);
}

// Calls `body` with a dtype as a constant.
template <typename Body>
rafter_status with_float_dtype(rafter_dtype dtype, Body body) {
  if (dtype == RAFTER_F32) return body(std::integral_constant<rafter_dtype, RAFTER_F32>());
  if (dtype == RAFTER_F16) return body(std::integral_constant<rafter_dtype, RAFTER_F16>());
  return body(std::integral_constant<rafter_dtype, RAFTER_BF16>());
}

} // namespace
} // namespace rf

rafter_status rf_row_sums_launch(const rf_row_sums *sums, bool overlap, rafter_stream stream) {
  using namespace rf;
  const auto column_blocks = (unsigned)rf_ceil_div(sums->columns, kWarpSize);
  const Launch shape = chained(sums->groups.count * column_blocks, kSumWarps * kWarpSize, overlap);
  return with_float_dtype(sums->values.dtype, [&](auto dtype) {
    return launch<row_sums_kernel<decltype(dtype)::value>>("adding rows", shape, stream, *sums,
                                                           column_blocks);
  });
}

rafter_status rf_scaled_copy_launch(const rf_scaled_copy *copy, bool overlap,
                                    rafter_stream stream) {
  using namespace rf;
  const int64_t vectors = copy->batch * copy->rows * rf_ceil_div(copy->columns, kVectorSize);
  const Launch shape = chained(rf_ceil_div(vectors, kCopyThreads), kCopyThreads, overlap);
  return with_float_dtype(copy->from.dtype, [&](auto dtype) {
    return launch<scaled_copy_kernel<decltype(dtype)::value>>("copying", shape, stream, *copy);
  });
}

rafter_status rf_clamp_ends_launch(const rf_row_groups *groups, int32_t *clamped, bool overlap,
                                   rafter_stream stream) {
  using namespace rf;
  return launch<clamp_ends_kernel>("reading the groups' ends",
                                   chained(1, (int)groups->count, overlap), stream, *groups,
                                   clamped);
}
