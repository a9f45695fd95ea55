/* A dropless mixture-of-experts layer: the whole of it, or its routing and its experts alone.
 *
 * Routing stays on the device, so one captured graph serves any of it. No token's values reach
 * another token's output. Every last stride is 1 unless a field says otherwise, and no output
 * overlaps itself, another output or an input. */
#ifndef RAFTER_MOE_H
#define RAFTER_MOE_H

#include "rafter/core.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { RAFTER_MAX_EXPERTS = 1024, RAFTER_MAX_TOP_K = 32, RAFTER_MAX_EXPERT_GROUPS = 32 };

typedef enum rafter_score {
  RAFTER_SCORE_SOFTMAX = 0, /* Over all experts. Renormalised, it is a softmax over the top k. */
  RAFTER_SCORE_SIGMOID = 1,
} rafter_score;

/* How a token's logits become k expert ids and their weights, in FP32:
 *
 *   ids     = the top k of score + selection_bias, within the best groups; best first
 *   weights = score[ids], over their sum if renormalised, * routed_scale * expert_scales[ids]
 *
 * A tie goes to the lower id and NaN ranks highest, so the ids are always distinct and in range. */
typedef struct rafter_routing {
  size_t struct_size;
  rafter_tensor selection_bias, expert_scales; /* Optional; [E]; FP32, FP16 or BF16. */
  int32_t top_k;
  int32_t score;       /* rafter_score */
  int32_t renormalize; /* Zero or one. */
  /* Both zero, or the experts form `groups` equal runs, each ranked by the sum of its two best. */
  int32_t groups, top_groups;
  float routed_scale; /* Zero means 1. */
} rafter_routing;

typedef enum rafter_activation {
  RAFTER_SWIGLU = 0,         /* g * sigmoid(g) * u */
  RAFTER_GEGLU = 1,          /* gelu(g) * u, by the tanh form. */
  RAFTER_CLAMPED_SWIGLU = 2, /* g * sigmoid(1.702 g) * (u + 1), with g <= 7 and u within +-7. */
  RAFTER_RELU2 = 3,          /* max(u, 0)^2. It has no gate, so gate_up has I rows. */
} rafter_activation;

/* Experts, each computing down * activation(gate_up * x + gate_up_bias) + down_bias. A shared
 * expert's tensors have no E; several shared experts are one wider one.
 *
 * Each weight has the dtype of x, or is FP8, NVFP4 or MXFP4, and lies in memory as rafter_gemm
 * takes its b. A GPU quantises the input of an FP8 weight: for each token and 128 columns
 * if the weight has block scales, and otherwise for each token. On a GPU, H and I are multiples of
 * 8; of 16 for FP8. */
typedef struct rafter_expert_weights {
  size_t struct_size;
  rafter_tensor gate_up;                 /* [E, 2I, H] */
  rafter_tensor down;                    /* [E, H, I] */
  rafter_tensor gate_up_bias, down_bias; /* Optional; [E, 2I] and [E, H]; FP32, FP16 or BF16. */
  int32_t activation;                    /* rafter_activation */
  int32_t interleaved; /* Zero: the gate's rows come first. One: they are the even rows. */
} rafter_expert_weights;

/* Bits of the flags of rafter_experts_args and rafter_moe_args. */
enum {
  RAFTER_MOE_WEIGHT_ON_INPUT = 1 << 0, /* A weight scales its expert's input, not its output. */
};

/* Needs no workspace, and is one launch. */
typedef struct rafter_route_args {
  size_t struct_size;
  rafter_tensor logits; /* [T, E]; FP32, FP16 or BF16. */
  const rafter_routing *routing;
  rafter_tensor ids;     /* Output; [T, k]; INT32 or INT64. */
  rafter_tensor weights; /* Output; [T, k]; FP32, FP16 or BF16. */
  int32_t backend;       /* rafter_backend */
  int32_t reserved;      /* Zero. */
} rafter_route_args;

