// The small passes around a backward GEMM: sums of rows for biases, and copies that it can read.
#include "device/chain.cuh"
#include "device/memory.cuh"
#include "device/vector.cuh"
#include "gemm/backward/kernels.h"
#include "gemm/groups.h"

namespace rf {
namespace {

constexpr int kSumTeams = 32;
constexpr int kCopyThreads = 256;

template <rafter_dtype kType>
__device__ float element(const rf_any_matrix &matrix, int64_t batch, int64_t row, int64_t column) {
  return load_float(
      matrix.data,
      batch * matrix.batch_stride + row * matrix.row_stride + column * matrix.column_stride, kType);
}

// A team's threads, each of which reads kWidth neighbouring columns.
template <int kWidth>
constexpr int kTeamSize = kWidth == 1 ? kWarpSize : 8;

// A block takes some columns of one group. Its teams take rows in turn, and their sums are added in
// the order of the teams.
template <rafter_dtype kType, int kWidth>
__global__ void __launch_bounds__(kSumTeams *kTeamSize<kWidth>, 1)
    row_sums_kernel(const rf_row_sums s, const unsigned column_blocks) {
  constexpr int kColumns = kTeamSize<kWidth> * kWidth;
  __shared__ float of_teams[kSumTeams][kColumns];
  const unsigned team = threadIdx.x / kTeamSize<kWidth>;
  const unsigned place = threadIdx.x % kTeamSize<kWidth> * kWidth;
  const int64_t group = blockIdx.x / column_blocks;
  const int64_t first_column = (int64_t)(blockIdx.x % column_blocks) * kColumns;
  const int64_t column = first_column + place;
  const int32_t *ends = s.groups.ends, *sources = s.groups.sources;
  await_turn();
  const int64_t first = ends && group ? ends[group - 1] : 0;
  const int64_t end = column >= s.columns ? 0 : ends ? ends[group] : s.groups.rows;
  float sums[kWidth] = {};
#pragma unroll 8
  for (int64_t row = first + team; row < end; row += kSumTeams) {
    const float scale = s.row_scales ? s.row_scales[row] : 1;
    const int64_t source = sources ? sources[row] : row;
    if constexpr (kWidth == 1) {
      sums[0] += scale * element<kType>(s.values, group, source, column);
    } else {
      const Vector<kType> values = *Vector<kType>::address(
          s.values.data, group * s.values.batch_stride + source * s.values.row_stride + column);
#pragma unroll
      for (int i = 0; i < kWidth; i++) sums[i] += scale * values[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; i++) of_teams[team][place + i] = sums[i];
  __syncthreads();
  if (threadIdx.x >= kColumns || first_column + threadIdx.x >= s.columns) return;
  float sum = 0;
  for (const auto &of_team : of_teams) sum += of_team[threadIdx.x];
  store_float(s.out.data, group * s.out.row_stride + first_column + threadIdx.x, s.out.dtype, sum);
}

template <rafter_dtype kType, int kWidth>
rafter_status launch_row_sums(const rf_row_sums &sums, bool overlap, rafter_stream stream) {
  const auto column_blocks = (unsigned)rf_ceil_div(sums.columns, kTeamSize<kWidth> * kWidth);
  const Launch shape =
      chained(sums.groups.count * column_blocks, kSumTeams * kTeamSize<kWidth>, overlap);
  return launch<row_sums_kernel<kType, kWidth>>("adding rows", shape, stream, sums, column_blocks);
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
  const rf_any_matrix &values = sums->values;
  const rf_dense_matrix rows = {const_cast<void *>(values.data), values.dtype, values.row_stride,
                                values.batch_stride, false};
  const bool in_vectors =
      values.column_stride == 1 && sums->columns % kVectorSize == 0 && rf_dense_is_aligned(&rows);
  return with_float_dtype(values.dtype, [&](auto dtype) {
    constexpr rafter_dtype kType = decltype(dtype)::value;
    return in_vectors ? launch_row_sums<kType, kVectorSize>(*sums, overlap, stream)
                      : launch_row_sums<kType, 1>(*sums, overlap, stream);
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
