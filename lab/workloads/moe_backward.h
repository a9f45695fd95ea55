/* Seeded backward calls of the mixture-of-experts layer, and checking their gradients. */
#pragma once

#include "lab/workloads/moe.h"
#include "rafter/moe_backward.h"

RF_BEGIN_C

/* A layer, and a call for every gradient that it has. It points into itself. Without a router,
 * args.d_weights is an output. */
typedef struct rf_moe_training {
  rf_moe_layer layer;
  rafter_moe_backward_args args;
  rafter_expert_gradients d_experts, d_shared;
} rf_moe_training;

/* With tensors that have no data, and no workspace. */
void rf_moe_training_outline(rafter_device device, const rf_moe_spec *spec, rf_moe_training *t);

/* Makes them in rig->memory, and runs the forward pass. */
rafter_status rf_moe_training_make(const rf_rig *rig, const rf_moe_spec *spec, uint64_t seed,
                                   rf_moe_training *t);

/* Makes a copy point into itself. Quantizations stay the original's. */
void rf_moe_training_relink(rf_moe_training *t);

typedef enum rf_moe_gradient {
  /* These have a row for each token. */
  RF_D_X,
  RF_D_ROUTER_INPUT,
  RF_D_WEIGHTS,
  /* These are sums over the tokens. */
  RF_D_ROUTER,
  RF_D_ROUTER_BIAS,
  RF_D_EXPERT_SCALES,
  RF_D_SHARED_GATE,
  RF_D_EXPERTS, /* And the next three, in the order of rafter_expert_gradients. */
} rf_moe_gradient;

enum { RF_D_SHARED = RF_D_EXPERTS + 4, RF_MOE_GRADIENTS = RF_D_SHARED + 4 };

/* It may be absent. */
rafter_tensor *rf_moe_gradient_of(rf_moe_training *t, int gradient);

/* These call rafter_moe_backward's functions, or rafter_experts_backward's if there is no router.
 */
rafter_status rf_moe_backward_size_workspace(const rafter_context *context,
                                             const rafter_moe_backward_args *args, size_t *size);
rafter_status rf_moe_backward_call(const rafter_context *context,
                                   const rafter_moe_backward_args *args, rafter_stream stream);

typedef struct rf_moe_gradients_expected rf_moe_gradients_expected;

/* Works out the shares of up to `most_tokens` sampled tokens in double, and again as plain code
 * would in the layer's dtype, whose largest error sets the bound. */
rafter_status rf_moe_gradients_expect(const rf_rig *rig, const rf_moe_training *t, int most_tokens,
                                      rf_moe_gradients_expected **expected);

/* Compares the sampled tokens' own gradients, as the latest call left them. */
rafter_status rf_moe_compare_tokens(const rf_rig *rig, const rf_moe_gradients_expected *expected,
                                    const rf_moe_training *t, rf_comparison *comparison);

/* Runs the call with `flags` and a d_out that is zero but for the sampled tokens, and compares
 * parts of every gradient. */
rafter_status rf_moe_check_gradients(const rf_rig *rig, const rf_moe_gradients_expected *expected,
                                     const rf_moe_training *t, uint32_t flags,
                                     rf_comparison *comparison);

RF_END_C
