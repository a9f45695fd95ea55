// The small kernels before and after the backward pass's main ones, for every GPU.
#include "attention/backward/passes.h"
#include "attention/softmax.cuh"
#include "device/chain.cuh"
#include "device/vector.cuh"

namespace rf {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = 8;
constexpr int kRowsPerPass = kThreads / kRowLanes;
constexpr int kPasses = RF_SLOT_ROWS / kRowsPerPass;
constexpr int kZeroedBytesPerBlock = 128 << 10;
constexpr int kSinkThreads = 1024;

// How many blocks have each job. They follow one another in the grid, and all of them, with any
// beyond, share the zeroing of the workspace.
struct Jobs {
  int64_t slots, query_gaps, key_gaps;
  int64_t zeroed_vectors;
};

__device__ uint16_t *row_of(const rf_head_tensor &tensor, int index, int token, int head) {
  return static_cast<uint16_t *>(tensor.data) + rf_row_offset(&tensor, index, token, head);
}

__device__ float row_value(const rf_head_tensor &values, int index, int token, int head) {
  return static_cast<const float *>(values.data)[rf_row_offset(&values, index, token, head)];
}

// Gathers eight values of the caller's d_out into the copy that the main kernels read.
__device__ __noinline__ void copy_d_out(const rf_backward_problem &problem, int index, int token,
                                        int head, int column) {
  const uint16_t *from = row_of(problem.given_d_out, index, token, head);
  alignas(16) uint16_t values[kVectorSize];
#pragma unroll
  for (int i = 0; i < kVectorSize; i++)
    values[i] = from[(column + i) * problem.given_d_out_column_stride];
  *reinterpret_cast<uint4 *>(row_of(problem.d_out, index, token, head) + column) =
      bit_cast<uint4>(values);
}

// A slot's queries, which may be none. `count` goes on to the sequence's end.
struct SlotRows {
  int index, first_token, count;
};

__device__ SlotRows rows_of_slot(const rf_attention_problem &problem, int slot) {
  if (problem.batch == 0) return {};
  const rf_own_rows own = rf_own_rows_at(&problem, false, RF_SLOT_ROWS, 0, slot);
  if (own.first_row < 0) return {};
  return {own.index, own.sequence.q_start + own.first_row, own.sequence.q_len - own.first_row};
}

// The LSE was rounded, so a huge logit may exceed it by enough to overflow its weight. Such an LSE,
// which has no bits after the point anyway, is raised beyond that error.
__device__ float to_log2_above_logits(float lse) {
  const float log2 = lse * kLog2E;
  return fabsf(log2) > 0x1p22F ? fmaf(fabsf(log2), 0x1p-20F, log2) : log2;
}

template <rafter_dtype kType>
__device__ void prepare_slot(const rf_backward_problem &problem, int slot, int head) {
  const rf_attention_problem &forward = problem.forward;
  const SlotRows rows = rows_of_slot(forward, slot);
  const int own_row = (int)threadIdx.x / kRowLanes;
  const int lane = (int)threadIdx.x % kRowLanes;
  float sums[kPasses] = {};
  for (int column = lane * kVectorSize; column < forward.v_dim; column += kRowLanes * kVectorSize) {
    for (int row = own_row; problem.copies_d_out && row < min(rows.count, RF_SLOT_ROWS);
         row += kRowsPerPass)
      copy_d_out(problem, rows.index, rows.first_token + row, head, column);
    Vector<kType> out[kPasses] = {}, d_out[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
      const int row = pass * kRowsPerPass + own_row;
      if (row >= rows.count) continue;
      const int token = rows.first_token + row;
      out[pass] = *Vector<kType>::address(row_of(forward.out, rows.index, token, head), column);
      d_out[pass] = *Vector<kType>::address(row_of(problem.d_out, rows.index, token, head), column);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++)
#pragma unroll
      for (int i = 0; i < kVectorSize; i++) sums[pass] += out[pass][i] * d_out[pass][i];
  }

  // Lane p of a row's group finishes the row of pass p.
  float delta = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; pass++) {
    float sum = quad_sum(sums[pass]);
    sum += __shfl_xor_sync(~0U, sum, 4);
    if (lane == pass) delta = sum;
  }
  if (lane >= kPasses) return;
  const int row = lane * kRowsPerPass + own_row;
  float lse = -CUDART_INF_F;
  if (row < rows.count) {
    lse = row_value(forward.lse, rows.index, rows.first_token + row, head);
    if (problem.d_lse.data)
      delta -= row_value(problem.d_lse, rows.index, rows.first_token + row, head);
  }
  const bool unused = lse * kLog2E == -CUDART_INF_F; // Or the least float, as a sink may be.
  const int64_t at = head * rf_padded_rows(&forward) + (int64_t)slot * RF_SLOT_ROWS + row;
  problem.lse_log2[at] = unused ? CUDART_INF_F : to_log2_above_logits(lse);
  problem.delta[at] = unused ? 0 : delta;
}

__device__ bool is_query_in_gap(const rf_attention_problem &problem, int token) {
  return problem.batch == 0 || token < problem.cu_seqlens_q[0] ||
         token >= problem.cu_seqlens_q[problem.batch];
}

__device__ bool is_key_in_gap(const rf_attention_problem &problem, int index, int token) {
  if (problem.batch == 0) return true;
  if (problem.cu_seqlens_k)
    for (int high = problem.batch - 1; index < high;) {
      const int middle = (index + high + 1) / 2;
      if (problem.cu_seqlens_k[middle] <= token)
        index = middle;
      else
        high = middle - 1;
    }
  const rf_sequence sequence = rf_sequence_at(&problem, index);
  return token < sequence.k_start || token >= sequence.k_start + sequence.k_len;
}

