// Turns a plan into the backward kernel's passes, and rounds the FP32 sums that they may leave.
#include "attention/backward/sm90/config.cuh"
#include "attention/backward/sm90/store.cuh"
#include "device/chain.cuh"

namespace rf::backward {

// Each type is compiled in a file of its own.
using Launcher = rafter_status(int shape, const Launch &, rafter_stream, const Params &);
Launcher launch_f16, launch_bf16;

namespace {

constexpr int kRoundingThreads = kConsumerWarps * kWarpSize;

// One gradient's sums, and what becomes of them.
struct Sums {
  const float4 *vectors; // NULL if the passes write the gradient themselves.
  rf_head_tensor gradient;
  bool of_keys;
  int splits, padded_dim, dim;
  float factor;
};

// A block to a slab of a slot, from the last on, since those are still in L2.
template <rafter_dtype kType>
__global__ void __launch_bounds__(kRoundingThreads)
    round_sums(const __grid_constant__ rf_attention_problem problem,
               const __grid_constant__ Sums sums, int slots) {
  await_turn();
  const int place = (int)(gridDim.x - 1 - blockIdx.x), slab = (int)blockIdx.y, warp = warp_index();
  const int head = place / slots, slot = place % slots;
  const rf_own_rows own = rf_own_rows_at(&problem, sums.of_keys, kOwnRows, head, slot);
  if (own.first_row < 0 || own.first_row + warp * kWarpRows >= own.sequence.q_len) return;
  float piece[kPieceValues] = {};
#pragma unroll 1
  for (int split = head * sums.splits; split < (head + 1) * sums.splits; split++) {
    const float4 *from = sums.vectors + first_vector(split * slots + slot, warp, (int)gridDim.y) +
                         slab * kPieceVectors + lane_index();
#pragma unroll
    for (int i = 0; i < kPieceValues; i += 4) {
      const float4 four = __ldcs(from + i / 4 * kWarpSize);
      piece[i] += four.x, piece[i + 1] += four.y, piece[i + 2] += four.z, piece[i + 3] += four.w;
    }
  }
  store_warp_rows<kType>(piece, sums.factor, own, warp, sums.gradient, slab * kSlabColumns,
                         sums.dim);
}

rafter_status launch_rounding(const rf_attention_problem &problem, const Sums &sums,
                              rafter_stream stream) {
  if (!sums.vectors) return RAFTER_OK;
  const int slots = (int)rf_own_slots(&problem, sums.of_keys, kOwnRows);
  const int heads = sums.of_keys ? problem.kv_heads : problem.heads;
  const Launch grid = {dim3(slots * heads, sums.padded_dim / kSlabColumns), kRoundingThreads, 0, 1,
                       true};
  const char *name = "the kernel that rounds a gradient of attention";
  return problem.q.dtype == RAFTER_F16
             ? launch<round_sums<RAFTER_F16>>(name, grid, stream, problem, sums, slots)
             : launch<round_sums<RAFTER_BF16>>(name, grid, stream, problem, sums, slots);
}

rafter_status make_maps(const rf_backward_problem &problem, bool of_keys, int box_rows,
                        RowsMap *scoring, RowsMap *mixing) {
  const rf_attention_problem &p = problem.forward;
  if (of_keys) {
    RF_TRY(make_rows_map("k", p.k, rf_rows_extent_of(&p, &p.k), box_rows, scoring));
    return make_rows_map("v", p.v, rf_rows_extent_of(&p, &p.v), box_rows, mixing);
  }
  RF_TRY(make_rows_map("q", p.q, rf_rows_extent_of(&p, &p.q), box_rows, scoring));
  return make_rows_map("d_out", problem.d_out, rf_rows_extent_of(&p, &p.out), box_rows, mixing);
}

void order_tickets(bool owns_keys, int64_t blocks, Params *params) {
  const rf_attention_problem &forward = params->problem.forward;
  const bool packed = owns_keys ? forward.cu_seqlens_k : forward.cu_seqlens_q;
  params->slots = (int)rf_own_slots(&forward, owns_keys, kOwnRows);
  params->tickets = params->slots * params->splits * (owns_keys ? forward.kv_heads : forward.heads);
  params->run_slots = packed ? params->slots : params->slots / forward.batch;
  // A task for each block lets the short ones fill in beside the long ones. More runs at once would
  // not fit L2, unless there are few in all, and where the tasks are alike one run will do.
  const int runs = params->tickets / params->run_slots;
  const int enough = (int)rf_ceil_div(blocks, params->run_slots);
  params->last_runs = forward.window_right == RF_NO_WINDOW ? 1 : runs <= 2 * enough ? runs : enough;
}

// `params` has the problem and the workspace.
rafter_status launch_pass(Params params, const rf_attention_kernel &kernel, int pass,
                          rafter_stream stream) {
  const rf_backward_problem &problem = params.problem;
  const rf_attention_problem &forward = problem.forward;
  const rf_pass_shape &shape = rf_pass_shapes[pass];
  const bool owns_keys = shape.gradients != RF_DQ;
  params.mask = owns_keys ? rf_transposed_windows(&forward) : forward;
  params.tickets_drawn = static_cast<uint32_t *>(problem.kernel_workspace) + pass;
  params.padded_rows = rf_padded_rows(&forward);
  params.splits = owns_keys ? kernel.splits : 1;
  params.streamed_heads = owns_keys ? forward.heads / forward.kv_heads / kernel.splits : 1;
  order_tickets(owns_keys, kernel.blocks, &params);
  RF_TRY(make_maps(problem, owns_keys, kOwnRows, &params.own_scoring, &params.own_mixing));
  RF_TRY(make_maps(problem, !owns_keys, shape.streamed_rows, &params.streamed_scoring,
                   &params.streamed_mixing));
  const Launch grid = {dim3((unsigned)rf_min(kernel.blocks, params.tickets)),
                       rf_pass_threads(shape), rf_pass_shared_bytes(shape), 1, true};
  return (forward.q.dtype == RAFTER_F16 ? launch_f16 : launch_bf16)(pass, grid, stream, params);
}

} // namespace
} // namespace rf::backward

