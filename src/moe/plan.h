/* A layer on a GPU: a list of steps, and the workspace that they pass their results through. */
#pragma once

#include "formats/fp8_convert.h"
#include "gemm/plan.h"
#include "moe/kernels.h"

RF_BEGIN_C

typedef enum rf_moe_step_kind {
  RF_STEP_LOGITS,
  RF_STEP_ROUTE,
  RF_STEP_DISPATCH,
  RF_STEP_QUANTIZE,
  RF_STEP_GEMM,
  RF_STEP_COMBINE,
} rf_moe_step_kind;

typedef struct rf_moe_step {
  rf_moe_step_kind kind;
  const char *name;
  union {
    rf_logits_problem logits;
    rf_dispatch dispatch; /* Also for routing. */
    rf_fp8_conversion conversion;
    rf_gemm_problem gemm;
    rf_combine combine;
  };
  rf_gemm_plan gemm_plan;
} rf_moe_step;

enum { RF_MOE_MAX_STEPS = 13 };

typedef struct rf_moe_plan {
  int step_count; /* Zero on the CPU, and without tokens. */
  rf_moe_step steps[RF_MOE_MAX_STEPS];
} rf_moe_plan;

/* Enough for every choice of GEMM plans, of this shape and of every smaller one. */
size_t rf_moe_workspace_bytes(const rf_gpu *gpu, const rf_moe_problem *problem);

/* Lists the steps without their GEMMs' plans, and returns the workspace's size. */
size_t rf_moe_list_steps(const rf_gpu *gpu, const rf_moe_problem *p, rf_moe_plan *plan);

/* Lists the steps, and picks each GEMM's plan. Another of its candidates may be put in its place.
 */
rafter_status rf_moe_choose(const rafter_context *context, const rf_moe_problem *problem,
                            rf_moe_plan *plan);

/* Its second half, for steps that are listed already. */
rafter_status rf_moe_choose_gemms(const rafter_context *context, rf_moe_plan *plan);

/* Reads a call that is about to run, and keeps the steps that checking its workspace lists. Exactly
 * one of `moe` and `experts` is given. */
rafter_status rf_moe_read_steps(const rafter_context *context, const rafter_moe_args *moe,
                                const rafter_experts_args *experts, rf_moe_problem *problem,
                                rf_moe_plan *plan);

int rf_moe_launches(const rf_moe_plan *plan);

/* How many experts get a token, if each token picks top_k of them at random. */
double rf_likely_experts(int experts, int top_k, int64_t tokens);

rafter_status rf_moe_run(const rafter_context *context, const rf_moe_problem *problem,
                         const rf_moe_plan *plan, rafter_stream stream);

RF_END_C
