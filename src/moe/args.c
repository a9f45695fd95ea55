/* Checks the arguments of moe.h and turns them into problems. */
#include <inttypes.h>
#include <math.h>

#include "core/kernels.h"
#include "moe/layer_call.h"
#include "moe/plan.h"

/* What the routed and the shared experts' tensors are called in messages. */
typedef struct mlp_names {
  const char *weights, *gate_up, *down, *gate_up_bias, *down_bias, *activation, *interleaved;
} mlp_names;

#define MLP_NAMES(of)                                                                              \
  {of,                                                                                             \
   of ".gate_up",                                                                                  \
   of ".down",                                                                                     \
   of ".gate_up_bias",                                                                             \
   of ".down_bias",                                                                                \
   of ".activation",                                                                               \
   of ".interleaved"}

static const mlp_names routed_names = MLP_NAMES("experts"), shared_names = MLP_NAMES("shared");

static const rf_activation activations[] = {
    [RAFTER_SWIGLU] = RF_ACTIVATION_SWIGLU,
    [RAFTER_GEGLU] = RF_ACTIVATION_GEGLU,
    [RAFTER_CLAMPED_SWIGLU] = RF_ACTIVATION_CLAMPED_SWIGLU,
    [RAFTER_RELU2] = RF_ACTIVATION_RELU2,
};

static rafter_status check_expert_count(const char *name, const rafter_tensor *tensor,
                                        int64_t experts) {
  if (experts >= 1 && experts <= RAFTER_MAX_EXPERTS) return RAFTER_OK;
  return RF_FAIL(experts ? RAFTER_UNSUPPORTED_ARGUMENT : RAFTER_INVALID_ARGUMENT,
                 "%s has shape %s; the number of experts must be from 1 to %d", name,
                 rf_shape_text(tensor).text, RAFTER_MAX_EXPERTS);
}

static rafter_status check_top_k(const char *name, int64_t top_k, int64_t tokens) {
  if (top_k < 1 || top_k > RAFTER_MAX_TOP_K)
    return RF_FAIL(top_k < 1 ? RAFTER_INVALID_ARGUMENT : RAFTER_UNSUPPORTED_ARGUMENT,
                   "%s is %" PRId64 "; it must be from 1 to %d", name, top_k, RAFTER_MAX_TOP_K);
  if (tokens <= INT32_MAX / top_k) return RAFTER_OK;
  return RF_UNSUPPORTED("%s is %" PRId64 " for %" PRId64
                        " tokens; their product must be below 2^31, so split the call",
                        name, top_k, tokens);
}

static rafter_status read_groups(const rafter_routing *routing, rf_route_problem *route) {
  const int groups = routing->groups, top_groups = routing->top_groups;
  int choices = route->experts;
  if (groups || top_groups) {
    RF_TRY(rf_check_range("groups", groups, 1, RAFTER_MAX_EXPERT_GROUPS));
    RF_TRY(rf_check_range("top_groups", top_groups, 1, groups));
    const int size = route->experts / (int)rf_max(groups, 1);
    if (size * groups != route->experts || (size < 2 && top_groups < groups))
      return RF_INVALID("groups is %d; it must divide the %d experts into runs of at least 2",
                        groups, route->experts);
    choices = size * top_groups;
  }
  if (route->top_k > choices)
    return RF_INVALID("top_k is %d; it must be at most the %d experts that a token chooses from",
                      route->top_k, choices);
  if (top_groups == groups) return RAFTER_OK;
  route->groups = groups;
  route->top_groups = top_groups;
  return RAFTER_OK;
}

