/* The layers that `rafter check` runs. */
#include <stdio.h>

#include "gemm/fp8_backends.h"
#include "lab/data/memory.h"
#include "lab/data/random.h"
#include "lab/workloads/moe.h"

enum { CHECKED_SLOTS = 96, LEAST_CHECKED_TOKENS = 6, RANDOM_CASES = 16 };

static rafter_status poison(const rf_rig *rig, const rafter_moe_args *args) {
  RF_TRY(rf_poison(&args->out));
  return rf_set_bytes(rig->device, args->workspace, RF_POISON, args->workspace_size);
}

static rafter_status check_candidates(const rf_rig *rig, const rafter_moe_args *args,
                                      const char *step_name, const rf_moe_expected *expected,
                                      rf_outcome *outcome) {
  rf_moe_problem problem;
  rf_moe_plan plan;
  RF_TRY(rf_moe_read_call(rig->context, args, true, &problem));
  RF_TRY(rf_moe_choose(rig->context, &problem, &plan));
  rf_moe_step *step = rf_moe_find_step(&plan, step_name);
  rf_gemm_plan candidates[RF_GEMM_MAX_PLANS];
  const int count = step ? rf_gemm_candidates(&rig->context->gpu, &step->gemm, candidates) : 0;
  for (int i = 0; i < count && outcome->comparison.failures == 0; i++) {
    char name[64];
    step->gemm_plan = candidates[i];
    rf_gemm_plan_name(&candidates[i], name, sizeof name);
    snprintf(outcome->plan, sizeof outcome->plan, "%s:%s", step_name, name);
    RF_TRY(poison(rig, args));
    RF_TRY(rf_moe_run(rig->context, &problem, &plan, NULL));
    RF_TRY(rf_moe_compare(rig, expected, &args->out, &outcome->comparison));
  }
  return RAFTER_OK;
}

rafter_status rf_moe_check(const rf_rig *rig, const rf_moe_spec *spec, uint64_t seed,
                           bool every_plan, rf_outcome *outcome) {
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(rig->context, RF_OP_MOE, rig->backend, rig->device, &backend));
  if (!rf_backend_takes_fp8(backend, spec->format == RF_EXPERTS_FP8_BLOCKS) &&
      (spec->format == RF_EXPERTS_FP8_BLOCKS || spec->format == RF_EXPERTS_FP8_ROWS)) {
    snprintf(outcome->skipped, sizeof outcome->skipped, "%s has no kernel for these fp8 experts",
             rafter_backend_name(backend));
    return RAFTER_OK;
  }
  rf_moe_spec sized = *spec;
  /* More tokens reach other kernels, but only more of the same in the reference. */
  if (backend == RAFTER_BACKEND_CPU) sized.tokens = (int)rf_min(spec->tokens, LEAST_CHECKED_TOKENS);
  rf_moe_layer layer;
  rf_moe_expected *expected = NULL;
  RF_TRY(rf_moe_make(rig, &sized, seed, &layer));
  RF_TRY(rf_moe_expect(rig, &layer.args,
                       (int)rf_max(CHECKED_SLOTS / spec->top_k, LEAST_CHECKED_TOKENS), &expected));
  if (every_plan) {
    RF_TRY(check_candidates(rig, &layer.args, "gate_up", expected, outcome));
    RF_TRY(check_candidates(rig, &layer.args, "down", expected, outcome));
    if (outcome->comparison.failures) return RAFTER_OK;
  }
  snprintf(outcome->plan, sizeof outcome->plan, "%s", rafter_backend_name(backend));
  RF_TRY(poison(rig, &layer.args));
  RF_TRY(rf_moe_call(rig->context, &layer.args, NULL));
  return rf_moe_compare(rig, expected, &layer.args.out, &outcome->comparison);
}

static int draw(rf_random *random, int low, int high) {
  return (int)rf_random_between(random, low, high);
}

