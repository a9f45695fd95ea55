/* The benchmark of the mixture-of-experts layer's backward pass, with every gradient. */
#include "lab/workloads/moe_backward.h"

#include "lab/bench/moe_settings.h"
#include "lab/data/memory.h"
#include "model/machine.h"

enum { CHECKED_TOKENS = 8, ROTATED_TENSORS = 8 };

/* Each product has a gradient for both of its operands. */
#define FLOPS_PER_FORWARD_FLOP 2

typedef struct backward_case {
  const rafter_context *context;
  rf_moe_training training;
  rf_moe_gradients_expected *expected;
  rf_rotation rotation;
} backward_case;

static rafter_status describe(const json_t *record, json_t *row, double *flops) {
  rf_moe_spec spec;
  RF_TRY(rf_moe_read_settings(record, &spec));
  if (spec.format == RF_EXPERTS_FP8_BLOCKS || spec.format == RF_EXPERTS_FP8_ROWS)
    return rf_refuse_field(record, "expert_format", "dense, nvfp4 or mxfp4");
  RF_TRY(rf_moe_describe_case(record, row, flops));
  *flops *= FLOPS_PER_FORWARD_FLOP;
  return RAFTER_OK;
}

static void list_large_tensors(rf_moe_training *t, rafter_tensor *tensors[ROTATED_TENSORS]) {
  rafter_tensor *const large[ROTATED_TENSORS] = {&t->layer.args.x,
                                                 &t->layer.args.preactivations,
                                                 &t->args.d_out,
                                                 &t->args.d_x,
                                                 &t->layer.experts.gate_up,
                                                 &t->layer.experts.down,
                                                 &t->d_experts.gate_up,
                                                 &t->d_experts.down};
  for (int i = 0; i < ROTATED_TENSORS; i++) tensors[i] = large[i];
}

static rafter_status launch(const void *state, int variant, int set, rafter_stream stream) {
  (void)variant;
  const backward_case *c = state;
  rf_moe_training t = c->training;
  rf_moe_training_relink(&t);
  rafter_tensor *tensors[ROTATED_TENSORS];
  list_large_tensors(&t, tensors);
  for (int i = 0; i < ROTATED_TENSORS; i++)
    tensors[i]->data = rf_in_set(&c->rotation, tensors[i]->data, set);
  return rafter_moe_backward(c->context, &t.args, stream);
}

static rafter_status compare(const rf_rig *rig, const void *state, rf_comparison *comparison) {
  const backward_case *c = state;
  RF_TRY(rf_moe_compare_tokens(rig, c->expected, &c->training, comparison));
  return rf_moe_check_gradients(rig, c->expected, &c->training, 0, comparison);
}

/* Quantised weights have no gradient, which leaves their products half the arithmetic. */
static void count_work(const rf_rig *rig, const rf_moe_spec *spec, const rf_moe_training *t,
                       rf_measurement *measurement) {
  const rf_moe_layer *layer = &t->layer;
  const bool trained = spec->format == RF_EXPERTS_DENSE;
  const double read = rf_likely_experts(spec->experts, spec->top_k, spec->tokens) / spec->experts;
  measurement->tokens = spec->tokens;
  measurement->flops = rf_moe_flops(spec) * (trained ? FLOPS_PER_FORWARD_FLOP : 1);
  measurement->bytes =
      rf_mlp_bytes(&layer->experts) * (read + trained) +
      rf_mlp_bytes(&layer->shared) * (1 + trained) + rf_tensor_bytes(&layer->args.preactivations) +
      2 * rf_tensor_bytes(&layer->args.router) + 3 * rf_tensor_bytes(&layer->args.x);
  if (rf_is_gpu(rig->device))
    measurement->roofline_us =
        rf_roofline_us(&rig->context->gpu, measurement->flops, measurement->bytes);
}

static rafter_status name_plan(const rf_rig *rig, rf_measurement *measurement) {
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(rig->context, RF_OP_MOE_BACKWARD, rig->backend, rig->device, &backend));
  const char *name = rafter_backend_name(backend);
  measurement->candidate_count = 1;
  snprintf(measurement->pick, sizeof measurement->pick, "%s", name);
  snprintf(measurement->candidates[0].name, sizeof measurement->candidates[0].name, "%s", name);
  return RAFTER_OK;
}

static rafter_status measure(const rf_bench *bench, const json_t *record,
                             rf_measurement *measurement) {
  const rf_rig *rig = &bench->rig;
  backward_case c = {.context = rig->context};
  rf_moe_training *t = &c.training;
  rf_moe_spec spec;
  bool wants_steps = false;
  RF_TRY(rf_read_flag(record, "steps", &wants_steps));
  RF_TRY(rf_moe_read_settings(record, &spec));
  RF_TRY(rf_moe_training_make(rig, &spec, rig->seed, t));
  count_work(rig, &spec, t, measurement);
  rafter_tensor *tensors[ROTATED_TENSORS];
  list_large_tensors(t, tensors);
  RF_TRY(rf_rotate_operands(rig, tensors, ROTATED_TENSORS, t->args.workspace_size, measurement,
                            &c.rotation));
  RF_TRY(name_plan(rig, measurement));
  if (wants_steps)
    RF_TRY(rafter_moe_backward_describe(rig->context, &t->args, measurement->remark,
                                        sizeof measurement->remark));
  RF_TRY(rf_moe_gradients_expect(rig, t, CHECKED_TOKENS, &c.expected));
  const rf_subject subject = {.call = {.launch = launch, .state = &c, .sets = c.rotation.sets},
                              .outputs = {t->args.d_x},
                              .compare = compare};
  return rf_measure(bench, &subject, measurement);
}

const rf_benchmark rf_moe_backward_benchmark = {
    .op = RF_OP_MOE_BACKWARD,
    .fields = rf_moe_fields,
    .presets = rf_moe_backward_presets,
    .columns = rf_moe_columns,
    .describe = describe,
    .shrink = rf_moe_shrink_case,
    .measure = measure,
};
