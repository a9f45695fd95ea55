/* Rafter's GEMM: the planner's own candidates and costs, at the clock that the load leaves. */
#include "lab/predict/gemm_rafter.h"

#include <math.h>

enum { POWER = RF_RATE_CONSTANTS, EARLY_START, EARLY_PASS, STREAM_TOKEN };

const rf_constant rf_rafter_gemm_constants[] = {
    RF_RATE_CONSTANT_ROWS,
    {"powered_tensor_share", 0.9, 0.3, 1, "Of the rated tensor rate, which the power limit allows"},
    {"early_start_us", 0.05, 0.001, 2, "Of a kernel's start, which the previous call's end hides"},
    {"early_pass_us", 0.05, 0.001, 3, "The same for a pass over the activations"},
    {"stream_token_us", 0.01, 0.001, 1,
     "What each token adds to the start of FP4's streaming kernel"},
    {0},
};

/* What the planners take for these, so that the resources are told apart as they do. */
#define FEED_BYTES_PER_CLOCK 62.0
#define LATENCY_US 2.4

void rf_calibrate_for_weights(const rf_target *target, rf_model model, rf_precision weights,
                              rf_absent_gpu *gpu) {
  enum { MEMORY, FP4_MEMORY, CLOCK, FP8_CLOCK, FP4_CLOCK };
  const double *c = target->constants[model].values;
  const bool fp4 = rf_is_fp4(weights);
  rf_make_absent_gpu(target,
                     c[fp4                 ? FP4_CLOCK
                       : weights == RF_FP8 ? FP8_CLOCK
                                           : CLOCK],
                     c[fp4 ? FP4_MEMORY : MEMORY], gpu);
}

/* The planners compare plans at one clock and in isolation. This adds what they leave out. */
static double full_us(const rf_target *target, const rf_gemm_shape *shape,
                      const rf_gemm_plan *plan) {
  const double *c = target->constants[RF_GEMM_MODEL].values;
  const rf_precision product = rf_product_precision(target, shape->activations, shape->weights);
  const double busy_us = rf_gemm_flops(shape) / rf_peak_flops_per_us(target, product);
  /* Every plan moves the same results, so not every planner counts them. */
  const double least_us = LATENCY_US / 2 + rf_gemm_bytes(shape) / rf_stream_bytes_per_us(target);
  const double us = rf_closely_overlapped(fmax(plan->predicted_us, least_us), busy_us / c[POWER]);
  if (plan->backend != RAFTER_BACKEND_SM90) return us;
  if (!rf_is_fp4(shape->weights)) return us - c[EARLY_START];
  return us + (plan->pack_activations ? -c[EARLY_PASS] : c[STREAM_TOKEN] * (double)shape->m);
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

void rf_describe_rafter_gemm(const rf_target *target, const rf_gemm_shape *shape, const rf_gpu *gpu,
                             const rf_gemm_plan *plan, rf_gemm_choice *choice) {
  const bool native = plan->backend != RAFTER_BACKEND_SM80;
  const bool paired = plan->backend == RAFTER_BACKEND_SM100 && plan->tile_m > 128;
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

rafter_status rf_list_rafter_gemms(const rf_target *target, const rf_gemm_shape *shape,
                                   rf_gemm_plan plans[RF_GEMM_MAX_PLANS], int *count) {
  rf_absent_gpu gpu;
  rf_gemm_problem problem;
  rf_calibrate_for_weights(target, RF_GEMM_MODEL, shape->weights, &gpu);
  RF_TRY(make_problem(target, shape, &gpu, &problem));
  *count = rf_gemm_candidates(&gpu.context.gpu, &problem, plans);
  for (int i = 0; i < *count; i++) plans[i].predicted_us = full_us(target, shape, &plans[i]);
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
  rf_calibrate_for_weights(target, RF_GEMM_MODEL, request->shape.weights, &gpu);
  rf_describe_rafter_gemm(target, &request->shape, &gpu.context.gpu, best, choice);
  if (request->named) rf_gemm_plan_name(best, choice->plan, sizeof choice->plan);
  return RAFTER_OK;
}
