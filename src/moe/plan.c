#include "moe/plan.h"

#include <math.h>

#include "gemm/plan_cache.h"
#include "gemm/workspace.h"

enum {
  /* Beyond this, a GEMM's reuse of the router outweighs its longer start. */
  FEW_TOKENS = 32,
  /* Hopper's FP4 GEMM rearranges its input into rows of a multiple of this many elements. */
  FP4_ROW_MULTIPLE = 256,
};

static const rf_row_scale unit_scale = {.constant = 1, .groups = 1, .group_rows = 1};

typedef struct builder {
  const rf_gpu *gpu;
  const rf_moe_problem *problem;
  rf_moe_plan *plan;
  rf_workspace memory;
} builder;

static void *take_words(builder *b, int64_t count) { return rf_take(&b->memory, count * 4); }

static rf_moe_step *add_step(const builder *b, rf_moe_step_kind kind, const char *name) {
  rf_moe_step *step = &b->plan->steps[b->plan->step_count++];
  step->kind = kind;
  step->name = name;
  return step;
}

static rf_gemm_problem *add_gemm(const builder *b, const char *name, const rf_gemm_problem *start) {
  rf_gemm_problem *gemm = &add_step(b, RF_STEP_GEMM, name)->gemm;
  *gemm = *start;
  gemm->backend = b->problem->backend;
  gemm->scale = unit_scale;
  return gemm;
}

static void take_gemm_workspace(builder *b, rf_gemm_problem *gemm) {
  gemm->workspace_size = rf_gemm_workspace_bytes(b->gpu, gemm);
  gemm->workspace = rf_take(&b->memory, (int64_t)gemm->workspace_size);
}

/* Makes the latest buffer, which starts at `start`, the GEMM's workspace too. */
static void share_gemm_workspace(builder *b, void *start, rf_gemm_problem *gemm) {
  gemm->workspace_size = rf_gemm_workspace_bytes(b->gpu, gemm);
  gemm->workspace = start;
  const size_t have = (uintptr_t)rf_next_address(&b->memory) - (uintptr_t)start;
  if (gemm->workspace_size > have) rf_take(&b->memory, (int64_t)(gemm->workspace_size - have));
}

static rf_dense_matrix add_logits(builder *b, const char *name, rf_logits_problem p) {
  const rf_dense_matrix own = rf_take_matrix(&b->memory, RAFTER_F32, p.tokens, p.outputs);
  if (!p.logits.dtype) p.logits = own;
  if (p.tokens <= FEW_TOKENS || p.weights.dtype != p.x.dtype) {
    add_step(b, RF_STEP_LOGITS, name)->logits = p;
    return p.logits;
  }
  const rf_gemm_problem gemm = {.batch = 1,
                                .m = p.tokens,
                                .n = p.outputs,
                                .k = p.k,
                                .a = p.x,
                                .b = {.global_scale = unit_scale},
                                .b_dense = p.weights,
                                .a_scale = unit_scale,
                                .b_scale = unit_scale,
                                .out = p.logits,
                                .bias = p.bias};
  take_gemm_workspace(b, add_gemm(b, name, &gemm));
  return p.logits;
}

static rf_dispatch take_dispatch(builder *b, const rf_route_problem *route) {
  const int slots = (int)route->tokens * route->top_k;
  rf_dispatch d = {.route = *route, .slots = slots, .chunks = rf_dispatch_chunks(slots)};
  d.chunk_counts = take_words(b, (int64_t)d.chunks * route->experts);
  d.ends = take_words(b, route->experts + 1);
  if (d.chunks) d.tickets = take_words(b, RF_TICKET_COUNTERS);
  d.rows = take_words(b, slots);
  d.sources = take_words(b, slots);
  if (b->problem->weight_on_input) d.row_scales = take_words(b, slots);
  return d;
}

static rf_dispatch add_routing(builder *b) {
  rf_dispatch d = take_dispatch(b, &b->problem->route);
  rf_route_problem *route = &d.route;
  if (b->problem->router.outputs) {
    route->logits = add_logits(b, "logits", b->problem->router);
    /* Taken even if the caller has its own, so that the size holds for either call. */
    const rf_dense_matrix ids = rf_take_matrix(&b->memory, RAFTER_I32, route->tokens, route->top_k);
    const rf_dense_matrix weights =
        rf_take_matrix(&b->memory, RAFTER_F32, route->tokens, route->top_k);
    if (!route->ids.dtype) route->ids = ids;
    if (!route->weights.dtype) route->weights = weights;
    if (d.slots <= RF_FEW_SLOTS && route->tokens <= RF_ROUTE_BLOCK_TOKENS) {
      add_step(b, RF_STEP_ROUTE, "route+dispatch")->dispatch = d;
      return d;
    }
    add_step(b, RF_STEP_ROUTE, "route")->dispatch = (rf_dispatch){.route = *route};
  }
  if (b->problem->out.dtype) add_step(b, RF_STEP_DISPATCH, "dispatch")->dispatch = d;
  return d;
}

