/* The public functions of attention's backward pass. */
#include <inttypes.h>
#include <stdio.h>

#include "attention/backward/plan.h"
#include "core/range.h"
#include "core/tensor.h"

rafter_status rafter_attention_backward_workspace_size(const rafter_context *context,
                                                       const rafter_attention_backward_args *args,
                                                       size_t *size) {
  if (!size) return RF_INVALID("size is NULL; it must point to where the result goes");
  rf_backward_problem problem;
  RF_TRY(rf_backward_read_args(context, args, false, &problem));
  *size = rf_backward_workspace_bytes(&context->gpu, &problem);
  return RAFTER_OK;
}

rafter_status rafter_attention_backward(const rafter_context *context,
                                        const rafter_attention_backward_args *args,
                                        rafter_stream stream) {
  RF_RANGE(__func__);
  rf_backward_problem problem;
  RF_TRY(rf_backward_read_args(context, args, true, &problem));
  RF_TRY(rf_check_workspace(problem.forward.workspace, problem.forward.workspace_size,
                            rf_backward_workspace_bytes(&context->gpu, &problem)));
  rf_backward_plan plan;
  RF_TRY(rf_backward_choose(&context->gpu, &problem, &plan));
  return rf_backward_run(context, &problem, &plan, stream);
}

rafter_status rafter_attention_backward_describe(const rafter_context *context,
                                                 const rafter_attention_backward_args *args,
                                                 char *text, size_t capacity) {
  if (!text || capacity == 0)
    return RF_INVALID("%s; give room for at least the terminator",
                      text ? "capacity is 0" : "text is NULL");
  rf_backward_problem problem;
  RF_TRY(rf_backward_read_args(context, args, false, &problem));
  rf_backward_plan plan;
  RF_TRY(rf_backward_choose(&context->gpu, &problem, &plan));
  char name[128];
  rf_backward_plan_name(&plan, name, sizeof name);
  const rf_attention_kernel *kernel = &plan.kernel;
  if (plan.backend == RAFTER_BACKEND_CPU)
    snprintf(text, capacity, "%s: the reference", name);
  else
    snprintf(text, capacity,
             "%s: %" PRId64 " blocks of %d threads with %d bytes of shared memory, %.1f us "
             "predicted",
             name, kernel->blocks, kernel->threads, kernel->shared_bytes, kernel->predicted_us);
  return RAFTER_OK;
}
