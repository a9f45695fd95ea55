/* The mixture-of-experts benchmark. The weights are too large to copy, so each set of operands has
 * other tokens, which go to other experts. */
#include <math.h>
#include <string.h>

#include "lab/bench/moe_settings.h"
#include "lab/data/memory.h"
#include "lab/data/sample.h"
#include "model/machine.h"

enum { CHECKED_TOKENS = 4, MOST_SETS = 64 };

/* The planner's pick, or that with another plan for one GEMM. */
typedef struct variant {
  int step; /* -1 for the pick. */
  rf_gemm_plan plan;
} variant;

typedef struct moe_case {
  const rf_rig *rig;
  rf_moe_spec spec;
  rf_moe_layer layer;
  int sets;
  rafter_tensor x, out, router_bias; /* With a first dimension for the sets. */
  variant variants[RF_MAX_CANDIDATES];
  rf_moe_expected *expected;
} moe_case;

static void *in_set(const rafter_tensor *sets, int set) {
  return sets->data ? rf_slice(sets, 0, set, 1).data : NULL;
}

static rafter_moe_args args_of_set(const moe_case *c, int set) {
  rafter_moe_args args = c->layer.args;
  args.x.data = in_set(&c->x, set);
  args.out.data = in_set(&c->out, set);
  if (c->router_bias.data) args.router_bias.data = in_set(&c->router_bias, set);
  return args;
}

static rafter_status plan_set(const moe_case *c, int set, rf_moe_problem *problem,
                              rf_moe_plan *plan) {
  const rafter_moe_args args = args_of_set(c, set);
  RF_TRY(rf_moe_read_args(c->rig->context, &args, true, problem));
  return rf_moe_choose(c->rig->context, problem, plan);
}

static rafter_status launch(const void *state, int index, int set, rafter_stream stream) {
  const moe_case *c = state;
  const variant *v = &c->variants[index];
  rf_moe_problem problem;
  rf_moe_plan plan;
  RF_TRY(plan_set(c, set, &problem, &plan));
  if (v->step >= 0) plan.steps[v->step].gemm_plan = v->plan;
  return rf_moe_run(c->rig->context, &problem, &plan, stream);
}

static rafter_status launch_first_steps(const void *state, int count, int set,
                                        rafter_stream stream) {
  const moe_case *c = state;
  rf_moe_problem problem;
  rf_moe_plan plan;
  RF_TRY(plan_set(c, set, &problem, &plan));
  plan.step_count = count;
  return rf_moe_run(c->rig->context, &problem, &plan, stream);
}

static rafter_status compare(const rf_rig *rig, const void *state, rf_comparison *comparison) {
  const moe_case *c = state;
  const rafter_moe_args args = args_of_set(c, 0);
  return rf_moe_compare(rig, c->expected, &args.out, comparison);
}

/* What a call reads and writes at the least, if it uses this many experts. */
static double call_bytes(const moe_case *c, double experts) {
  const rf_moe_layer *layer = &c->layer;
  return rf_mlp_bytes(&layer->experts) * experts / c->spec.experts + rf_mlp_bytes(&layer->shared) +
         rf_tensor_bytes(&layer->args.router) + 2 * rf_tensor_bytes(&layer->args.x);
}

static rafter_status make_sets(moe_case *c) {
  const rf_rig *rig = c->rig;
  const rf_moe_spec *s = &c->spec;
  const double experts =
      s->load == RF_LOAD_SAME ? s->top_k : rf_likely_experts(s->experts, s->top_k, s->tokens);
  c->sets = (int)rf_min(MOST_SETS, rf_sets_for(rig->device, call_bytes(c, experts),
                                               2 * rf_tensor_bytes(&c->layer.args.x)));
  const int64_t shape[] = {c->sets, s->tokens, s->hidden};
  RF_TRY(rf_arena_tensor(rig->memory, "x", s->dtype, 3, shape, &c->x));
  RF_TRY(rf_arena_tensor(rig->memory, "out", s->dtype, 3, shape, &c->out));
  RF_TRY(rf_fill_normal(&c->x, rig->seed, 1));
  if (s->load == RF_LOAD_UNIFORM) return RAFTER_OK;
  RF_TRY(rf_arena_tensor(rig->memory, "router_bias", RAFTER_F32, 2,
                         (int64_t[]){c->sets, s->experts}, &c->router_bias));
  return rf_moe_fill_load(rig, s, &c->router_bias);
}

static rafter_status count_experts_used(const moe_case *c, int set, int *count) {
  const rafter_moe_args args = args_of_set(c, set);
  rafter_tensor ids;
  RF_TRY(rafter_moe(c->rig->context, &args, NULL));
  RF_TRY(rf_arena_copy(c->rig->host, "ids", &args.ids, &ids));
  bool used[RAFTER_MAX_EXPERTS] = {0};
  for (int64_t i = 0, slots = rf_element_count(&ids); i < slots; i++) {
    bool *expert = &used[((const uint32_t *)ids.data)[i] % RAFTER_MAX_EXPERTS];
    *count += !*expert;
    *expert = true;
  }
  return RAFTER_OK;
}

static rafter_status count_work(const moe_case *c, rf_measurement *measurement) {
  int used = 0;
  for (int set = 0; set < c->sets; set++) RF_TRY(count_experts_used(c, set, &used));
  measurement->tokens = c->spec.tokens;
  measurement->flops = rf_moe_flops(&c->spec);
  measurement->bytes = call_bytes(c, (double)used / c->sets);
  measurement->memory_bytes = (size_t)call_bytes(c, c->spec.experts) + c->layer.args.workspace_size;
  /* The tensor cores multiply FP8 at twice the rate. */
  const double rate = c->layer.experts.down.dtype == RAFTER_F8_E4M3 ? 2 : 1;
  if (rf_is_gpu(c->rig->device))
    measurement->roofline_us =
        rf_roofline_us(&c->rig->context->gpu, measurement->flops / rate, measurement->bytes);
  return RAFTER_OK;
}

