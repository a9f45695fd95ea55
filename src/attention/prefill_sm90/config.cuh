// What the parts of the Hopper prefill kernel share: its arguments, its compile-time shape, and the
// layout of shared memory.
#pragma once

#include "attention/prefill_sm90/shapes.h"
#include "attention/sm90_rows.cuh"
#include "attention/softmax.cuh"
#include "device/wgmma.cuh"

namespace rf::prefill {

using namespace sm90_attention;
static_assert(kGroupRows == RF_PREFILL_GROUP_ROWS && kSlabBytes == RF_PREFILL_SLAB_BYTES,
              "the planner counts with these");

// The producer warpgroup's warps. The last two convert E4M3 tiles; if there are none, one of them
// takes over the loads of values.
constexpr int kSchedulerWarp = 0, kTileWarp = 1, kFirstConverterWarp = 2, kConverterWarps = 2;

struct Params {
  RowsMap q, k, v, out;
  rf_attention_problem problem;
  uint32_t *tickets_drawn; // NULL if the clusters take the tasks in turn.
  uint4 *parts;            // See Part in epilogue.cuh.
  int cluster;
  int head_ratio;
  int box_rows;
  uint32_t page_reciprocal; // A key times this, shifted right, is its slot in the page table.
  int page_shift;
  int decode_queries;
  int section_keys; // How many keys, with their values, L2 should hold at once.
};

template <rafter_dtype kOperandType, int kShapeIndex>
struct Config {
  static constexpr rf_prefill_shape kShape = rf_prefill_shapes[kShapeIndex];
  static constexpr rafter_dtype kType = kOperandType;
  static constexpr bool kFp8 = kType == RAFTER_F8_E4M3;
  static constexpr int kElementBytes = kShape.element_bytes;
  static constexpr int kQkDim = kShape.qk_dim, kVDim = kShape.v_dim, kTileK = kShape.tile_k;
  static constexpr int kGroups = kShape.groups, kStages = kShape.stages;
  static constexpr bool kQInRegisters = kShape.q_in_registers;
  static constexpr bool kStagedOutput = kShape.staged_output;

  // See try_old_peaks. With a third warpgroup, the tensor cores stay busy through its late start.
  static constexpr bool kChecksAfter = !kFp8 && kGroups == 3;

  static constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
  static constexpr int kConsumerWarps = kGroups * kGroupWarps;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 232 : 160;
  static constexpr int kProducerRegisters = kGroups == 2 ? 40 : 32;

  static constexpr int kScoreSteps = kQkDim * kElementBytes / kStepBytes;
  static constexpr int kValueSteps = kTileK * kElementBytes / kStepBytes;
  static constexpr int kQkSlabs = rf_prefill_slabs(kQkDim, kElementBytes);
  static constexpr int kValueSlabs = rf_prefill_slabs(kVDim, kElementBytes);
  static constexpr int kOutputSlabs = rf_prefill_slabs(kVDim, 2);
  static constexpr int kTileSlabBytes = kTileK * kSlabBytes;
  static constexpr int kKeyStageBytes = kQkSlabs * kTileSlabBytes;
  static constexpr int kValueStageBytes = rf_prefill_value_stage_bytes(kShape);
  static constexpr int kQueryBytes = kQkSlabs * kGroupRows * kSlabBytes;
  static constexpr int kWarpOutputBytes = kOutputSlabs * kWarpRows * kSlabBytes;
  static constexpr int kSharedBytes = rf_prefill_shared_bytes(kShape);

  static_assert(kElementBytes == (kFp8 ? 1 : 2), "the shape is for another type");
  static_assert(kTileK <= 128, "a thread's part of a row's mask is 32 bits");
};

// A step is one tile of keys, counted from the task's first.
struct Steps {
  int count;                  // The whole cluster's; zero once the work is done.
  int begin, end;             // These hold keys that some of a warpgroup's queries see.
  int clear_begin, clear_end; // These need no mask.
};

// One warpgroup's part of a task.
struct alignas(16) Assignment {
  Steps steps;
  int first_key;
  int sequence_index, head, kv_head;
  int first_query, queries; // No queries if the warpgroup is idle.
  rf_sequence sequence;
  ScoreScale scale;
  float v_descale, sink;
};

// The tiles of keys or of values. TMA reports to `landed` when a tile has to be converted, and
// straight to the ring otherwise.
template <int kStageBytes>
struct TileRing : Ring {
  uint32_t tiles, landed_barriers;

