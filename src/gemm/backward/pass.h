/* A backward pass is a function that lists its steps. It is gone through once to measure the
 * workspace, once to plan, so that a call which fails has written nothing, and once to run.
 *
 * A step whose output is absent or empty is left out, and so is any step after a failure. */
#pragma once

#include "gemm/backward/kernels.h"
#include "gemm/workspace.h"

typedef enum rf_pass_stage { RF_PASS_MEASURE, RF_PASS_PLAN, RF_PASS_RUN } rf_pass_stage;

typedef struct rf_pass {
  const rafter_context *context;
  rafter_backend backend;
  rafter_stream stream;
  rf_pass_stage stage;
  rf_workspace memory;
  size_t most_used;
  rafter_status status;
  int launches;
  char steps[1024]; /* Their names, from planning. */
} rf_pass;

/* A checked call. */
typedef struct rf_backward_call {
  void (*list_steps)(rf_pass *pass, const struct rf_backward_call *call);
  rafter_backend backend; /* Never RAFTER_BACKEND_AUTO. */
  void *workspace;
} rf_backward_call;

size_t rf_pass_workspace_bytes(const rafter_context *context, const rf_backward_call *call);

/* What the public functions do with a checked call. */
rafter_status rf_pass_give_size(const rafter_context *context, const rf_backward_call *call,
                                size_t *size);
rafter_status rf_pass_run(const rafter_context *context, const rf_backward_call *call,
                          rafter_stream stream);
rafter_status rf_pass_describe(const rafter_context *context, const rf_backward_call *call,
                               char *text, size_t capacity);

/* Counts a step, and says whether to run it now. */
bool rf_pass_step(rf_pass *pass, const char *name, int launches);

/* A step that is one of the launchers of a kernels.h. */
#define RF_PASS_LAUNCH(pass, name, launcher, ...)                                                  \
  do {                                                                                             \
    if (rf_pass_step(pass, name, 1))                                                               \
      (pass)->status = RF_WITH_CUDA(                                                               \
          launcher(__VA_ARGS__, (pass)->backend == RAFTER_BACKEND_SM90, (pass)->stream));          \
  } while (0)

/* Frees what was taken since memory.used was `mark`, for later steps. */
void rf_pass_release(rf_pass *pass, size_t mark);

/* Its rows start on multiples of 16 bytes. */
rf_dense_matrix rf_pass_take_matrix(rf_pass *pass, rafter_dtype dtype, int64_t rows,
                                    int64_t columns);

static inline rf_dense_matrix rf_transposed(rf_dense_matrix matrix) {
  matrix.k_strided = !matrix.k_strided;
  return matrix;
}

static inline rf_any_matrix rf_as_any_matrix(rf_dense_matrix rows) {
  return (rf_any_matrix){rows.data, rows.dtype, rows.batch_stride, rows.row_stride, 1};
}

/* out = a * b^T, of 16-bit operands. `out` has either layout unless there are groups. */
typedef struct rf_product {
  int64_t batch, m, n, k;
  rf_dense_matrix a, b, out;
  rf_gemm_groups groups;
} rf_product;

void rf_pass_multiply(rf_pass *pass, const char *name, rf_product product);

/* Without groups.ends, a group is all the rows of one matrix of each operand. */
void rf_pass_outer(rf_pass *pass, const char *name, rf_outer_product product);

void rf_pass_sum_rows(rf_pass *pass, const char *name, rf_row_sums sums);

/* Each gives a matrix that a GEMM can read: the given one if it can, and else a copy in the
 * workspace. Of copy.to, only the dtype is set. */
rf_dense_matrix rf_pass_operand(rf_pass *pass, const char *name, rf_scaled_copy copy);
rf_dense_matrix rf_pass_weights(rf_pass *pass, const rafter_tensor *given,
                                const rf_gemm_problem *checked, rafter_dtype dtype);

/* Checks the tensor that a weight's gradient goes to, which has either layout. */
rafter_status rf_read_weight_gradient(const char *name, const rafter_tensor *gradient,
                                      const rafter_tensor *like, bool need_data,
                                      rf_dense_matrix *matrix);
