// Turns a plan into the prefill kernel's arguments, and launches it.
#include "attention/prefill_sm90/config.cuh"
#include "device/launch.cuh"

namespace rf::prefill {

// Each type is compiled in a file of its own.
using Launcher = rafter_status(int shape, const Launch &, rafter_stream, const Params &);
Launcher launch_f16, launch_bf16, launch_e4m3;

namespace {

// Half of an H100's L2 is near to an SM, and queries and outputs pass through it too.
constexpr int kSectionBytes = 16 << 20;

// The main kernel sets itself up while this one runs.
__global__ void reset_tickets(uint32_t *tickets_drawn) {
  allow_next_kernel();
  wait_for_previous_kernel();
  *tickets_drawn = 0;
}

// Exact for keys below 2^31.
void set_page_divisor(int page_size, Params *params) {
  int bits = 0;
  while (int64_t{1} << bits < page_size) bits++;
  params->page_shift = 31 + bits;
  params->page_reciprocal = (uint32_t)rf_ceil_div(int64_t{1} << params->page_shift, page_size);
}

rafter_status make_map(const char *name, const rf_attention_problem &problem,
                       const rf_head_tensor &tensor, int box_rows, RowsMap *rows) {
  const rf_rows_extent extent = rf_rows_extent_of(&problem, &tensor);
  // Without keys no row is read, but a map still needs an address.
  const rf_head_tensor stand_in = {problem.q.data, tensor.dtype, 0, 0, 0};
  return make_rows_map(name, extent.tokens > 0 ? tensor : stand_in, extent, box_rows, rows);
}

} // namespace
} // namespace rf::prefill

rafter_status rf_prefill_sm90_launch(const rf_attention_problem *problem,
                                     const rf_attention_plan *plan, rafter_stream stream) {
  using namespace rf::prefill;
  const rf_attention_kernel &kernel = plan->prefill;
  Params params = {};
  params.problem = *problem;
  params.cluster = kernel.cluster;
  params.decode_queries = plan->decode_queries;
  params.section_keys = kSectionBytes / ((problem->qk_dim + problem->v_dim) *
                                         rafter_dtype_bits(problem->k.dtype) / 8);
  params.head_ratio = problem->heads / problem->kv_heads;
  params.box_rows = rf_prefill_box_rows(problem, kernel.tile_k, kernel.cluster);
  if (problem->page_table) set_page_divisor(problem->page_size, &params);
  RF_TRY(make_map("q", *problem, problem->q, kGroupRows, &params.q));
  RF_TRY(make_map("k", *problem, problem->k, params.box_rows, &params.k));
  RF_TRY(make_map("v", *problem, problem->v, params.box_rows, &params.v));
  RF_TRY(make_map("out", *problem, problem->out, kWarpRows, &params.out));

  uint8_t *workspace = static_cast<uint8_t *>(problem->workspace);
  if (kernel.workspace_bytes > RF_PREFILL_COUNTER_BYTES)
    params.parts = reinterpret_cast<uint4 *>(workspace + RF_PREFILL_COUNTER_BYTES);
  if (kernel.launches > 1) {
    params.tickets_drawn = reinterpret_cast<uint32_t *>(workspace);
    RF_TRY(rf::launch<reset_tickets>("resetting the prefill scheduler", {dim3(1), 1, 0, 1, true},
                                     stream, params.tickets_drawn));
  }
  Launcher *launcher = problem->q.dtype == RAFTER_F16    ? launch_f16
                       : problem->q.dtype == RAFTER_BF16 ? launch_bf16
                                                         : launch_e4m3;
  return launcher(
      rf_prefill_shape_of(kernel.variant),
      {dim3((unsigned)kernel.blocks), kernel.threads, kernel.shared_bytes, kernel.cluster, true},
      stream, params);
}