/* For a problem whose tokens and experts are set. */
static rafter_status read_routing(rf_reader *reader, const rafter_routing *given,
                                  rafter_routing *routing, rf_route_problem *route) {
  RF_TRY(rf_read_struct("routing", given, RF_SIZE_THROUGH(rafter_routing, routed_scale), routing,
                        sizeof *routing));
  RF_TRY(check_top_k("top_k", routing->top_k, route->tokens));
  RF_TRY(rf_check_range("score", routing->score, RAFTER_SCORE_SOFTMAX, RAFTER_SCORE_SIGMOID));
  RF_TRY(rf_check_range("renormalize", routing->renormalize, 0, 1));
  if (!isfinite(routing->routed_scale))
    return RF_INVALID("routed_scale is %g; it must be finite", (double)routing->routed_scale);
  route->top_k = routing->top_k;
  route->score = routing->score;
  route->renormalize = routing->renormalize;
  route->routed_scale = routing->routed_scale == 0 ? 1 : routing->routed_scale;
  RF_TRY(read_groups(routing, route));
  const rf_expected_matrix vector = {RF_FLOAT_DTYPES, RF_VECTOR, route->experts, .optional = true};
  RF_TRY(rf_read_matrix(reader, "selection_bias", &routing->selection_bias, vector,
                        &route->selection_bias));
  return rf_read_matrix(reader, "expert_scales", &routing->expert_scales, vector,
                        &route->expert_scales);
}

/* `expected` gives the access, and the dtypes of the weights. */
static rafter_status read_choices(rf_reader *reader, const rafter_tensor *ids,
                                  const rafter_tensor *weights, rf_expected_matrix expected,
                                  rf_route_problem *route) {
  expected.rows = route->tokens;
  expected.columns = route->top_k;
  RF_TRY(rf_read_matrix(reader, "weights", weights, expected, &route->weights));
  expected.dtypes = RF_ID_DTYPES;
  return rf_read_matrix(reader, "ids", ids, expected, &route->ids);
}

rafter_status rf_read_route_call(const char *name, const rafter_route_args *given, bool need_data,
                                 rf_route_call *call, rf_route_problem *problem) {
  rafter_route_args *args = &call->args;
  RF_TRY(rf_read_struct(name, given, RF_SIZE_THROUGH(rafter_route_args, reserved), args,
                        sizeof *args));
  if (args->reserved) return RF_INVALID("reserved is %d; it must be 0", args->reserved);
  const rafter_tensor *logits = &args->logits;
  RF_TRY(rf_check_tensor("logits", logits, RF_FLOAT_DTYPES, 2, 2));
  RF_TRY(check_expert_count("logits", logits, logits->shape[1]));
  *problem = (rf_route_problem){.tokens = logits->shape[0], .experts = (int)logits->shape[1]};

  call->reader = (rf_reader){.device = logits->device, .need_data = need_data};
  const rf_expected_matrix input = {RF_FLOAT_DTYPES, problem->tokens, problem->experts,
                                    .access = RF_READ};
  RF_TRY(rf_read_matrix(&call->reader, "logits", logits, input, &problem->logits));
  RF_TRY(read_routing(&call->reader, args->routing, &call->routing, problem));
  const rf_expected_matrix ids = {RF_ID_DTYPES, problem->tokens, problem->top_k,
                                  .access = RF_WRITE};
  return rf_read_matrix(&call->reader, "ids", &args->ids, ids, &problem->ids);
}

rafter_status rf_route_read_args(const rafter_context *context, const rafter_route_args *args,
                                 rf_route_problem *problem, rafter_backend *backend) {
  rf_route_call call;
  RF_TRY(rf_read_route_call("args", args, true, &call, problem));
  const rf_expected_matrix weights = {RF_FLOAT_DTYPES, problem->tokens, problem->top_k,
                                      .access = RF_WRITE};
  RF_TRY(rf_read_matrix(&call.reader, "weights", &call.args.weights, weights, &problem->weights));
  RF_TRY(rf_check_overlaps(&call.reader));
  return rf_select_backend(context, RF_OP_MOE, call.args.backend, call.reader.device, backend);
}

