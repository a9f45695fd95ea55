/* Checks a GEMM's arguments and turns them into a problem. */
#include "core/kernels.h"
#include "core/tensor.h"
#include "gemm/inputs.h"

static rafter_status read_output(const rafter_gemm_args *args, bool need_data,
                                 rf_gemm_problem *problem) {
  const rafter_tensor *out = &args->out;
  const int rank = problem->groups.grouped ? 2 : (int)rf_max(args->a.rank, args->b.rank);
  const int64_t shape[] = {problem->batch, problem->m, problem->n};
  RF_TRY(rf_check_tensor("out", out, RF_FLOAT_DTYPES, 2, 3));
  RF_TRY(rf_check_device("out", out, args->a.device));
  RF_TRY(rf_check_shape("out", out, rank, shape + 3 - rank));
  RF_TRY(rf_check_writable("out", out));
  problem->out = rf_dense_matrix_of(out);
  return rf_check_dense_memory("out", out, 1, need_data);
}

static rafter_status read_bias(const rafter_gemm_args *args, bool need_data,
                               rf_gemm_problem *problem) {
  const rafter_tensor *bias = &args->bias;
  if (!rf_present(bias)) return RAFTER_OK;
  RF_TRY(rf_check_tensor("bias", bias, RF_FLOAT_DTYPES, 1, 2));
  RF_TRY(rf_check_device("bias", bias, args->a.device));
  const int64_t shape[] = {rf_size(bias, 2) == 1 ? 1 : problem->batch, problem->n};
  RF_TRY(rf_check_shape("bias", bias, bias->rank, shape + 2 - bias->rank));
  problem->bias = (rf_dense_matrix){
      .data = bias->data, .dtype = bias->dtype, .batch_stride = rf_stride(bias, 2)};
  return rf_check_dense_memory("bias", bias, 1, need_data);
}

/* Makes the rows of all matrices one run of rows, if they are evenly spaced. */
static bool fold_strides(int64_t rows, int64_t *row_stride, int64_t *batch_stride) {
  if (rows == 1) *row_stride = *batch_stride;
  const bool evenly_spaced = *batch_stride == rows * *row_stride;
  *batch_stride = 0;
  return evenly_spaced;
}

static bool fold_fp4_matrix(rf_fp4_matrix *matrix) {
  const int64_t rows = matrix->rows;
  matrix->rows *= matrix->batch;
  matrix->batch = 1;
  matrix->global_scale.group_rows = matrix->rows;
  if (matrix->global_scale.batch_stride != 0) return false;
  if (!fold_strides(rows, &matrix->code_row_bytes, &matrix->code_batch_bytes)) return false;
  if (matrix->layout == RAFTER_SCALES_ROW_MAJOR)
    return fold_strides(rows, &matrix->scale_row_bytes, &matrix->scale_batch_bytes);
  matrix->scale_batch_bytes = 0;
  return rows % RF_SCALE_TILE_ROWS == 0;
}

static bool batches_share_weights(const rf_gemm_problem *problem) {
  const rf_fp4_matrix *b = &problem->b;
  return !(b->code_batch_bytes || b->scale_batch_bytes || b->global_scale.batch_stride ||
           problem->b_dense.batch_stride || problem->b_scale.batch_stride ||
           problem->b_blocks.batch_stride || problem->scale.batch_stride ||
           problem->bias.batch_stride);
}

static bool fold_dense_matrix(int64_t rows, rf_gemm_problem *folded) {
  rf_row_scale *scale = &folded->a_scale;
  rf_fp8_blocks *blocks = &folded->a_blocks;
  if (folded->a.k_strided || blocks->block_rows > 1) return false;
  if (scale->batch_stride || scale->groups > 1) {
    if (scale->group_rows != 1 || !fold_strides(rows, &scale->group_stride, &scale->batch_stride))
      return false;
    scale->groups = folded->m;
  }
  return fold_strides(rows, &blocks->row_stride, &blocks->batch_stride) &&
         fold_strides(rows, &folded->a.row_stride, &folded->a.batch_stride);
}

/* Batches that share their weights are one product with more tokens, which reads them once. */
static void fold_batch_into_tokens(rf_gemm_problem *problem) {
  if (problem->batch <= 1 || problem->m == 0 || problem->batch > INT32_MAX / problem->m) return;
  if (problem->groups.grouped || !batches_share_weights(problem)) return;
  rf_gemm_problem folded = *problem;
  folded.m *= folded.batch;
  folded.batch = folded.b.batch = 1;
  const bool a_folds = rf_gemm_is_w4a4(problem)
                           ? fold_fp4_matrix(&folded.a_fp4) && folded.a_fp4.rows == folded.m
                           : fold_dense_matrix(problem->m, &folded);
  if (a_folds && fold_strides(problem->m, &folded.out.row_stride, &folded.out.batch_stride))
    *problem = folded;
}

rafter_status rf_gemm_read_args(const rafter_context *context, const rafter_gemm_args *args,
                                bool need_data, rf_gemm_problem *problem) {
  rafter_gemm_args call;
  RF_TRY(rf_gemm_read_inputs("args", args, need_data, true, &call, problem));
  RF_TRY(read_output(&call, need_data, problem));
  RF_TRY(read_bias(&call, need_data, problem));
  if (need_data) RF_TRY(rf_gemm_check_inputs_disjoint("out", &call.out, &call));
  RF_TRY(rf_select_backend(context, RF_OP_GEMM, call.backend, call.a.device, &problem->backend));
  fold_batch_into_tokens(problem);
  return RAFTER_OK;
}

rafter_status rf_gemm_check_workspace(const rafter_gemm_args *args, size_t needed) {
  RF_TRY(rf_check_workspace(args->workspace, args->workspace_size, needed));
  if (needed == 0) return RAFTER_OK;
  rafter_gemm_args call;
  RF_TRY(rf_read_struct("args", args, RF_OLDEST_GEMM_ARGS_SIZE, &call, sizeof call));
  const int64_t size = (int64_t)needed;
  const rafter_tensor workspace =
      rafter_tensor_contiguous(call.workspace, RAFTER_U8, call.a.device, 1, &size);
  RF_TRY(rf_check_disjoint("out", &call.out, "workspace", &workspace));
  return rf_gemm_check_inputs_disjoint("workspace", &workspace, &call);
}
