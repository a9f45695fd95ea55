/* The benchmark of attention's forward pass. */
#include "core/tensor.h"
#include "lab/bench/attention_settings.h"

_Static_assert((int)RF_ATTENTION_MAX_PLANS <= (int)RF_MAX_CANDIDATES, "a sweep times every plan");

static const rf_field fields[] = {
    RF_ATTENTION_FIELDS,
    {"dtype", "NAME", "bf16 (default), fp16, or fp8 for all of q, k and v", false},
    {"kv_dtype", "NAME", "fp8 for an FP8 cache under 16-bit queries", false},
    {"lse", NULL, "write the log-sum-exp too", false},
    {"decodes", "SIZE", "give this many of the sequences one query: a mixed batch (0)", false},
    {"page_size", "SIZE", "keep the keys in shuffled pages of this size (0: no pages)", false},
    {"splits", "SIZE", "parts to split the keys in (0: the planner chooses)", false},
    {0},
};

typedef struct attention_case {
  const rafter_context *context;
  rafter_attention_args args;
  rf_attention_problem problem;
  rf_attention_plan plans[RF_ATTENTION_MAX_PLANS];
  rf_attention_expected *expected;
  rf_rotation rotation;
} attention_case;

static rafter_status launch(const void *state, int plan, int set, rafter_stream stream) {
  const attention_case *c = state;
  rf_attention_problem p = c->problem;
  rf_head_tensor *const tensors[] = {&p.q, &p.k, &p.v, &p.out, &p.lse};
  for (int i = 0; i < RF_COUNT(tensors); i++)
    tensors[i]->data = rf_in_set(&c->rotation, tensors[i]->data, set);
  p.page_table = rf_in_set(&c->rotation, p.page_table, set);
  return rf_attention_run(c->context, &p, &c->plans[plan], stream);
}

static rafter_status compare(const rf_rig *rig, const void *state, rf_comparison *comparison) {
  const attention_case *c = state;
  return rf_attention_compare(rig, c->expected, &c->args, comparison);
}

static rafter_status rotate(const rf_rig *rig, attention_case *c, rf_measurement *measurement) {
  rafter_attention_args *args = &c->args;
  rafter_tensor *const tensors[] = {&args->q,   &args->k,   &args->v,
                                    &args->out, &args->lse, &args->page_table};
  return rf_rotate_operands(rig, tensors, RF_COUNT(tensors), args->workspace_size, measurement,
                            &c->rotation);
}

static rafter_status list_plans(const rf_gpu *gpu, attention_case *c, rf_measurement *measurement) {
  rf_attention_plan pick;
  RF_TRY(rf_attention_choose(gpu, &c->problem, &pick));
  rf_attention_plan_name(&pick, measurement->pick, sizeof measurement->pick);
  measurement->candidate_count = rf_attention_candidates(gpu, &c->problem, c->plans);
  for (int i = 0; i < measurement->candidate_count; i++) {
    rf_candidate *candidate = &measurement->candidates[i];
    rf_attention_plan_name(&c->plans[i], candidate->name, sizeof candidate->name);
    candidate->predicted_us = c->plans[i].predicted_us;
  }
  return RAFTER_OK;
}

static rafter_status measure(const rf_bench *bench, const json_t *record,
                             rf_measurement *measurement) {
  const rf_rig *rig = &bench->rig;
  rf_attention_settings s;
  RF_TRY(rf_read_attention_settings(record, &s));
  attention_case c = {.context = rig->context};
  rf_attention_spec spec;
  RF_TRY(rf_attention_spec_of(rig, &s, &spec));
  RF_TRY(rf_attention_make(rig, &spec, rig->seed, &c.args));
  RF_TRY(rf_attention_add_workspace(rig, &c.args));
  RF_TRY(rf_count_attention_work(rig, &c.args, measurement));
  RF_TRY(rotate(rig, &c, measurement));
  RF_TRY(rf_attention_read_args(rig->context, &c.args, true, &c.problem));
  RF_TRY(list_plans(&rig->context->gpu, &c, measurement));
  RF_TRY(rf_attention_expect(rig, &c.args, &c.expected));
  const rf_subject subject = {.call = {.launch = launch, .state = &c, .sets = c.rotation.sets},
                              .outputs = {c.args.out, c.args.lse},
                              .compare = compare};
  return rf_measure(bench, &subject, measurement);
}

const rf_benchmark rf_attention_benchmark = {
    .op = RF_OP_ATTENTION,
    .fields = fields,
    .presets = rf_attention_presets,
    .columns = rf_attention_columns,
    .describe = rf_describe_attention,
    .shrink = rf_shrink_attention,
    .measure = measure,
};
