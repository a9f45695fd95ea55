/* The kernels that backward passes need beside the GEMM. With `overlap`, which needs Hopper, each
 * starts while the one before still runs. */
#pragma once

#include "gemm/plan.h"

RF_BEGIN_C

/* Runs of consecutive rows. */
typedef struct rf_row_groups {
  int64_t count, rows;
  const int32_t *ends;    /* [count], on the device. They rise, and are at most `rows`. */
  const int32_t *sources; /* Optional; [rows]: the row that each one stands for. */
} rf_row_groups;

/* A product whose K is cut into groups: out[g] = sorted^T * gathered, over the rows of group g.
 * Only `gathered` is read through groups.sources. All three have the same 16-bit dtype. */
typedef struct rf_outer_product {
  rf_row_groups groups;
  int64_t m, n;                     /* Columns of `sorted`, and of `gathered`. */
  rf_dense_matrix sorted, gathered; /* Their rows are contiguous. */
  rf_dense_matrix out;              /* [count, m, n], in either layout. */
} rf_outer_product;

/* Hopper's kernel if the back end is sm90 and that kernel can; otherwise the portable one. */
rafter_status rf_outer_choose(const rf_gpu *gpu, rafter_backend backend,
                              const rf_outer_product *product, rf_gemm_plan *plan);

/* What Hopper's shell sees: a batch for each group, with `sorted` as its tokens and `gathered` as
 * its weights. */
rf_gemm_problem rf_outer_as_gemm(const rf_outer_product *product);

enum { RF_OUTER_SM80_VARIANT = 9 }; /* Of rf_sm80_gemm_tiles: the largest for dense weights. */

rafter_status rf_outer_sm80_launch(const rf_outer_product *product, const rf_gemm_plan *plan,
                                   rafter_stream stream);
rafter_status rf_outer_sm90_launch(const rf_outer_product *product, const rf_gemm_plan *plan,
                                   rafter_stream stream);

/* Matrices of FP16, BF16 or FP32, with any strides. */
typedef struct rf_any_matrix {
  const void *data;
  rafter_dtype dtype;
  int64_t batch_stride, row_stride, column_stride;
} rf_any_matrix;

/* out[g] = the sum of group g's rows. Without ends, group g is all the rows of matrix g. */
typedef struct rf_row_sums {
  rf_row_groups groups;
  int64_t columns;
  rf_any_matrix values;
  const float *row_scales; /* Optional; [rows]. */
  rf_dense_matrix out;     /* [count, columns] */
} rf_row_sums;

rafter_status rf_row_sums_launch(const rf_row_sums *sums, bool overlap, rafter_stream stream);

/* to = from * scale, for a scale of each column. With group_ends, a row takes its group's. */
typedef struct rf_scaled_copy {
  int64_t batch, rows, columns;
  rf_any_matrix from;
  rf_row_scale scale;        /* A pass takes one without groups for none. */
  const int32_t *group_ends; /* Optional; [groups], and rising. */
  int groups;
  rf_dense_matrix to; /* 16-bit, contiguous but for padding each row to 16 bytes. */
} rf_scaled_copy;

rafter_status rf_scaled_copy_launch(const rf_scaled_copy *copy, bool overlap, rafter_stream stream);

/* Makes a caller's ends what they count as: at least the one before, and at most groups->rows. */
rafter_status rf_clamp_ends_launch(const rf_row_groups *groups, int32_t *clamped, bool overlap,
                                   rafter_stream stream);

RF_END_C
