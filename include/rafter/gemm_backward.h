/* Matrix products, backward: the gradients of both operands and of the bias. */
#ifndef RAFTER_GEMM_BACKWARD_H
#define RAFTER_GEMM_BACKWARD_H

#include "rafter/gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Each gradient is optional, is overwritten, and has the same bits from run to run. If `out` has L,
 * so has each gradient: of an operand that serves every batch, the caller adds them up. Rows past
 * the last group, and the matrices of empty groups, get zeros. */
typedef struct rafter_gemm_backward_args {
  size_t struct_size;
  /* The forward call. Its out, bias, workspace and backend are ignored. Without d_b, so are the
   * data of a, which need not be kept. */
  const rafter_gemm_args *forward;
  /* Shaped like out; FP16, BF16 or FP32, with any strides. A GPU copies it into the workspace
   * unless it has the gradients' dtype, its rows are contiguous and aligned to 16 bytes, and the
   * call has no scale. For the workspace's size, a NULL pointer counts as aligned. */
  rafter_tensor d_out;
  /* [M, K] or [L, M, K], with a last stride of 1 and the dtype of b. If b is quantised it is FP16
   * or BF16, and a GPU dequantises b into the workspace in that dtype. */
  rafter_tensor d_a;
  /* [N, K] or [L, N, K], with the dtype of b, which is not quantised. Either of the last two
   * strides may be the 1. */
  rafter_tensor d_b;
  rafter_tensor d_bias;  /* [N], or [L, N] with batches or groups; FP16, BF16 or FP32. */
  void *workspace;       /* On the tensors' device, aligned to 16 bytes. */
  size_t workspace_size; /* At least what rafter_gemm_backward_workspace_size gives. */
  int32_t backend;       /* rafter_backend */
  int32_t reserved;      /* Zero. */
} rafter_gemm_backward_args;

/* Bytes of workspace for this call, and for smaller shapes whose d_out is copied no more than this
 * one's. Data pointers may be NULL. */
RAFTER_API rafter_status rafter_gemm_backward_workspace_size(const rafter_context *context,
                                                             const rafter_gemm_backward_args *args,
                                                             size_t *size);

RAFTER_API rafter_status rafter_gemm_backward(const rafter_context *context,
                                              const rafter_gemm_backward_args *args,
                                              rafter_stream stream);

/* Writes one line on the steps and their plans, as rafter_gemm_describe does. */
RAFTER_API rafter_status rafter_gemm_backward_describe(const rafter_context *context,
                                                       const rafter_gemm_backward_args *args,
                                                       char *text, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
