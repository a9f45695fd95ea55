#include "gemm/backward/pass.h"

#include <stdio.h>
#include <string.h>

#include "gemm/plan_cache.h"
#include "rafter/quantize.h"

enum { ROW_MULTIPLE = 8 };

static rf_pass go_through(const rafter_context *context, const rf_backward_call *call,
                          rf_pass_stage stage, rafter_stream stream) {
  rf_pass pass = {context, call->backend, stream, stage, .memory = {call->workspace, 0}};
  call->list_steps(&pass, call);
  rf_pass_release(&pass, 0);
  return pass;
}

size_t rf_pass_workspace_bytes(const rafter_context *context, const rf_backward_call *call) {
  return go_through(context, call, RF_PASS_MEASURE, NULL).most_used;
}

rafter_status rf_pass_give_size(const rafter_context *context, const rf_backward_call *call,
                                size_t *size) {
  if (!size) return RF_INVALID("size is NULL; it must point to where the result goes");
  *size = rf_pass_workspace_bytes(context, call);
  return RAFTER_OK;
}

rafter_status rf_pass_run(const rafter_context *context, const rf_backward_call *call,
                          rafter_stream stream) {
  if (call->backend == RAFTER_BACKEND_CPU)
    return go_through(context, call, RF_PASS_RUN, stream).status;
  RF_TRY(go_through(context, call, RF_PASS_PLAN, stream).status);
  int previous = 0;
  RF_TRY(rf_gpu_enter(context->device.index, &previous));
  const rafter_status status = go_through(context, call, RF_PASS_RUN, stream).status;
  rf_gpu_leave(context->device.index, previous);
  return status;
}

rafter_status rf_pass_describe(const rafter_context *context, const rf_backward_call *call,
                               char *text, size_t capacity) {
  if (!text || capacity == 0)
    return RF_INVALID("%s; give room for at least the terminator",
                      text ? "capacity is 0" : "text is NULL");
  const rf_pass pass = go_through(context, call, RF_PASS_PLAN, NULL);
  RF_TRY(pass.status);
  const char *backend = rafter_backend_name(call->backend);
  if (pass.launches == 0)
    snprintf(text, capacity, "%s: %s", backend, pass.steps[0] ? pass.steps : "nothing to compute");
  else
    snprintf(text, capacity, "%s: %d launch%s: %s", backend, pass.launches,
             pass.launches == 1 ? "" : "es", pass.steps);
  return RAFTER_OK;
}

static void append(rf_pass *pass, const char *separator, const char *words) {
  const size_t length = strlen(pass->steps);
  snprintf(pass->steps + length, sizeof pass->steps - length, "%s%s", length ? separator : "",
           words);
}

bool rf_pass_step(rf_pass *pass, const char *name, int launches) {
  if (pass->status != RAFTER_OK) return false;
  pass->launches += launches;
  if (pass->stage == RF_PASS_PLAN) append(pass, ", ", name);
  return pass->stage == RF_PASS_RUN;
}

static bool has_to_plan(const rf_pass *pass) {
  return pass->stage != RF_PASS_MEASURE && pass->status == RAFTER_OK;
}

/* For a step that has tried to choose `plan`, with the given result. */
static bool planned_step(rf_pass *pass, const char *name, rafter_status status,
                         const rf_gemm_plan *plan) {
  if (status != RAFTER_OK) {
    pass->status = RF_FAIL(status, "%s: %s", name, rafter_last_error());
    return false;
  }
  if (rf_pass_step(pass, name, plan->launches)) return true;
  char plan_name[64];
  rf_gemm_plan_name(plan, plan_name, sizeof plan_name);
  append(pass, " by ", plan_name);
  return false;
}

void rf_pass_release(rf_pass *pass, size_t mark) {
  if (pass->memory.used > pass->most_used) pass->most_used = pass->memory.used;
  pass->memory.used = mark;
}

rf_dense_matrix rf_pass_take_matrix(rf_pass *pass, rafter_dtype dtype, int64_t rows,
                                    int64_t columns) {
  return rf_take_matrix(&pass->memory, dtype, rows, rf_round_up(columns, ROW_MULTIPLE));
}

void rf_pass_multiply(rf_pass *pass, const char *name, rf_product p) {
  if (!p.out.dtype || p.batch == 0 || p.m == 0 || p.n == 0) return;
  if (p.out.k_strided)
    p = (rf_product){p.batch, p.n, p.m, p.k, p.b, p.a, rf_transposed(p.out), {0}};
  const rf_row_scale unit = {.constant = 1, .groups = 1, .group_rows = 1};
  rf_gemm_problem gemm = {.batch = p.batch,
                          .m = p.m,
                          .n = p.n,
                          .k = p.k,
                          .a = p.a,
                          .b = {.global_scale = unit},
                          .b_dense = p.b,
                          .a_scale = unit,
                          .b_scale = unit,
                          .groups = p.groups,
                          .out = p.out,
                          .scale = unit,
                          .backend = pass->backend};
  const size_t mark = pass->memory.used;
  gemm.workspace_size = rf_gemm_workspace_bytes(&pass->context->gpu, &gemm);
  gemm.workspace = rf_take(&pass->memory, (int64_t)gemm.workspace_size);
  rf_pass_release(pass, mark);
  rf_gemm_plan plan;
  if (has_to_plan(pass) &&
      planned_step(pass, name, rf_gemm_choose_or_recall(pass->context, &gemm, &plan), &plan))
    pass->status = rf_gemm_run(pass->context, &gemm, &plan, pass->stream);
}

