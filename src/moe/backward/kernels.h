/* The backward layer's own kernels, which surround its products as those of moe/kernels.h do. */
#pragma once

#include "moe/kernels.h"

RF_BEGIN_C

/* The slots that an MLP serves. A shared expert has one for each token, and no ids. */
typedef struct rf_slots {
  int64_t tokens;
  int top_k;
  rf_dense_matrix ids;
  const int32_t *rows; /* As a dispatch leaves them; NULL if slot i is row i. */
  /* [T, k], or absent for weights of 1. With `weights_are_logits`, their sigmoids count. */
  rf_dense_matrix weights;
  bool weights_are_logits;
  rf_dense_matrix d_weights; /* Optional output, like `weights`. */
} rf_slots;

/* Takes each slot's gradient back through its weight and the activation. */
typedef struct rf_activation_gradient {
  rf_slots slots;
  int64_t width, hidden; /* I and H */
  rf_activation activation;
  bool interleaved;
  rf_dense_matrix preactivations;
  /* On entry d_out * down. On return the activation's result, times the slot's weight. */
  rf_dense_matrix middle;
  /* Output, in the order of gate_up's rows. It may be `preactivations`, within the limit below. */
  rf_dense_matrix d_preactivations;
  rf_dense_matrix d_out, down_bias; /* A bias, if there is one, adds to a weight's gradient. */
  float *row_weights;               /* Optional output; [rows]. */
} rf_activation_gradient;

/* A row that changes its order in place goes through shared memory. */
enum { RF_MOST_REORDERED_BYTES = 96 << 10 };

RF_INLINE bool rf_changes_order(rf_activation activation, bool interleaved) {
  return activation != RF_ACTIVATION_RELU2 && !interleaved;
}

rafter_status rf_activation_gradient_launch(const rf_activation_gradient *gradient, bool overlap,
                                            rafter_stream stream);

/* For weights that scale their experts' input: finds each one's gradient, and then multiplies its
 * row of d_preactivations by it. */
typedef struct rf_input_weight_gradient {
  rf_slots slots;
  int64_t hidden, columns;    /* Of x, and of d_preactivations. */
  rf_dense_matrix x, d_input; /* The second has a row for each slot. */
  rf_dense_matrix d_preactivations;
} rf_input_weight_gradient;

rafter_status rf_input_weight_gradient_launch(const rf_input_weight_gradient *gradient,
                                              bool overlap, rafter_stream stream);

/* From the weights' gradient to the logits'. The route has its logits and its ids. */
typedef struct rf_route_gradient {
  rf_route_problem route;
  rf_dense_matrix d_weights;
  rf_dense_matrix more_d_weights, more_d_logits; /* Optional; they are added. */
  /* Optional outputs, [T, E]. The second has each token's share of d_expert_scales. */
  rf_dense_matrix d_logits, d_scales;
} rf_route_gradient;

rafter_status rf_route_gradient_launch(const rf_route_gradient *gradient, bool overlap,
                                       rafter_stream stream);

RF_END_C