// Each lane names a token, and the warp zeroes those that are in a gap.
__device__ void clear_tokens(const rf_head_tensor &gradient, int heads, int dim, bool in_gap,
                             int index, int token) {
  const int vectors = dim / kVectorSize;
  for (uint32_t lanes = __ballot_sync(~0U, in_gap); lanes; lanes &= lanes - 1) {
    const int owner = __ffs((int)lanes) - 1;
    uint16_t *first =
        row_of(gradient, __shfl_sync(~0U, index, owner), __shfl_sync(~0U, token, owner), 0);
    for (int i = lane_index(); i < heads * vectors; i += kWarpSize)
      reinterpret_cast<uint4 *>(first + i / vectors * gradient.head_stride)[i % vectors] = {};
  }
}

__host__ __device__ int64_t key_tokens(const rf_attention_problem &problem) {
  return (problem.cu_seqlens_k ? 1 : problem.batch) * (int64_t)problem.k_capacity;
}

__device__ void clear_query_gaps(const rf_backward_problem &problem, int64_t token) {
  const rf_attention_problem &forward = problem.forward;
  const bool in_gap = token < forward.q_capacity && is_query_in_gap(forward, (int)token);
  clear_tokens(problem.dq, forward.heads, forward.qk_dim, in_gap, 0, (int)token);
}

__device__ void clear_key_gaps(const rf_backward_problem &problem, int64_t place) {
  const rf_attention_problem &forward = problem.forward;
  const int index = (int)(place / forward.k_capacity);
  const int token = (int)(place % forward.k_capacity);
  const bool in_gap = place < key_tokens(forward) && is_key_in_gap(forward, index, token);
  clear_tokens(problem.dk, forward.kv_heads, forward.qk_dim, in_gap, index, token);
  clear_tokens(problem.dv, forward.kv_heads, forward.v_dim, in_gap, index, token);
}

template <rafter_dtype kType>
__global__ void __launch_bounds__(kThreads)
    backward_prepare(const __grid_constant__ rf_backward_problem problem, const Jobs jobs) {
  await_turn();
  const int heads = problem.forward.heads;
  const int64_t thread = (int64_t)blockIdx.x * kThreads + threadIdx.x;
  for (int64_t i = thread; i < jobs.zeroed_vectors; i += (int64_t)gridDim.x * kThreads)
    static_cast<uint4 *>(problem.kernel_workspace)[i] = {};

  const int64_t after_slots = blockIdx.x - jobs.slots;
  const int64_t after_queries = after_slots - jobs.query_gaps;
  if (after_slots < 0)
    prepare_slot<kType>(problem, (int)blockIdx.x / heads, (int)blockIdx.x % heads);
  else if (after_queries < 0)
    clear_query_gaps(problem, after_slots * kThreads + threadIdx.x);
  else if (after_queries < jobs.key_gaps)
    clear_key_gaps(problem, after_queries * kThreads + threadIdx.x);
}

__device__ float warp_sum(float value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0U, value, distance);
  return value;
}

// A block to a head, which sums in a fixed order.
__global__ void __launch_bounds__(kSinkThreads)
    backward_sinks(const __grid_constant__ rf_backward_problem problem) {
  __shared__ float warp_sums[kSinkThreads / kWarpSize];
  const int head = (int)blockIdx.x;
  const float sink_log2 = sink_of(problem.forward, head) * kLog2E;
  const int64_t rows = rf_padded_rows(&problem.forward);
  float sum = 0;
  for (int64_t i = head * rows + threadIdx.x; i < (head + 1) * rows; i += kSinkThreads)
    sum -= fast_exp2(sink_log2 - problem.lse_log2[i]) * problem.delta[i];
  sum = warp_sum(sum);
  if (lane_index() == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  sum = warp_sum(warp_sums[lane_index()]);
  if (threadIdx.x == 0) store_float(problem.d_sinks, head, problem.d_sinks_dtype, sum);
}

} // namespace
} // namespace rf

rafter_status rf_backward_prepare(const rf_backward_problem *problem, size_t zeroed_bytes,
                                  rafter_stream stream) {
  using namespace rf;
  const rf_attention_problem &forward = problem->forward;
  const bool keys_vary = forward.cu_seqlens_k || forward.kv_lens;
  const Jobs jobs = {forward.heads * (rf_padded_rows(&forward) / RF_SLOT_ROWS),
                     forward.cu_seqlens_q ? rf_ceil_div(forward.q_capacity, kThreads) : 0,
                     keys_vary ? rf_ceil_div(key_tokens(forward), kThreads) : 0,
                     (int64_t)(zeroed_bytes / sizeof(uint4))};
  const int64_t blocks = rf_max(jobs.slots + jobs.query_gaps + jobs.key_gaps,
                                (int64_t)zeroed_bytes / kZeroedBytesPerBlock + 1);
  const Launch shape = chained(blocks, kThreads, forward.backend == RAFTER_BACKEND_SM90);
  const char *name = "the first pass of attention's gradients";
  return forward.q.dtype == RAFTER_F16
             ? launch<backward_prepare<RAFTER_F16>>(name, shape, stream, *problem, jobs)
             : launch<backward_prepare<RAFTER_BF16>>(name, shape, stream, *problem, jobs);
}

rafter_status rf_backward_sinks(const rf_backward_problem *problem, rafter_stream stream) {
  return rf::launch<rf::backward_sinks>("the kernel of the sinks' gradient",
                                        {dim3(problem->forward.heads), rf::kSinkThreads}, stream,
                                        *problem);
}
