// The softmax's weights as the backward pass recomputes them from the LSE, and the gradient of the
// scores. A block owns some queries or some keys, which are the rows of its scores.
#pragma once

#include "attention/softmax.cuh"

namespace rf {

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

// The same, read ahead of their use: beside wgmma, shared memory is slow to answer.
template <int kScores>
struct HeldColumnValues {
  float2 pairs[kScores / 4];

  __device__ explicit HeldColumnValues(const QueryValues<true> &values) {
#pragma unroll
    for (int i = 0; i < kScores; i += 4) pairs[i / 4] = values.pair_at(i);
  }

  template <int kCount, typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kCount; i++) visit(i, i % 2 ? pairs[i / 4].y : pairs[i / 4].x);
  }
};

template <int kCount, typename Values>
__device__ inline void to_weights(float (&scores)[kCount], float to_log2, const Values &lse_log2) {
  lse_log2.template for_each<kCount>(
      [&](int i, float lse) { scores[i] = fast_exp2(fmaf(scores[i], to_log2, -lse)); });
}

// Turns d_weights into the gradient of the scores before their scale.
template <int kCount, typename Values>
__device__ inline void to_d_scores(float (&d_weights)[kCount], const float (&weights)[kCount],
                                   const Values &delta) {
  delta.template for_each<kCount>(
      [&](int i, float value) { d_weights[i] = (d_weights[i] - value) * weights[i]; });
}

// Both of those under a soft cap, whose derivative needs the score. The arrays are named for what
// they become.
template <int kCount, typename Values>
__device__ inline void differentiate_capped(float (&weights)[kCount], float (&d_scores)[kCount],
                                            const rf_attention_problem &problem,
                                            const Values &lse_log2, const Values &delta) {
  const float inner = __fdividef(problem.scale, problem.softcap);
  delta.template for_each<kCount>([&](int i, float value) {
    weights[i] = fast_tanh(weights[i] * inner);
    d_scores[i] = (d_scores[i] - value) * (1 - weights[i] * weights[i]);
  });
  to_weights(weights, problem.softcap * kLog2E, lse_log2);
#pragma unroll
  for (int i = 0; i < kCount; i++) d_scores[i] *= weights[i];
}

} // namespace rf
