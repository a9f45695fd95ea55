/* Attention, backward: the gradients of q, k, v and the sinks, over dense or packed batches. */
#ifndef RAFTER_ATTENTION_BACKWARD_H
#define RAFTER_ATTENTION_BACKWARD_H

#include "rafter/attention.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Bits of rafter_attention_backward_args.flags. */
enum {
  /* The same bits from run to run. Without it, sm90 adds the parts of a gradient in any order. */
  RAFTER_ATTENTION_BACKWARD_DETERMINISTIC = 1 << 0,
};

/* Every element of each gradient is written: with 0 for a query that sees no key, a key that no
 * query sees, and a token that belongs to no sequence. The workspace is linear in the length. */
typedef struct rafter_attention_backward_args {
  size_t struct_size;
  /* The forward call, with `out` and `lse` as it left them. Its operands are FP16 or BF16, and it
   * has no page table. Its workspace, splits and backend are ignored. */
  const rafter_attention_args *forward;
  /* The gradient of out, with its shape and dtype and any strides from 0 up. A GPU copies it into
   * the workspace unless its rows are contiguous, distinct and aligned to 16 bytes; for the
   * workspace's size, a NULL pointer counts as aligned. */
  rafter_tensor d_out;
  rafter_tensor d_lse;      /* Optional; the gradient of lse, with its shape, in FP32. */
  rafter_tensor dq, dk, dv; /* Outputs; shaped, typed and aligned like q, k and v. */
  rafter_tensor d_sinks;    /* Optional output; [heads]; FP32, FP16 or BF16. */
  void *workspace;          /* On the tensors' device, aligned to 16 bytes. */
  size_t workspace_size;    /* At least what rafter_attention_backward_workspace_size gives. */
  uint32_t flags;
  int32_t backend; /* rafter_backend */
} rafter_attention_backward_args;

/* Bytes of workspace for this call and for every smaller shape. Data pointers may be NULL. */
RAFTER_API rafter_status rafter_attention_backward_workspace_size(
    const rafter_context *context, const rafter_attention_backward_args *args, size_t *size);

RAFTER_API rafter_status rafter_attention_backward(const rafter_context *context,
                                                   const rafter_attention_backward_args *args,
                                                   rafter_stream stream);

/* Writes one line on the plan, as rafter_gemm_describe does. */
RAFTER_API rafter_status rafter_attention_backward_describe(
    const rafter_context *context, const rafter_attention_backward_args *args, char *text,
    size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
