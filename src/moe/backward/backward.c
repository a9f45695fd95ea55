/* The public functions of moe_backward.h. */
#include "core/range.h"
#include "moe/backward/problem.h"

rafter_status rafter_route_backward_workspace_size(const rafter_context *context,
                                                   const rafter_route_backward_args *args,
                                                   size_t *size) {
  rf_moe_backward_problem problem;
  RF_TRY(rf_route_backward_read_args(context, args, false, &problem));
  return rf_pass_give_size(context, &problem.call, size);
}

rafter_status rafter_route_backward(const rafter_context *context,
                                    const rafter_route_backward_args *args, rafter_stream stream) {
  RF_RANGE(__func__);
  rf_moe_backward_problem problem;
  RF_TRY(rf_route_backward_read_args(context, args, true, &problem));
  return rf_pass_run(context, &problem.call, stream);
}

rafter_status rafter_experts_backward_workspace_size(const rafter_context *context,
                                                     const rafter_experts_backward_args *args,
                                                     size_t *size) {
  rf_moe_backward_problem problem;
  RF_TRY(rf_experts_backward_read_args(context, args, false, &problem));
  return rf_pass_give_size(context, &problem.call, size);
}

rafter_status rafter_experts_backward(const rafter_context *context,
                                      const rafter_experts_backward_args *args,
                                      rafter_stream stream) {
  RF_RANGE(__func__);
  rf_moe_backward_problem problem;
  RF_TRY(rf_experts_backward_read_args(context, args, true, &problem));
  return rf_pass_run(context, &problem.call, stream);
}

rafter_status rafter_experts_backward_describe(const rafter_context *context,
                                               const rafter_experts_backward_args *args, char *text,
                                               size_t capacity) {
  rf_moe_backward_problem problem;
  RF_TRY(rf_experts_backward_read_args(context, args, false, &problem));
  return rf_pass_describe(context, &problem.call, text, capacity);
}

rafter_status rafter_moe_backward_workspace_size(const rafter_context *context,
                                                 const rafter_moe_backward_args *args,
                                                 size_t *size) {
  rf_moe_backward_problem problem;
  RF_TRY(rf_moe_backward_read_args(context, args, false, &problem));
  return rf_pass_give_size(context, &problem.call, size);
}

rafter_status rafter_moe_backward(const rafter_context *context,
                                  const rafter_moe_backward_args *args, rafter_stream stream) {
  RF_RANGE(__func__);
  rf_moe_backward_problem problem;
  RF_TRY(rf_moe_backward_read_args(context, args, true, &problem));
  return rf_pass_run(context, &problem.call, stream);
}

rafter_status rafter_moe_backward_describe(const rafter_context *context,
                                           const rafter_moe_backward_args *args, char *text,
                                           size_t capacity) {
  rf_moe_backward_problem problem;
  RF_TRY(rf_moe_backward_read_args(context, args, false, &problem));
  return rf_pass_describe(context, &problem.call, text, capacity);
}
