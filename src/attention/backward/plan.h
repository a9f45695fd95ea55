/* Choosing and running the kernels of attention's backward pass. */
#pragma once

#include "attention/backward/problem.h"
#include "attention/plan.h"

RF_BEGIN_C

typedef struct rf_backward_plan {
  rafter_backend backend; /* sm80 where sm90 has no candidate. */
  /* Its launches and time include the first pass; its workspace is its own part alone. */
  rf_attention_kernel kernel;
} rf_backward_plan;

/* Lists every plan that can run the problem on its back end, and returns their number. */
int rf_backward_candidates(const rf_gpu *gpu, const rf_backward_problem *problem,
                           rf_backward_plan plans[RF_ATTENTION_MAX_KERNELS]);

/* The candidate that the cost model predicts to be fastest, or a refusal that names the cause. */
rafter_status rf_backward_choose(const rf_gpu *gpu, const rf_backward_problem *problem,
                                 rf_backward_plan *plan);

/* Enough for every candidate, of this shape and of every smaller one. */
size_t rf_backward_workspace_bytes(const rf_gpu *gpu, const rf_backward_problem *problem);

/* A plan's name, unique among its problem's candidates. */
void rf_backward_plan_name(const rf_backward_plan *plan, char *text, size_t capacity);

rafter_status rf_backward_run(const rafter_context *context, const rf_backward_problem *problem,
                              const rf_backward_plan *plan, rafter_stream stream);

/* The first pass, which each family's launcher starts with. It fills in d_out, lse_log2 and delta,
 * zeroes the first `zeroed_bytes` of the kernel's workspace (a multiple of 16), and zeroes the
 * gradients of tokens that belong to no sequence or lie past kv_lens. */
rafter_status rf_backward_prepare(const rf_backward_problem *problem, size_t zeroed_bytes,
                                  rafter_stream stream);
double rf_backward_prepare_us(const rf_gpu *gpu, const rf_backward_problem *problem,
                              size_t zeroed_bytes);

/* Follows a family's kernels, and reads lse_log2 and delta. */
rafter_status rf_backward_sinks(const rf_backward_problem *problem, rafter_stream stream);

/* Each kernel family's part. A family lists no candidate for a problem that it cannot compute. Its
 * kernels write dq, dk and dv for every sequence's q_len and k_len rows, either of which may be 0.
 * Only the portable family gets problems whose batch or capacities are 0. */
int rf_backward_sm80_candidates(const rf_gpu *gpu, const rf_backward_problem *problem,
                                rf_attention_kernel *kernels);
rafter_status rf_backward_sm80_launch(const rf_backward_problem *problem,
                                      const rf_attention_kernel *kernel, rafter_stream stream);

int rf_backward_sm90_candidates(const rf_gpu *gpu, const rf_backward_problem *problem,
                                rf_attention_kernel *kernels);
size_t rf_backward_sm90_workspace_bytes(const rf_gpu *gpu, const rf_backward_problem *problem);
rafter_status rf_backward_sm90_launch(const rf_backward_problem *problem,
                                      const rf_attention_kernel *kernel, rafter_stream stream);

RF_END_C