/* The routed GEMMs' plans, as in "sm90-m16n128-k2+m16n64-k1". */
static void name_plan(rf_moe_plan *plan, rf_candidate *candidate) {
  char first[48], second[48];
  rf_gemm_plan_name(&rf_moe_find_step(plan, "gate_up")->gemm_plan, first, sizeof first);
  rf_gemm_plan_name(&rf_moe_find_step(plan, "down")->gemm_plan, second, sizeof second);
  snprintf(candidate->name, sizeof candidate->name, "%s+%s", first, strchr(second, '-') + 1);
  candidate->predicted_us = 0;
  for (int i = 0; i < plan->step_count; i++)
    candidate->predicted_us +=
        plan->steps[i].kind == RF_STEP_GEMM ? plan->steps[i].gemm_plan.predicted_us : RF_LAUNCH_US;
}

static void add_variants(moe_case *c, rf_moe_plan plan, const char *step_name,
                         rf_measurement *measurement) {
  rf_moe_step *step = rf_moe_find_step(&plan, step_name);
  rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
  const int count = rf_gemm_candidates(&c->rig->context->gpu, &step->gemm, plans);
  for (int i = 0; i < count && measurement->candidate_count < RF_MAX_CANDIDATES; i++) {
    rf_candidate *candidate = &measurement->candidates[measurement->candidate_count];
    step->gemm_plan = plans[i];
    name_plan(&plan, candidate);
    if (strcmp(candidate->name, measurement->pick) != 0)
      c->variants[measurement->candidate_count++] = (variant){(int)(step - plan.steps), plans[i]};
  }
}

static void list_variants(moe_case *c, rf_moe_plan *pick, rf_measurement *measurement) {
  rf_candidate *first = &measurement->candidates[0];
  c->variants[0].step = -1;
  measurement->candidate_count = 1;
  if (pick->step_count)
    name_plan(pick, first);
  else
    snprintf(first->name, sizeof first->name, "cpu");
  snprintf(measurement->pick, sizeof measurement->pick, "%s", first->name);
  if (pick->step_count == 0) return;
  add_variants(c, *pick, "gate_up", measurement);
  add_variants(c, *pick, "down", measurement);
}

/* Steps overlap their neighbours, so a step's time is what it adds to those before it. */
static rafter_status time_steps(const rf_bench *bench, const moe_case *c, const rf_moe_plan *plan,
                                rf_measurement *measurement) {
  rf_replay replays[RF_MOE_MAX_STEPS] = {0};
  rf_replay *turns[RF_MOE_MAX_STEPS];
  rafter_status status = RAFTER_OK;
  for (int i = 0; i < plan->step_count && status == RAFTER_OK; i++) {
    const rf_call call = {launch_first_steps, c, i + 1, c->sets, measurement->roofline_us};
    turns[i] = &replays[i];
    status = rf_replay_record(c->rig->device, call, turns[i]);
  }
  if (status == RAFTER_OK)
    status = rf_take_turns(turns, plan->step_count, bench->budget_ms / 4, NULL, NULL);
  char *text = measurement->remark;
  const size_t capacity = sizeof measurement->remark;
  snprintf(text, capacity, "%d launches; µs added by", rf_moe_launches(plan));
  for (int i = 0; i < plan->step_count; i++) {
    snprintf(text + strlen(text), capacity - strlen(text), "%s %s %.1f", i ? "," : "",
             plan->steps[i].name,
             replays[i].timing.median_us - (i ? replays[i - 1].timing.median_us : 0));
  }
  for (int i = 0; i < plan->step_count; i++) rf_replay_destroy(&replays[i]);
  return status;
}

static rafter_status measure(const rf_bench *bench, const json_t *record,
                             rf_measurement *measurement) {
  const rf_rig *rig = &bench->rig;
  moe_case c = {.rig = rig};
  bool wants_steps = false;
  RF_TRY(rf_read_flag(record, "steps", &wants_steps));
  RF_TRY(rf_moe_read_settings(record, &c.spec));
  RF_TRY(rf_moe_make(rig, &c.spec, rig->seed, &c.layer));
  RF_TRY(make_sets(&c));
  RF_TRY(count_work(&c, measurement));
  rf_moe_problem problem;
  rf_moe_plan pick;
  RF_TRY(plan_set(&c, 0, &problem, &pick));
  list_variants(&c, &pick, measurement);
  const rafter_moe_args first = args_of_set(&c, 0);
  RF_TRY(rf_moe_expect(rig, &first, CHECKED_TOKENS, &c.expected));
  const rf_subject subject = {.call = {.launch = launch, .state = &c, .sets = c.sets},
                              .outputs = {first.out},
                              .compare = compare};
  RF_TRY(rf_measure(bench, &subject, measurement));
  return wants_steps && pick.step_count ? time_steps(bench, &c, &pick, measurement) : RAFTER_OK;
}

const rf_benchmark rf_moe_benchmark = {
    .op = RF_OP_MOE,
    .fields = rf_moe_fields,
    .presets = rf_moe_presets,
    .columns = rf_moe_columns,
    .describe = rf_moe_describe_case,
    .shrink = rf_moe_shrink_case,
    .measure = measure,
};