/* Kernels move rows of activations 16 bytes at a time, also once they are in FP8. */
static rafter_status check_width(const rf_reader *reader, const char *name,
                                 const rafter_tensor *weights) {
  const int multiple = reader->device.type == RAFTER_DEVICE_CPU ? 1
                       : weights->dtype == RAFTER_F8_E4M3       ? 16
                                                                : 8;
  const int64_t width = rf_size(weights, 1);
  if (width == 0)
    return RF_INVALID("%s has shape %s; its last size must be at least 1", name,
                      rf_shape_text(weights).text);
  if (width % multiple == 0 && width <= INT32_MAX / 2) return RAFTER_OK;
  return RF_UNSUPPORTED("%s has shape %s; its last size must be a multiple of %d below 2^30", name,
                        rf_shape_text(weights).text, multiple);
}

static rafter_status read_weights(rf_layer_call *call, const char *name,
                                  const rafter_tensor *weights, int rank, rf_gemm_problem *gemm) {
  const uint32_t dtypes =
      RF_DTYPE(call->args.x.dtype) | RF_DTYPE(RAFTER_F8_E4M3) | RF_DTYPE(RAFTER_F4_E2M1);
  RF_TRY(rf_check_tensor(name, weights, dtypes, rank, rank));
  RF_TRY(rf_check_device(name, weights, call->reader.device));
  /* The GEMM would blame unaligned rows, and padding those does not cure a wrong width. */
  if (weights->dtype == RAFTER_F8_E4M3) RF_TRY(check_width(&call->reader, name, weights));
  RF_TRY(rf_gemm_read_weights(name, weights, call->reader.need_data, gemm));
  rf_note_tensor(&call->reader, name, weights, RF_READ);
  gemm->batch = rf_size(weights, 3);
  gemm->n = rf_size(weights, 2);
  gemm->k = rf_size(weights, 1);
  if (call->reader.device.type == RAFTER_DEVICE_CUDA && gemm->b_blocks.block_rows == 1)
    return RF_UNSUPPORTED("%s has block scales of 1 x 128; on a GPU, fp8 weights take blocks of "
                          "128 x 128, or a global scale alone",
                          name);
  return check_width(&call->reader, name, weights);
}

static rafter_status read_bias(rf_reader *reader, const char *name, const rafter_tensor *bias,
                               int rank, rf_gemm_problem *gemm) {
  const rf_expected_matrix expected = {RF_FLOAT_DTYPES, rank == 3 ? gemm->batch : RF_VECTOR,
                                       gemm->n, .optional = true};
  RF_TRY(rf_read_matrix(reader, name, bias, expected, &gemm->bias));
  gemm->bias.batch_stride = gemm->bias.row_stride;
  gemm->bias.row_stride = 0;
  return RAFTER_OK;
}

static rafter_status check_mlp_shapes(const mlp_names *names, const rafter_expert_weights *weights,
                                      const rf_mlp *mlp, int64_t hidden) {
  const int rank = weights->down.rank;
  const bool gated = rf_gemm_is_gated(&mlp->gate_up);
  const int64_t down[] = {mlp->gate_up.batch, hidden, mlp->down.k};
  RF_TRY(rf_check_shape(names->down, &weights->down, rank, down + 3 - rank));
  const int64_t gate_up[] = {mlp->gate_up.batch, (gated ? 2 : 1) * mlp->down.k, hidden};
  if (rf_check_shape(names->gate_up, &weights->gate_up, rank, gate_up + 3 - rank) != RAFTER_OK)
    return RF_INVALID("%s, for %s of shape %s and an activation %s a gate", rafter_last_error(),
                      names->down, rf_shape_text(&weights->down).text, gated ? "with" : "without");
  if (gated || !weights->interleaved) return RAFTER_OK;
  return RF_INVALID("%s is 1, but the activation has no gate; it must be 0", names->interleaved);
}

