// The online softmax, on scores as mma.sync and wgmma leave them in registers.
//
// A thread holds parts of two rows, lane / 4 and 8 below it, and shares them with the three other
// lanes of its quad. Element i of an accumulator is in the thread's row i / 2 % 2, and in column
// i / 4 * 8 + lane % 4 * 2 + i % 2. Whole warps call these functions.
#pragma once

#include <math_constants.h>

#include "attention/mask.h"
#include "device/half.cuh"
#include "device/memory.cuh"

namespace rf {

constexpr float kLog2E = 1.44269504088896341F;
constexpr float kLn2 = 0.69314718055994531F;

__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0U, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0U, value, 2));
}

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(~0U, value, 1);
  return value + __shfl_xor_sync(~0U, value, 2);
}

// How a product of q and k becomes a logit. A positive scale costs nothing, since it folds into
// the exponential. Any other would reorder the scores or revive the masked ones, so it is applied
// before the mask, as the soft cap is.
struct ScoreScale {
  enum Shaping : uint8_t { kNone, kMultiply, kTanh } shaping;
  float inner;   // Multiplies the products, unless there is no shaping.
  float to_log2; // Positive: a shaped score times this is a logit to base 2.
};

__device__ inline ScoreScale score_scale(const rf_attention_problem &problem, int sequence,
                                         int kv_head) {
  const float scale = problem.scale * rf_descale_at(&problem.q_descale, sequence, kv_head) *
                      rf_descale_at(&problem.k_descale, sequence, kv_head);
  if (problem.softcap > 0)
    return {ScoreScale::kTanh, __fdividef(scale, problem.softcap), problem.softcap * kLog2E};
  if (scale > 0) return {ScoreScale::kNone, 1, scale * kLog2E};
  return {ScoreScale::kMultiply, scale, kLog2E};
}

template <int kCount>
__device__ inline void shape_scores(float (&scores)[kCount], const ScoreScale &scale) {
  if (scale.shaping == ScoreScale::kNone) return;
#pragma unroll
  for (int i = 0; i < kCount; i++) scores[i] *= scale.inner;
  if (scale.shaping != ScoreScale::kTanh) return;
#pragma unroll
  for (int i = 0; i < kCount; i++) scores[i] = fast_tanh(scores[i]);
}

// Replaces the scores of keys that a row cannot see, NaN included. Column 0 is `first_key`.
template <int kCount>
__device__ inline void mask_scores(float (&scores)[kCount], int first_key,
                                   const rf_key_range (&visible)[2], float hidden = -INFINITY) {
  const int own_first_key = first_key + lane_index() % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    const rf_key_range keys = visible[i / 2 % 2];
    const int column = i / 4 * 8 + i % 2;
    if (column < keys.begin - own_first_key || column >= keys.end - own_first_key)
      scores[i] = hidden;
  }
}

// Which of a thread's scores in each of its rows are visible, a bit to each, for up to 128 columns.
struct TileMask {
  uint32_t rows[2];

  // `query` is the thread's first row, and column 0 is `first_key`.
  __device__ static TileMask of_rows(const rf_attention_problem &problem,
                                     const rf_sequence &sequence, int query, int first_key) {
    const int own_first_key = first_key + lane_index() % 4 * 2;
    const auto bits_from = [&](int key) {
      const uint32_t columns = max(key - own_first_key, 0);
      return __funnelshift_lc(0, ~0U, columns / 8 * 2 + min(columns % 8, 2U));
    };
    TileMask mask;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const rf_key_range keys = rf_visible_keys(&problem, &sequence, query + 8 * half);
      mask.rows[half] = bits_from(keys.begin) & ~bits_from(keys.end);
    }
    return mask;
  }
};

// As mask_scores, in fewer registers: the compiler moves the bits into predicates seven at a time.
template <int kCount>
__device__ inline void apply_mask(float (&scores)[kCount], const TileMask &mask,
                                  float hidden = -INFINITY) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
#pragma unroll
    for (int bit = 0; bit < kCount / 2; bit++)
      if (!(mask.rows[half] & 1U << bit)) scores[bit / 2 * 4 + half * 2 + bit % 2] = hidden;
  }
}

// Weights are 2^((score - peak) * to_log2), where the peak is the row's largest score so far, or
// close to it.
struct Softmax {
  float peak[2] = {-INFINITY, -INFINITY};
  float sum[2] = {0, 0}; // Of this thread's weights alone.
};

