/* The kernel table: which back ends each operator has, and where they run. It drives dispatch,
 * `rafter check` and `rafter bench`. */
#pragma once

#include "core/context.h"

RF_BEGIN_C

typedef enum rf_operator {
  RF_OP_QUANTIZE, /* Also dequantising, and converting scales. */
  RF_OP_GEMM,
  RF_OP_ATTENTION,
  RF_OP_MOE,
  RF_OP_ATTENTION_BACKWARD,
  RF_OP_MOE_BACKWARD, /* Also the GEMM's, which has the same kernels. */
} rf_operator;

typedef struct rf_kernel {
  rf_operator op;
  rafter_backend backend;
  int min_capability, max_capability; /* Both zero on the CPU. */
} rf_kernel;

/* Within an operator, the preferred back end comes first. */
extern const rf_kernel rf_kernels[];
extern const int rf_kernel_count;

const char *rf_operator_name(rf_operator op);

/* Whether the context's machine can run a kernel. */
bool rf_kernel_runs(const rf_kernel *kernel, const rafter_context *context);

/* Picks the back end for tensors on `device`, given the `backend` field of a call. An operator
 * with no kernel tuned for a forced GPU back end runs its portable one. */
rafter_status rf_select_backend(const rafter_context *context, rf_operator op, int requested,
                                rafter_device device, rafter_backend *backend);

RF_END_C
