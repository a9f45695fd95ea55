/* The layer's public functions. */
#include <stdio.h>

#include "core/range.h"
#include "moe/plan.h"

rafter_status rafter_route(const rafter_context *context, const rafter_route_args *args,
                           rafter_stream stream) {
  RF_RANGE(__func__);
  rf_dispatch call = {0};
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_route_read_args(context, args, &call.route, &backend));
  if (backend == RAFTER_BACKEND_CPU) rf_route_reference(&call.route);
  if (backend == RAFTER_BACKEND_CPU || call.route.tokens == 0) return RAFTER_OK;
  int previous = 0;
  RF_TRY(rf_gpu_enter(context->device.index, &previous));
  const rafter_status status =
      RF_WITH_CUDA(rf_route_launch(&call, backend == RAFTER_BACKEND_SM90, stream));
  rf_gpu_leave(context->device.index, previous);
  return status;
}

static rafter_status give_workspace_size(const rafter_context *context,
                                         const rf_moe_problem *problem, size_t *size) {
  if (!size) return RF_INVALID("size is NULL; it must point to where the result goes");
  *size = rf_moe_workspace_bytes(&context->gpu, problem);
  return RAFTER_OK;
}

static rafter_status run(const rafter_context *context, const rafter_moe_args *moe,
                         const rafter_experts_args *experts, rafter_stream stream) {
  rf_moe_problem problem;
  rf_moe_plan plan;
  RF_TRY(rf_moe_read_steps(context, moe, experts, &problem, &plan));
  RF_TRY(rf_moe_choose_gemms(context, &plan));
  return rf_moe_run(context, &problem, &plan, stream);
}

static rafter_status describe(const rafter_context *context, const rf_moe_problem *problem,
                              char *text, size_t capacity) {
  if (!text || capacity == 0)
    return RF_INVALID("%s; give room for at least the terminator",
                      text ? "capacity is 0" : "text is NULL");
  rf_moe_plan plan;
  RF_TRY(rf_moe_choose(context, problem, &plan));
  const char *backend = rafter_backend_name(problem->backend);
  if (plan.step_count == 0) {
    snprintf(text, capacity, "%s: %s", backend,
             problem->backend == RAFTER_BACKEND_CPU ? "the reference" : "nothing to compute");
    return RAFTER_OK;
  }
  size_t length =
      (size_t)snprintf(text, capacity, "%s: %d launches", backend, rf_moe_launches(&plan));
  for (int i = 0; i < plan.step_count && length < capacity; i++) {
    const rf_moe_step *step = &plan.steps[i];
    char name[64] = "";
    if (step->kind == RF_STEP_GEMM) rf_gemm_plan_name(&step->gemm_plan, name, sizeof name);
    length += (size_t)snprintf(text + length, capacity - length, "%s %s%s%s", i ? "," : ":",
                               step->name, name[0] ? " by " : "", name);
  }
  return RAFTER_OK;
}

rafter_status rafter_experts_workspace_size(const rafter_context *context,
                                            const rafter_experts_args *args, size_t *size) {
  rf_moe_problem problem;
  RF_TRY(rf_experts_read_args(context, args, false, &problem));
  return give_workspace_size(context, &problem, size);
}

rafter_status rafter_experts(const rafter_context *context, const rafter_experts_args *args,
                             rafter_stream stream) {
  RF_RANGE(__func__);
  return run(context, NULL, args, stream);
}

rafter_status rafter_experts_describe(const rafter_context *context,
                                      const rafter_experts_args *args, char *text,
                                      size_t capacity) {
  rf_moe_problem problem;
  RF_TRY(rf_experts_read_args(context, args, false, &problem));
  return describe(context, &problem, text, capacity);
}

rafter_status rafter_moe_workspace_size(const rafter_context *context, const rafter_moe_args *args,
                                        size_t *size) {
  rf_moe_problem problem;
  RF_TRY(rf_moe_read_args(context, args, false, &problem));
  return give_workspace_size(context, &problem, size);
}

rafter_status rafter_moe(const rafter_context *context, const rafter_moe_args *args,
                         rafter_stream stream) {
  RF_RANGE(__func__);
  return run(context, args, NULL, stream);
}

rafter_status rafter_moe_describe(const rafter_context *context, const rafter_moe_args *args,
                                  char *text, size_t capacity) {
  rf_moe_problem problem;
  RF_TRY(rf_moe_read_args(context, args, false, &problem));
  return describe(context, &problem, text, capacity);
}
