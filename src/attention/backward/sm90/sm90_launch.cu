// Turns a plan into the backward kernel's passes, and rounds the sums of dq that one may leave.
#include "attention/backward/sm90/config.cuh"
#include "attention/backward/sm90/store.cuh"
#include "device/chain.cuh"

namespace rf::backward {

// Each type is compiled in a file of its own.
using Launcher = rafter_status(int shape, const Launch &, rafter_stream, const Params &);
Launcher launch_f16, launch_bf16;

namespace {

constexpr int kRoundingThreads = RF_SLOT_ROWS / kWarpRows * kWarpSize;

// A block to a slot of a head, from the last on, since those are still in L2.
template <rafter_dtype kType>
__global__ void __launch_bounds__(kRoundingThreads)
    round_dq(const __grid_constant__ rf_backward_problem problem, const float4 *sums, int slabs,
             int slots) {
  await_turn();
  const rf_attention_problem &forward = problem.forward;
  const int place = (int)(gridDim.x - 1 - blockIdx.x), warp = warp_index();
  const rf_slot_queries queries = rf_queries_of_slot(&forward, place % slots);
  const int rows = queries.count - warp * kWarpRows;
  if (rows <= 0) return;
  const int64_t band = (int64_t)place * (RF_SLOT_ROWS / kGroupRows) + warp / kGroupWarps;
  const int slab = (int)blockIdx.y;
  const float4 *from = sums + (band * slabs + slab) * kPieceVectors +
                       warp % kGroupWarps * kWarpPieceVectors + lane_index();
  float piece[kPieceValues];
#pragma unroll
  for (int i = 0; i < kPieceValues; i += 4) {
    const float4 four = __ldcs(from + i / 4 * kWarpSize);
    piece[i] = four.x, piece[i + 1] = four.y, piece[i + 2] = four.z, piece[i + 3] = four.w;
  }
  uint16_t *to = static_cast<uint16_t *>(problem.dq.data) + slab * kSlabColumns +
                 rf_row_offset(&problem.dq, queries.index, queries.first_token + warp * kWarpRows,
                               place / slots);
  store_warp_rows<kType>(piece, forward.scale, to, problem.dq.token_stride, rows,
                         forward.qk_dim - slab * kSlabColumns);
}

rafter_status launch_rounding(const rf_backward_problem &problem, const float4 *sums, int dim,
                              rafter_stream stream) {
  const int slots = (int)(rf_padded_rows(&problem.forward) / RF_SLOT_ROWS),
            slabs = dim / kSlabColumns;
  const Launch grid = {dim3(slots * problem.forward.heads, slabs), kRoundingThreads, 0, 1, true};
  const char *name = "the kernel that rounds dq";
  return problem.forward.q.dtype == RAFTER_F16
             ? launch<round_dq<RAFTER_F16>>(name, grid, stream, problem, sums, slabs, slots)
             : launch<round_dq<RAFTER_BF16>>(name, grid, stream, problem, sums, slabs, slots);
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
  params->tickets = params->slots * (owns_keys ? forward.kv_heads : forward.heads);
  params->run_slots = packed ? params->slots : params->slots / forward.batch;
  // A task for each block lets the short ones fill in beside the long ones. More runs at once would
  // not fit L2, and where the tasks are alike one run will do.
  const bool alike = forward.window_right == RF_NO_WINDOW;
  const int runs = params->tickets / params->run_slots;
  params->last_runs = alike ? 1 : (int)rf_min(rf_ceil_div(blocks, params->run_slots), runs);
}

rafter_status launch_pass(const rf_backward_problem &problem, int pass, int64_t blocks,
                          uint32_t *tickets_drawn, float4 *dq_sums, rafter_stream stream) {
  const rf_attention_problem &forward = problem.forward;
  const rf_pass_shape &shape = rf_pass_shapes[pass];
  const bool owns_keys = shape.gradients != RF_DQ;
  Params params = {};
  params.problem = problem;
  params.mask = owns_keys ? rf_transposed_windows(&forward) : forward;
  params.tickets_drawn = tickets_drawn;
  params.dq_sums = dq_sums;
  params.padded_rows = rf_padded_rows(&forward);
  params.streamed_heads = owns_keys ? forward.heads / forward.kv_heads : 1;
  order_tickets(owns_keys, blocks, &params);
  RF_TRY(make_maps(problem, owns_keys, kOwnRows, &params.own_scoring, &params.own_mixing));
  RF_TRY(make_maps(problem, !owns_keys, shape.streamed_rows, &params.streamed_scoring,
                   &params.streamed_mixing));
  const Launch grid = {dim3((unsigned)rf_min(blocks, params.tickets)), rf_pass_threads(shape),
                       rf_pass_shared_bytes(shape), 1, true};
  return (forward.q.dtype == RAFTER_F16 ? launch_f16 : launch_bf16)(pass, grid, stream, params);
}

} // namespace
} // namespace rf::backward

rafter_status rf_backward_sm90_launch(const rf_backward_problem *problem,
                                      const rf_attention_kernel *kernel, rafter_stream stream) {
  using namespace rf::backward;
  RF_TRY(rf_backward_prepare(problem, kernel->workspace_bytes, stream));
  uint32_t *counters = static_cast<uint32_t *>(problem->kernel_workspace);
  int pass = kernel->variant;
  if (rf_pass_adds_dq(rf_pass_shapes[pass])) {
    float4 *sums =
        static_cast<float4 *>(problem->kernel_workspace) + RF_PASS_COUNTER_BYTES / sizeof(float4);
    RF_TRY(launch_pass(*problem, pass, kernel->blocks, counters, sums, stream));
    return launch_rounding(*problem, sums, rf_pass_shapes[pass].qk_dim, stream);
  }
  do RF_TRY(launch_pass(*problem, pass, kernel->blocks, counters++, nullptr, stream));
  while (!rf_pass_is_last(rf_pass_shapes[pass++]));
  return RAFTER_OK;
}
