#include "gemm/plan.h"

#include <inttypes.h>
#include <stdio.h>

#include "gemm/blackwell/plan.h"
#include "gemm/fp8_backends.h"
#include "gemm/sm90/dense_limits.h"

static bool has_no_output(const rf_gemm_problem *problem) {
  return problem->batch == 0 || problem->m == 0 || problem->n == 0;
}

static bool fp8_blocks_suit_a_gpu(const rf_gemm_problem *problem) {
  const int a_rows = problem->a_blocks.block_rows, b_rows = problem->b_blocks.block_rows;
  return (a_rows == 0 && b_rows == 0) || (a_rows == 1 && b_rows == RF_FP8_BLOCK);
}

static int sm90_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_gemm_plan *plans) {
  if (!rf_gemm_has_fp4_weights(problem)) return rf_gemm_sm90_dense_candidates(gpu, problem, plans);
  if (problem->k == 0) return 0; /* TMA cannot describe empty operands. */
  return rf_gemm_sm90_candidates(gpu, problem, plans);
}

int rf_gemm_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                       rf_gemm_plan plans[RF_GEMM_MAX_PLANS]) {
  if (problem->backend == RAFTER_BACKEND_CPU || has_no_output(problem)) {
    plans[0] = (rf_gemm_plan){.backend = problem->backend};
    return 1;
  }
  if (!fp8_blocks_suit_a_gpu(problem)) return 0;
  if (rf_is_blackwell(problem->backend)) return rf_gemm_blackwell_candidates(gpu, problem, plans);
  const int count =
      problem->backend == RAFTER_BACKEND_SM90 ? sm90_candidates(gpu, problem, plans) : 0;
  /* The portable kernel also takes what Hopper's cannot, such as unaligned operands. */
  return count > 0 ? count : rf_gemm_sm80_candidates(gpu, problem, plans);
}

static const char *blocks_text(const rf_fp8_blocks *blocks) {
  return blocks->block_rows == 0 ? "no" : blocks->block_rows == 1 ? "1 x 128" : "128 x 128";
}

static rafter_status refuse(const rf_gpu *gpu, const rf_gemm_problem *problem) {
  const char *backend = rafter_backend_name(problem->backend);
  if (rf_gemm_is_fp8(problem) && !rf_backend_takes_fp8(problem->backend, false))
    return RF_UNSUPPORTED(
        "the operands are e4m3, which backend %s on %s cannot multiply; fp8 needs "
        "backend sm90 or sm100, so use fp16, bf16 or 4-bit weights",
        backend, gpu->name);
  if (!fp8_blocks_suit_a_gpu(problem))
    return RF_UNSUPPORTED("a has %s block scales and b has %s ones; a GPU takes none on either, or "
                          "1 x 128 on a with 128 x 128 on b",
                          blocks_text(&problem->a_blocks), blocks_text(&problem->b_blocks));
  /* Other dtypes get past such obstacles on the portable kernel. */
  const char *obstacle = !rf_gemm_is_fp8(problem)            ? NULL
                         : rf_is_blackwell(problem->backend) ? rf_blackwell_obstacle(problem)
                                                             : rf_dense_obstacle(problem);
  if (obstacle)
    return RF_UNSUPPORTED("no fp8 kernel takes M = %" PRId64 ", N = %" PRId64 ", K = %" PRId64
                          ": %s",
                          problem->m, problem->n, problem->k, obstacle);
  return RF_UNSUPPORTED("no %s tile fits L = %" PRId64 ", M = %" PRId64 ", N = %" PRId64
                        " on %s; split the call",
                        backend, problem->batch, problem->m, problem->n, gpu->name);
}

rafter_status rf_gemm_choose(const rf_gpu *gpu, const rf_gemm_problem *problem,
                             rf_gemm_plan *plan) {
  rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
  const int count = rf_gemm_candidates(gpu, problem, plans);
  if (count == 0) return refuse(gpu, problem);
  *plan = plans[0];
  for (int i = 1; i < count; i++)
    if (plans[i].predicted_us < plan->predicted_us) *plan = plans[i];
  return RAFTER_OK;
}

size_t rf_gemm_workspace_bytes(const rf_gpu *gpu, const rf_gemm_problem *problem) {
  if (problem->backend == RAFTER_BACKEND_CPU || has_no_output(problem)) return 0;
  if (problem->backend == RAFTER_BACKEND_SM80) return rf_gemm_sm80_workspace_bytes(gpu, problem);
  if (rf_is_blackwell(problem->backend)) return rf_gemm_blackwell_workspace_bytes(gpu, problem);
  /* Where the portable kernel stands in for Hopper's, it uses no workspace. */
  return rf_gemm_has_fp4_weights(problem) ? rf_gemm_sm90_workspace_bytes(problem) : 0;
}

void rf_gemm_plan_name(const rf_gemm_plan *plan, char *text, size_t capacity) {
  const char *backend = rafter_backend_name(plan->backend);
  if (plan->launches == 0)
    snprintf(text, capacity, "%s", backend);
  else if (rf_is_blackwell(plan->backend))
    rf_gemm_blackwell_plan_name(plan, text, capacity);
  else
    snprintf(text, capacity, "%s-m%dn%d-k%d%s%s%s%s", backend, plan->tile_m, plan->tile_n,
             plan->k_splits, plan->swap_ab ? "-swap" : "", plan->pack_activations ? "-pack" : "",
             plan->cluster > plan->k_splits ? "-pair" : "", plan->tail_steps ? "-tail" : "");
}

static rafter_status launch(const rf_gpu *gpu, const rf_gemm_problem *problem,
                            const rf_gemm_plan *plan, rafter_stream stream) {
  if (rf_is_blackwell(plan->backend)) return rf_gemm_blackwell_launch(gpu, problem, plan, stream);
  if (plan->backend == RAFTER_BACKEND_SM80)
    return RF_WITH_CUDA(rf_gemm_sm80_launch(problem, plan, stream));
  if (rf_gemm_has_fp4_weights(problem))
    return RF_WITH_CUDA(rf_gemm_sm90_launch(problem, plan, stream));
  return RF_WITH_CUDA(rf_gemm_sm90_dense_launch(problem, plan, stream));
}

rafter_status rf_gemm_run(const rafter_context *context, const rf_gemm_problem *problem,
                          const rf_gemm_plan *plan, rafter_stream stream) {
  if (has_no_output(problem)) return RAFTER_OK;
  if (plan->backend == RAFTER_BACKEND_CPU) {
    rf_gemm_reference(problem);
    return RAFTER_OK;
  }
  int previous = 0;
  RF_TRY(rf_gpu_enter(context->device.index, &previous));
  const rafter_status status = launch(&context->gpu, problem, plan, stream);
  rf_gpu_leave(context->device.index, previous);
  return status;
}