void rf_pass_outer(rf_pass *pass, const char *name, rf_outer_product p) {
  if (!p.groups.ends) {
    rf_pass_multiply(pass, name,
                     (rf_product){p.groups.count, p.m, p.n, p.groups.rows, rf_transposed(p.sorted),
                                  rf_transposed(p.gathered), .out = p.out});
    return;
  }
  rf_gemm_plan plan;
  if (!p.out.dtype || p.m == 0 || p.n == 0 || !has_to_plan(pass) ||
      !planned_step(pass, name, rf_outer_choose(&pass->context->gpu, pass->backend, &p, &plan),
                    &plan))
    return;
  pass->status = plan.backend == RAFTER_BACKEND_SM90
                     ? RF_WITH_CUDA(rf_outer_sm90_launch(&p, &plan, pass->stream))
                     : RF_WITH_CUDA(rf_outer_sm80_launch(&p, &plan, pass->stream));
}

void rf_pass_sum_rows(rf_pass *pass, const char *name, rf_row_sums sums) {
  if (sums.out.dtype && sums.groups.count > 0 && sums.columns > 0)
    RF_PASS_LAUNCH(pass, name, rf_row_sums_launch, &sums);
}

/* Rows that repeat, as a broadcast gradient's do, are copied too: a tensor map may not take them.
 */
static bool is_readable(const rf_scaled_copy *copy, const rf_dense_matrix *rows) {
  return copy->scale.groups == 0 && rows->dtype == copy->to.dtype && rf_dense_is_aligned(rows) &&
         (copy->columns <= 1 || copy->from.column_stride == 1) &&
         (copy->rows <= 1 || rows->row_stride >= copy->columns);
}

rf_dense_matrix rf_pass_operand(rf_pass *pass, const char *name, rf_scaled_copy copy) {
  const rf_any_matrix *from = &copy.from;
  const rf_dense_matrix given = {(void *)from->data, from->dtype, from->row_stride,
                                 from->batch_stride, false};
  if (is_readable(&copy, &given)) return given;
  if (copy.scale.groups == 0)
    copy.scale = (rf_row_scale){.constant = 1, .groups = 1, .group_rows = 1};
  copy.to = rf_pass_take_matrix(pass, copy.to.dtype, copy.batch * copy.rows, copy.columns);
  copy.to.batch_stride = copy.batch > 1 ? copy.rows * copy.to.row_stride : 0;
  if (copy.batch > 0 && copy.rows > 0 && copy.columns > 0)
    RF_PASS_LAUNCH(pass, name, rf_scaled_copy_launch, &copy);
  return copy.to;
}

rf_dense_matrix rf_pass_weights(rf_pass *pass, const rafter_tensor *given,
                                const rf_gemm_problem *checked, rafter_dtype dtype) {
  if (checked->b_dense.dtype == dtype) return checked->b_dense;
  const int64_t batch = rf_size(given, 3), rows = rf_size(given, 2);
  rf_dense_matrix values = rf_pass_take_matrix(pass, dtype, batch * rows, rf_size(given, 1));
  values.batch_stride = batch > 1 ? rows * values.row_stride : 0;
  rafter_dequantize_args args = {RAFTER_ARGS(rafter_dequantize_args), .input = *given,
                                 .backend = (int32_t)pass->backend,
                                 .out = rafter_tensor_contiguous(values.data, dtype, given->device,
                                                                 given->rank, given->shape)};
  args.out.strides[given->rank - 2] = values.row_stride;
  if (given->rank == 3) args.out.strides[0] = rows * values.row_stride;
  if (rf_pass_step(pass, "dequantize", 1))
    pass->status = rafter_dequantize(pass->context, &args, pass->stream);
  return values;
}

rafter_status rf_read_weight_gradient(const char *name, const rafter_tensor *gradient,
                                      const rafter_tensor *like, bool need_data,
                                      rf_dense_matrix *matrix) {
  if (!rf_present(gradient)) return RAFTER_OK;
  if (rafter_dtype_bits(like->dtype) != 16)
    return RF_UNSUPPORTED("%s is given, but the weights are quantised and have no gradient; leave "
                          "it out",
                          name);
  RF_TRY(rf_check_tensor(name, gradient, RF_DTYPE(like->dtype), like->rank, like->rank));
  RF_TRY(rf_check_shape(name, gradient, like->rank, like->shape));
  RF_TRY(rf_check_device(name, gradient, like->device));
  RF_TRY(rf_check_writable(name, gradient));
  rf_gemm_problem read;
  RF_TRY(rf_gemm_read_weights(name, gradient, need_data, &read));
  *matrix = read.b_dense;
  return RAFTER_OK;
}
