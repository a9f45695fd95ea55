/* The sm100 and sm120 back ends' part of gemm/plan.h. */
#pragma once

#include "gemm/blackwell/job.h"
#include "gemm/plan.h"

RF_BEGIN_C

static inline bool rf_is_blackwell(rafter_backend backend) {
  return backend == RAFTER_BACKEND_SM100 || backend == RAFTER_BACKEND_SM120;
}

/* Why none of CUTLASS's kernels takes the problem; NULL if one does. */
const char *rf_blackwell_obstacle(const rf_gemm_problem *problem);

/* The portable kernel's plans are among them wherever those may be the only or the fastest ones. */
int rf_gemm_blackwell_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                 rf_gemm_plan *plans);
size_t rf_gemm_blackwell_workspace_bytes(const rf_gpu *gpu, const rf_gemm_problem *problem);

/* For the plans of CUTLASS's kernels. */
void rf_gemm_blackwell_plan_name(const rf_gemm_plan *plan, char *text, size_t capacity);
rf_blackwell_job rf_blackwell_job_of(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                     const rf_gemm_plan *plan);
rafter_status rf_gemm_blackwell_launch(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                       const rf_gemm_plan *plan, rafter_stream stream);

RF_END_C
