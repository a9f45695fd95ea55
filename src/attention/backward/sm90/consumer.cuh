// The two warpgroups that recompute the scores of 64 own rows each, and sum those rows' gradients.
#pragma once

#include "attention/backward/sm90/config.cuh"
#include "attention/backward/sm90/store.cuh"
#include "attention/backward/weights.cuh"
#include "device/mma.cuh"

namespace rf::backward {

template <typename C>
class Consumer {
public:
  __device__ Consumer(const Params &params, int warp) : params(params), warp(warp) {}

  __device__ void run() {
    Ring own = Shared<C>::own();
    if (warp >= kGroupWarps) pass_turn();
    follow_tasks<C>([&](const Task &task) {
      Sums sums = {};
      if constexpr (!C::kOwnsKeys) load_query_values(task);
      own.wait_full();
      for_each_step<C>(params, task, [&](int tile, int) { step(task, tile, sums); });
      arrive_as_warp(own.empty());
      own.advance();
      finish(task, sums);
    });
  }

private:
  static constexpr int kScores = C::kRows / 2, kRowSteps = C::kRows / 16;
  using Scores = float[kScores];
  using Operand = uint32_t[kRowSteps][4];

  struct Sums {
    float scoring[C::kQkDim / 2], mixing[C::kVDim / 2];
  };

  const Params &params;
  const int warp;
  TileRing<C::kScoringBytes> scoring = Shared<C>::scoring();
  TileRing<C::kMixingBytes> mixing = Shared<C>::mixing();
  TileRing<C::kDScoreBytes> shared_d_scores = Shared<C>::d_scores();
  QueryValues<C::kOwnsKeys> lse_values = {}, delta_values = {};

  __device__ int first_row(const Task &task) const { return task.own.first_row + warp * kWarpRows; }

  // The warpgroups take turns at the exponentials, so that those meet the other's products.
  __device__ void await_turn() const {
    named_barrier_sync(1 + warp / kGroupWarps, 2 * kWarpgroupSize);
  }
  __device__ void pass_turn() const {
    named_barrier_arrive(2 - warp / kGroupWarps, 2 * kWarpgroupSize);
  }

  __device__ void load_query_values(const Task &task) {
    const int64_t at = task.own.first_query_value + task.own.head * params.padded_rows +
                       first_row(task) + lane_index() / 4;
    for (int half = 0; half < 2; half++) {
      lse_values.of_rows[half] = params.problem.lse_log2[at + 8 * half];
      delta_values.of_rows[half] = params.problem.delta[at + 8 * half];
    }
  }

  // Starts result = own * streamed^T.
  template <int kDim>
  __device__ void multiply_rows(Scores &result, uint32_t own, uint32_t streamed) const {
    own += warp / kGroupWarps * kGroupRows * kSlabBytes;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kDim / 16; i++)
      wgmma<C::kType>(result, along_columns<kOwnSlabBytes>(own, i),
                      along_columns<C::kTileSlabBytes>(streamed, i), i > 0);
    wgmma_commit();
  }

