// What runs before and after CUTLASS's kernel. These compile for every GPU, and are tested on any.
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "formats/convert_scales.h"
#include "gemm/activation.h"
#include "gemm/blackwell/job.h"
#include "gemm/epilogue.cuh"

namespace rf::blackwell {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarpSize;
constexpr int kBlocksPerSm = 8;

// The whole warp finds where a group starts. An end counts as at least the one before and at most
// M.
__device__ int first_row_of(const rf_gemm_problem &problem, int group) {
  int row = 0;
  for (int i = lane_index(); i < group; i += kWarpSize) row = max(row, problem.groups.ends[i]);
  return min(__reduce_max_sync(~0u, row), (int)problem.m);
}

__device__ int64_t element_bytes(const rf_cutlass_call &call) {
  return call.dtype == RAFTER_F8_E4M3 ? 1 : 2;
}

__device__ const char *element_at(const rf_cutlass_call &call, const void *data, int64_t index) {
  return static_cast<const char *>(data) + index * element_bytes(call);
}

__device__ void describe_group(const rf_gemm_problem &problem, const rf_cutlass_call &call,
                               int group) {
  const int first = first_row_of(problem, group), end = first_row_of(problem, group + 1);
  if (lane_index() != 0) return;
  const rf_cutlass_groups &groups = call.groups;
  groups.shapes[3 * group] = end - first;
  groups.shapes[3 * group + 1] = call.n;
  groups.shapes[3 * group + 2] = call.k;
  groups.first_rows[group] = first;
  if (group == call.batch - 1) groups.first_rows[call.batch] = end;
  groups.a[group] = element_at(call, call.a.data, first * call.a.row_stride);
  groups.b[group] = element_at(call, call.b.data, group * call.b.batch_stride);
  groups.a_strides[group] = call.a.row_stride;
  groups.b_strides[group] = call.b.row_stride;
}

__device__ void copy_row(char *__restrict__ to, const char *__restrict__ from, int64_t bytes) {
  const int64_t chunks = bytes / (int64_t)sizeof(uint4);
#pragma unroll 4
  for (int64_t i = lane_index(); i < chunks; i += kWarpSize)
    reinterpret_cast<uint4 *>(to)[i] = reinterpret_cast<const uint4 *>(from)[i];
  const int64_t last = chunks * (int64_t)sizeof(uint4) + lane_index();
  if (last < bytes) to[last] = from[last];
}

__device__ void gather_row(const rf_gemm_problem &problem, const rf_blackwell_job &job,
                           int64_t row) {
  const rf_gemm_groups &groups = problem.groups;
  const rf_cutlass_call &call = job.call;
  const int64_t source = groups.sources ? groups.sources[row] : row;
  if (lane_index() == 0)
    job.row_scales[row] = rf_row_scale_at(&problem.a_scale, 0, source) *
                          (groups.row_scales ? groups.row_scales[row] : 1.0f);
  if (job.gathered)
    copy_row(static_cast<char *>(job.gathered) + row * call.a.row_stride * element_bytes(call),
             element_at(call, problem.a.data, source * problem.a.row_stride),
             call.k * element_bytes(call));
}

// A warp takes a group or a row at a time.
__global__ void __launch_bounds__(kThreads, 4)
    lay_out_groups(const __grid_constant__ rf_gemm_problem problem,
                   const __grid_constant__ rf_blackwell_job job) {
  const int warp = (int)blockIdx.x * kWarps + warp_index(), warps = (int)gridDim.x * kWarps;
  for (int group = warp; group < job.call.batch; group += warps)
    describe_group(problem, job.call, group);
  const int64_t end = first_row_of(problem, job.call.batch);
  if (job.row_scales)
    for (int64_t row = warp; row < end; row += warps) gather_row(problem, job, row);
  if (!problem.groups.zero_rest) return;
  const rf_dense_matrix &out = problem.out;
  for (int64_t row = end + warp; row < problem.m; row += warps)
    for (int64_t column = lane_index(); column < rf_gemm_out_columns(&problem); column += kWarpSize)
      store_float(out.data, row * out.row_stride + column, out.dtype, 0);
}

// A thread keeps to one column of the output.
__global__ void __launch_bounds__(kThreads)
    apply_activation(const __grid_constant__ rf_gemm_problem problem,
                     const float *__restrict__ sums, const int32_t *end_row) {
  const int64_t column = (int64_t)blockIdx.x * kThreads + threadIdx.x, end = *end_row;
  if (column >= rf_gemm_out_columns(&problem)) return;
  const int gated = rf_gemm_is_gated(&problem);
  const int64_t gate_at = rf_paired_weight_row(&problem, column << gated);
  const int64_t up_at = rf_paired_weight_row(&problem, (column << gated) + gated);
  const rf_dense_matrix &out = problem.out;
#pragma unroll 4
  for (int64_t row = blockIdx.y; row < end; row += gridDim.y) {
    const float gate = sums[row * problem.n + gate_at], up = sums[row * problem.n + up_at];
    if (problem.preactivations.dtype) keep_preactivation(problem, row, column, gate, up);
    store_float(out.data, row * out.row_stride + column, out.dtype,
                rf_activate(problem.activation, gate, up));
  }
}

} // namespace
} // namespace rf::blackwell

rafter_status rf_blackwell_launch_before(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                         const rf_blackwell_job *job, rafter_stream stream) {
  using namespace rf::blackwell;
  rf_fp4_matrix given[] = {problem->a_fp4, problem->b};
  for (int i = 0; i < RF_COUNT(given); i++) {
    given[i].batch = problem->batch; // Scales that the batches share are repeated.
    if (job->tiled[i].scales)
      RF_TRY(rf_convert_scales_sm80(gpu, &given[i], &job->tiled[i], stream));
  }
  if (!problem->groups.grouped) return RAFTER_OK;
  const int64_t blocks = rf_min(rf_ceil_div(rf_max(problem->m, problem->batch), kWarps),
                                (int64_t)gpu->sm_count * kBlocksPerSm);
  return rf::launch<lay_out_groups>("laying out the GEMM's groups", {dim3(blocks), kThreads},
                                    stream, *problem, *job);
}

rafter_status rf_blackwell_launch_after(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                        const rf_blackwell_job *job, rafter_stream stream) {
  using namespace rf::blackwell;
  if (!job->sums) return RAFTER_OK;
  const int64_t across = rf_ceil_div(rf_gemm_out_columns(problem), kThreads);
  const int64_t down =
      rf_min(problem->m, rf_ceil_div((int64_t)gpu->sm_count * kBlocksPerSm, across));
  return rf::launch<apply_activation>("applying the GEMM's activation",
                                      {dim3(across, down), kThreads}, stream, *problem, job->sums,
                                      job->call.groups.first_rows + problem->batch);
}
