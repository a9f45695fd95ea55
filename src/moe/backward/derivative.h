/* The activations' derivatives: in FP32 for kernels, and in double for C. */
#pragma once

#include "gemm/activation.h"

/* What rf_activate gives, and its slopes. A clamped value has none, but one at the limit has. */
typedef struct rf_activated {
  rf_real value, by_gate, by_up;
} rf_activated;

RF_INLINE rf_activated rf_differentiate(rf_activation activation, rf_real gate, rf_real up) {
  rf_activated result = {rf_activate(RF_ACTIVATION_RELU2, 0, up), 0, 2 * rf_at_least(up, 0)};
  if (activation == RF_ACTIVATION_RELU2) return result;
  /* The gate's part is gate * sigmoid(y), where y is slope * gate and has the derivative `growth`.
   */
  rf_real slope = 1, growth = 1;
  bool gate_is_clamped = false, up_is_clamped = false;
  if (activation == RF_ACTIVATION_GEGLU) {
    slope = (rf_real)RF_GELU_SLOPE * (1 + (rf_real)RF_GELU_CUBIC * gate * gate);
    growth = (rf_real)RF_GELU_SLOPE * (1 + (rf_real)(3 * RF_GELU_CUBIC) * gate * gate);
  } else if (activation == RF_ACTIVATION_CLAMPED_SWIGLU) {
    slope = growth = (rf_real)RF_CLAMPED_SLOPE;
    gate_is_clamped = gate > RF_CLAMP;
    up_is_clamped = up > RF_CLAMP || up < -RF_CLAMP;
    gate = rf_at_most(gate, RF_CLAMP);
    up = rf_at_least(rf_at_most(up, RF_CLAMP), -RF_CLAMP) + 1;
  }
  const rf_real sigmoid = rf_times_sigmoid(1, slope * gate), gated = gate * sigmoid;
  result.value = gated * up;
  result.by_gate = gate_is_clamped ? 0 : (sigmoid + gated * (1 - sigmoid) * growth) * up;
  result.by_up = up_is_clamped ? 0 : gated;
  return result;
}
