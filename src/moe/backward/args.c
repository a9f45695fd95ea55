/* Checks the arguments of moe_backward.h and turns them into problems. */
#include "core/kernels.h"
#include "moe/backward/problem.h"
#include "moe/layer_call.h"

/* What the routed and the shared experts' gradients are called in messages. */
typedef struct gradient_names {
  const char *all, *gate_up, *down, *gate_up_bias, *down_bias;
} gradient_names;

#define GRADIENT_NAMES(of) {of, of ".gate_up", of ".down", of ".gate_up_bias", of ".down_bias"}

static const gradient_names routed_names = GRADIENT_NAMES("d_experts");
static const gradient_names shared_names = GRADIENT_NAMES("d_shared");

/* A call, with today's versions of the structs that it points to. */
typedef struct backward_call {
  rafter_moe_backward_args args;
  rafter_expert_gradients experts, shared;
  rf_layer_call forward;
} backward_call;

static rf_expected_matrix output(uint32_t dtypes, int64_t rows, int64_t columns) {
  return (rf_expected_matrix){dtypes, rows, columns, .access = RF_WRITE, .optional = true};
}

/* Reads the gradient of something that the forward call need not have. */
static rafter_status read_if_meant(rf_reader *reader, const char *name,
                                   const rafter_tensor *gradient, bool has_original,
                                   rf_expected_matrix expected, rf_dense_matrix *matrix) {
  if (rf_present(gradient) && !has_original)
    return RF_INVALID("%s is given, but the forward call has nothing that it is the gradient of; "
                      "leave it out",
                      name);
  return rf_read_matrix(reader, name, gradient, expected, matrix);
}

static rafter_status read_weight(rf_reader *reader, const char *name, const rafter_tensor *gradient,
                                 const rafter_tensor *weight, rf_dense_matrix *matrix) {
  RF_TRY(rf_read_weight_gradient(name, gradient, weight, reader->need_data, matrix));
  if (matrix->dtype) rf_note_tensor(reader, name, gradient, RF_WRITE);
  return RAFTER_OK;
}

static rafter_status read_mlp(backward_call *call, bool shared, rf_moe_backward_problem *p) {
  const gradient_names *names = shared ? &shared_names : &routed_names;
  const rafter_expert_weights *weights = shared ? &call->forward.shared : &call->forward.experts;
  const rf_mlp *mlp = shared ? &p->forward.shared : &p->forward.experts;
  rf_mlp_gradients *read = shared ? &p->shared : &p->experts;
  rf_reader *reader = &call->forward.reader;
  if (rf_gemm_is_fp8(&mlp->gate_up) || rf_gemm_is_fp8(&mlp->down))
    return RF_UNSUPPORTED("forward has fp8 experts, which have no backward pass; use fp16, bf16, "
                          "nvfp4 or mxfp4");
  if (reader->device.type != RAFTER_DEVICE_CPU && !mlp->gate_up.preactivations.dtype)
    return RF_INVALID("forward has no %spreactivations; on a GPU, the forward call must keep them",
                      shared ? "shared_" : "");
  read->given_gate_up = weights->gate_up;
  read->given_down = weights->down;

  const rafter_expert_gradients *given = shared ? call->args.d_shared : call->args.d_experts;
  if (!given) return RAFTER_OK;
  rafter_expert_gradients *d = shared ? &call->shared : &call->experts;
  RF_TRY(rf_read_struct(names->all, given, RF_SIZE_THROUGH(rafter_expert_gradients, down_bias), d,
                        sizeof *d));
  RF_TRY(read_weight(reader, names->gate_up, &d->gate_up, &weights->gate_up, &read->gate_up));
  RF_TRY(read_weight(reader, names->down, &d->down, &weights->down, &read->down));
  const int64_t rows = shared ? RF_VECTOR : mlp->down.batch;
  RF_TRY(read_if_meant(reader, names->gate_up_bias, &d->gate_up_bias, mlp->gate_up.bias.dtype,
                       output(RF_FLOAT_DTYPES, rows, mlp->gate_up.n), &read->gate_up_bias));
  return read_if_meant(reader, names->down_bias, &d->down_bias, mlp->down.bias.dtype,
                       output(RF_FLOAT_DTYPES, rows, mlp->down.n), &read->down_bias);
}

