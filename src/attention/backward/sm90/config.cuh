// What the parts of the Hopper backward kernel share: its arguments, its compile-time shape, and
// the layout of shared memory.
#pragma once

#include "attention/backward/sm90/shapes.h"
#include "attention/sm90_rows.cuh"
#include "device/wgmma.cuh"

namespace rf::backward {

using namespace sm90_attention;

constexpr int kOwnRows = RF_PASS_OWN_ROWS;
constexpr int kOwnSlabBytes = kOwnRows * kSlabBytes;
constexpr int kSlabColumns = kSlabBytes / 2;
constexpr int kConsumerWarps = kOwnRows / kWarpRows;

// Sums in FP32 are kept in pieces of 64 x 64, each as its warpgroup holds it: by warp, then by four
// of a thread's values, then by lane. They go by head, then by slot, band of rows and slab.
constexpr int kPieceValues = kGroupRows * kSlabColumns / kWarpgroupSize;
constexpr int kWarpPieceVectors = kPieceValues / 4 * kWarpSize;
constexpr int kPieceVectors = kGroupWarps * kWarpPieceVectors;

static_assert(kOwnRows == RF_SLOT_ROWS, "the sums of dq and the parts of dk lie alike");

// Where a warp of a block starts in the first piece of slot `place`, counting over all heads.
__device__ inline int64_t first_vector(int64_t place, int warp, int slabs) {
  const int64_t band = place * (kOwnRows / kGroupRows) + warp / kGroupWarps;
  return band * slabs * kPieceVectors + warp % kGroupWarps * kWarpPieceVectors;
}

struct Params {
  RowsMap own_scoring, own_mixing, streamed_scoring, streamed_mixing;
  rf_backward_problem problem;
  rf_attention_problem mask; // As the owning side sees it.
  uint32_t *tickets_drawn;
  float4 *dq_sums;             // NULL unless this pass adds to them.
  float4 *dk_parts, *dv_parts; // NULL unless it has splits.
  int64_t padded_rows;
  int splits, streamed_heads; // For each own head, and in each split.
  // A ticket is a slot of a head's split. Slots come in runs: a sequence's, or all if packed.
  int tickets, slots, run_slots;
  int last_runs; // These end the pass, so the longest slots of them all go first.
};

template <rafter_dtype kOperandType, int kShapeIndex, bool kHasCap>
struct Config {
  static constexpr rf_pass_shape kShape = rf_pass_shapes[kShapeIndex];
  static constexpr rafter_dtype kType = kOperandType;
  static constexpr int kQkDim = kShape.qk_dim, kVDim = kShape.v_dim;
  static constexpr int kRows = kShape.streamed_rows, kStages = kShape.stages;
  static constexpr bool kOwnsKeys = kShape.gradients != RF_DQ;
  static constexpr bool kSumsScoring = kShape.gradients != RF_DV;
  static constexpr bool kSumsMixing = kOwnsKeys && kShape.gradients != RF_DK;
  static constexpr bool kAddsDq = kShape.gradients == RF_ALL_GRADIENTS;
  static constexpr bool kCapped = kHasCap;

  // Whether a step's LSE and delta fit in registers beside its scores.
  static constexpr bool kHoldsValues = kOwnsKeys && (kAddsDq || kRows < 128);

  static constexpr int kThreads = rf_pass_threads(kShape);
  static constexpr int kConsumerRegisters = kAddsDq ? 208 : 232;
  static constexpr int kProducerRegisters = kAddsDq ? 32 : 40;
  static constexpr int kAdderRegisters = 64;

  static constexpr int kTileSlabBytes = kRows * kSlabBytes;
  static constexpr int kScoringBytes = kRows * kQkDim * 2, kMixingBytes = kRows * kVDim * 2;
  static constexpr int kOwnBytes = rf_pass_own_bytes(kShape);
  static constexpr int kValueBytes = rf_pass_value_bytes(kShape);
  static constexpr int kDScoreBytes = kAddsDq ? kOwnRows * kRows * 2 : 0;
  static constexpr int kSharedBytes = rf_pass_shared_bytes(kShape);

  static_assert(!kAddsDq || (kRows % kGroupRows == 0 && RF_SLOT_ROWS % kRows == 0),
                "a tile of dq is whole pieces within one slot");
};

struct Task {
  rf_own_rows own; // With a negative first row, it ends the block.
  rf_key_tiles tiles;
  int place; // Its slot, counting over all heads and splits.
};

// A ring whose stages are tiles.
template <int kStageBytes>
struct TileRing : Ring {
  uint32_t tiles;

  __device__ uint32_t tile() const { return tiles + stage * kStageBytes; }
};

template <typename C>
struct Shared {
  static constexpr int kQueueDepth = 2;

