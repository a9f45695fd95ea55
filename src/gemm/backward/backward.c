/* The public functions of gemm_backward.h, and their steps on a GPU. */
#include "core/range.h"
#include "gemm/backward/problem.h"

void rf_gemm_backward_steps(rf_pass *pass, const rf_backward_call *call) {
  const rf_gemm_backward_problem *p = (const rf_gemm_backward_problem *)call;
  const rf_gemm_problem *f = &p->forward;
  rf_row_groups groups = {f->batch, f->m, f->groups.ends, NULL};
  if (f->groups.grouped) {
    int32_t *clamped = rf_take(&pass->memory, f->batch * (int64_t)sizeof *clamped);
    RF_PASS_LAUNCH(pass, "group_ends", rf_clamp_ends_launch, &groups, clamped);
    groups.ends = clamped;
  }
  rf_pass_sum_rows(pass, "d_bias", (rf_row_sums){groups, f->n, p->d_out, .out = p->d_bias});

  const rafter_dtype dtype = p->d_a.dtype ? p->d_a.dtype : p->d_b.dtype;
  if (!dtype) return;
  const rf_scaled_copy copy = {.batch = f->groups.grouped ? 1 : f->batch,
                               .rows = f->m,
                               .columns = f->n,
                               .from = p->d_out,
                               .scale = p->scaled ? f->scale : (rf_row_scale){0},
                               .group_ends = groups.ends,
                               .groups = (int)f->batch,
                               .to.dtype = dtype};
  const rf_dense_matrix d_product = rf_pass_operand(pass, "d_out", copy);
  rf_pass_outer(pass, "d_b", (rf_outer_product){groups, f->n, f->k, d_product, f->a, p->d_b});
  if (!p->d_a.dtype) return;
  const rf_dense_matrix b = rf_transposed(rf_pass_weights(pass, &p->b, f, dtype));
  rf_pass_multiply(pass, "d_a",
                   (rf_product){f->batch, f->m, f->k, f->n, d_product, b, p->d_a, f->groups});
}

rafter_status rafter_gemm_backward_workspace_size(const rafter_context *context,
                                                  const rafter_gemm_backward_args *args,
                                                  size_t *size) {
  rf_gemm_backward_problem problem;
  RF_TRY(rf_gemm_backward_read_args(context, args, false, &problem));
  return rf_pass_give_size(context, &problem.call, size);
}

rafter_status rafter_gemm_backward(const rafter_context *context,
                                   const rafter_gemm_backward_args *args, rafter_stream stream) {
  RF_RANGE(__func__);
  rf_gemm_backward_problem problem;
  RF_TRY(rf_gemm_backward_read_args(context, args, true, &problem));
  return rf_pass_run(context, &problem.call, stream);
}

rafter_status rafter_gemm_backward_describe(const rafter_context *context,
                                            const rafter_gemm_backward_args *args, char *text,
                                            size_t capacity) {
  rf_gemm_backward_problem problem;
  RF_TRY(rf_gemm_backward_read_args(context, args, false, &problem));
  return rf_pass_describe(context, &problem.call, text, capacity);
}
