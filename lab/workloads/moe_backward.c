/* Makes a backward call: first its tensors' shapes, then their memory and values. */
#include "lab/workloads/moe_backward.h"

#include "core/tensor.h"
#include "lab/data/random.h"

static rafter_tensor outline_matrix(const rafter_tensor *x, int dtype, int64_t rows,
                                    int64_t columns) {
  return rafter_tensor_contiguous(NULL, dtype, x->device, 2, (int64_t[]){rows, columns});
}

static rafter_tensor unless_quantised(rafter_tensor weights) {
  return weights.quantization ? (rafter_tensor){0} : weights;
}

static rafter_expert_gradients outline_gradients(const rafter_expert_weights *mlp) {
  return (rafter_expert_gradients){RAFTER_ARGS(rafter_expert_gradients),
                                   .gate_up = unless_quantised(mlp->gate_up),
                                   .down = unless_quantised(mlp->down),
                                   .gate_up_bias = mlp->gate_up_bias, .down_bias = mlp->down_bias};
}

void rf_moe_training_relink(rf_moe_training *t) {
  rafter_moe_args *forward = &t->layer.args;
  forward->experts = &t->layer.experts;
  if (forward->routing) forward->routing = &t->layer.routing;
  if (forward->shared) forward->shared = &t->layer.shared;
  t->args.forward = forward;
  t->args.d_experts = &t->d_experts;
  t->args.d_shared = forward->shared ? &t->d_shared : NULL;
}

/* Adds what the forward call keeps, and the gradients, to a layer. They all get its tensors'
 * pointers, until they are placed. */
static void outline_training(const rf_moe_spec *spec, rf_moe_training *t) {
  rafter_moe_args *forward = &t->layer.args;
  const rafter_tensor *x = &forward->x;
  const int64_t tokens = spec->tokens;
  forward->preactivations =
      outline_matrix(x, x->dtype, tokens * spec->top_k, rf_size(&t->layer.experts.gate_up, 2));
  if (forward->shared)
    forward->shared_preactivations =
        outline_matrix(x, x->dtype, tokens, rf_size(&t->layer.shared.gate_up, 2));
  if (!spec->given_ids) forward->logits = outline_matrix(x, RAFTER_F32, tokens, spec->experts);
  t->args = (rafter_moe_backward_args){RAFTER_ARGS(rafter_moe_backward_args),
                                       .d_out = *x,
                                       .d_weights =
                                           spec->given_ids ? forward->weights : (rafter_tensor){0},
                                       .d_x = *x,
                                       .d_router_input = forward->router_input,
                                       .d_router = forward->router,
                                       .d_router_bias = forward->router_bias,
                                       .d_expert_scales = t->layer.routing.expert_scales,
                                       .d_shared_gate = forward->shared_gate,
                                       .backend = forward->backend};
  t->d_experts = outline_gradients(&t->layer.experts);
  t->d_shared = outline_gradients(&t->layer.shared);
  rf_moe_training_relink(t);
}

void rf_moe_training_outline(rafter_device device, const rf_moe_spec *spec, rf_moe_training *t) {
  rf_moe_outline(device, spec, &t->layer);
  outline_training(spec, t);
}

rafter_tensor *rf_moe_gradient_of(rf_moe_training *t, int gradient) {
  rafter_moe_backward_args *args = &t->args;
  rafter_expert_gradients *routed = &t->d_experts, *shared = &t->d_shared;
  rafter_tensor *const all[RF_MOE_GRADIENTS] = {
      &args->d_x,           &args->d_router_input,  &args->d_weights,     &args->d_router,
      &args->d_router_bias, &args->d_expert_scales, &args->d_shared_gate, &routed->gate_up,
      &routed->down,        &routed->gate_up_bias,  &routed->down_bias,   &shared->gate_up,
      &shared->down,        &shared->gate_up_bias,  &shared->down_bias};
  return all[gradient];
}

static rafter_status place(const rf_rig *rig, const char *name, rafter_tensor *tensor) {
  return rf_present(tensor) ? rf_arena_place(rig->memory, name, tensor) : RAFTER_OK;
}

rafter_status rf_moe_training_make(const rf_rig *rig, const rf_moe_spec *spec, uint64_t seed,
                                   rf_moe_training *t) {
  rafter_moe_args *forward = &t->layer.args;
  rafter_moe_backward_args *args = &t->args;
  RF_TRY(rf_moe_make(rig, spec, seed, &t->layer));
  outline_training(spec, t);
  RF_TRY(place(rig, "preactivations", &forward->preactivations));
  RF_TRY(place(rig, "shared_preactivations", &forward->shared_preactivations));
  RF_TRY(place(rig, "logits", &forward->logits));
  for (int i = 0; i < RF_MOE_GRADIENTS; i++)
    RF_TRY(place(rig, "a gradient", rf_moe_gradient_of(t, i)));
  RF_TRY(place(rig, "d_out", &args->d_out));
  RF_TRY(rf_fill_normal(&args->d_out, ~seed, 1));
  RF_TRY(rf_moe_backward_size_workspace(rig->context, args, &args->workspace_size));
  RF_TRY(rf_arena_take(rig->memory, "the workspace", args->workspace_size, &args->workspace));
  return rf_moe_call(rig->context, forward, NULL);
}

static rafter_experts_backward_args without_router(const rafter_moe_backward_args *args,
                                                   const rafter_experts_args *forward) {
  return (rafter_experts_backward_args){RAFTER_ARGS(rafter_experts_backward_args),
                                        .forward = forward,
                                        .d_out = args->d_out,
                                        .d_x = args->d_x,
                                        .d_weights = args->d_weights,
                                        .d_experts = args->d_experts,
                                        .d_shared = args->d_shared,
                                        .d_shared_gate = args->d_shared_gate,
                                        .workspace = args->workspace,
                                        .workspace_size = args->workspace_size,
                                        .flags = args->flags,
                                        .backend = args->backend};
}

rafter_status rf_moe_backward_size_workspace(const rafter_context *context,
                                             const rafter_moe_backward_args *args, size_t *size) {
  if (rf_present(&args->forward->router))
    return rafter_moe_backward_workspace_size(context, args, size);
  const rafter_experts_args forward = rf_experts_args_of(args->forward);
  const rafter_experts_backward_args experts = without_router(args, &forward);
  return rafter_experts_backward_workspace_size(context, &experts, size);
}

rafter_status rf_moe_backward_call(const rafter_context *context,
                                   const rafter_moe_backward_args *args, rafter_stream stream) {
  if (rf_present(&args->forward->router)) return rafter_moe_backward(context, args, stream);
  const rafter_experts_args forward = rf_experts_args_of(args->forward);
  const rafter_experts_backward_args experts = without_router(args, &forward);
  return rafter_experts_backward(context, &experts, stream);
}
