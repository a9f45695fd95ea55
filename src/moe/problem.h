/* Checked calls of moe.h, in the form that the planner, the reference and the kernels read. */
#pragma once

#include "gemm/problem.h"
#include "rafter/moe.h"

RF_BEGIN_C

/* Added to the sum that renormalises a token's weights, since all of its scores may be zero. */
#define RF_LEAST_SCORE_SUM 1e-20F

/* An absent matrix has no dtype. */
typedef struct rf_route_problem {
  int64_t tokens;
  int experts, top_k;
  int groups, top_groups; /* Zero unless some group is left out. */
  rafter_score score;
  bool renormalize;
  float routed_scale;
  rf_dense_matrix logits, selection_bias, expert_scales;
  rf_dense_matrix ids, weights;
} rf_route_problem;

/* logits = x * weights^T + bias, in FP32: a router, or a shared expert's gate. */
typedef struct rf_logits_problem {
  int64_t tokens, k;
  int outputs; /* Zero if the layer has no such part. */
  rf_dense_matrix x, weights, bias, logits;
} rf_logits_problem;

/* The weights' side of two GEMMs: L, N and K, `b` with its scales, the bias and the activation. */
typedef struct rf_mlp {
  rf_gemm_problem gate_up, down;
} rf_mlp;

/* rafter_experts is a layer without a router, whose ids and weights are inputs. A layer without
 * `out` only routes. */
typedef struct rf_moe_problem {
  int64_t hidden;
  rf_dense_matrix x, out;
  rf_logits_problem router, shared_gate;
  rf_route_problem route;
  rf_mlp experts, shared;
  bool has_shared, weight_on_input;
  /* Above zero where the tokens came from other ranks: the likely share of slots that are skipped.
   * A row of `out` whose slots are all skipped is then not written. */
  double skipped_share;
  rafter_backend backend; /* Never RAFTER_BACKEND_AUTO. */
  void *workspace;
} rf_moe_problem;

/* Without a bias or groups, the logits give the scores' order, and do not saturate as those do. */
RF_INLINE bool rf_ranks_by_logit(const rf_route_problem *route) {
  return !route->selection_bias.dtype && !route->groups;
}

/* The expert in a token's slot, or -1 if the slot is skipped. */
RF_INLINE int rf_expert_at(const rf_dense_matrix *ids, int experts, int64_t token, int slot) {
  const int64_t index = token * ids->row_stride + slot;
  const int64_t id = ids->dtype == RAFTER_I64 ? ((const int64_t *)ids->data)[index]
                                              : ((const int32_t *)ids->data)[index];
  return id >= 0 && id < experts ? (int)id : -1;
}

RF_INLINE void rf_store_expert(const rf_dense_matrix *ids, int64_t token, int slot, int expert) {
  const int64_t index = token * ids->row_stride + slot;
  if (ids->dtype == RAFTER_I64)
    ((int64_t *)ids->data)[index] = expert;
  else
    ((int32_t *)ids->data)[index] = expert;
}

/* Each checks a whole call. Without `need_data`, pointers may be NULL and there is no workspace. */
rafter_status rf_route_read_args(const rafter_context *context, const rafter_route_args *args,
                                 rf_route_problem *problem, rafter_backend *backend);
rafter_status rf_experts_read_args(const rafter_context *context, const rafter_experts_args *args,
                                   bool need_data, rf_moe_problem *problem);
rafter_status rf_moe_read_args(const rafter_context *context, const rafter_moe_args *args,
                               bool need_data, rf_moe_problem *problem);

/* The same for one rank of a layer with `total_experts`, which the router and the ids then count.
 * Exactly one of `moe` and `experts` is given. The workspace's size is left to the caller. */
rafter_status rf_moe_read_rank(const rafter_context *context, const rafter_moe_args *moe,
                               const rafter_experts_args *experts, int total_experts,
                               bool need_data, rf_moe_problem *problem);

/* The cpu back end. */
void rf_route_reference(const rf_route_problem *problem);
void rf_moe_reference(const rf_moe_problem *problem);
size_t rf_moe_reference_workspace_bytes(const rf_moe_problem *problem);

/* One token's problem->experts scores, from as many logits. */
void rf_compute_scores(const rf_route_problem *problem, const double *logits, double *scores);

/* Its routing of one token: problem->top_k ids and weights from problem->experts logits. */
void rf_route_token(const rf_route_problem *problem, const double *logits, int *ids,
                    double *weights);

RF_END_C
