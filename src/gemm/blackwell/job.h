/* A GEMM on Blackwell: CUTLASS's kernel, and the passes that some problems need around it. */
#pragma once

#include "gemm/blackwell/call.h"
#include "gemm/problem.h"

RF_BEGIN_C

/* All addresses but the problem's own lie in its workspace. */
typedef struct rf_blackwell_job {
  rf_cutlass_call call;
  /* Where a pass first tiles the scales of a and of b; `scales` is NULL if they serve as they are.
   */
  rf_fp4_matrix tiled[2];
  void *gathered;    /* Groups with sources: the rows of `a` in the product's order. */
  float *row_scales; /* Groups with sources or row scales: each row's whole factor. */
  float *sums;       /* [M, N]: what a last pass applies the activation to. */
  size_t workspace_bytes;
} rf_blackwell_job;

/* The most patches that a product may have if K is to be halved. */
int64_t rf_blackwell_most_halved_patches(const rf_gpu *gpu);

/* Takes any problem whose operands are of one type. The workspace that it needs depends on no plan,
 * and grows with the shape. */
rf_blackwell_job rf_blackwell_arrange(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                      int k_splits, int cluster_m, int cluster_n);

/* NULL in a build without Blackwell's kernels. */
rf_cutlass_prepare *rf_cutlass_preparer(rf_cutlass_variant variant);

/* The three parts of a job, in the order in which they run. */
rafter_status rf_blackwell_launch_before(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                         const rf_blackwell_job *job, rafter_stream stream);
rafter_status rf_cutlass_run(rf_cutlass_variant variant, const rf_cutlass_call *call,
                             rafter_stream stream);
rafter_status rf_blackwell_launch_after(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                        const rf_blackwell_job *job, rafter_stream stream);

RF_END_C