static rafter_status read_d_out(rf_reader *reader, const rafter_tensor *d_out,
                                const rafter_tensor *x, rf_any_matrix *matrix) {
  RF_TRY(rf_check_tensor("d_out", d_out, RF_DTYPE(x->dtype), 2, 2));
  RF_TRY(rf_check_shape("d_out", d_out, 2, x->shape));
  RF_TRY(rf_check_device("d_out", d_out, reader->device));
  if (reader->need_data) RF_TRY(rf_check_data("d_out", d_out));
  rf_note_tensor(reader, "d_out", d_out, RF_READ);
  *matrix = (rf_any_matrix){d_out->data, d_out->dtype, 0, rf_stride(d_out, 2), rf_stride(d_out, 1)};
  return RAFTER_OK;
}

/* What both calls have: the gradients of the output, the tokens and the experts. */
static rafter_status read_experts(backward_call *call, rf_moe_backward_problem *p) {
  const rafter_moe_backward_args *args = &call->args;
  const rf_moe_problem *f = &p->forward;
  rf_reader *reader = &call->forward.reader;
  if (args->flags & ~(uint32_t)RAFTER_MOE_BACKWARD_IN_PLACE)
    return RF_INVALID("flags is 0x%x; its only bit is RAFTER_MOE_BACKWARD_IN_PLACE", args->flags);
  p->in_place = args->flags & RAFTER_MOE_BACKWARD_IN_PLACE;
  RF_TRY(read_d_out(reader, &args->d_out, &call->forward.args.x, &p->d_out));
  rf_expected_matrix like_x = output(RF_DTYPE(f->x.dtype), f->route.tokens, f->hidden);
  like_x.in_vectors = true;
  RF_TRY(rf_read_matrix(reader, "d_x", &args->d_x, like_x, &p->d_x));
  RF_TRY(read_mlp(call, false, p));
  if (f->has_shared)
    RF_TRY(read_mlp(call, true, p));
  else if (args->d_shared)
    return RF_INVALID("d_shared is given, but the forward call has no shared expert; make it NULL");
  const int64_t rows = call->forward.args.shared_gate.rank == 1 ? RF_VECTOR : 1;
  return read_if_meant(reader, "d_shared_gate", &args->d_shared_gate, f->shared_gate.outputs,
                       output(RF_DTYPE(f->x.dtype) | RF_DTYPE(RAFTER_F32), rows, f->hidden),
                       &p->d_shared_gate);
}

static rafter_status read_d_expert_scales(rf_reader *reader, const rafter_tensor *gradient,
                                          rf_moe_backward_problem *p) {
  const rf_route_problem *route = &p->forward.route;
  return read_if_meant(reader, "d_expert_scales", gradient, route->expert_scales.dtype,
                       output(RF_FLOAT_DTYPES, RF_VECTOR, route->experts), &p->d_expert_scales);
}

static rafter_status read_router(backward_call *call, rf_moe_backward_problem *p) {
  const rafter_moe_backward_args *args = &call->args;
  const rf_logits_problem *router = &p->forward.router;
  rf_route_problem *route = &p->forward.route;
  rf_reader *reader = &call->forward.reader;
  route->logits = router->logits;
  if (!route->ids.dtype || !route->weights.dtype || !route->logits.dtype)
    return RF_INVALID("forward has no %s; the forward call must keep its ids, weights and logits",
                      !route->ids.dtype       ? "ids"
                      : !route->weights.dtype ? "weights"
                                              : "logits");
  rf_expected_matrix input = {RF_DTYPE(RAFTER_F32), route->tokens, route->top_k, .optional = true};
  RF_TRY(rf_read_matrix(reader, "d_weights", &args->d_weights, input, &p->more_d_weights));
  input.columns = route->experts;
  RF_TRY(rf_read_matrix(reader, "d_logits", &args->d_logits, input, &p->more_d_logits));

  p->router_sees_x = !rf_present(&call->forward.args.router_input);
  rf_expected_matrix like_input = output(RF_DTYPE(router->x.dtype), route->tokens, router->k);
  like_input.in_vectors = true;
  RF_TRY(read_if_meant(reader, "d_router_input", &args->d_router_input, !p->router_sees_x,
                       like_input, &p->d_router_input));
  if (p->router_sees_x) p->d_router_input = p->d_x;
  const uint32_t dtypes = RF_DTYPE(router->x.dtype) | RF_DTYPE(RAFTER_F32);
  RF_TRY(rf_read_matrix(reader, "d_router", &args->d_router,
                        output(dtypes, route->experts, router->k), &p->d_router));
  RF_TRY(read_if_meant(reader, "d_router_bias", &args->d_router_bias, router->bias.dtype,
                       output(RF_FLOAT_DTYPES, RF_VECTOR, route->experts), &p->d_router_bias));
  return read_d_expert_scales(reader, &args->d_expert_scales, p);
}