static rafter_status read_mlp(rf_layer_call *call, bool shared, rf_mlp *mlp) {
  const mlp_names *names = shared ? &shared_names : &routed_names;
  rafter_expert_weights *weights = shared ? &call->shared : &call->experts;
  const int rank = shared ? 2 : 3;
  RF_TRY(rf_read_struct(names->weights, shared ? call->args.shared : call->args.experts,
                        RF_SIZE_THROUGH(rafter_expert_weights, interleaved), weights,
                        sizeof *weights));
  RF_TRY(rf_check_range(names->activation, weights->activation, 0, RF_COUNT(activations) - 1));
  RF_TRY(rf_check_range(names->interleaved, weights->interleaved, 0, 1));
  mlp->gate_up.activation = activations[weights->activation];
  mlp->gate_up.interleaved = weights->interleaved;
  RF_TRY(read_weights(call, names->gate_up, &weights->gate_up, rank, &mlp->gate_up));
  RF_TRY(check_expert_count(names->gate_up, &weights->gate_up, mlp->gate_up.batch));
  RF_TRY(read_weights(call, names->down, &weights->down, rank, &mlp->down));
  RF_TRY(check_mlp_shapes(names, weights, mlp, call->args.x.shape[1]));
  RF_TRY(
      read_bias(&call->reader, names->gate_up_bias, &weights->gate_up_bias, rank, &mlp->gate_up));
  return read_bias(&call->reader, names->down_bias, &weights->down_bias, rank, &mlp->down);
}

/* For a problem whose input and sizes are set. */
static rafter_status read_logit_weights(rf_reader *reader, const char *name,
                                        const rafter_tensor *weights, int64_t rows,
                                        rf_logits_problem *logits) {
  const rf_expected_matrix expected = {RF_DTYPE(logits->x.dtype) | RF_DTYPE(RAFTER_F32), rows,
                                       logits->k, .in_vectors = true};
  RF_TRY(rf_read_matrix(reader, name, weights, expected, &logits->weights));
  return check_width(reader, name, weights);
}

static rafter_status read_shared(rf_layer_call *call, rf_moe_problem *problem) {
  const rafter_tensor *gate = &call->args.shared_gate;
  problem->has_shared = call->args.shared != NULL;
  if (problem->has_shared) RF_TRY(read_mlp(call, true, &problem->shared));
  if (!rf_present(gate)) return RAFTER_OK;
  if (!problem->has_shared)
    return RF_INVALID("shared_gate is given, but shared is NULL; give both or leave the gate out");
  problem->shared_gate = (rf_logits_problem){
      .tokens = problem->route.tokens, .k = problem->hidden, .outputs = 1, .x = problem->x};
  return read_logit_weights(&call->reader, "shared_gate", gate, gate->rank == 1 ? RF_VECTOR : 1,
                            &problem->shared_gate);
}

/* What both calls have: the tokens, the experts and the output. */
static rafter_status read_experts(rf_layer_call *call, bool need_data, rf_moe_problem *problem) {
  const rafter_moe_args *args = &call->args;
  if (args->flags & ~(uint32_t)RAFTER_MOE_WEIGHT_ON_INPUT)
    return RF_INVALID("flags is 0x%x; its only bit is RAFTER_MOE_WEIGHT_ON_INPUT", args->flags);
  RF_TRY(rf_check_tensor("x", &args->x, RF_HALF_DTYPES, 2, 2));
  *problem = (rf_moe_problem){.hidden = args->x.shape[1],
                              .route = {.tokens = args->x.shape[0]},
                              .weight_on_input = args->flags & RAFTER_MOE_WEIGHT_ON_INPUT,
                              .workspace = need_data ? args->workspace : NULL};
  call->reader.device = args->x.device;
  call->reader.need_data = need_data;
  call->reader.count = 0; /* The list itself is too long to clear on every call. */
  RF_TRY(read_mlp(call, false, &problem->experts));
  problem->route.experts =
      call->total_experts ? call->total_experts : (int)problem->experts.down.batch;
  rf_expected_matrix like_x = {RF_DTYPE(args->x.dtype), problem->route.tokens, problem->hidden,
                               .in_vectors = true};
  RF_TRY(rf_read_matrix(&call->reader, "x", &args->x, like_x, &problem->x));
  like_x.access = RF_WRITE;
  if (!call->is_past)
    RF_TRY(rf_read_matrix(&call->reader, "out", &args->out, like_x, &problem->out));
  return read_shared(call, problem);
}