rafter_status rf_backward_sm90_launch(const rf_backward_problem *problem,
                                      const rf_attention_kernel *kernel, rafter_stream stream) {
  using namespace rf::backward;
  const rf_attention_problem &forward = problem->forward;
  const rf_pass_shape &first = rf_pass_shapes[kernel->variant];
  const rf_pass_sums sizes = rf_pass_sums_of(&forward, &first, kernel->splits);
  uint8_t *next = static_cast<uint8_t *>(problem->kernel_workspace) + RF_PASS_COUNTER_BYTES;
  const auto take = [&](size_t bytes) {
    next += bytes;
    return bytes ? reinterpret_cast<float4 *>(next - bytes) : nullptr;
  };
  Params params = {};
  params.problem = *problem;
  params.dq_sums = take(sizes.dq_bytes);
  params.dk_parts = take(sizes.dk_bytes);
  params.dv_parts = take(sizes.dv_bytes);

  RF_TRY(rf_backward_prepare(problem, RF_PASS_COUNTER_BYTES + sizes.dq_bytes, stream));
  int pass = kernel->variant;
  do RF_TRY(launch_pass(params, *kernel, pass, stream));
  while (!rf_pass_is_last(rf_pass_shapes[pass++]));
  const Sums all[] = {
      {params.dk_parts, problem->dk, true, kernel->splits, first.qk_dim, forward.qk_dim,
       forward.scale},
      {params.dv_parts, problem->dv, true, kernel->splits, first.v_dim, forward.v_dim, 1},
      {params.dq_sums, problem->dq, false, 1, first.qk_dim, forward.qk_dim, forward.scale}};
  for (const Sums &sums : all) RF_TRY(launch_rounding(forward, sums, stream));
  return RAFTER_OK;
}
