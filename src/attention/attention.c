/* Attention's public functions. */
#include <inttypes.h>
#include <stdio.h>

#include "attention/plan_cache.h"
#include "core/range.h"
#include "core/tensor.h"

rafter_status rafter_attention_workspace_size(const rafter_context *context,
                                              const rafter_attention_args *args, size_t *size) {
  if (!size) return RF_INVALID("size is NULL; it must point to where the result goes");
  rf_attention_problem problem;
  RF_TRY(rf_attention_read_args(context, args, false, &problem));
  *size = rf_attention_workspace_bytes(&context->gpu, &problem);
  return RAFTER_OK;
}

rafter_status rafter_attention(const rafter_context *context, const rafter_attention_args *args,
                               rafter_stream stream) {
  RF_RANGE(__func__);
  rf_attention_problem problem;
  RF_TRY(rf_attention_read_args(context, args, true, &problem));
  /* The whole size, even if this plan uses less, so that a short workspace fails on every shape. */
  RF_TRY(rf_check_workspace(problem.workspace, problem.workspace_size,
                            rf_attention_workspace_bytes(&context->gpu, &problem)));
  rf_attention_plan plan;
  RF_TRY(rf_attention_choose_or_recall(context, &problem, &plan));
  return rf_attention_run(context, &problem, &plan, stream);
}

static rf_text kernel_text(const char *role, const rf_attention_kernel *kernel) {
  rf_text text = {""};
  if (kernel->launches)
    snprintf(text.text, sizeof text.text,
             "%s in %" PRId64 " blocks of %d threads with %d bytes of shared memory, ", role,
             kernel->blocks, kernel->threads, kernel->shared_bytes);
  return text;
}

rafter_status rafter_attention_describe(const rafter_context *context,
                                        const rafter_attention_args *args, char *text,
                                        size_t capacity) {
  if (!text || capacity == 0)
    return RF_INVALID("%s; give room for at least the terminator",
                      text ? "capacity is 0" : "text is NULL");
  rf_attention_problem problem;
  RF_TRY(rf_attention_read_args(context, args, false, &problem));
  rf_attention_plan plan;
  RF_TRY(rf_attention_choose(&context->gpu, &problem, &plan));
  char name[128];
  rf_attention_plan_name(&plan, name, sizeof name);
  if (plan.prefill.launches || plan.decode.launches)
    snprintf(text, capacity, "%s: %s%s%.1f us predicted", name,
             kernel_text("prefill", &plan.prefill).text, kernel_text("decode", &plan.decode).text,
             plan.predicted_us);
  else
    snprintf(text, capacity, "%s: %s", name,
             plan.backend == RAFTER_BACKEND_CPU ? "the reference" : "nothing to compute");
  return RAFTER_OK;
}
