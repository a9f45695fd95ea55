/* A checked GEMM call, in the form that the planner, the reference and the kernels read. */
#pragma once

#include "core/context.h"
#include "formats/fp8_matrix.h"
#include "rafter/gemm.h"

RF_BEGIN_C

/* Strides count elements, and are zero along a dimension of size 1. */
typedef struct rf_dense_matrix {
  void *data;
  rafter_dtype dtype;
  int64_t row_stride, batch_stride;
  bool k_strided; /* Rows are contiguous and K is not; `row_stride` then steps along K. */
} rf_dense_matrix;

/* A grouped GEMM: `a` and `out` are one matrix of M rows, cut into `batch` groups of consecutive
 * rows, and group g takes matrix g of `b`, of the scales and of the bias. */
typedef struct rf_gemm_groups {
  const int32_t *ends; /* [batch], on the device, and clamped to rise within M. */
  bool grouped;
  bool settled;   /* `ends` is final before the previous kernel lets this one start. */
  bool zero_rest; /* Rows past the last end are zeroed; otherwise they are not written. */
  /* Optional, [M] each, and defined only up to the last end. Row i of the product then reads row
   * sources[i] of `a` and of its scales, and is multiplied by row_scales[i] before the bias. */
  const int32_t *sources;
  const float *row_scales;
  int64_t source_rows; /* Rows of `a`. */
  /* The device holds the groups' real sizes, so a planner assumes this many even ones. */
  int64_t likely_groups;
  /* Optional: a counter on the device that is zero whenever `ends` is final. Blocks may then draw
   * their tiles from it, which evens out their work. */
  uint32_t *tickets;
} rf_gemm_groups;

typedef enum rf_activation {
  RF_ACTIVATION_NONE = 0,
  RF_ACTIVATION_RELU2,
  /* The gated ones join a gate column and an up column, so `out` has N / 2. */
  RF_ACTIVATION_SWIGLU,
  RF_ACTIVATION_GEGLU,          /* GELU by its tanh form. */
  RF_ACTIVATION_CLAMPED_SWIGLU, /* g * sigmoid(1.702 g) * (u + 1), g <= 7, u within +-7. */
} rf_activation;

typedef struct rf_gemm_problem {
  int64_t batch, m, n, k; /* On a GPU each is below 2^31. */
  rf_dense_matrix a;      /* With dtype RAFTER_F4_E2M1, the operand is `a_fp4`. */
  rf_fp4_matrix a_fp4;
  rf_fp4_matrix b;               /* Unless `b_dense` has a dtype. */
  rf_dense_matrix b_dense;       /* FP16, BF16 or E4M3, like `a`. */
  rf_row_scale a_scale, b_scale; /* Of E4M3 operands. */
  rf_fp8_blocks a_blocks, b_blocks;
  rf_gemm_groups groups;
  rf_activation activation; /* Follows the bias; grouped problems only. */
  bool interleaved;         /* Gate and up rows of `b` alternate; otherwise the gates come first. */
  rf_dense_matrix out;
  /* Optional; [M, N], with an activation and without FP8: also gets what the activation is given,
   * in 16 bits and with each gate just before its up. Its rows start on multiples of 16 bytes. */
  rf_dense_matrix preactivations;
  rf_dense_matrix bias; /* One row; RAFTER_DTYPE_NONE if absent. */
  rf_row_scale scale;
  rafter_backend backend; /* Never RAFTER_BACKEND_AUTO. */
  void *workspace;
  size_t workspace_size;
} rf_gemm_problem;

RF_INLINE bool rf_gemm_is_w4a4(const rf_gemm_problem *problem) {
  return problem->a.dtype == RAFTER_F4_E2M1;
}

RF_INLINE bool rf_gemm_has_fp4_weights(const rf_gemm_problem *problem) {
  return problem->b_dense.dtype == RAFTER_DTYPE_NONE;
}

RF_INLINE bool rf_gemm_is_gated(const rf_gemm_problem *problem) {
  return problem->activation >= RF_ACTIVATION_SWIGLU;
}

RF_INLINE bool rf_gemm_is_fp8(const rf_gemm_problem *problem) {
  return problem->b_dense.dtype == RAFTER_F8_E4M3;
}

RF_INLINE int64_t rf_gemm_out_columns(const rf_gemm_problem *problem) {
  return rf_gemm_is_gated(problem) ? problem->n / 2 : problem->n;
}

/* Whether every run of consecutive elements starts on a multiple of 16 bytes. */
bool rf_dense_is_aligned(const rf_dense_matrix *matrix);

/* Checks weights of any format and layout, and fills `b` or `b_dense` and `b_blocks`. Whichever
 * of `b.global_scale` and `b_scale` they lack is 1. */
rafter_status rf_gemm_read_weights(const char *name, const rafter_tensor *b, bool need_data,
                                   rf_gemm_problem *problem);

/* Checks everything but the workspace. Without `need_data`, pointers may be NULL. */
rafter_status rf_gemm_read_args(const rafter_context *context, const rafter_gemm_args *args,
                                bool need_data, rf_gemm_problem *problem);

/* For arguments that passed the above: the workspace has `needed` bytes that no tensor shares. */
rafter_status rf_gemm_check_workspace(const rafter_gemm_args *args, size_t needed);

/* The cpu back end. Its `out` may also be RAFTER_F64, which leaves the results unrounded. */
void rf_gemm_reference(const rf_gemm_problem *problem);

RF_END_C