/* Makes the `rows` of gemm->a an FP8 operand, scaled as the weights require. */
static rf_fp8_conversion quantize_input(builder *b, int64_t rows, rf_gemm_problem *gemm) {
  const rf_dense_matrix values = gemm->a;
  gemm->a = rf_take_matrix(&b->memory, RAFTER_F8_E4M3, rows, gemm->k);
  if (gemm->b_blocks.block_rows) {
    const int64_t blocks = rf_ceil_div(gemm->k, RF_FP8_BLOCK);
    gemm->a_blocks = (rf_fp8_blocks){.values = take_words(b, rows * blocks),
                                     .block_rows = 1,
                                     .row_stride = blocks,
                                     .column_stride = 1};
  } else {
    gemm->a_scale = (rf_row_scale){
        .values = take_words(b, rows), .groups = rows, .group_rows = 1, .group_stride = 1};
  }
  const bool sparse = b->problem->skipped_share > 0 && !gemm->groups.sources;
  return (rf_fp8_conversion){.fp8 = {.data = gemm->a.data,
                                     .batch = 1,
                                     .rows = rows,
                                     .k = gemm->k,
                                     .row_stride = gemm->k,
                                     .global_scale = gemm->a_scale,
                                     .blocks = gemm->a_blocks},
                             .values = values.data,
                             .dtype = values.dtype,
                             .row_stride = values.row_stride,
                             .computes_scales = true,
                             .used_rows = sparse ? &gemm->groups.ends[gemm->batch - 1] : NULL};
}

static rf_gemm_problem *add_product(builder *b, const char *name, const rf_gemm_problem *weights,
                                    int64_t rows, rf_dense_matrix input, rf_gemm_groups groups) {
  rf_moe_step *quantize =
      rf_gemm_is_fp8(weights) ? add_step(b, RF_STEP_QUANTIZE, "quantize") : NULL;
  rf_gemm_problem *gemm = add_gemm(b, name, weights);
  gemm->m = rows;
  gemm->a = input;
  gemm->a_scale = unit_scale;
  gemm->groups = groups;
  if (quantize) quantize->conversion = quantize_input(b, groups.source_rows, gemm);
  return gemm;
}

/* Returns the experts' results, a row for each of `rows`. */
static rf_dense_matrix add_mlp(builder *b, const char *const names[2], const rf_mlp *mlp,
                               int64_t rows, rf_gemm_groups groups) {
  const rf_moe_problem *p = b->problem;
  const bool in_place = p->backend == RAFTER_BACKEND_SM90 && rf_gemm_has_fp4_weights(&mlp->down);
  rf_gemm_problem *gate_up = add_product(b, names[0], &mlp->gate_up, rows, p->x, groups);
  gate_up->out = rf_take_matrix(&b->memory, p->x.dtype, rows,
                                rf_round_up(mlp->down.k, in_place ? FP4_ROW_MULTIPLE : 1));

  /* The first GEMM lets the next kernel start only once its own wait for the dispatch is over. */
  groups = (rf_gemm_groups){.ends = groups.ends,
                            .grouped = true,
                            .settled = true,
                            .source_rows = rows,
                            .likely_groups = groups.likely_groups,
                            .tickets = groups.tickets ? groups.tickets + 1 : NULL};
  rf_gemm_problem *down = add_product(b, names[1], &mlp->down, rows, gate_up->out, groups);
  if (in_place) share_gemm_workspace(b, gate_up->out.data, down);
  down->out = rf_take_matrix(&b->memory, p->x.dtype, rows, p->hidden);
  share_gemm_workspace(b, down->out.data, gate_up); /* The results do not exist yet. */
  if (!in_place) take_gemm_workspace(b, down);
  return down->out;
}

double rf_likely_experts(int experts, int top_k, int64_t tokens) {
  return experts * (1 - pow(1 - fmin(1, (double)top_k / experts), (double)tokens));
}

/* Planners share all rows among the groups, so skipped slots count as more groups of that size. */
static int64_t likely_groups(const rf_moe_problem *p) {
  const double tokens = (double)p->route.tokens;
  const double routed = ceil(tokens * (1 - p->skipped_share));
  return llround(rf_likely_experts(p->route.experts, p->route.top_k, (int64_t)routed) * tokens /
                 routed);
}

