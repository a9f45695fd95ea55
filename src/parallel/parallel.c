/* The layer's public functions across ranks. */
#include <inttypes.h>

#include "core/range.h"
#include "core/tensor.h"
#include "parallel/plan.h"

static rafter_status check_fit(const rafter_parallel *parallel, const rf_moe_problem *layer,
                               rafter_device device) {
  const rf_partition *p = &parallel->partition;
  if (!rf_same_device(device, parallel->context.device))
    return RF_INVALID("the tensors are on %s, but the handle is for %s",
                      rf_device_text(device).text, rf_device_text(parallel->context.device).text);
  if (layer->hidden != p->hidden || layer->route.tokens > p->max_tokens)
    return RF_INVALID("x has shape [%" PRId64 ", %" PRId64
                      "]; the handle has max_tokens %d and hidden %d",
                      layer->route.tokens, layer->hidden, p->max_tokens, p->hidden);
  if (layer->route.top_k != p->top_k)
    return RF_INVALID("top_k is %d; the handle has %d", layer->route.top_k, p->top_k);
  if (layer->experts.down.batch == rf_own_experts(p)) return RAFTER_OK;
  return RF_INVALID(
      "experts.gate_up holds %" PRId64 " experts; rank %d of %d must hold %d, from expert %d on",
      layer->experts.down.batch, p->rank, p->ranks, rf_own_experts(p), rf_first_expert(p, p->rank));
}

/* Either kind of arguments; the other is NULL. */
typedef struct layer_args {
  const rafter_moe_args *moe;
  const rafter_experts_args *experts;
} layer_args;

static rafter_status read_call(const rafter_parallel *parallel, layer_args args, bool need_data,
                               rf_rank_plan *plan) {
  if (!parallel) return RF_INVALID("parallel is NULL; make one with rafter_parallel_create");
  if (!args.moe && !args.experts) return RF_INVALID("args is NULL");
  rf_moe_problem layer;
  RF_TRY(rf_moe_read_rank(&parallel->context, args.moe, args.experts, parallel->partition.experts,
                          need_data, &layer));
  RF_TRY(check_fit(parallel, &layer, args.moe ? args.moe->x.device : args.experts->x.device));
  rf_plan_rank(parallel, &layer, plan);
  if (!need_data) return RAFTER_OK;
  return rf_check_workspace(layer.workspace,
                            args.moe ? args.moe->workspace_size : args.experts->workspace_size,
                            plan->workspace_bytes);
}

static rafter_status give_workspace_size(const rafter_parallel *parallel, layer_args args,
                                         size_t *size) {
  rf_rank_plan plan;
  RF_TRY(read_call(parallel, args, false, &plan));
  if (!size) return RF_INVALID("size is NULL; it must point to where the result goes");
  *size = plan.workspace_bytes;
  return RAFTER_OK;
}

/* A GEMM that has no kernel must refuse the call before the peers hear of it. */
static rafter_status check_kernels(const rafter_parallel *parallel, const rf_rank_plan *plan) {
  rf_moe_plan steps;
  RF_TRY(rf_moe_choose(&parallel->context, &plan->routing, &steps));
  RF_TRY(rf_moe_choose(&parallel->context, &plan->shared, &steps));
  return rf_moe_choose(&parallel->context, &plan->shard, &steps);
}

static rafter_status call(rafter_parallel *parallel, layer_args args, rafter_stream stream) {
  rf_rank_plan plan;
  RF_TRY(read_call(parallel, args, true, &plan));
  RF_TRY(check_kernels(parallel, &plan));
  pthread_mutex_lock(&parallel->calling);
  rafter_status status = rafter_parallel_status(parallel);
  if (status == RAFTER_OK) status = rf_run_rank(parallel, &plan, stream);
  pthread_mutex_unlock(&parallel->calling);
  return status;
}

rafter_status rafter_parallel_moe(rafter_parallel *parallel, const rafter_moe_args *args,
                                  rafter_stream stream) {
  RF_RANGE(__func__);
  return call(parallel, (layer_args){.moe = args}, stream);
}

rafter_status rafter_parallel_experts(rafter_parallel *parallel, const rafter_experts_args *args,
                                      rafter_stream stream) {
  RF_RANGE(__func__);
  return call(parallel, (layer_args){.experts = args}, stream);
}

rafter_status rafter_parallel_moe_workspace_size(const rafter_parallel *parallel,
                                                 const rafter_moe_args *args, size_t *size) {
  return give_workspace_size(parallel, (layer_args){.moe = args}, size);
}

rafter_status rafter_parallel_experts_workspace_size(const rafter_parallel *parallel,
                                                     const rafter_experts_args *args,
                                                     size_t *size) {
  return give_workspace_size(parallel, (layer_args){.experts = args}, size);
}