  __device__ uint32_t tile() const { return tiles + stage * kStageBytes; }
  __device__ Barrier landed() const { return {landed_barriers + stage * Barrier::kBytes}; }
};

struct alignas(16) PartScales {
  float peak[2], unit[2];
};

template <typename C>
struct Shared {
  // A consumer holds two tasks at a boundary, and the producer may be a task or two ahead.
  static constexpr int kQueueDepth = 4;
  // Tasks are a step long at least, so the rings keep a cluster's blocks closer than this.
  static constexpr int kMailboxes = 16;
  static_assert(C::kStages + kQueueDepth + 2 <= kMailboxes,
                "a ticket would overwrite an unread one");

  struct Control {
    Assignment queue[kQueueDepth][C::kGroups];
    uint4 mailboxes[kMailboxes];
    uint64_t mailbox_barriers[kMailboxes], nearly_done;
    uint64_t queue_barriers[kQueueDepth][2], query_barriers[C::kGroups][2];
    uint64_t key_barriers[C::kStages][2], value_barriers[C::kStages][2];
    uint64_t keys_landed[C::kStages], values_landed[C::kStages];
  };
  static_assert(sizeof(Control) <= RF_PREFILL_CONTROL_BYTES, "the planner counts this much");

  static constexpr int kValues = C::kStages * C::kKeyStageBytes;
  static constexpr int kQueries = kValues + C::kStages * C::kValueStageBytes;
  static constexpr int kOutputs = kQueries + C::kGroups * C::kQueryBytes;
  static constexpr int kControl = C::kSharedBytes - RF_PREFILL_CONTROL_BYTES;

  __device__ static uint32_t at(int offset) { return shared_address(shared_memory) + offset; }
  __device__ static Control &control() {
    return *reinterpret_cast<Control *>(shared_memory + kControl);
  }

  __device__ static TileRing<C::kKeyStageBytes> keys() {
    return {{shared_address(control().key_barriers), C::kStages},
            at(0),
            shared_address(control().keys_landed)};
  }
  __device__ static TileRing<C::kValueStageBytes> values() {
    return {{shared_address(control().value_barriers), C::kStages},
            at(kValues),
            shared_address(control().values_landed)};
  }
  // The queue, at the place of the block's n-th task.
  __device__ static Ring queue(uint32_t n = 0) {
    return {shared_address(control().queue_barriers), kQueueDepth, (int)(n % kQueueDepth),
            n / kQueueDepth % 2};
  }
  __device__ static Assignment *task(uint32_t n) { return control().queue[n % kQueueDepth]; }
  // A warpgroup has one buffer of queries, so each task is a lap.
  __device__ static Ring query_ring(int group, uint32_t n) {
    return {shared_address(control().query_barriers[group]), 1, 0, n % 2};
  }
  __device__ static Barrier mailbox_barrier(int index) {
    return {shared_address(&control().mailbox_barriers[index])};
  }
  __device__ static Barrier nearly_done() { return {shared_address(&control().nearly_done)}; }
  __device__ static uint32_t queries(int group) { return at(kQueries + group * C::kQueryBytes); }
  __device__ static uint4 *output_vectors() {
    return reinterpret_cast<uint4 *>(shared_memory + kOutputs);
  }
  __device__ static PartScales *part_scales() {
    return reinterpret_cast<PartScales *>(shared_memory + kControl) - C::kConsumerWarps * kWarpSize;
  }
  __device__ static uint32_t outputs(int warp) { return at(kOutputs + warp * C::kWarpOutputBytes); }
};

// Whether tiles pass through the converter warps: an E4M3 cache under 16-bit queries is widened,
// and the values of an E4M3 product are transposed.
template <typename C>
__device__ inline bool converts_keys(const Params &params) {
  return !C::kFp8 && params.problem.k.dtype == RAFTER_F8_E4M3;
}

template <typename C>
__device__ inline bool converts_values(const Params &params) {
  return C::kFp8 || converts_keys<C>(params);
}

// Of q or out, from row `first` of an assignment on.
__device__ inline Coordinates5 query_rows(const RowsMap &rows, const Assignment &task, int first,
                                          int box_rows) {
  return rows_at(rows, task.sequence_index, task.head,
                 task.sequence.q_start + task.first_query + first,
                 rf_clamp(task.queries - first, 0, box_rows));
}

} // namespace rf::prefill
