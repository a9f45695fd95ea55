/* Rafter's MoE layer: the planner's own list of steps, with its GEMMs priced as any other. */
#include <math.h>
#include <string.h>

#include "lab/predict/gemm_rafter.h"
#include "lab/predict/moe_families.h"
#include "moe/plan.h"

enum { STEP = RF_RATE_CONSTANTS, PASS_MEMORY };

const rf_constant rf_rafter_moe_constants[] = {
    RF_RATE_CONSTANT_ROWS,
    {"step_us", 2, 0.1, 20, "What each small kernel adds, beyond its traffic"},
    {"pass_memory_share", 0.5, 0.2, 1,
     "Of the peak, in quantising and combining, with the gathering of rows"},
    {0},
};

typedef struct absent_mlp {
  rf_absent_operand gate_up, down;
  rafter_expert_weights weights;
} absent_mlp;

/* No experts is the shared one. */
static rafter_status make_mlp(const rf_target *target, const rf_moe_shape *s, int64_t experts,
                              int64_t width, absent_mlp *mlp) {
  const int64_t gate_up[] = {experts, width * (s->ungated ? 1 : 2), s->hidden};
  RF_TRY(rf_make_absent_matrices(target, s->weights, true, gate_up, &mlp->gate_up));
  RF_TRY(rf_make_absent_matrices(target, s->weights, true, (int64_t[]){experts, s->hidden, width},
                                 &mlp->down));
  mlp->weights = (rafter_expert_weights){RAFTER_ARGS(rafter_expert_weights),
                                         .gate_up = mlp->gate_up.tensor, .down = mlp->down.tensor,
                                         .activation = s->ungated ? RAFTER_RELU2 : RAFTER_SWIGLU};
  return RAFTER_OK;
}

static rafter_status make_problem(const rf_target *target, const rf_moe_shape *s,
                                  const rafter_context *context, rf_moe_problem *problem) {
  const rf_precision half = s->weights == RF_FP16 ? RF_FP16 : RF_BF16;
  const rafter_routing routing = {RAFTER_ARGS(rafter_routing), .top_k = (int32_t)s->top_k};
  rf_absent_operand x, router;
  absent_mlp experts, shared;
  RF_TRY(rf_make_absent_operand(half, 2, (int64_t[]){s->tokens, s->hidden}, &x));
  RF_TRY(rf_make_absent_operand(half, 2, (int64_t[]){s->experts, s->hidden}, &router));
  RF_TRY(make_mlp(target, s, s->experts, s->intermediate, &experts));
  if (s->shared) RF_TRY(make_mlp(target, s, 0, s->shared, &shared));
  const rafter_moe_args args = {RAFTER_ARGS(rafter_moe_args),
                                .x = x.tensor,
                                .router = router.tensor,
                                .routing = &routing,
                                .experts = &experts.weights,
                                .shared = s->shared ? &shared.weights : NULL,
                                .out = x.tensor};
  return rf_moe_read_args(context, &args, false, problem);
}

static rafter_status add_product(const rf_target *target, const rf_moe_shape *s,
                                 const rf_gemm_problem *gemm, double *part, rf_moe_explanation *e) {
  rf_gemm_shape shape = {.m = gemm->m, .n = gemm->n, .k = gemm->k, .batch = 1};
  if (gemm->groups.grouped) {
    shape.batch = rf_max(gemm->groups.likely_groups, 1);
    shape.m = rf_ceil_div(gemm->m, shape.batch);
    shape.activations = rf_moe_input_precision(target, s);
    shape.weights = s->weights;
  }
  rf_absent_gpu absent;
  rf_gemm_plan plan;
  rf_gemm_choice choice;
  rf_calibrate_for_weights(target, RF_MOE_MODEL, shape.weights, &absent);
  RF_TRY(rf_gemm_choose(&absent.context.gpu, gemm, &plan));
  rf_describe_rafter_gemm(target, &shape, &absent.context.gpu, &plan, &choice);
  rf_add_moe_product(target, &shape, &choice, part, e);
  return RAFTER_OK;
}

static void add_small_step(const rf_target *target, const rf_moe_shape *s, const rf_moe_step *step,
                           double *part, rf_moe_explanation *e) {
  const double *c = target->constants[RF_MOE_MODEL].values;
  const double tokens = (double)s->tokens, slots = tokens * (double)s->top_k;
  const double pass_bytes_per_us = c[PASS_MEMORY] * target->gpu.memory_bytes_per_second * 1e-6;
  double latency_us = c[STEP], memory_us = 0;
  if (step->kind == RF_STEP_LOGITS)
    memory_us = 2.0 * (double)s->experts * (double)s->hidden / pass_bytes_per_us;
  else if (step->kind == RF_STEP_QUANTIZE)
    memory_us = 3.0 * (double)step->conversion.fp8.rows * (double)step->conversion.fp8.k /
                pass_bytes_per_us;
  else if (step->kind == RF_STEP_COMBINE)
    memory_us =
        2.0 * (double)s->hidden * (slots + (s->shared ? 2 : 1) * tokens) / pass_bytes_per_us;
  else if (step->kind == RF_STEP_DISPATCH && step->dispatch.chunks)
    latency_us *= 2;
  rf_add_moe_pass(latency_us, memory_us, part, e);
}

/* A step that quantises belongs to the product that follows it. */
static double *part_of(const rf_moe_step *step, rf_moe_explanation *e) {
  const char *name = step[step->kind == RF_STEP_QUANTIZE].name;
  if (strcmp(name, "gate_up") == 0) return &e->gate_up_us;
  if (strcmp(name, "down") == 0) return &e->down_us;
  if (strncmp(name, "shared", strlen("shared")) == 0) return &e->shared_us;
  return step->kind == RF_STEP_COMBINE ? &e->combine_us : &e->routing_us;
}

rafter_status rf_price_rafter_moe(const rf_target *target, const rf_moe_shape *shape,
                                  rf_moe_explanation *explanation) {
  rf_absent_gpu gpu;
  rf_moe_problem problem;
  rf_moe_plan plan;
  rf_make_absent_gpu(target, 1, target->memory_share, &gpu);
  RF_TRY(make_problem(target, shape, &gpu.context, &problem));
  rf_moe_list_steps(&gpu.context.gpu, &problem, &plan);
  for (const rf_moe_step *step = plan.steps; step < plan.steps + plan.step_count; step++) {
    if (step->kind == RF_STEP_GEMM)
      RF_TRY(add_product(target, shape, &step->gemm, part_of(step, explanation), explanation));
    else
      add_small_step(target, shape, step, part_of(step, explanation), explanation);
  }
  return RAFTER_OK;
}
