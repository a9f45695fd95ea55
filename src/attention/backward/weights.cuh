// The softmax's weights as the backward pass recomputes them from the LSE, and the gradient of the
// scores. A block owns some queries or some keys, which are the rows of its scores.
#pragma once

#include "attention/softmax.cuh"

namespace rf {

// The LSE was rounded, so a huge logit may exceed it by enough to overflow. NaN stays NaN.
__device__ inline float weight_from_exponent(float exponent) {
  asm("min.NaN.f32 %0, %0, 0f00000000;" : "+f"(exponent));
  return fast_exp2(exponent);
}

// A value of each query, for the elements of a thread's scores.
template <bool kOwnsKeys>
struct QueryValues {
  float of_rows[2];    // If the block owns queries.
  uint32_t of_columns; // Else they are in shared memory.

  // For elements `i` and `i + 1`, where `i` is even.
  __device__ float2 pair_at(int i) const {
    if constexpr (!kOwnsKeys) return {of_rows[i / 2 % 2], of_rows[i / 2 % 2]};
    return bit_cast<float2>(
        load_shared_8(of_columns + (i / 4 * 8 + lane_index() % 4 * 2) * sizeof(float)));
  }

  // Calls visit(i, value) for each element.
  template <int kCount, typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float2 upper = pair_at(i), lower = kOwnsKeys ? upper : pair_at(i + 2);
      visit(i, upper.x), visit(i + 1, upper.y), visit(i + 2, lower.x), visit(i + 3, lower.y);
    }
  }
};

template <bool kOwnsKeys, int kCount>
__device__ inline void to_weights(float (&scores)[kCount], float to_log2, const QueryValues<kOwnsKeys> &lse_log2) {
  lse_log2.template for_each<kCount>([&](int i, float lse) {
    scores[i] = weight_from_exponent(fmaf(scores[i], to_log2, -lse));
  });
}

// Turns d_weights into the gradient of the scores before their scale.
template <bool kOwnsKeys, int kCount>
__device__ inline void to_d_scores(float (&d_weights)[kCount], const float (&weights)[kCount], const QueryValues<kOwnsKeys> &delta) {
  delta.template for_each<kCount>([&](int i, float value) { d_weights[i] = (d_weights[i] - value) * weights[i]; });
}

// Both of those under a soft cap, whose derivative needs the score.
template <bool kOwnsKeys, int kCount>
__device__ inline void differentiate_capped(float (&scores)[kCount], float (&d_weights)[kCount], const rf_attention_problem &problem,
                                            const QueryValues<kOwnsKeys> &lse_log2, const QueryValues<kOwnsKeys> &delta) {
  const float inner = __fdividef(problem.scale, problem.softcap);
  delta.template for_each<kCount>([&](int i, float value) {
    scores[i] = fast_tanh(scores[i] * inner);
    d_weights[i] = (d_weights[i] - value) * (1 - scores[i] * scores[i]);
  });
  to_weights(scores, problem.softcap * kLog2E, lse_log2);
#pragma unroll
  for (int i = 0; i < kCount; i++) d_weights[i] *= scores[i];
}

} // namespace rf
