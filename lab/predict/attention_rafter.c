/* Rafter's attention: the planner's own candidates and costs, at the clock that the load leaves. */
#include <math.h>

#include "attention/plan.h"
#include "lab/predict/absent.h"
#include "lab/predict/attention_families.h"

enum {
  MEMORY,
  CLOCK,
  FP8_CLOCK,
  POWER,
  FP8_POWER,
  MEMORY_POWER,
  DECODE_START,
  PREFILL_START,
  STRAGGLING
};

const rf_constant rf_rafter_attention_constants[] = {
    {"memory_share", 0.94, 0.5, 1, "Of the peak bandwidth"},
    {"clock_share", 1, 0.5, 1.08, "Of the rated clock, in the main loop below the power limit"},
    {"fp8_clock_share", 1, 0.5, 1.08, "The same with FP8 operands"},
    {"powered_tensor_share", 0.9, 0.3, 1, "Of the rated tensor rate, which the power limit allows"},
    {"fp8_powered_tensor_share", 0.7, 0.3, 1, "The same with FP8 operands"},
    {"memory_power_share", 0.5, 0.01, 1, "Of the power limit, which a stream from memory draws"},
    {"decode_start_us", 0.05, 0.001, 3, "The decode kernel's wait for its first keys"},
    {"prefill_start_us", 0.05, 0.001, 5, "The prefill kernel's wait for its first tiles"},
    {"straggling_us", 3, 0.01, 20, "For which the last of uneven tasks runs on alone"},
    {0},
};

/* What the planners take for a kernel's start and end. */
#define LATENCY_US 3.0

static rafter_status make_problem(const rf_attention_work *work, const rafter_context *context,
                                  rf_attention_problem *problem) {
  const rf_attention_shape *s = work->shape;
  const int64_t v_dim = (int64_t)work->v_dim;
  if (s->latent)
    return RF_UNSUPPORTED("Rafter has no kernel for a latent cache; use --kernels vendor");
  rf_absent_operand q, k, v, out;
  RF_TRY(rf_make_absent_operand(s->queries, 4,
                                (int64_t[]){s->batch, s->q_len, s->heads, s->head_dim}, &q));
  RF_TRY(rf_make_absent_operand(s->cache, 4,
                                (int64_t[]){s->batch, s->kv_len, s->kv_heads, s->head_dim}, &k));
  RF_TRY(rf_make_absent_operand(s->cache, 4, (int64_t[]){s->batch, s->kv_len, s->kv_heads, v_dim},
                                &v));
  RF_TRY(rf_make_absent_operand(s->queries == RF_FP8 ? RF_BF16 : s->queries, 4,
                                (int64_t[]){s->batch, s->q_len, s->heads, v_dim}, &out));
  const rafter_attention_args args = {RAFTER_ARGS(rafter_attention_args),
                                      .q = q.tensor,
                                      .k = k.tensor,
                                      .v = v.tensor,
                                      .out = out.tensor,
                                      .window_left = s->window ? (int32_t)(s->window - 1) : 0,
                                      .flags = (s->causal ? RAFTER_ATTENTION_CAUSAL : 0) |
                                               (s->window ? RAFTER_ATTENTION_WINDOW_LEFT : 0)};
  return rf_attention_read_args(context, &args, false, problem);
}

/* The planners compare plans at one clock and in isolation. This adds what they leave out. */
static double full_us(const rf_target *target, const rf_attention_work *work,
                      const rf_attention_plan *plan, double tasks, double memory_us) {
  const double *c = target->constants[RF_ATTENTION_MODEL].values;
  const double free_us = fmax(plan->predicted_us, memory_us);
  const double busy_us = work->flops / rf_peak_flops_per_us(target, work->product);
  if (!plan->prefill.launches) return fmax(free_us, busy_us / c[POWER]) + c[DECODE_START];
  const double powered_us =
      busy_us / c[work->product == RF_FP8 ? FP8_POWER : POWER] + c[MEMORY_POWER] * memory_us;
  const bool uneven = tasks > target->gpu.sm_count && work->mean_keys < work->most_keys;
  const double straggling_us = uneven ? c[STRAGGLING] : 0;
  return c[PREFILL_START] + rf_closely_overlapped(free_us, powered_us) + straggling_us;
}

rafter_status rf_choose_rafter_attention(const rf_target *target, const rf_attention_work *work,
                                         bool named, rf_attention_choice *choice) {
  const double *c = target->constants[RF_ATTENTION_MODEL].values;
  const bool fp8 = work->product == RF_FP8;
  rf_absent_gpu absent;
  const rf_gpu *gpu = &absent.context.gpu;
  rf_attention_problem problem;
  rf_attention_plan plan;
  rf_make_absent_gpu(target, c[fp8 ? FP8_CLOCK : CLOCK], c[MEMORY], &absent);
  RF_TRY(make_problem(work, &absent.context, &problem));
  RF_TRY(rf_attention_choose(gpu, &problem, &plan));

  const rf_attention_kernel *kernel = plan.prefill.launches ? &plan.prefill : &plan.decode;
  const double rows = (double)work->shape->q_len * work->group;
  /* The decode kernel multiplies only the warps' rows that are in use. */
  const int tile_q = (int)fmin(kernel->tile_q, 8 * ceil(rows / 8));
  const double tiles =
      (double)work->shape->batch * (double)work->shape->kv_heads * ceil(rows / tile_q);
  const double memory_us = work->bytes / rf_memory_bytes_per_us(gpu);
  *choice = (rf_attention_choice){.us = full_us(target, work, &plan, tiles, memory_us),
                                  .latency_us = LATENCY_US + (kernel->launches - 1) * RF_LAUNCH_US,
                                  .memory_us = memory_us,
                                  .clocks_per_us = rf_loaded_clock_hz(gpu) * 1e-6,
                                  .tile_q = tile_q,
                                  .tile_k = kernel->tile_k,
                                  .steps = tiles * ceil(work->mean_keys / kernel->tile_k) /
                                           (double)rf_min(kernel->blocks, gpu->sm_count)};
  if (named) rf_attention_plan_name(&plan, choice->plan, sizeof choice->plan);
  return RAFTER_OK;
}