rf_moe_spec rf_moe_random_spec(uint64_t seed) {
  rf_random random = {.seed = seed};
  rf_random *r = &random;
  rf_moe_spec spec = {0};
  spec.format = (rf_expert_format)rf_max(draw(r, -2, RF_EXPERTS_MXFP4), 0);
  const int step = rf_expert_width_step(spec.format);
  spec.tokens = draw(r, 1, 1 << draw(r, 1, 10));
  spec.experts = draw(r, 1, 1 << draw(r, 2, 7));
  spec.top_k = draw(r, 1, (int)rf_min(spec.experts, 10));
  spec.hidden = step * draw(r, 64 / step, 320 / step);
  spec.intermediate = step * draw(r, 32 / step, 192 / step);
  spec.dtype = draw(r, 0, 1) ? RAFTER_BF16 : RAFTER_F16;
  spec.router = draw(r, 0, RF_ROUTER_GEMMA4);
  spec.load = draw(r, 0, RF_LOAD_SAME);
  spec.activation = draw(r, 0, RAFTER_RELU2);
  spec.interleaved = draw(r, 0, 1);
  spec.biases = draw(r, 0, 1);
  spec.padded = draw(r, 0, 1);
  spec.fp32_router = draw(r, 0, 3) == 0;
  spec.transposed = draw(r, 0, 3) == 0;
  spec.shared = draw(r, 0, 2) == 0 ? step * draw(r, 1, 8) : 0;
  spec.shared_gate = draw(r, 0, 1);
  spec.router_width = draw(r, 0, 3) == 0 ? 8 * draw(r, 1, 40) : 0;
  if (draw(r, 0, 3) == 0) spec.given_ids = draw(r, 0, 1) ? RAFTER_I32 : RAFTER_I64;
  return spec;
}

typedef enum size_class { QUICK, ORDINARY, GPU_ONLY, GPU_EVERY_PLAN } size_class;

#define SIZES(t, e, k, h, i)                                                                       \
  .tokens = (t), .experts = (e), .top_k = (k), .hidden = (h), .intermediate = (i)
#define GPT_OSS                                                                                    \
  .router = RF_ROUTER_GPT_OSS, .activation = RAFTER_CLAMPED_SWIGLU, .interleaved = true,           \
  .biases = true

