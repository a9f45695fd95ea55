/* A checked call of gemm_backward.h. */
#pragma once

#include "gemm/backward/pass.h"
#include "rafter/gemm_backward.h"

/* An absent gradient has no dtype. */
typedef struct rf_gemm_backward_problem {
  rf_backward_call call;
  rf_gemm_problem forward; /* Without its output and its bias. */
  rafter_tensor b;         /* As the caller gave it. */
  bool scaled;             /* The forward call has a scale. */
  rf_any_matrix d_out;
  rf_dense_matrix d_a, d_b, d_bias;
} rf_gemm_backward_problem;

/* Checks a whole call. Without `need_data`, pointers may be NULL and there is no workspace. */
rafter_status rf_gemm_backward_read_args(const rafter_context *context,
                                         const rafter_gemm_backward_args *given, bool need_data,
                                         rf_gemm_backward_problem *problem);

/* The steps on a GPU, and those of the cpu back end. */
void rf_gemm_backward_steps(rf_pass *pass, const rf_backward_call *call);
void rf_gemm_backward_reference(rf_pass *pass, const rf_backward_call *call);