static rafter_status finish_reading(const rafter_context *context, rf_reader *reader, int backend,
                                    void *workspace, size_t workspace_size,
                                    rf_backward_call *call) {
  RF_TRY(rf_select_backend(context, RF_OP_MOE_BACKWARD, backend, reader->device, &call->backend));
  call->list_steps =
      call->backend == RAFTER_BACKEND_CPU ? rf_moe_backward_reference : rf_moe_backward_steps;
  if (!reader->need_data) return RAFTER_OK;
  call->workspace = workspace;
  return rf_check_memory(reader, workspace, workspace_size, rf_pass_workspace_bytes(context, call));
}

rafter_status rf_route_backward_read_args(const rafter_context *context,
                                          const rafter_route_backward_args *given, bool need_data,
                                          rf_moe_backward_problem *p) {
  rafter_route_backward_args args;
  RF_TRY(rf_read_struct("args", given, RF_SIZE_THROUGH(rafter_route_backward_args, reserved), &args,
                        sizeof args));
  if (args.reserved) return RF_INVALID("reserved is %d; it must be 0", args.reserved);
  *p = (rf_moe_backward_problem){0};
  rf_route_problem *route = &p->forward.route;
  rf_route_call forward;
  rf_reader *reader = &forward.reader;
  RF_TRY(rf_read_route_call("forward", args.forward, need_data, &forward, route));
  const rf_expected_matrix input = {RF_FLOAT_DTYPES, route->tokens, route->top_k,
                                    .access = RF_READ};
  RF_TRY(rf_read_matrix(reader, "d_weights", &args.d_weights, input, &p->d_weights));
  RF_TRY(rf_read_matrix(reader, "d_logits", &args.d_logits,
                        output(RF_FLOAT_DTYPES, route->tokens, route->experts), &p->d_logits));
  RF_TRY(read_d_expert_scales(reader, &args.d_expert_scales, p));
  return finish_reading(context, reader, args.backend, args.workspace, args.workspace_size,
                        &p->call);
}

rafter_status rf_experts_backward_read_args(const rafter_context *context,
                                            const rafter_experts_backward_args *given,
                                            bool need_data, rf_moe_backward_problem *p) {
  rafter_experts_backward_args args;
  RF_TRY(rf_read_struct("args", given, RF_SIZE_THROUGH(rafter_experts_backward_args, backend),
                        &args, sizeof args));
  *p = (rf_moe_backward_problem){0};
  backward_call call = {.args = {.d_out = args.d_out,
                                 .d_x = args.d_x,
                                 .d_experts = args.d_experts,
                                 .d_shared = args.d_shared,
                                 .d_shared_gate = args.d_shared_gate,
                                 .flags = args.flags}};
  rf_reader *reader = &call.forward.reader;
  RF_TRY(rf_read_past_layer(NULL, args.forward, need_data, &call.forward, &p->forward));
  RF_TRY(read_experts(&call, p));
  const rf_route_problem *route = &p->forward.route;
  RF_TRY(rf_read_matrix(reader, "d_weights", &args.d_weights,
                        output(RF_FLOAT_DTYPES, route->tokens, route->top_k), &p->d_weights));
  return finish_reading(context, reader, args.backend, args.workspace, args.workspace_size,
                        &p->call);
}

rafter_status rf_moe_backward_read_args(const rafter_context *context,
                                        const rafter_moe_backward_args *given, bool need_data,
                                        rf_moe_backward_problem *p) {
  backward_call call;
  rafter_moe_backward_args *args = &call.args;
  RF_TRY(rf_read_struct("args", given, RF_SIZE_THROUGH(rafter_moe_backward_args, backend), args,
                        sizeof *args));
  *p = (rf_moe_backward_problem){0};
  RF_TRY(rf_read_past_layer(args->forward, NULL, need_data, &call.forward, &p->forward));
  RF_TRY(read_experts(&call, p));
  RF_TRY(read_router(&call, p));
  return finish_reading(context, &call.forward.reader, args->backend, args->workspace,
                        args->workspace_size, &p->call);
}