size_t rf_moe_list_steps(const rf_gpu *gpu, const rf_moe_problem *p, rf_moe_plan *plan) {
  const int64_t tokens = p->route.tokens;
  plan->step_count = 0;
  if (tokens == 0) return 0;
  if (p->backend == RAFTER_BACKEND_CPU) return rf_moe_reference_workspace_bytes(p);
  builder b = {gpu, p, plan, {p->workspace, 0}};
  const rf_dispatch d = add_routing(&b);
  if (!p->out.dtype) return b.memory.used;
  rf_combine combine = {
      .tokens = tokens, .hidden = p->hidden, .top_k = d.route.top_k, .rows = d.rows, .out = p->out};
  if (!p->weight_on_input) combine.weights = d.route.weights;
  combine.only_routed = p->skipped_share > 0;

  const rf_gemm_groups routed = {.ends = d.ends,
                                 .grouped = true,
                                 .sources = d.sources,
                                 .row_scales = d.row_scales,
                                 .source_rows = tokens,
                                 .likely_groups = likely_groups(p),
                                 .tickets = d.tickets};
  combine.routed = add_mlp(&b, (const char *[]){"gate_up", "down"}, &p->experts, d.slots, routed);
  if (p->has_shared) {
    const rf_gemm_groups all = {.ends = &d.ends[d.route.experts],
                                .grouped = true,
                                .source_rows = tokens,
                                .likely_groups = 1};
    combine.shared =
        add_mlp(&b, (const char *[]){"shared.gate_up", "shared.down"}, &p->shared, tokens, all);
  }
  if (p->shared_gate.outputs)
    combine.shared_logits = add_logits(&b, "shared_gate", p->shared_gate).data;
  add_step(&b, RF_STEP_COMBINE, "combine")->combine = combine;
  return b.memory.used;
}

size_t rf_moe_workspace_bytes(const rf_gpu *gpu, const rf_moe_problem *problem) {
  rf_moe_plan plan;
  return rf_moe_list_steps(gpu, problem, &plan);
}

rafter_status rf_moe_choose(const rafter_context *context, const rf_moe_problem *problem,
                            rf_moe_plan *plan) {
  rf_moe_list_steps(&context->gpu, problem, plan);
  return rf_moe_choose_gemms(context, plan);
}

rafter_status rf_moe_choose_gemms(const rafter_context *context, rf_moe_plan *plan) {
  for (int i = 0; i < plan->step_count; i++) {
    rf_moe_step *step = &plan->steps[i];
    if (step->kind != RF_STEP_GEMM) continue;
    const rafter_status status = rf_gemm_choose_or_recall(context, &step->gemm, &step->gemm_plan);
    if (status != RAFTER_OK) return RF_FAIL(status, "%s: %s", step->name, rafter_last_error());
  }
  return RAFTER_OK;
}

int rf_moe_launches(const rf_moe_plan *plan) {
  int launches = 0;
  for (int i = 0; i < plan->step_count; i++) {
    const rf_moe_step *step = &plan->steps[i];
    launches += step->kind == RF_STEP_GEMM                                ? step->gemm_plan.launches
                : step->kind == RF_STEP_DISPATCH && step->dispatch.chunks ? 2
                                                                          : 1;
  }
  return launches;
}

static rafter_status run_step(const rafter_context *context, const rf_moe_step *step, bool overlap,
                              rafter_stream stream) {
  switch (step->kind) {
  case RF_STEP_LOGITS: return RF_WITH_CUDA(rf_logits_launch(&step->logits, overlap, stream));
  case RF_STEP_ROUTE: return RF_WITH_CUDA(rf_route_launch(&step->dispatch, overlap, stream));
  case RF_STEP_DISPATCH: return RF_WITH_CUDA(rf_dispatch_launch(&step->dispatch, overlap, stream));
  case RF_STEP_QUANTIZE:
    return RF_WITH_CUDA(rf_fp8_quantize_sm80(&step->conversion, overlap, stream));
  case RF_STEP_GEMM: return rf_gemm_run(context, &step->gemm, &step->gemm_plan, stream);
  default: return RF_WITH_CUDA(rf_combine_launch(&step->combine, overlap, stream));
  }
}

rafter_status rf_moe_run(const rafter_context *context, const rf_moe_problem *problem,
                         const rf_moe_plan *plan, rafter_stream stream) {
  if (problem->route.tokens == 0) return RAFTER_OK;
  if (problem->backend == RAFTER_BACKEND_CPU) {
    rf_moe_reference(problem);
    return RAFTER_OK;
  }
  int previous = 0;
  RF_TRY(rf_gpu_enter(context->device.index, &previous));
  rafter_status status = RAFTER_OK;
  for (int i = 0; i < plan->step_count && status == RAFTER_OK; i++)
    status = run_step(context, &plan->steps[i], problem->backend == RAFTER_BACKEND_SM90, stream);
  rf_gpu_leave(context->device.index, previous);
  return status;
}
