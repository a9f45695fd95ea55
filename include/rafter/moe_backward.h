/* The mixture-of-experts layer, backward: the whole of it, or its routing and its experts alone.
 *
 * Each gradient is optional, is overwritten, and has the same bits from run to run. It has the
 * shape of what it is the gradient of, and a last stride of 1 unless a field says otherwise. An
 * expert without tokens and a slot that is skipped get zeros. The choice of experts has no
 * gradient, so a selection_bias gets none.
 *
 * A forward call's out, workspace and backend are ignored. */
#ifndef RAFTER_MOE_BACKWARD_H
#define RAFTER_MOE_BACKWARD_H

#include "rafter/moe.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The gradients of rafter_expert_weights. FP4 weights have none, but let the others through: a GPU
 * dequantises them into the workspace. With FP8 weights, the whole call is refused. */
typedef struct rafter_expert_gradients {
  size_t struct_size;
  rafter_tensor gate_up, down; /* With the dtype of x; either of the last two strides is 1. */
  rafter_tensor gate_up_bias, down_bias; /* FP32, FP16 or BF16. */
} rafter_expert_gradients;

/* Bits of the flags of rafter_experts_backward_args and rafter_moe_backward_args. */
enum {
  /* The call may overwrite the preactivations, and work in the gradient of gate_up before it writes
   * that. It then needs less workspace, but cannot be repeated without a new forward call, and the
   * workspace's size covers only calls that differ in having fewer tokens. */
  RAFTER_MOE_BACKWARD_IN_PLACE = 1 << 0,
};

typedef struct rafter_route_backward_args {
  size_t struct_size;
  const rafter_route_args *forward; /* With its ids as it left them. Its weights are ignored. */
  rafter_tensor d_weights;          /* Input; FP32, FP16 or BF16, as are the outputs. */
  rafter_tensor d_logits, d_expert_scales;
  void *workspace;       /* On the tensors' device, aligned to 16 bytes. */
  size_t workspace_size; /* At least what rafter_route_backward_workspace_size gives. */
  int32_t backend;       /* rafter_backend */
  int32_t reserved;      /* Zero. */
} rafter_route_backward_args;

/* Bytes of workspace for this call and for every smaller shape. Data pointers may be NULL. */
RAFTER_API rafter_status rafter_route_backward_workspace_size(
    const rafter_context *context, const rafter_route_backward_args *args, size_t *size);

RAFTER_API rafter_status rafter_route_backward(const rafter_context *context,
                                               const rafter_route_backward_args *args,
                                               rafter_stream stream);

typedef struct rafter_experts_backward_args {
  size_t struct_size;
  const rafter_experts_args *forward; /* On a GPU, with the preactivations that it left. */
  /* Input; with the shape and dtype of x, and any strides. A GPU copies it into the workspace
   * unless its rows are contiguous and aligned to 16 bytes. For the workspace's size, a NULL
   * pointer counts as aligned. */
  rafter_tensor d_out;
  rafter_tensor d_x;                                   /* Typed and aligned like x. */
  rafter_tensor d_weights;                             /* FP32, FP16 or BF16. */
  const rafter_expert_gradients *d_experts, *d_shared; /* Either may be NULL. */
  rafter_tensor d_shared_gate;                         /* FP32 or like x. */
  void *workspace;
  size_t workspace_size; /* At least what rafter_experts_backward_workspace_size gives. */
  uint32_t flags;
  int32_t backend; /* rafter_backend */
} rafter_experts_backward_args;

RAFTER_API rafter_status rafter_experts_backward_workspace_size(
    const rafter_context *context, const rafter_experts_backward_args *args, size_t *size);

RAFTER_API rafter_status rafter_experts_backward(const rafter_context *context,
                                                 const rafter_experts_backward_args *args,
                                                 rafter_stream stream);

/* Writes one line on the steps and their plans, as rafter_gemm_describe does. */
RAFTER_API rafter_status rafter_experts_backward_describe(const rafter_context *context,
                                                          const rafter_experts_backward_args *args,
                                                          char *text, size_t capacity);

typedef struct rafter_moe_backward_args {
  size_t struct_size;
  /* With the ids, weights and logits that it left, and on a GPU the preactivations. */
  const rafter_moe_args *forward;
  rafter_tensor d_out; /* As in rafter_experts_backward_args. */
  /* Optional inputs; FP32. The gradients that reach the forward call's weights and logits in other
   * ways than through `out`, as from a loss that balances the experts. */
  rafter_tensor d_weights, d_logits;
  /* Typed and aligned like x. With a router_input, the router's share goes there and not to d_x. */
  rafter_tensor d_x, d_router_input;
  rafter_tensor d_router;                       /* FP32 or like x. */
  rafter_tensor d_router_bias, d_expert_scales; /* FP32, FP16 or BF16. */
  /* The rest is as in rafter_experts_backward_args. */
  const rafter_expert_gradients *d_experts, *d_shared;
  rafter_tensor d_shared_gate;
  void *workspace;
  size_t workspace_size;
  uint32_t flags;
  int32_t backend;
} rafter_moe_backward_args;

RAFTER_API rafter_status rafter_moe_backward_workspace_size(const rafter_context *context,
                                                            const rafter_moe_backward_args *args,
                                                            size_t *size);

RAFTER_API rafter_status rafter_moe_backward(const rafter_context *context,
                                             const rafter_moe_backward_args *args,
                                             rafter_stream stream);

RAFTER_API rafter_status rafter_moe_backward_describe(const rafter_context *context,
                                                      const rafter_moe_backward_args *args,
                                                      char *text, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