  struct Control {
    Task queue[kQueueDepth];
    uint64_t queue_barriers[kQueueDepth][2], own_barriers[2];
    uint64_t scoring_barriers[C::kStages][2], mixing_barriers[C::kStages][2];
    uint64_t d_score_barriers[RF_PASS_D_SCORE_STAGES][2];
  };
  static_assert(sizeof(Control) <= RF_PASS_CONTROL_BYTES, "the planner counts this much");

  static constexpr int kScoring = C::kOwnBytes;
  static constexpr int kMixing = kScoring + C::kStages * C::kScoringBytes;
  static constexpr int kDScores = kMixing + C::kStages * C::kMixingBytes;
  static constexpr int kStaging = kDScores + RF_PASS_D_SCORE_STAGES * C::kDScoreBytes;
  static constexpr int kControl = C::kSharedBytes - RF_PASS_CONTROL_BYTES;
  static constexpr int kValues = kControl - C::kStages * C::kValueBytes;

  __device__ static uint32_t at(int offset) { return shared_address(shared_memory) + offset; }
  __device__ static Control &control() {
    return *reinterpret_cast<Control *>(shared_memory + kControl);
  }

  __device__ static uint32_t own_scoring() { return at(0); }
  __device__ static uint32_t own_mixing() { return at(kOwnRows * C::kQkDim * 2); }
  // The per-query values come and go with the scoring tile of their stage.
  __device__ static uint32_t lse_log2(int stage) { return at(kValues + stage * C::kValueBytes); }
  __device__ static uint32_t delta(int stage) { return lse_log2(stage) + C::kValueBytes / 2; }

  __device__ static Ring queue() { return {shared_address(control().queue_barriers), kQueueDepth}; }
  __device__ static Ring own() { return {shared_address(control().own_barriers), 1}; }
  __device__ static TileRing<C::kScoringBytes> scoring() {
    return {{shared_address(control().scoring_barriers), C::kStages}, at(kScoring)};
  }
  __device__ static TileRing<C::kMixingBytes> mixing() {
    return {{shared_address(control().mixing_barriers), C::kStages}, at(kMixing)};
  }
  // Keys by queries, in slabs of 64 queries.
  __device__ static TileRing<C::kDScoreBytes> d_scores() {
    return {{shared_address(control().d_score_barriers), RF_PASS_D_SCORE_STAGES}, at(kDScores)};
  }
};

// A whole warp calls work(task) for each of the block's tasks.
template <typename C, typename Work>
__device__ inline void follow_tasks(Work work) {
  for (Ring queue = Shared<C>::queue();; queue.advance()) {
    queue.wait_full();
    const Task &task = Shared<C>::control().queue[queue.stage];
    if (uniform(task.own.first_row) < 0) return;
    work(task);
    arrive_as_warp(queue.empty());
  }
}

// Calls step(tile, head) for each of a task's streamed tiles. They start from the end that all
// tasks of a causal sequence have in common, so that blocks which start together meet in L2.
template <typename C, typename Step>
__device__ inline void for_each_step(const Params &params, const Task &task, Step step) {
  const int begin = uniform(task.tiles.begin), end = uniform(task.tiles.end);
  if constexpr (C::kOwnsKeys) {
#pragma unroll 1
    for (int tile = end - 1, head = 0; tile >= begin;) {
      step(tile, head);
      if (++head == params.streamed_heads) head = 0, tile--;
    }
  } else {
#pragma unroll 1
    for (int tile = begin; tile < end; tile++) step(tile, 0);
  }
}

// Where a streamed tile of queries is in the per-query arrays.
template <typename C>
__device__ inline int64_t padded_row_of(const Params &params, const Task &task, int tile,
                                        int head) {
  return task.own.first_query_value + (task.own.first_streamed_head + head) * params.padded_rows +
         tile * C::kRows;
}

// A tile as an operand whose product sums over its columns, from `step` times 16 of them on.
template <int kTileSlabBytes>
__device__ inline uint64_t along_columns(uint32_t tile, int step) {
  constexpr int kSlabSteps = kSlabBytes / kStepBytes;
  return wgmma_advance(wgmma_descriptor(tile, Swizzle::k128, 8 * kSlabBytes),
                       step / kSlabSteps * kTileSlabBytes + step % kSlabSteps * kStepBytes);
}

// The same for a transposed operand, which sums over its rows.
template <int kTileSlabBytes>
__device__ inline uint64_t along_rows(uint32_t tile, int step) {
  return wgmma_advance(wgmma_descriptor(tile, Swizzle::k128, 8 * kSlabBytes, kTileSlabBytes),
                       step * 16 * kSlabBytes);
}

} // namespace rf::backward