static rafter_status read_router(rf_layer_call *call, rf_moe_problem *problem) {
  const rafter_moe_args *args = &call->args;
  rf_logits_problem *router = &problem->router;
  *router = (rf_logits_problem){.tokens = problem->route.tokens,
                                .k = problem->hidden,
                                .outputs = problem->route.experts,
                                .x = problem->x};
  if (rf_present(&args->router_input)) {
    router->k = args->router_input.shape[1];
    const rf_expected_matrix input = {RF_DTYPE(args->x.dtype), router->tokens, router->k,
                                      .in_vectors = true};
    RF_TRY(rf_read_matrix(&call->reader, "router_input", &args->router_input, input, &router->x));
  }
  RF_TRY(read_logit_weights(&call->reader, "router", &args->router, router->outputs, router));
  const rf_expected_matrix logits = {RF_DTYPE(RAFTER_F32), router->tokens, router->outputs,
                                     .access = RF_WRITE, .optional = true};
  RF_TRY(rf_read_matrix(&call->reader, "logits", &args->logits, logits, &router->logits));
  const rf_expected_matrix bias = {RF_FLOAT_DTYPES, RF_VECTOR, router->outputs, .optional = true};
  return rf_read_matrix(&call->reader, "router_bias", &args->router_bias, bias, &router->bias);
}

static rafter_status read_preactivations(rf_layer_call *call, const char *name,
                                         const rafter_tensor *kept, int64_t rows, rf_mlp *mlp) {
  if (!rf_present(kept)) return RAFTER_OK;
  if (call->total_experts)
    return RF_UNSUPPORTED("%s is given, but expert parallelism has no backward pass", name);
  if (mlp->gate_up.n == 0) return RF_INVALID("%s is given, but shared is NULL", name);
  if (rf_gemm_is_fp8(&mlp->gate_up) || rf_gemm_is_fp8(&mlp->down))
    return RF_UNSUPPORTED("%s is given, but fp8 experts have no backward pass", name);
  const rf_expected_matrix expected = {RF_DTYPE(call->args.x.dtype), rows, mlp->gate_up.n,
                                       .access = RF_WRITE, .in_vectors = true};
  return rf_read_matrix(&call->reader, name, kept, expected, &mlp->gate_up.preactivations);
}

static rafter_status finish_reading(const rafter_context *context, rf_layer_call *call,
                                    rf_moe_problem *problem) {
  const rafter_moe_args *args = &call->args;
  rf_reader *reader = &call->reader;
  const int64_t tokens = problem->route.tokens;
  RF_TRY(read_preactivations(call, "preactivations", &args->preactivations,
                             tokens * problem->route.top_k, &problem->experts));
  RF_TRY(read_preactivations(call, "shared_preactivations", &args->shared_preactivations, tokens,
                             &problem->shared));
  if (call->is_past) return RAFTER_OK;
  RF_TRY(rf_select_backend(context, RF_OP_MOE, args->backend, reader->device, &problem->backend));
  for (int i = 0; i < reader->count && problem->backend == RAFTER_BACKEND_SM80; i++)
    if (reader->tensors[i].tensor->dtype == RAFTER_F8_E4M3)
      return RF_UNSUPPORTED("%s is fp8, which needs backend sm90 or sm100; backend sm80 "
                            "takes fp16, bf16, nvfp4 and mxfp4",
                            reader->tensors[i].name);
  if (!reader->need_data) return RAFTER_OK;
  const size_t needed = call->total_experts ? args->workspace_size
                        : call->steps       ? rf_moe_list_steps(&context->gpu, problem, call->steps)
                                            : rf_moe_workspace_bytes(&context->gpu, problem);
  return rf_check_memory(reader, args->workspace, args->workspace_size, needed);
}