  // Starts sums += factors * streamed.
  template <int kCount>
  __device__ static void add_rows(float (&sums)[kCount], const Operand &factors,
                                  uint32_t streamed) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRowSteps; i++)
      wgmma<C::kType, true>(sums, factors[i], along_rows<C::kTileSlabBytes>(streamed, i));
    wgmma_commit();
  }

  __device__ static void pack(Operand &operand, const Scores &values) {
#pragma unroll
    for (int i = 0; i < kRowSteps; i++) {
      pack_weights<C::kType>(operand[i], values, i);
      pin_registers(operand[i]);
    }
  }

  template <typename Tiles>
  __device__ static void release(Tiles &ring) {
    arrive_as_warp(ring.empty());
    ring.advance();
  }

  __device__ TileMask mask_of(const Task &task, int tile) const {
    const int row = first_row(task) + lane_index() / 4;
    TileMask mask = TileMask::of_rows(params.mask, task.own.sequence, row, tile * C::kRows);
    for (int half = 0; half < 2 && C::kAddsDq; half++)
      if (row + 8 * half >= task.own.sequence.q_len) mask.rows[half] = 0;
    return mask;
  }

  __device__ void share_d_scores(const Operand &d_scores) const {
    constexpr int kSlabSteps = kSlabColumns / 16;
    const uint32_t row = warp * kWarpRows + lane_index() % 16;
    shared_d_scores.wait_empty();
#pragma unroll
    for (int i = 0; i < kRowSteps; i++)
      store_matrices(shared_d_scores.tile() + i / kSlabSteps * kOwnSlabBytes +
                         swizzled_offset(row, i % kSlabSteps * 2 + lane_index() / 16),
                     d_scores[i]);
  }

  __device__ void start_scores(Scores &scores) {
    scoring.wait_full();
    multiply_rows<C::kQkDim>(scores, Shared<C>::own_scoring(), scoring.tile());
    lse_values.of_columns = Shared<C>::lse_log2(scoring.stage);
    delta_values.of_columns = Shared<C>::delta(scoring.stage);
  }

  __device__ void start_d_weights(Scores &d_weights) {
    mixing.wait_full();
    multiply_rows<C::kVDim>(d_weights, Shared<C>::own_mixing(), mixing.tile());
  }

  // Takes the values into registers now, where there is room for them.
  template <bool kHasRoom = true>
  __device__ static auto held(const QueryValues<C::kOwnsKeys> &values) {
    if constexpr (C::kHoldsValues && kHasRoom)
      return HeldColumnValues<kScores>(values);
    else
      return values;
  }

  template <int kPending, int kCount>
  __device__ static void await(float (&values)[kCount]) {
    wgmma_wait<kPending>();
    pin_registers(values);
  }

  template <bool kMixing>
  __device__ void finish_step(Sums &sums, const Operand &d_scores) {
    if constexpr (C::kAddsDq) share_d_scores(d_scores);
    add_rows(sums.scoring, d_scores, scoring.tile());
    if constexpr (C::kAddsDq) {
      fence_async_proxy();
      arrive_as_warp(shared_d_scores.full());
      shared_d_scores.advance();
    }
    if constexpr (kMixing) await<1>(sums.mixing), release(mixing);
    await<0>(sums.scoring);
    release(scoring);
  }

  // The scores and d_weights are held together, and the exponentials overlap the second product.
  __device__ void step_together(const Task &task, int tile, Sums &sums) {
    Scores weights, d_scores;
    const bool needs_mask = rf_tile_needs_mask(&task.tiles, tile);
    start_scores(weights);
    const auto lse_log2 = held(lse_values), delta = held(delta_values);
    start_d_weights(d_scores);
    await_turn();
    await<1>(weights);
    if constexpr (!C::kCapped) to_weights(weights, params.mask.scale * kLog2E, lse_log2);
    await<0>(d_scores);
    if constexpr (!C::kSumsMixing) release(mixing);
    if constexpr (C::kCapped)
      differentiate_capped(weights, d_scores, params.mask, lse_log2, delta);
    else
      to_d_scores(d_scores, weights, delta);
    if (needs_mask) {
      const TileMask mask = mask_of(task, tile);
      if (C::kSumsMixing) apply_mask(weights, mask, 0);
      apply_mask(d_scores, mask, 0);
    }
    Operand packed_weights, packed_d_scores;
    if constexpr (C::kSumsMixing) pack(packed_weights, weights);
    pack(packed_d_scores, d_scores);
    pass_turn();
    if constexpr (C::kSumsMixing) add_rows(sums.mixing, packed_weights, mixing.tile());
    finish_step<C::kSumsMixing>(sums, packed_d_scores);
  }

  __device__ void find_weights(const Task &task, int tile, Scores &weights, Operand &packed) {
    Scores unused = {};
    const bool needs_mask = rf_tile_needs_mask(&task.tiles, tile);
    start_scores(weights);
    const auto lse_log2 = held(lse_values);
    await_turn();
    await<0>(weights);
    if constexpr (C::kCapped)
      differentiate_capped(weights, unused, params.mask, lse_log2, lse_log2);
    else
      to_weights(weights, params.mask.scale * kLog2E, lse_log2);
    if (needs_mask) apply_mask(weights, mask_of(task, tile), 0);
    pack(packed, weights);
    pass_turn();
  }

  __device__ void step_for_dv(const Task &task, int tile, Sums &sums) {
    Scores scores;
    Operand weights;
    find_weights(task, tile, scores, weights);
    release(scoring);
    mixing.wait_full();
    add_rows(sums.mixing, weights, mixing.tile());
    await<0>(sums.mixing);
    release(mixing);
  }

  // The weights are rounded before d_weights are computed, which leaves registers for the adder.
  // A masked weight is zero, and a tile stays within its slot, so d_scores need no mask.
  __device__ void step_in_turn(const Task &task, int tile, Sums &sums) {
    Operand packed_weights, packed_d_scores;
    Scores weights, d_scores;
    find_weights(task, tile, d_scores, packed_weights); // One accumulator serves both products.
    start_d_weights(d_scores);
    add_rows(sums.mixing, packed_weights, mixing.tile());
    const auto delta = held<C::kType == RAFTER_BF16>(delta_values); // FP16 takes more to widen.
    await<0>(d_scores);
    pin_registers(sums.mixing);
    release(mixing);
#pragma unroll
    for (int i = 0; i < kRowSteps; i++) pin_registers(packed_weights[i]);
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const float2 pair = unpack_pair<C::kType>(packed_weights[i / 8][i / 2 % 4]);
      weights[i] = pair.x, weights[i + 1] = pair.y;
    }
    to_d_scores(d_scores, weights, delta);
    pack(packed_d_scores, d_scores);
    finish_step<false>(sums, packed_d_scores);
  }

  __device__ void step(const Task &task, int tile, Sums &sums) {
    if constexpr (!C::kSumsScoring)
      step_for_dv(task, tile, sums);
    else if constexpr (C::kAddsDq)
      step_in_turn(task, tile, sums);
    else
      step_together(task, tile, sums);
  }

  template <int kCount>
  __device__ void store_part(const Task &task, const float (&sums)[kCount], float4 *parts) const {
    float4 *to = parts + first_vector(task.place, warp, kCount / kPieceValues) + lane_index();
#pragma unroll
    for (int i = 0; i < kCount; i += 4)
      to[i / kPieceValues * kPieceVectors + i % kPieceValues / 4 * kWarpSize] = {
          sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }

  __device__ void finish(const Task &task, const Sums &sums) const {
    const rf_backward_problem &problem = params.problem;
    if (C::kOwnsKeys && params.splits > 1) {
      if constexpr (C::kSumsScoring) store_part(task, sums.scoring, params.dk_parts);
      if constexpr (C::kSumsMixing) store_part(task, sums.mixing, params.dv_parts);
      return;
    }
    if constexpr (C::kSumsScoring)
      store_warp_rows<C::kType>(sums.scoring, params.mask.scale, task.own, warp,
                                C::kOwnsKeys ? problem.dk : problem.dq, 0, params.mask.qk_dim);
    if constexpr (C::kSumsMixing)
      store_warp_rows<C::kType>(sums.mixing, 1, task.own, warp, problem.dv, 0, params.mask.v_dim);
  }
};

} // namespace rf::backward
