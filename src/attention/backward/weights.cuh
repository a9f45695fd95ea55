// The softmax's weights, as the backward pass recomputes them from the LSE.
#pragma once

#include "attention/softmax.cuh"

namespace rf {

// The LSE was rounded, so a huge logit may exceed it by enough to overflow. NaN stays NaN.
__device__ inline float weight_from_exponent(float exponent) {
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(exponent));
  return fast_exp2(exponent);
}

} // namespace rf
