/* The benchmark of attention's backward pass. */
#include "lab/workloads/attention_backward.h"

#include "core/tensor.h"
#include "lab/bench/attention_settings.h"
#include "lab/data/memory.h"
#include "model/machine.h"

static const rf_field fields[] = {
    RF_ATTENTION_FIELDS,
    {"dtype", "NAME", "bf16 (default) or fp16", false},
    {"deterministic", NULL, "give the same bits in every run", false},
    {0},
};

/* Five products for the forward pass's two, whatever a kernel recomputes. */
#define FLOPS_PER_FORWARD_FLOP 2.5

static rafter_status describe(const json_t *record, json_t *row, double *flops) {
  rf_attention_settings s;
  RF_TRY(rf_read_attention_settings(record, &s));
  if (s.dtype == RAFTER_F8_E4M3) return rf_refuse_field(record, "dtype", "bf16 or fp16");
  RF_TRY(rf_describe_attention(record, row, flops));
  *flops *= FLOPS_PER_FORWARD_FLOP;
  return RAFTER_OK;
}

typedef struct backward_case {
  const rafter_context *context;
  rf_backward_call call;
  rf_backward_problem problem;
  rf_backward_plan plans[RF_ATTENTION_MAX_KERNELS];
  rf_backward_expected *expected;
  rf_rotation rotation;
} backward_case;

static rafter_status launch(const void *state, int plan, int set, rafter_stream stream) {
  const backward_case *c = state;
  rf_backward_problem p = c->problem;
  rf_head_tensor *const tensors[] = {&p.forward.q,   &p.forward.k,   &p.forward.v,
                                     &p.forward.out, &p.forward.lse, &p.given_d_out,
                                     &p.dq,          &p.dk,          &p.dv};
  for (int i = 0; i < RF_COUNT(tensors); i++)
    tensors[i]->data = rf_in_set(&c->rotation, tensors[i]->data, set);
  return rf_backward_run(c->context, &p, &c->plans[plan], stream);
}

static rafter_status compare(const rf_rig *rig, const void *state, rf_comparison *comparison) {
  const backward_case *c = state;
  return rf_backward_compare(rig, c->expected, &c->call, comparison);
}

static rafter_status rotate(const rf_rig *rig, backward_case *c, rf_measurement *measurement) {
  rafter_attention_args *forward = &c->call.forward;
  rafter_attention_backward_args *args = &c->call.args;
  rafter_tensor *const tensors[] = {&forward->q,   &forward->k,   &forward->v,
                                    &forward->out, &forward->lse, &args->d_out,
                                    &args->dq,     &args->dk,     &args->dv};
  return rf_rotate_operands(rig, tensors, RF_COUNT(tensors), args->workspace_size, measurement,
                            &c->rotation);
}

/* Each tensor of the forward pass is read, and one of its size is read or written beside it. */
static rafter_status count_work(const rf_rig *rig, const backward_case *c,
                                rf_measurement *measurement) {
  RF_TRY(rf_count_attention_work(rig, &c->call.forward, measurement));
  measurement->flops *= FLOPS_PER_FORWARD_FLOP;
  measurement->bytes *= 2;
  if (rf_is_gpu(rig->device))
    measurement->roofline_us =
        rf_roofline_us(&rig->context->gpu, measurement->flops, measurement->bytes);
  return RAFTER_OK;
}

static rafter_status list_plans(const rf_gpu *gpu, backward_case *c, rf_measurement *measurement) {
  rf_backward_plan pick;
  RF_TRY(rf_backward_choose(gpu, &c->problem, &pick));
  rf_backward_plan_name(&pick, measurement->pick, sizeof measurement->pick);
  measurement->candidate_count = rf_backward_candidates(gpu, &c->problem, c->plans);
  for (int i = 0; i < measurement->candidate_count; i++) {
    rf_candidate *candidate = &measurement->candidates[i];
    rf_backward_plan_name(&c->plans[i], candidate->name, sizeof candidate->name);
    candidate->predicted_us = c->plans[i].kernel.predicted_us;
  }
  return RAFTER_OK;
}

static rafter_status measure(const rf_bench *bench, const json_t *record,
                             rf_measurement *measurement) {
  const rf_rig *rig = &bench->rig;
  rf_attention_settings s;
  RF_TRY(rf_read_attention_settings(record, &s));
  rf_backward_spec spec = {.deterministic = s.deterministic};
  RF_TRY(rf_attention_spec_of(rig, &s, &spec.forward));
  backward_case c = {.context = rig->context};
  RF_TRY(rf_backward_make(rig, &spec, rig->seed, &c.call));
  RF_TRY(count_work(rig, &c, measurement));
  RF_TRY(rotate(rig, &c, measurement));
  RF_TRY(rf_backward_read_args(rig->context, &c.call.args, true, &c.problem));
  RF_TRY(list_plans(&rig->context->gpu, &c, measurement));
  RF_TRY(rf_backward_expect(rig, &c.call, &c.expected));
  const rafter_attention_backward_args *args = &c.call.args;
  const rf_subject subject = {.call = {.launch = launch, .state = &c, .sets = c.rotation.sets},
                              .outputs = {args->dq, args->dk, args->dv, args->d_sinks},
                              .compare = compare};
  return rf_measure(bench, &subject, measurement);
}

const rf_benchmark rf_attention_backward_benchmark = {
    .op = RF_OP_ATTENTION_BACKWARD,
    .fields = fields,
    .presets = rf_attention_backward_presets,
    .columns = rf_attention_columns,
    .describe = describe,
    .shrink = rf_shrink_attention,
    .measure = measure,
};
