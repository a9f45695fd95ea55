/* The Hopper backward kernel's candidates for a problem, and what they cost. */
#include <math.h>

#include "attention/backward/sm90/shapes.h"
#include "model/machine.h"

/* Measured on an H100. */
enum {
  SPECIAL_FUNCTION_CYCLES = 8,  /* Of one exponential or tanh in a warp. */
  STEP_CYCLES = 200,            /* Barriers, and the tensor cores' waits for a warpgroup. */
  SUMMED_BYTES_PER_CLOCK = 128, /* What adding dq to its sums takes from the tensor cores' feed. */
  TASK_BOUNDARY_CYCLES = 3000,
  FILL_AND_DRAIN_CYCLES = 5000,
};

static bool fits(const rf_pass_shape *shape, const rf_attention_problem *problem) {
  return shape->qk_dim >= problem->qk_dim && shape->v_dim >= problem->v_dim;
}

static bool can_run(const rf_backward_problem *problem) {
  const rf_attention_problem *p = &problem->forward;
  if (p->batch == 0 || p->q_capacity == 0 || p->k_capacity == 0) return false;
  /* Half of a counter's range leaves room for the tickets that end the blocks. */
  const int64_t slots =
      rf_max(rf_own_slots(p, false, RF_PASS_OWN_ROWS), rf_own_slots(p, true, RF_PASS_OWN_ROWS));
  return slots <= INT32_MAX / 2 / p->heads &&
         rf_rows_can_be_mapped(&p->q, rf_rows_extent_of(p, &p->q)) &&
         rf_rows_can_be_mapped(&p->k, rf_rows_extent_of(p, &p->k)) &&
         rf_rows_can_be_mapped(&p->v, rf_rows_extent_of(p, &p->v)) &&
         (problem->copies_d_out ||
          rf_rows_can_be_mapped(&problem->given_d_out, rf_rows_extent_of(p, &p->out)));
}

static size_t dq_sum_bytes(const rf_attention_problem *problem, const rf_pass_shape *shape) {
  if (!rf_pass_adds_dq(*shape)) return 0;
  return (size_t)(problem->heads * rf_padded_rows(problem)) * (size_t)shape->qk_dim * sizeof(float);
}

/* Larger dims need no sums, but the size must cover the smaller ones, which do. */
size_t rf_backward_sm90_workspace_bytes(const rf_backward_problem *problem) {
  size_t sums = 0;
  for (int i = 0; i < RF_COUNT(rf_pass_shapes) && !problem->deterministic; i++) {
    const rf_pass_shape *shape = &rf_pass_shapes[i];
    if (!rf_pass_adds_dq(*shape)) continue;
    sums = dq_sum_bytes(&problem->forward, shape);
    if (fits(shape, &problem->forward)) break;
  }
  return RF_PASS_COUNTER_BYTES + sums;
}

static double step_cycles(const rf_gpu *gpu, const rf_pass_shape *shape, bool capped) {
  const int rows = shape->streamed_rows;
  const bool sums_scoring = shape->gradients != RF_DV;
  const bool sums_mixing = shape->gradients != RF_DQ && shape->gradients != RF_DK;
  const double recomputed =
      (shape->qk_dim + sums_scoring * shape->v_dim) / 16.0 * rf_wgmma_cycles(gpu, rows, false);
  const double summed = rows / 16.0 *
                        (sums_scoring * rf_wgmma_cycles(gpu, shape->qk_dim, true) +
                         sums_mixing * rf_wgmma_cycles(gpu, shape->v_dim, true));
  const double dq_elements = rf_pass_adds_dq(*shape) ? rows * shape->qk_dim : 0;
  const double dq =
      dq_elements / (64 * 64) * RF_PASS_OWN_ROWS / 16 * rf_wgmma_cycles(gpu, 64, false) +
      dq_elements * sizeof(float) / SUMMED_BYTES_PER_CLOCK;
  const double softmax = (capped ? 2 : 1) * SPECIAL_FUNCTION_CYCLES * rows;
  return rf_overlapped(2 * (recomputed + summed) + dq, softmax) + STEP_CYCLES;
}

static double pass_us(const rf_gpu *gpu, const rf_attention_problem *problem,
                      const rf_pass_shape *shape) {
  const bool owns_keys = shape->gradients != RF_DQ;
  const rf_streamed_rows rows =
      rf_streamed_rows_of(problem, owns_keys, RF_PASS_OWN_ROWS, shape->streamed_rows);
  const int heads = owns_keys ? problem->heads / problem->kv_heads : 1;
  const double row_cycles =
      heads * step_cycles(gpu, shape, problem->softcap > 0) / shape->streamed_rows;
  const double waves = rf_own_blocks(problem, owns_keys, RF_PASS_OWN_ROWS) / gpu->sm_count;
  const double busy = fmax((rows.most > rows.mean ? waves : ceil(waves)) *
                               (rows.mean * row_cycles + TASK_BOUNDARY_CYCLES),
                           rows.most * row_cycles + TASK_BOUNDARY_CYCLES);
  return RF_LAUNCH_US + (busy + FILL_AND_DRAIN_CYCLES) / rf_loaded_clock_hz(gpu) * 1e6;
}

static rf_attention_kernel candidate(const rf_gpu *gpu, const rf_backward_problem *problem,
                                     int first) {
  const rf_attention_problem *forward = &problem->forward;
  const rf_pass_shape *shape = &rf_pass_shapes[first];
  const size_t sum_bytes = dq_sum_bytes(forward, shape);
  rf_attention_kernel kernel = {.launches = 1,
                                .variant = first,
                                .tile_q = shape->streamed_rows,
                                .tile_k = RF_PASS_OWN_ROWS,
                                .splits = 1,
                                .stages = shape->stages,
                                .threads = rf_pass_threads(*shape),
                                .shared_bytes = rf_pass_shared_bytes(*shape),
                                .cluster = 1,
                                .blocks = gpu->sm_count,
                                .workspace_bytes = RF_PASS_COUNTER_BYTES + sum_bytes,
                                .predicted_us = rf_backward_prepare_us(gpu, problem, sum_bytes)};
  if (sum_bytes > 0) { /* A last kernel reads the sums, and writes half as much. */
    kernel.launches++;
    kernel.predicted_us += RF_LAUNCH_US + 1.5 * (double)sum_bytes / rf_memory_bytes_per_us(gpu);
  }
  do {
    kernel.launches++;
    kernel.predicted_us += pass_us(gpu, forward, shape);
  } while (!rf_pass_is_last(*shape++));
  return kernel;
}

int rf_backward_sm90_candidates(const rf_gpu *gpu, const rf_backward_problem *problem,
                                rf_attention_kernel *kernels) {
  if (!can_run(problem)) return 0;
  const bool may_add_dq = !problem->deterministic && problem->forward.softcap == 0;
  int count = 0;
  for (int first = 0;; first++) { /* Each pair of dims ends with the plan that always works. */
    const rf_pass_shape *shape = &rf_pass_shapes[first];
    if (!fits(shape, &problem->forward)) continue;
    if (may_add_dq || !rf_pass_adds_dq(*shape)) kernels[count++] = candidate(gpu, problem, first);
    if (!rf_pass_adds_dq(*shape)) return count;
  }
}
