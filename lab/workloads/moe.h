/* Seeded mixture-of-experts layers, and checking their results. */
#pragma once

#include "lab/check/suite.h"
#include "moe/plan.h"

RF_BEGIN_C

typedef enum rf_expert_format {
  RF_EXPERTS_DENSE,
  RF_EXPERTS_FP8_BLOCKS,
  RF_EXPERTS_FP8_ROWS,
  RF_EXPERTS_NVFP4, /* With a global scale for each half of each expert. */
  RF_EXPERTS_MXFP4,
} rf_expert_format;

/* The hidden and intermediate sizes are multiples of this. */
static inline int rf_expert_width_step(rf_expert_format format) {
  return format == RF_EXPERTS_DENSE ? 8 : format == RF_EXPERTS_MXFP4 ? 32 : 16;
}

/* Each is the router of the models that it is named for. */
typedef enum rf_router_family {
  RF_ROUTER_MIXTRAL,
  RF_ROUTER_OLMOE,
  RF_ROUTER_DEEPSEEK_V3, /* The best 4 of 8 groups, where the sizes allow it. */
  RF_ROUTER_NEMOTRON,
  RF_ROUTER_GPT_OSS,
  RF_ROUTER_LLAMA4,
  RF_ROUTER_GEMMA4,
} rf_router_family;

/* How the router's bias shares out the tokens. */
typedef enum rf_expert_load {
  RF_LOAD_UNIFORM,
  RF_LOAD_SKEWED, /* An expert's logit falls with the logarithm of its rank. */
  RF_LOAD_SAME,   /* Every token goes to the same k experts. */
} rf_expert_load;

/* Zero is each option's default. */
typedef struct rf_moe_spec {
  int tokens, experts, top_k, hidden, intermediate;
  rafter_dtype dtype; /* BF16 by default. */
  rf_expert_format format;
  rf_router_family router;
  rf_expert_load load;
  rafter_activation activation;
  bool interleaved, biases, fp32_router;
  bool transposed; /* Dense weights lie in memory as [E, K, N]. */
  bool padded;     /* Rows of x, out, ids and weights have gaps between them. */
  int shared;      /* The shared expert's intermediate size. */
  bool shared_gate;
  int router_width; /* Of a router_input. */
  /* The dtype of drawn ids, some skipped and some repeated, which make it a rafter_experts call. */
  rafter_dtype given_ids;
} rf_moe_spec;

/* It points into itself. Without a router, args.ids and args.weights are inputs. */
typedef struct rf_moe_layer {
  rafter_moe_args args;
  rafter_routing routing;
  rafter_expert_weights experts, shared;
  rafter_quantization quantizations[4];
} rf_moe_layer;

/* Makes a layer in rig->memory, with its workspace. */
rafter_status rf_moe_make(const rf_rig *rig, const rf_moe_spec *spec, uint64_t seed,
                          rf_moe_layer *layer);

/* The same with tensors that have no data, and no workspace. */
void rf_moe_outline(rafter_device device, const rf_moe_spec *spec, rf_moe_layer *layer);

/* Fills each row of an FP32 router bias, [E] or [sets, E], so that it favours other experts. */
rafter_status rf_moe_fill_load(const rf_rig *rig, const rf_moe_spec *spec,
                               const rafter_tensor *bias);

rafter_experts_args rf_experts_args_of(const rafter_moe_args *args);

/* These call rafter_moe's functions, or rafter_experts' if there is no router. */
rafter_status rf_moe_size_workspace(const rafter_context *context, const rafter_moe_args *args,
                                    size_t *size);
rafter_status rf_moe_read_call(const rafter_context *context, const rafter_moe_args *args,
                               bool need_data, rf_moe_problem *problem);
rafter_status rf_moe_call(const rafter_context *context, const rafter_moe_args *args,
                          rafter_stream stream);

typedef struct rf_moe_expected rf_moe_expected;

/* Works out up to `most_tokens` sampled tokens in double, and again as plain code would in the
 * layer's dtype, whose largest error sets the bound. The products run on the weights' device. */
rafter_status rf_moe_expect(const rf_rig *rig, const rafter_moe_args *args, int most_tokens,
                            rf_moe_expected **expected);

/* Holds the host to a GPU's bound, for a layer that rounds partial sums. */
void rf_moe_allow_rounding(rf_moe_expected *expected);

rafter_status rf_moe_compare(const rf_rig *rig, const rf_moe_expected *expected,
                             const rafter_tensor *out, rf_comparison *comparison);

/* Checks the public call, and with `every_plan` each candidate of its routed GEMMs too. */
rafter_status rf_moe_check(const rf_rig *rig, const rf_moe_spec *spec, uint64_t seed,
                           bool every_plan, rf_outcome *outcome);

/* A small layer with drawn sizes and options. */
rf_moe_spec rf_moe_random_spec(uint64_t seed);

/* The layer of a case of rf_moe_suite. */
rf_moe_spec rf_moe_case_spec(int index, uint64_t seed);

/* The step of a plan with this name, or NULL. */
rf_moe_step *rf_moe_find_step(rf_moe_plan *plan, const char *name);

RF_END_C
