#include "gemm/blackwell/job.h"

#include "gemm/workspace.h"

enum { TMA_ALIGNMENT = 16, PATCH_BYTES = RF_PATCH_ROWS * RF_PATCH_COLUMNS * 4 };

/* K is halved only to fill idle SMs, and only under tiles of up to 128 x 128. */
int64_t rf_blackwell_most_halved_patches(const rf_gpu *gpu) {
  return (int64_t)gpu->sm_count / 2 * (128 / RF_PATCH_ROWS) * (128 / RF_PATCH_COLUMNS);
}

/* The tensor cores multiply by the padding of a tile's last scales, which may hold NaN. */
static bool scales_serve(const rf_fp4_matrix *matrix, int64_t batch, int64_t matrix_bytes) {
  return matrix->layout == RAFTER_SCALES_TILED &&
         rf_stored_scale_blocks(matrix) * rf_block_size(RAFTER_NVFP4) == matrix->k &&
         (uintptr_t)matrix->scales % TMA_ALIGNMENT == 0 &&
         (batch == 1 || matrix->scale_batch_bytes == matrix_bytes);
}

static rf_cutlass_operand fp4_operand(const rf_fp4_matrix *matrix, int64_t batch,
                                      rf_workspace *memory, rf_fp4_matrix *tiled) {
  *tiled = *matrix;
  tiled->batch = batch;
  tiled->layout = RAFTER_SCALES_TILED;
  tiled->scale_row_bytes = 0;
  tiled->scale_batch_bytes = rf_stored_scale_rows(tiled) * rf_stored_scale_blocks(tiled);
  uint8_t *room = rf_take(memory, batch * tiled->scale_batch_bytes);
  tiled->scales = scales_serve(matrix, batch, tiled->scale_batch_bytes) ? NULL : room;
  return (rf_cutlass_operand){matrix->codes, 2 * matrix->code_row_bytes,
                              2 * matrix->code_batch_bytes, tiled->scales ? room : matrix->scales};
}

static rf_cutlass_operand dense_operand(const rf_dense_matrix *matrix) {
  return (rf_cutlass_operand){matrix->data, matrix->row_stride, matrix->batch_stride, NULL};
}

static void set_destination(const rf_dense_matrix *matrix, rf_cutlass_output *out) {
  out->data = matrix->data;
  out->dtype = matrix->dtype;
  out->row_stride = matrix->row_stride;
  out->batch_stride = matrix->batch_stride;
  out->aligned = rf_dense_is_aligned(matrix);
}

static rf_cutlass_output output_of(const rf_gemm_problem *problem) {
  const bool is_fp4 = rf_gemm_is_w4a4(problem);
  rf_cutlass_output out = {.n = (int)problem->n,
                           .of_rows = is_fp4 ? problem->a_fp4.global_scale : problem->a_scale,
                           .of_weights = is_fp4 ? problem->b.global_scale : problem->b_scale,
                           .of_call = problem->scale,
                           .bias = problem->bias.dtype ? problem->bias.data : NULL,
                           .bias_dtype = problem->bias.dtype,
                           .bias_stride = problem->bias.batch_stride};
  set_destination(&problem->out, &out);
  return out;
}

static void arrange_halves(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_workspace *memory,
                           rf_cutlass_call *call) {
  const int64_t most = rf_blackwell_most_halved_patches(gpu);
  const int64_t of_matrix =
      rf_ceil_div(problem->m, RF_PATCH_ROWS) * rf_ceil_div(problem->n, RF_PATCH_COLUMNS);
  const int64_t patches = rf_min(problem->batch * rf_min(of_matrix, most), most);
  void *flags = rf_take(memory, patches * (int64_t)sizeof *call->out.flags);
  void *halves = rf_take(memory, 2 * patches * PATCH_BYTES);
  if (call->k_splits == 1) return;
  call->out.flags = flags;
  call->out.halves = halves;
}

static void arrange_groups(const rf_gemm_problem *problem, rf_workspace *memory,
                           rf_blackwell_job *job) {
  rf_cutlass_call *call = &job->call;
  rf_cutlass_groups *groups = &call->groups;
  const int64_t count = problem->batch;
  groups->shapes = rf_take(memory, 3 * count * (int64_t)sizeof(int32_t));
  groups->first_rows = rf_take(memory, (count + 1) * (int64_t)sizeof(int32_t));
  groups->a = (const void **)rf_take(memory, count * (int64_t)sizeof(void *));
  groups->b = (const void **)rf_take(memory, count * (int64_t)sizeof(void *));
  groups->a_strides = rf_take(memory, count * (int64_t)sizeof(int64_t));
  groups->b_strides = rf_take(memory, count * (int64_t)sizeof(int64_t));
  groups->tensor_maps = rf_take(memory, (int64_t)call->sm_count * RF_GROUP_MAP_BYTES);
  call->out.first_rows = groups->first_rows;
  if (problem->groups.sources) {
    const rf_dense_matrix gathered =
        rf_take_matrix(memory, call->dtype, problem->m, rf_round_up(problem->k, TMA_ALIGNMENT));
    job->gathered = gathered.data;
    call->a = dense_operand(&gathered);
  }
  if (problem->groups.sources || problem->groups.row_scales) {
    job->row_scales = rf_take(memory, problem->m * (int64_t)sizeof(float));
    call->out.of_rows = (rf_row_scale){
        .values = job->row_scales, .groups = problem->m, .group_rows = 1, .group_stride = 1};
  }
  if (problem->activation) {
    const rf_dense_matrix sums = rf_take_matrix(memory, RAFTER_F32, problem->m, problem->n);
    job->sums = sums.data;
    set_destination(&sums, &call->out);
  }
}

rf_blackwell_job rf_blackwell_arrange(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                      int k_splits, int cluster_m, int cluster_n) {
  rf_blackwell_job job = {.call = {.batch = (int)problem->batch,
                                   .m = (int)problem->m,
                                   .n = (int)problem->n,
                                   .k = (int)problem->k,
                                   .dtype = problem->a.dtype,
                                   .a = dense_operand(&problem->a),
                                   .b = dense_operand(&problem->b_dense),
                                   .out = output_of(problem),
                                   .k_splits = k_splits,
                                   .cluster_m = cluster_m,
                                   .cluster_n = cluster_n,
                                   .sm_count = gpu->sm_count}};
  /* A caller's workspace is less aligned than tensor maps must be. */
  const size_t skipped = -(uintptr_t)problem->workspace % RF_BUFFER_ALIGNMENT;
  rf_workspace memory = {problem->workspace, skipped};
  if (rf_gemm_is_w4a4(problem)) {
    job.call.a = fp4_operand(&problem->a_fp4, problem->batch, &memory, &job.tiled[0]);
    job.call.b = fp4_operand(&problem->b, problem->batch, &memory, &job.tiled[1]);
  }
  if (problem->groups.grouped)
    arrange_groups(problem, &memory, &job);
  else
    arrange_halves(gpu, problem, &memory, &job.call);
  job.workspace_bytes = memory.used - skipped + RF_BUFFER_ALIGNMENT;
  return job;
}