RAFTER_API rafter_status rafter_route(const rafter_context *context, const rafter_route_args *args,
                                      rafter_stream stream);

/* out[t] = the sum over j of weights[t, j] * expert ids[t, j] of x[t], in FP32 and in the order of
 * j, plus the shared expert of x[t]. An id outside [0, E) is skipped, whatever its weight. */
typedef struct rafter_experts_args {
  size_t struct_size;
  rafter_tensor x;       /* [T, H]; FP16 or BF16. On a GPU, rows start on multiples of 16 bytes. */
  rafter_tensor ids;     /* [T, k]; INT32 or INT64. */
  rafter_tensor weights; /* [T, k]; FP32, FP16 or BF16. */
  const rafter_expert_weights *experts;
  const rafter_expert_weights *shared; /* Optional. */
  /* Optional; [H] or [1, H]; FP32 or like x. The shared expert is scaled by sigmoid(x . gate). */
  rafter_tensor shared_gate;
  rafter_tensor out;     /* Like x. */
  void *workspace;       /* On the tensors' device, aligned to 16 bytes. */
  size_t workspace_size; /* At least what rafter_experts_workspace_size gives. */
  uint32_t flags;
  int32_t backend; /* rafter_backend */
  /* Optional outputs, which only moe_backward.h reads, in an order that may change. They are
   * [T * k, rows of gate_up] and [T, rows of the shared gate_up], otherwise like x. The cpu back
   * end neither writes nor reads them. With FP8 weights they are refused. */
  rafter_tensor preactivations, shared_preactivations;
} rafter_experts_args;

/* Bytes of workspace for this call and for every smaller shape. Data pointers may be NULL. */
RAFTER_API rafter_status rafter_experts_workspace_size(const rafter_context *context,
                                                       const rafter_experts_args *args,
                                                       size_t *size);

RAFTER_API rafter_status rafter_experts(const rafter_context *context,
                                        const rafter_experts_args *args, rafter_stream stream);

/* Writes one line on the plans and the number of launches, as rafter_gemm_describe does. */
RAFTER_API rafter_status rafter_experts_describe(const rafter_context *context,
                                                 const rafter_experts_args *args, char *text,
                                                 size_t capacity);

/* rafter_route on the FP32 logits x * router^T + router_bias, then rafter_experts. */
typedef struct rafter_moe_args {
  size_t struct_size;
  rafter_tensor x;
  rafter_tensor router;      /* [E, H]; FP32 or like x, and aligned like x. */
  rafter_tensor router_bias; /* Optional; [E]; FP32, FP16 or BF16. */
  /* Optional; [T, R], otherwise like x. The router, then [E, R], sees it in place of x. It serves
   * layers whose experts work on a projection of the input. */
  rafter_tensor router_input;
  const rafter_routing *routing;
  const rafter_expert_weights *experts, *shared; /* These three as in rafter_experts_args. */
  rafter_tensor shared_gate;
  rafter_tensor out;
  rafter_tensor ids, weights; /* Optional outputs; [T, k]; INT32 or INT64, and FP32. */
  void *workspace;
  size_t workspace_size; /* At least what rafter_moe_workspace_size gives. */
  uint32_t flags;
  int32_t backend;                                     /* rafter_backend */
  rafter_tensor preactivations, shared_preactivations; /* As in rafter_experts_args. */
  rafter_tensor logits;                                /* Optional output; [T, E]; FP32. */
} rafter_moe_args;

RAFTER_API rafter_status rafter_moe_workspace_size(const rafter_context *context,
                                                   const rafter_moe_args *args, size_t *size);

RAFTER_API rafter_status rafter_moe(const rafter_context *context, const rafter_moe_args *args,
                                    rafter_stream stream);

RAFTER_API rafter_status rafter_moe_describe(const rafter_context *context,
                                             const rafter_moe_args *args, char *text,
                                             size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
