#include "attention/backward/plan.h"

#include <stdio.h>

#include "attention/backward/reference.h"
#include "model/machine.h"

enum { PART_ALIGNMENT = 256 };

/* Offsets into the workspace, from its first aligned byte. The LSE is at zero. */
typedef struct workspace_parts {
  int64_t delta, d_out, kernel;
} workspace_parts;

static int64_t d_out_elements(const rf_attention_problem *problem) {
  const int64_t tokens =
      (problem->cu_seqlens_q ? 1 : problem->batch) * (int64_t)problem->q_capacity;
  return tokens * problem->heads * problem->v_dim;
}

static workspace_parts divide_workspace(const rf_backward_problem *problem) {
  const rf_attention_problem *forward = &problem->forward;
  const int64_t per_query = forward->heads * rf_padded_rows(forward) * (int64_t)sizeof(float);
  const int64_t copy = problem->copies_d_out ? 2 * d_out_elements(forward) : 0;
  return (workspace_parts){per_query, 2 * per_query,
                           2 * per_query + rf_round_up(copy, PART_ALIGNMENT)};
}

size_t rf_backward_workspace_bytes(const rf_gpu *gpu, const rf_backward_problem *problem) {
  if (problem->forward.backend == RAFTER_BACKEND_CPU) return 0;
  const bool hopper = problem->forward.backend == RAFTER_BACKEND_SM90;
  return PART_ALIGNMENT + (size_t)divide_workspace(problem).kernel +
         (hopper ? rf_backward_sm90_workspace_bytes(gpu, problem) : 0);
}

double rf_backward_prepare_us(const rf_gpu *gpu, const rf_backward_problem *problem,
                              size_t zeroed_bytes) {
  const double bytes =
      2.0 * (double)d_out_elements(&problem->forward) * (2 + problem->copies_d_out);
  return RF_LAUNCH_US + (bytes + (double)zeroed_bytes) / rf_memory_bytes_per_us(gpu);
}

int rf_backward_candidates(const rf_gpu *gpu, const rf_backward_problem *problem,
                           rf_backward_plan plans[RF_ATTENTION_MAX_KERNELS]) {
  if (problem->forward.backend == RAFTER_BACKEND_CPU) {
    plans[0] = (rf_backward_plan){.backend = RAFTER_BACKEND_CPU};
    return 1;
  }
  rf_attention_kernel kernels[RF_ATTENTION_MAX_KERNELS];
  rafter_backend backend = problem->forward.backend;
  int count =
      backend == RAFTER_BACKEND_SM90 ? rf_backward_sm90_candidates(gpu, problem, kernels) : 0;
  if (count == 0) {
    backend = RAFTER_BACKEND_SM80;
    count = rf_backward_sm80_candidates(gpu, problem, kernels);
  }
  for (int i = 0; i < count; i++) plans[i] = (rf_backward_plan){backend, kernels[i]};
  return count;
}

rafter_status rf_backward_choose(const rf_gpu *gpu, const rf_backward_problem *problem,
                                 rf_backward_plan *plan) {
  rf_backward_plan plans[RF_ATTENTION_MAX_KERNELS];
  const int count = rf_backward_candidates(gpu, problem, plans);
  if (count == 0)
    return RF_UNSUPPORTED("%d sequences with %d heads need more blocks than a launch may have; "
                          "divide the call",
                          problem->forward.batch, problem->forward.heads);
  *plan = plans[0];
  for (int i = 1; i < count; i++)
    if (plans[i].kernel.predicted_us < plan->kernel.predicted_us) *plan = plans[i];
  return RAFTER_OK;
}

void rf_backward_plan_name(const rf_backward_plan *plan, char *text, size_t capacity) {
  const rf_attention_kernel *kernel = &plan->kernel;
  const char *backend = rafter_backend_name(plan->backend);
  if (plan->backend == RAFTER_BACKEND_CPU)
    snprintf(text, capacity, "%s", backend);
  else
    snprintf(text, capacity, "%s-backward%d-q%dk%d-s%d", backend, kernel->variant, kernel->tile_q,
             kernel->tile_k, kernel->splits);
}

static rf_backward_problem with_workspace(const rf_backward_problem *given) {
  rf_backward_problem problem = *given;
  const rf_attention_problem *forward = &given->forward;
  const workspace_parts parts = divide_workspace(given);
  uint8_t *start = (uint8_t *)forward->workspace + -(uintptr_t)forward->workspace % PART_ALIGNMENT;
  problem.lse_log2 = (float *)start;
  problem.delta = (float *)(start + parts.delta);
  problem.kernel_workspace = start + parts.kernel;
  problem.d_out = given->given_d_out;
  if (given->copies_d_out) {
    const int64_t token_stride = (int64_t)forward->heads * forward->v_dim;
    const bool has_batch = !forward->cu_seqlens_q && forward->batch > 1;
    problem.d_out = (rf_head_tensor){
        start + parts.d_out, forward->q.dtype, has_batch ? forward->q_capacity * token_stride : 0,
        forward->q_capacity > 1 ? token_stride : 0, forward->heads > 1 ? forward->v_dim : 0};
  }
  return problem;
}

static rafter_status launch_kernels(const rf_backward_problem *given, const rf_backward_plan *plan,
                                    rafter_stream stream) {
  const rf_backward_problem problem = with_workspace(given);
  if (plan->backend == RAFTER_BACKEND_SM90)
    RF_TRY(RF_WITH_CUDA(rf_backward_sm90_launch(&problem, &plan->kernel, stream)));
  else
    RF_TRY(RF_WITH_CUDA(rf_backward_sm80_launch(&problem, &plan->kernel, stream)));
  return problem.d_sinks ? RF_WITH_CUDA(rf_backward_sinks(&problem, stream)) : RAFTER_OK;
}

rafter_status rf_backward_run(const rafter_context *context, const rf_backward_problem *problem,
                              const rf_backward_plan *plan, rafter_stream stream) {
  if (plan->backend == RAFTER_BACKEND_CPU) {
    rf_backward_reference(problem);
    return RAFTER_OK;
  }
  int previous = 0;
  RF_TRY(rf_gpu_enter(context->device.index, &previous));
  const rafter_status status = launch_kernels(problem, plan, stream);
  rf_gpu_leave(context->device.index, previous);
  return status;
}