static rafter_status read_experts_call(const rafter_context *context,
                                       const rafter_experts_args *args, rf_layer_call *call,
                                       bool need_data, rf_moe_problem *problem) {
  rafter_experts_args given;
  RF_TRY(rf_read_struct(call->is_past ? "forward" : "args", args,
                        RF_SIZE_THROUGH(rafter_experts_args, backend), &given, sizeof given));
  call->args = (rafter_moe_args){.x = given.x,
                                 .experts = given.experts,
                                 .shared = given.shared,
                                 .shared_gate = given.shared_gate,
                                 .out = given.out,
                                 .ids = given.ids,
                                 .weights = given.weights,
                                 .workspace = given.workspace,
                                 .workspace_size = given.workspace_size,
                                 .flags = given.flags,
                                 .backend = given.backend,
                                 .preactivations = given.preactivations,
                                 .shared_preactivations = given.shared_preactivations};
  RF_TRY(read_experts(call, need_data, problem));
  RF_TRY(rf_check_tensor("ids", &given.ids, RF_ID_DTYPES, 2, 2));
  RF_TRY(check_top_k("the last size of ids", given.ids.shape[1], problem->route.tokens));
  problem->route.top_k = (int)given.ids.shape[1];
  const rf_expected_matrix inputs = {.dtypes = RF_FLOAT_DTYPES, .access = RF_READ};
  RF_TRY(
      read_choices(&call->reader, &call->args.ids, &call->args.weights, inputs, &problem->route));
  return finish_reading(context, call, problem);
}

static rafter_status read_moe_call(const rafter_context *context, const rafter_moe_args *args,
                                   rf_layer_call *call, bool need_data, rf_moe_problem *problem) {
  RF_TRY(rf_read_struct(call->is_past ? "forward" : "args", args,
                        RF_SIZE_THROUGH(rafter_moe_args, backend), &call->args, sizeof call->args));
  RF_TRY(read_experts(call, need_data, problem));
  RF_TRY(read_router(call, problem));
  RF_TRY(read_routing(&call->reader, call->args.routing, &call->routing, &problem->route));
  const rf_expected_matrix outputs = {
      .dtypes = RF_DTYPE(RAFTER_F32), .access = RF_WRITE, .optional = true};
  RF_TRY(
      read_choices(&call->reader, &call->args.ids, &call->args.weights, outputs, &problem->route));
  return finish_reading(context, call, problem);
}

static rafter_status read_either_call(const rafter_context *context, const rafter_moe_args *moe,
                                      const rafter_experts_args *experts, rf_layer_call *call,
                                      bool need_data, rf_moe_problem *problem) {
  return moe ? read_moe_call(context, moe, call, need_data, problem)
             : read_experts_call(context, experts, call, need_data, problem);
}

rafter_status rf_moe_read_rank(const rafter_context *context, const rafter_moe_args *moe,
                               const rafter_experts_args *experts, int total_experts,
                               bool need_data, rf_moe_problem *problem) {
  rf_layer_call call;
  call.steps = NULL;
  call.total_experts = total_experts;
  call.is_past = false;
  return read_either_call(context, moe, experts, &call, need_data, problem);
}

rafter_status rf_moe_read_steps(const rafter_context *context, const rafter_moe_args *moe,
                                const rafter_experts_args *experts, rf_moe_problem *problem,
                                rf_moe_plan *plan) {
  rf_layer_call call;
  call.steps = plan;
  call.total_experts = 0;
  call.is_past = false;
  return read_either_call(context, moe, experts, &call, true, problem);
}

rafter_status rf_experts_read_args(const rafter_context *context, const rafter_experts_args *args,
                                   bool need_data, rf_moe_problem *problem) {
  return rf_moe_read_rank(context, NULL, args, 0, need_data, problem);
}

rafter_status rf_moe_read_args(const rafter_context *context, const rafter_moe_args *args,
                               bool need_data, rf_moe_problem *problem) {
  return rf_moe_read_rank(context, args, NULL, 0, need_data, problem);
}

rafter_status rf_read_past_layer(const rafter_moe_args *moe, const rafter_experts_args *experts,
                                 bool need_data, rf_layer_call *call, rf_moe_problem *problem) {
  call->steps = NULL;
  call->total_experts = 0;
  call->is_past = true;
  return read_either_call(NULL, moe, experts, call, need_data, problem);
}
