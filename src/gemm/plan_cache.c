/* Choosing a plan takes about as long as launching it, and a model's layers repeat a few shapes.
 * So each thread remembers its latest choices. */
#include "gemm/plan_cache.h"

#include <string.h>

typedef struct remembered_plan {
  rf_gemm_problem problem;
  int device, sm_count; /* A context may leave some of its device's SMs to other work. */
  rf_gemm_plan plan;
} remembered_plan;

enum { REMEMBERED_PLANS = 16, LARGEST_ALIGNMENT = 128 };

/* Cuts an address down to what a planner may ask of it: whether it is NULL, and its alignment. */
static void *alignment_of(const void *address) {
  const uintptr_t kept = address ? LARGEST_ALIGNMENT + (uintptr_t)address % LARGEST_ALIGNMENT : 0;
  return (void *)kept; /* NOLINT(performance-no-int-to-ptr) */
}

static void forget_values(rf_row_scale *scale) {
  scale->values = NULL;
  scale->constant = 0;
}

static void forget_operand(rf_fp4_matrix *matrix) {
  matrix->codes = alignment_of(matrix->codes);
  matrix->scales = alignment_of(matrix->scales);
  forget_values(&matrix->global_scale);
}

static void forget_data(rf_gemm_problem *problem) {
  problem->a.data = alignment_of(problem->a.data);
  problem->out.data = alignment_of(problem->out.data);
  problem->preactivations.data = alignment_of(problem->preactivations.data);
  problem->bias.data = alignment_of(problem->bias.data);
  problem->workspace = alignment_of(problem->workspace);
  problem->workspace_size = 0;
  forget_operand(&problem->a_fp4);
  forget_operand(&problem->b);
  problem->b_dense.data = alignment_of(problem->b_dense.data);
  problem->a_blocks.values = alignment_of(problem->a_blocks.values);
  problem->b_blocks.values = alignment_of(problem->b_blocks.values);
  problem->groups.ends = alignment_of(problem->groups.ends);
  problem->groups.sources = alignment_of(problem->groups.sources);
  problem->groups.row_scales = alignment_of(problem->groups.row_scales);
  problem->groups.tickets = alignment_of(problem->groups.tickets);
  forget_values(&problem->a_scale);
  forget_values(&problem->b_scale);
  forget_values(&problem->scale);
}

/* Covers whatever a planner may come to read. Padding that differs costs only a new choice. */
static bool same_bytes(const rf_gemm_problem *a, const rf_gemm_problem *b) {
  return memcmp(a, b, sizeof *a) == 0; /* NOLINT(*-suspicious-memory-comparison,cert-*) */
}

rafter_status rf_gemm_choose_or_recall(const rafter_context *context,
                                       const rf_gemm_problem *problem, rf_gemm_plan *plan) {
  static _Thread_local remembered_plan recent[REMEMBERED_PLANS];
  static _Thread_local unsigned oldest;
  rf_gemm_problem key = *problem;
  forget_data(&key);
  for (int i = 0; i < REMEMBERED_PLANS; i++)
    if (recent[i].device == context->device.index && recent[i].sm_count == context->gpu.sm_count &&
        same_bytes(&recent[i].problem, &key)) {
      *plan = recent[i].plan;
      return RAFTER_OK;
    }
  RF_TRY(rf_gemm_choose(&context->gpu, problem, plan));
  recent[oldest++ % REMEMBERED_PLANS] =
      (remembered_plan){key, context->device.index, context->gpu.sm_count, *plan};
  return RAFTER_OK;
}
