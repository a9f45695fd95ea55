/* Choosing and running a GEMM kernel. */
#pragma once

#include "gemm/problem.h"

RF_BEGIN_C

typedef struct rf_gemm_plan {
  rafter_backend backend;
  int variant;        /* The kernel family's own number for a compiled tile. */
  int tile_m, tile_n; /* Tokens and weight rows of one block. */
  int k_splits;
  int tail_steps;        /* The last ones of every tile, which spare blocks take. */
  bool swap_ab;          /* The weights are the instruction's M side, and the tokens its N. */
  bool pack_activations; /* A pass over the activations comes first. */
  int stages;
  int threads, shared_bytes, cluster;
  int64_t blocks;
  int launches;
  size_t workspace_bytes; /* What this plan uses; at most rf_gemm_workspace_bytes. */
  double predicted_us;
} rf_gemm_plan;

enum { RF_GEMM_MAX_PLANS = 128 };

/* Lists every plan that can run the problem on its back end, and returns their number. */
int rf_gemm_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                       rf_gemm_plan plans[RF_GEMM_MAX_PLANS]);

/* The candidate that the cost model predicts to be fastest. */
rafter_status rf_gemm_choose(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_gemm_plan *plan);

/* Enough for every candidate, of this shape and of every smaller one. */
size_t rf_gemm_workspace_bytes(const rf_gpu *gpu, const rf_gemm_problem *problem);

/* A plan's name, unique among its problem's candidates, such as "sm90-m16n128-k2-swap". */
void rf_gemm_plan_name(const rf_gemm_plan *plan, char *text, size_t capacity);

/* Runs one of the problem's candidates. */
rafter_status rf_gemm_run(const rafter_context *context, const rf_gemm_problem *problem,
                          const rf_gemm_plan *plan, rafter_stream stream);

/* Each GPU back end's part of the above. Its candidates need M, N and L of at least 1. */
int rf_gemm_sm80_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_gemm_plan *plans);
size_t rf_gemm_sm80_workspace_bytes(const rf_gpu *gpu, const rf_gemm_problem *problem);
rafter_status rf_gemm_sm80_launch(const rf_gemm_problem *problem, const rf_gemm_plan *plan,
                                  rafter_stream stream);

int rf_gemm_sm90_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_gemm_plan *plans);
size_t rf_gemm_sm90_workspace_bytes(const rf_gemm_problem *problem);
rafter_status rf_gemm_sm90_launch(const rf_gemm_problem *problem, const rf_gemm_plan *plan,
                                  rafter_stream stream);

/* For FP16, BF16 and FP8 weights. These plans use no workspace. */
int rf_gemm_sm90_dense_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                  rf_gemm_plan *plans);
rafter_status rf_gemm_sm90_dense_launch(const rf_gemm_problem *problem, const rf_gemm_plan *plan,
                                        rafter_stream stream);

RF_END_C