// Takes a tile's shaped and masked scores into the peaks. If it returns true, which is the same
// for the whole warp, the output so far must be multiplied by `rescale`. The peaks stay put until
// some weight would exceed 2^kSlack, which after the first few tiles is rare.
template <int kSlack, int kCount>
__device__ inline bool raise_peaks(Softmax &softmax, const float (&scores)[kCount], float to_log2,
                                   float (&rescale)[2]) {
  float top[2] = {softmax.peak[0], softmax.peak[1]};
#pragma unroll
  for (int i = 0; i < kCount; i++) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i]);
  // A row that has seen no key yet gives NaN here, which counts as no rise.
  const bool rises = (top[0] - softmax.peak[0]) * to_log2 > kSlack ||
                     (top[1] - softmax.peak[1]) * to_log2 > kSlack;
  if (!__any_sync(~0U, rises)) return false;
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const float peak = quad_max(top[row]);
    rescale[row] = peak == softmax.peak[row] ? 1 : fast_exp2((softmax.peak[row] - peak) * to_log2);
    softmax.sum[row] *= rescale[row];
    softmax.peak[row] = peak;
  }
  return true;
}

// Prepares the scores, so that 2^(score * to_log2 + offset) is a weight times 2^log2_gain.
// Returns true, for the whole warp, if they needed no change.
template <int kCount>
__device__ inline bool find_offsets(const Softmax &softmax, float (&scores)[kCount], float to_log2,
                                    float log2_gain, float (&offset)[2]) {
  float peak[2];
#pragma unroll
  for (int row = 0; row < 2; row++)
    peak[row] = softmax.peak[row] == -CUDART_INF_F ? 0 : softmax.peak[row];
  // One multiply-add does for ordinary scores. With huge ones, the rounding of peak * to_log2
  // would skew the weights and at last overflow them, so they take the subtraction apart.
  constexpr float kLargestFusedLogit = 1024;
  const bool huge =
      __any_sync(~0U, fmaxf(fabsf(peak[0]), fabsf(peak[1])) * to_log2 > kLargestFusedLogit);
  if (huge) {
#pragma unroll
    for (int i = 0; i < kCount; i++) scores[i] -= peak[i / 2 % 2];
    peak[0] = peak[1] = 0;
  }
  offset[0] = log2_gain - peak[0] * to_log2;
  offset[1] = log2_gain - peak[1] * to_log2;
  return !huge;
}

// Turns the scores into weights and adds them to the sums. It has no branch, so the compiler can
// spread it between the products that follow.
template <int kCount>
__device__ inline void exponentiate(Softmax &softmax, float (&scores)[kCount], float to_log2,
                                    const float (&offset)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    scores[i] = fast_exp2(fmaf(scores[i], to_log2, offset[i / 2 % 2]));
    softmax.sum[i / 2 % 2] += scores[i];
  }
}

template <int kCount>
__device__ inline void exponentiate(Softmax &softmax, float (&scores)[kCount], float to_log2,
                                    float log2_gain = 0) {
  float offset[2];
  find_offsets(softmax, scores, to_log2, log2_gain, offset);
  exponentiate(softmax, scores, to_log2, offset);
}

template <int kCount>
__device__ inline void scale_rows(float (&values)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < kCount; i++) values[i] *= factor[i / 2 % 2];
}

// Columns 16 * step to 16 * step + 15 of the weights, as the A operand of the product with V.
template <rafter_dtype kType, int kCount>
__device__ inline void pack_weights(uint32_t (&operand)[4], const float (&weights)[kCount],
                                    int step) {
#pragma unroll
  for (int i = 0; i < 4; i++)
    operand[i] = pack_pair<kType>(weights[8 * step + 2 * i], weights[8 * step + 2 * i + 1]);
}

__device__ inline float sink_of(const rf_attention_problem &problem, int head) {
  return problem.sinks ? load_float(problem.sinks, head, problem.sinks_dtype) : -CUDART_INF_F;
}

struct RowTotal {
  float factor; // Normalises the row's output.
  float lse;
};

// `sum` is the whole row's, and its weights are relative to the logit `peak_log2`, to base 2.
// A sink of -infinity is none.
__device__ inline RowTotal finish_row(float peak_log2, float sum, float sink) {
  if (sum == 0) return {0, sink};
  const RowTotal keys = {__fdividef(1, sum), (peak_log2 + __log2f(sum)) * kLn2};
  if (sink == -CUDART_INF_F) return keys;
  const float lesser_share = __expf(-fabsf(keys.lse - sink));
  const float keys_share = __fdividef(keys.lse >= sink ? 1 : lesser_share, 1 + lesser_share);
  return {keys.factor * keys_share, fmaxf(keys.lse, sink) + __logf(1 + lesser_share)};
}

__device__ inline RowTotal finish_row(const Softmax &softmax, int row, float to_log2, float sink) {
  return finish_row(softmax.peak[row] * to_log2, quad_sum(softmax.sum[row]), sink);
}

} // namespace rf
