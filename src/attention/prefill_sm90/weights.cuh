// From a tile's scores to its weights, on top of attention/softmax.cuh.
//
// After a row's first few tiles its peak seldom rises by much, so most steps neither look for it
// nor rescale the output. They use the old peak, and only make sure that it still serves.
#pragma once

#include <cuda_fp8.h>
#include <limits.h>

#include "attention/prefill_sm90/config.cuh"

namespace rf::prefill {

template <typename C>
using Scores = float[C::kTileK / 2];

// As the A operands of the product with V.
template <typename C>
using Weights = uint32_t[C::kValueSteps][4];

// E4M3 weights are scaled so that the peak's is 2^6. The type ends at 448, just above 2^8.75, and
// needs its range for the small ones.
template <typename C>
constexpr float kLog2Gain = C::kFp8 ? 6 : 0;
constexpr float kLog2LargestE4m3 = 8.75F;

// How far a score may pass the peak, if weights have 16 bits.
constexpr int kLog2Slack = 8;

// What a thread's 16-bit weights of one row and tile may add up to. FP16 ends at 2^16.
constexpr float kLargestTileSum = 32768;

template <typename C>
__device__ inline TileMask tile_mask(const Params &params, const Assignment &task, int step,
                                     int row) {
  return TileMask::of_rows(params.problem, task.sequence, task.first_query + row,
                           task.first_key + step * C::kTileK);
}

template <typename C>
__device__ inline void pack_tile(Weights<C> &weights, const Scores<C> &values) {
#pragma unroll
  for (int step = 0; step < C::kValueSteps; step++) {
    if constexpr (C::kFp8) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float *first = &values[16 * step + i / 2 * 8 + i % 2 * 2];
        weights[step][i] = __nv_fp8x4_e4m3(float4{first[0], first[1], first[4], first[5]}).__x;
      }
    } else {
      pack_weights<C::kType>(weights[step], values, step);
    }
  }
}

// The softmax of a thread's two rows.
template <typename C>
struct RunningSoftmax : Softmax {
  float offset[2] = {};                // A weight is 2^(score * to_log2 + offset).
  int ceiling[2] = {INT_MIN, INT_MIN}; // The bits of the largest score that needs no new peak.

  bool fused = false; // The offsets alone account for the peaks, so later steps can reuse them.

  // Hopper has a maximum of three integers, and a float's bits order it against a positive one.
  __device__ bool peaks_serve(const Scores<C> &scores) const {
    int top[2] = {0, 0};
#pragma unroll
    for (int i = 0; i < C::kTileK / 2; i += 2)
      top[i / 2 % 2] =
          __vimax3_s32(top[i / 2 % 2], __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
    return __all_sync(~0U, top[0] <= ceiling[0] && top[1] <= ceiling[1]);
  }

  // The peak's own weight is exact, while a stale peak leaves a row's largest weight to be rounded.
  // In E4M3 that shows, so such a weight may be at most half of the row's sum so far.
  __device__ float log2_slack(int row) const {
    if constexpr (!C::kFp8) return kLog2Slack;
    const float largest = fminf(__log2f(quad_sum(sum[row])) - 1, kLog2LargestE4m3);
    return fmaxf(largest - kLog2Gain<C>, 0);
  }

  // Returns whether the output must be multiplied by `rescale`. A row whose peak is huge, well
  // below zero or still missing gets no ceiling, and so comes here at every step.
  __device__ bool update_peaks(Scores<C> &scores, float to_log2, float (&rescale)[2]) {
    const bool rose = raise_peaks<C::kFp8 ? 0 : kLog2Slack>(*this, scores, to_log2, rescale);
    fused = find_offsets(*this, scores, to_log2, kLog2Gain<C>, offset) &&
            fminf(peak[0], peak[1]) > -CUDART_INF_F;
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float highest = peak[row] + __fdividef(log2_slack(row), to_log2);
      ceiling[row] = fused && highest >= 0 ? __float_as_int(highest) : INT_MIN;
    }
    return rose;
  }

  // Turns scores kBegin to kEnd - 1 into weights, and adds those to `sums`.
  template <int kBegin, int kEnd>
  __device__ void weigh(const Scores<C> &scores, float to_log2, Scores<C> &weights,
                        float (&sums)[2]) const {
#pragma unroll
    for (int i = kBegin; i < kEnd; i++) {
      weights[i] = fast_exp2(fmaf(scores[i], to_log2, offset[i / 2 % 2]));
      sums[i / 2 % 2] += weights[i];
    }
    pin_registers(sums);
  }
};

} // namespace rf::prefill
