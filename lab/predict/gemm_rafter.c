/* Rafter's GEMM: the planner's own candidates and costs, at the clock that the load leaves. */
#include <math.h>

#include "lab/predict/absent.h"
#include "lab/predict/gemm_families.h"

enum { MEMORY, BURST, SUSTAINED, FP8_BURST, FP8_SUSTAINED, FP4_BURST, FP4_SUSTAINED };

const rf_constant rf_rafter_gemm_constants[] = {
    {"memory_share", 0.94, 0.5, 1, "Of the peak bandwidth"},
    {"burst_clock_share", 1, 0.5, 1.1, "Of the rated clock, in a short 16-bit kernel"},
    {"sustained_clock_share", 0.85, 0.3, 1.1, "The same at the power limit, in a long one"},
    {"fp8_burst_clock_share", 1, 0.5, 1.1, "As burst_clock_share, with FP8 operands"},
    {"fp8_sustained_clock_share", 0.85, 0.3, 1.1, "As sustained_clock_share, with FP8 operands"},
    {"fp4_burst_clock_share", 1, 0.5, 1.1, "As burst_clock_share, with FP4 weights"},
    {"fp4_sustained_clock_share", 0.85, 0.3, 1.1, "As sustained_clock_share, with FP4 weights"},
    {0},
};

/* What the planners take for these, so that the resources are told apart as they do. */
#define FEED_BYTES_PER_CLOCK 62.0
#define LATENCY_US 2.4

static void calibrate(const rf_target *target, const rf_gemm_shape *shape, rf_absent_gpu *gpu) {
  const double *c = target->constants[RF_GEMM_MODEL].values;
  const rf_precision product = rf_product_precision(target, shape->activations, shape->weights);
  const int burst = rf_is_fp4(shape->weights) ? FP4_BURST : product == RF_FP8 ? FP8_BURST : BURST;
  const double busy_us = rf_gemm_flops(shape) / rf_peak_flops_per_us(target, product);
  rf_make_absent_gpu(target, rf_clock_share(c[burst], c[burst + 1], busy_us), c[MEMORY], gpu);
}

static rafter_status make_problem(const rf_target *target, const rf_gemm_shape *s,
                                  const rf_absent_gpu *gpu, rf_gemm_problem *problem) {
  rf_absent_operand a, b, out;
  RF_TRY(rf_make_absent_matrices(target, s->activations, false, (int64_t[]){s->batch, s->m, s->k},
                                 &a));
  RF_TRY(rf_make_absent_matrices(target, s->weights, false, (int64_t[]){s->batch, s->n, s->k}, &b));
  RF_TRY(rf_make_absent_operand(RF_BF16, 3, (int64_t[]){s->batch, s->m, s->n}, &out));
  const rafter_gemm_args args = {RAFTER_ARGS(rafter_gemm_args), .a = a.tensor, .b = b.tensor,
                                 .out = out.tensor};
  return rf_gemm_read_args(&gpu->context, &args, false, problem);
}

static void describe(const rf_target *target, const rf_gemm_shape *shape, const rf_gpu *gpu,
                     const rf_gemm_plan *plan, rf_gemm_choice *choice) {
  const bool native = plan->backend != RAFTER_BACKEND_SM80;
  const bool paired = plan->backend == RAFTER_BACKEND_SM100 && plan->tile_m + plan->tile_n > 384;
  *choice = (rf_gemm_choice){
      .tile = {plan->tile_m, plan->tile_n, plan->k_splits, paired ? 2 : 1, plan->swap_ab},
      .product =
          native ? rf_product_precision(target, shape->activations, shape->weights) : RF_BF16,
      .us = plan->predicted_us,
      .latency_us = LATENCY_US + (plan->launches - 1) * RF_LAUNCH_US,
      .memory_us = rf_gemm_bytes(shape) / rf_memory_bytes_per_us(gpu),
      .clocks_per_us = rf_loaded_clock_hz(gpu) * 1e-6,
      .memory_bytes_per_us = rf_memory_bytes_per_us(gpu),
      .launch_us = LATENCY_US,
      .feed_bytes_per_clock = FEED_BYTES_PER_CLOCK};
}

rafter_status rf_price_rafter_gemm(const rf_target *target, const rf_gemm_problem *problem,
                                   const rf_gemm_shape *shape, rf_gemm_choice *choice) {
  rf_absent_gpu gpu;
  rf_gemm_plan plan;
  calibrate(target, shape, &gpu);
  RF_TRY(rf_gemm_choose(&gpu.context.gpu, problem, &plan));
  describe(target, shape, &gpu.context.gpu, &plan, choice);
  return RAFTER_OK;
}

rafter_status rf_list_rafter_gemms(const rf_target *target, const rf_gemm_shape *shape,
                                   rf_gemm_plan plans[RF_GEMM_MAX_PLANS], int *count) {
  rf_absent_gpu gpu;
  rf_gemm_problem problem;
  calibrate(target, shape, &gpu);
  RF_TRY(make_problem(target, shape, &gpu, &problem));
  *count = rf_gemm_candidates(&gpu.context.gpu, &problem, plans);
  return *count ? RAFTER_OK : rf_gemm_choose(&gpu.context.gpu, &problem, plans);
}

rafter_status rf_choose_rafter_gemm(const rf_gemm_request *request, rf_gemm_choice *choice) {
  const rf_target *target = request->target;
  rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
  const rf_gemm_plan *best = NULL;
  int count = 0;
  RF_TRY(rf_list_rafter_gemms(target, &request->shape, plans, &count));
  for (const rf_gemm_plan *plan = plans; plan < plans + count; plan++) {
    if (request->order != RF_USUAL_ORDER && plan->swap_ab != (request->order == RF_SWAPPED))
      continue;
    if (!best || plan->predicted_us < best->predicted_us) best = plan;
  }
  if (!best) return RF_UNSUPPORTED("Rafter has no kernel with that operand order for the product");
  rf_absent_gpu gpu;
  calibrate(target, &request->shape, &gpu);
  describe(target, &request->shape, &gpu.context.gpu, best, choice);
  if (request->named) rf_gemm_plan_name(best, choice->plan, sizeof choice->plan);
  return RAFTER_OK;
}
