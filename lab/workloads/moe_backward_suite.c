/* The backward calls that `rafter check` runs: the forward suite's layers, and some of its own. */
#include <stdio.h>

#include "lab/data/random.h"
#include "lab/workloads/moe_backward.h"

/* A bound from plain code's errors needs some tokens to be steady. */
enum { CHECKED_SLOTS = 64, LEAST_TOKENS = 8 };

static const struct {
  rf_case description;
  rf_moe_spec spec;
} own_cases[] = {
    {{"weights-of-many-tiles", .quick = true, .gpu_only = true},
     {.tokens = 500, .experts = 3, .top_k = 2, .hidden = 392, .intermediate = 328, .biases = true}},
    {{"transposed-weights-of-many-tiles", .gpu_only = true},
     {.tokens = 500,
      .experts = 3,
      .top_k = 2,
      .hidden = 392,
      .intermediate = 328,
      .dtype = RAFTER_F16,
      .transposed = true}},
    {{"more-tiles-than-blocks", .gpu_only = true},
     {.tokens = 3000,
      .experts = 24,
      .top_k = 2,
      .hidden = 1024,
      .intermediate = 512,
      .load = RF_LOAD_SKEWED}},
    {{"rows-too-long-for-in-place", .gpu_only = true},
     {.tokens = 20,
      .experts = 2,
      .top_k = 1,
      .hidden = 64,
      .intermediate = 24584,
      .router = RF_ROUTER_OLMOE}},
};

static int count_cases(void) { return rf_moe_suite.count() + RF_COUNT(own_cases); }

static void describe_case(int index, rf_case *description) {
  const int own = index - rf_moe_suite.count();
  if (own < 0)
    rf_moe_suite.describe(index, description);
  else
    *description = own_cases[own].description;
}

static rafter_status run_case(const rf_rig *rig, int index, rf_outcome *outcome) {
  const uint64_t seed = rf_random_bits(rig->seed, (uint64_t)index);
  const int own = index - rf_moe_suite.count();
  rf_moe_spec spec = own < 0 ? rf_moe_case_spec(index, seed) : own_cases[own].spec;
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(rig->context, RF_OP_MOE_BACKWARD, rig->backend, rig->device, &backend));
  /* FP8 experts have no backward pass, but the rest of their layers is worth checking. */
  if (spec.format == RF_EXPERTS_FP8_BLOCKS || spec.format == RF_EXPERTS_FP8_ROWS)
    spec.format = RF_EXPERTS_DENSE;
  /* Plain code rounds a weighted input, and so would cross a clamp's limit in other places. */
  if (spec.router == RF_ROUTER_LLAMA4 && spec.activation == RAFTER_CLAMPED_SWIGLU)
    spec.activation = RAFTER_SWIGLU;
  if (backend == RAFTER_BACKEND_CPU || spec.tokens < LEAST_TOKENS) spec.tokens = LEAST_TOKENS;

  rf_moe_training t;
  rf_moe_gradients_expected *expected = NULL;
  rf_comparison *comparison = &outcome->comparison;
  snprintf(outcome->plan, sizeof outcome->plan, "%s", rafter_backend_name(backend));
  RF_TRY(rf_moe_training_make(rig, &spec, seed, &t));
  RF_TRY(rf_moe_gradients_expect(rig, &t, (int)rf_max(CHECKED_SLOTS / spec.top_k, LEAST_TOKENS),
                                 &expected));
  if (backend != RAFTER_BACKEND_CPU) { /* Which has one way to work, and no unsampled tokens. */
    RF_TRY(rf_moe_backward_call(rig->context, &t.args, NULL));
    RF_TRY(rf_moe_compare_tokens(rig, expected, &t, comparison));
    RF_TRY(rf_moe_check_gradients(rig, expected, &t, 0, comparison));
  }
  return rf_moe_check_gradients(rig, expected, &t, RAFTER_MOE_BACKWARD_IN_PLACE, comparison);
}

const rf_suite rf_moe_backward_suite = {count_cases, describe_case, run_case};