static const struct {
  const char *name;
  size_class size;
  rf_moe_spec spec;
} cases[] = {
    {"one-token", QUICK, {SIZES(1, 128, 8, 256, 64)}},
    {"mixtral", QUICK, {SIZES(300, 8, 2, 128, 256)}},
    {"mixtral-fp16", ORDINARY, {SIZES(17, 8, 2, 128, 256), .dtype = RAFTER_F16}},
    {"qwen3.6", ORDINARY, {SIZES(70, 256, 8, 128, 64), .shared = 64, .shared_gate = true}},
    {"deepseek-v2-lite",
     ORDINARY,
     {SIZES(32, 64, 6, 128, 88), .router = RF_ROUTER_OLMOE, .shared = 176}},
    {"deepseek-v3",
     QUICK,
     {SIZES(8, 256, 8, 128, 64), .router = RF_ROUTER_DEEPSEEK_V3, .shared = 64}},
    {"deepseek-v3-fp8",
     QUICK,
     {SIZES(150, 32, 8, 384, 128), .router = RF_ROUTER_DEEPSEEK_V3, .format = RF_EXPERTS_FP8_BLOCKS,
      .shared = 128}},
    {"nemotron",
     QUICK,
     {SIZES(50, 512, 22, 64, 48), .router = RF_ROUTER_NEMOTRON, .activation = RAFTER_RELU2,
      .router_width = 256, .fp32_router = true}},
    {"gpt-oss", ORDINARY, {SIZES(200, 32, 4, 96, 96), GPT_OSS, .transposed = true}},
    {"gpt-oss-mxfp4", QUICK, {SIZES(40, 32, 4, 352, 96), GPT_OSS, .format = RF_EXPERTS_MXFP4}},
    {"llama4", QUICK, {SIZES(400, 16, 1, 128, 128), .router = RF_ROUTER_LLAMA4, .shared = 128}},
    {"llama4-fp8-rows",
     ORDINARY,
     {SIZES(5, 16, 1, 144, 80), .router = RF_ROUTER_LLAMA4, .format = RF_EXPERTS_FP8_ROWS}},
    {"gemma4",
     ORDINARY,
     {SIZES(33, 128, 8, 128, 88), .router = RF_ROUTER_GEMMA4, .activation = RAFTER_GEGLU}},
    {"nvfp4", QUICK, {SIZES(3, 16, 4, 512, 128), .format = RF_EXPERTS_NVFP4}},
    {"nvfp4-many-tokens",
     ORDINARY,
     {SIZES(700, 8, 2, 256, 256), .format = RF_EXPERTS_NVFP4, .dtype = RAFTER_F16}},
    {"nvfp4-width-176", ORDINARY, {SIZES(20, 4, 2, 2816, 176), .format = RF_EXPERTS_NVFP4}},
    {"nvfp4-width-352", GPU_ONLY, {SIZES(90, 4, 2, 2816, 352), .format = RF_EXPERTS_NVFP4}},
    {"nvfp4-width-704", GPU_ONLY, {SIZES(300, 4, 2, 2816, 704), .format = RF_EXPERTS_NVFP4}},
    {"most-experts", ORDINARY, {SIZES(130, 1024, 32, 64, 16)}},
    {"one-expert", ORDINARY, {SIZES(260, 1, 1, 72, 40)}},
    {"skewed", ORDINARY, {SIZES(2000, 64, 4, 128, 64), .load = RF_LOAD_SKEWED}},
    {"same-experts", ORDINARY, {SIZES(1000, 64, 4, 128, 64), .load = RF_LOAD_SAME}},
    {"given-int32", QUICK, {SIZES(9, 3, 5, 64, 64), .given_ids = RAFTER_I32, .padded = true}},
    {"given-int64",
     QUICK,
     {SIZES(600, 5, 3, 64, 64), .given_ids = RAFTER_I64, .padded = true, .shared = 64,
      .shared_gate = true}},
    {"few-rows-a-group", GPU_ONLY, {SIZES(256, 128, 8, 4096, 384)}},
    /* Blocks draw many tiles each, of both heavy and light experts. */
    {"drawn-tiles", GPU_EVERY_PLAN, {SIZES(2500, 48, 4, 896, 1024), .load = RF_LOAD_SKEWED}},
    {"drawn-tiles-fp8",
     GPU_EVERY_PLAN,
     {SIZES(2500, 48, 4, 896, 1024), .load = RF_LOAD_SKEWED, .format = RF_EXPERTS_FP8_BLOCKS}},
    {"drawn-tiles-nvfp4",
     GPU_ONLY,
     {SIZES(2500, 48, 4, 896, 1024), .load = RF_LOAD_SKEWED, .format = RF_EXPERTS_NVFP4}},
    {"offsets-past-2^31", GPU_ONLY, {SIZES(40000, 8, 8, 7168, 128)}},
};

static int count_cases(void) { return RF_COUNT(cases) + RANDOM_CASES; }

static void describe_case(int index, rf_case *description) {
  *description = (rf_case){0};
  if (index >= RF_COUNT(cases)) {
    snprintf(description->name, sizeof description->name, "random-%d", index - RF_COUNT(cases));
    return;
  }
  snprintf(description->name, sizeof description->name, "%s", cases[index].name);
  description->quick = cases[index].size == QUICK;
  description->gpu_only = cases[index].size >= GPU_ONLY;
}

rf_moe_spec rf_moe_case_spec(int index, uint64_t seed) {
  return index < RF_COUNT(cases) ? cases[index].spec : rf_moe_random_spec(seed);
}

static rafter_status run_case(const rf_rig *rig, int index, rf_outcome *outcome) {
  const uint64_t seed = rf_random_bits(rig->seed, (uint64_t)index);
  const bool listed = index < RF_COUNT(cases);
  const rf_moe_spec spec = rf_moe_case_spec(index, seed);
  const size_class size = listed ? cases[index].size : ORDINARY;
  return rf_moe_check(rig, &spec, seed, size == ORDINARY || size == GPU_EVERY_PLAN, outcome);
}

const rf_suite rf_moe_suite = {count_cases, describe_case, run_case};
