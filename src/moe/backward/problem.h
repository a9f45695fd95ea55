/* A checked call of moe_backward.h. */
#pragma once

#include "gemm/backward/pass.h"
#include "moe/backward/kernels.h"
#include "rafter/moe_backward.h"

/* An absent gradient has no dtype. A bias's has a row for each expert. */
typedef struct rf_mlp_gradients {
  rf_dense_matrix gate_up, down, gate_up_bias, down_bias;
  rafter_tensor given_gate_up, given_down; /* The weights themselves, as the caller gave them. */
} rf_mlp_gradients;

/* rafter_route_backward is a layer without x, and rafter_experts_backward one without a router. */
typedef struct rf_moe_backward_problem {
  rf_backward_call call;
  rf_moe_problem forward; /* With a router, its route has the kept logits. */
  rf_any_matrix d_out;
  /* An output of rafter_experts_backward, and an input of rafter_route_backward. The logits' is
   * the latter's output. */
  rf_dense_matrix d_weights, d_logits;
  rf_dense_matrix more_d_weights, more_d_logits; /* Inputs of rafter_moe_backward. */
  rf_dense_matrix d_x, d_router, d_router_bias, d_expert_scales, d_shared_gate;
  rf_dense_matrix d_router_input; /* It is d_x if the router sees x. */
  rf_mlp_gradients experts, shared;
  bool router_sees_x, in_place;
} rf_moe_backward_problem;

/* Each checks a whole call. Without `need_data`, pointers may be NULL and there is no workspace. */
rafter_status rf_route_backward_read_args(const rafter_context *context,
                                          const rafter_route_backward_args *given, bool need_data,
                                          rf_moe_backward_problem *p);
rafter_status rf_experts_backward_read_args(const rafter_context *context,
                                            const rafter_experts_backward_args *given,
                                            bool need_data, rf_moe_backward_problem *p);
rafter_status rf_moe_backward_read_args(const rafter_context *context,
                                        const rafter_moe_backward_args *given, bool need_data,
                                        rf_moe_backward_problem *p);

/* The steps on a GPU, and those of the cpu back end. */
void rf_moe_backward_steps(rf_pass *pass, const rf_backward_call *call);
void rf_moe_backward_reference(rf_pass *pass, const rf_backward_call *call);
