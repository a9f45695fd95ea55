// What the epilogues of both operand orders share: activations, and the way to global memory.
// 16-bit outputs are staged in shared memory, from where TMA stores them while the next tile is
// multiplied.
//
// A "unit" is a warp's results for 16 tokens and 16 weight rows. A thread's eight of them are a
// pair from each quarter: the first 8 tokens with the first 8 rows and then with the others, and
// the other tokens likewise. Under a gated activation the first rows are the gates.
#pragma once

#include "device/mma.cuh"
#include "gemm/activation.h"
#include "gemm/sm90/params.cuh"

namespace rf::shell {

constexpr int kSumsPerUnit = 8;

// Four neighbouring lanes hold one row of wgmma's sums, two of each 8 columns each.
__device__ inline int quad_index() { return (int)(threadIdx.x / 4 % 8); }
__device__ inline int lane_in_quad() { return (int)(threadIdx.x % 4); }

// Each call reads it anew. What an epilogue derives from it is then not kept through the main loop,
// which has no registers to spare.
__device__ inline unsigned fresh_thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Which of the block's consumer warps this is.
struct ConsumerWarp {
  int consumer, warp;

  static __device__ ConsumerWarp of_this_thread() {
    const unsigned index = uniform((int)(fresh_thread_index() / kWarpSize));
    return {(int)(index / kWarpsPerConsumer) - 1, (int)(index % kWarpsPerConsumer)};
  }

  // Of wgmma's M side, counted through the consumers. The thread's lower row is 8 further on.
  __device__ int upper_row() const {
    return consumer * RF_SHELL_CONSUMER_ROWS + 16 * warp + quad_index();
  }

  // A barrier whose number is a variable would reserve all 16.
  __device__ void sync_consumer() const {
    if (consumer == 0)
      named_barrier_sync(1, kWarpgroupSize);
    else
      named_barrier_sync(2, kWarpgroupSize);
  }
};

template <rf_activation kActivation, int kCount>
__device__ void apply_gate(float (&units)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i++)
    if (i % 4 < 2) units[i] = rf_activate(kActivation, units[i], units[i + 2]);
}

// A gated activation leaves its results in the places of the gates.
template <int kCount>
__device__ void activate(rf_activation activation, float (&units)[kCount]) {
  if (activation == RF_ACTIVATION_NONE) return;
  if (activation == RF_ACTIVATION_SWIGLU) return apply_gate<RF_ACTIVATION_SWIGLU>(units);
  if (activation == RF_ACTIVATION_GEGLU) return apply_gate<RF_ACTIVATION_GEGLU>(units);
  if (activation != RF_ACTIVATION_RELU2) return apply_gate<RF_ACTIVATION_CLAMPED_SWIGLU>(units);
#pragma unroll
  for (float &value : units) value = rf_activate(RF_ACTIVATION_RELU2, 0, value);
}

// What an epilogue has to know of the outputs. Its code runs once for a tile, so it waits for every
// instruction that it jumps to, and the jumps over other types and activations would take most of
// its time. So the usual outputs have code of their own, in which these answers are constants.
struct AnyOutputs {
  static __device__ rafter_dtype dtype(const Params &p) { return p.problem.out.dtype; }
  static __device__ rf_activation activation(const Params &p) { return p.problem.activation; }
  static __device__ bool aligned(const Params &p) { return p.out_aligned; }
  static __device__ bool keeps_preactivations(const Params &p) {
    return p.problem.preactivations.dtype;
  }
};

template <rafter_dtype kType, rf_activation kActivation, bool kKeepsPreactivations = false>
struct UsualOutputs {
  static __device__ bool describes(const Params &p) {
    return (p.usual_dtype == kType) & (p.problem.activation == kActivation) &
           (AnyOutputs::keeps_preactivations(p) == kKeepsPreactivations);
  }
  static __device__ rafter_dtype dtype(const Params &) { return kType; }
  static __device__ rf_activation activation(const Params &) { return kActivation; }
  static __device__ bool aligned(const Params &) { return true; }
  static __device__ bool keeps_preactivations(const Params &) { return kKeepsPreactivations; }
};

// A consumer's way out. Each place of its staging area holds a token's outputs of 64 weight rows.
template <typename Kind>
class Outputs {
  const Params &params;
  const int batch, first_token;
  const int pitch;
  const uint32_t staging;

  // Swizzled by the pitch, as TMA expects it.
  __device__ uint32_t staged_chunk(unsigned place, unsigned chunk) const {
    return staging + place * pitch + 16 * (chunk ^ (gated() ? place / 2 % 4 : place % 8));
  }

  template <rafter_dtype kType, bool kTranspose, int kCount>
  __device__ void stage_as(const float (&units)[kCount], int place, int rows_16, int tokens) const {
    const unsigned lane = threadIdx.x % kWarpSize;
    const auto pair = [&](int i) { return pack_pair<kType>(units[i], units[i + 1]); };
    // The next unit has the next tokens, or without kTranspose the next weight rows.
    const auto address = [&](int unit, int bytes, unsigned token, unsigned chunk) {
      return kTranspose ? staged_chunk(token, chunk) + (place + 16 * unit) * bytes
                        : staged_chunk(token, chunk + unit * bytes / 64) + place * bytes;
    };
    const auto wanted = [&](int i) {
      return !kTranspose || i < 2 * kSumsPerUnit || 2 * i < tokens;
    };
    if (gated()) {
#pragma unroll
      for (int i = 0; i < kCount; i += kSumsPerUnit)
        if (wanted(i))
          store_matrices<kTranspose>(address(i / kSumsPerUnit, 64, lane % 16, rows_16), pair(i),
                                     pair(i + 4));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; i += kSumsPerUnit)
        if (wanted(i))
          store_matrices<kTranspose>(
              address(i / kSumsPerUnit, 128, lane / 16 * 8 + lane % 8, 2 * rows_16 + lane / 8 % 2),
              {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
    }
  }

public:
  __device__ Outputs(const Params &p, const Header &header, const Tile &tile, int consumer)
      : params(p), batch(tile.batch), first_token(tile.first_token), pitch(gated() ? 64 : 128),
        staging(shared_address(&header) + p.layout.staging +
                consumer * p.layout.staging_tokens * pitch) {}

  __device__ bool gated() const { return Kind::activation(params) >= RF_ACTIVATION_SWIGLU; }
  __device__ bool staged() const { return Kind::dtype(params) != RAFTER_F32; }
  __device__ int column_of(int weight_row) const { return gated() ? weight_row / 2 : weight_row; }

  // Tokens count within the tile.
  template <typename Element>
  __device__ Element *at(int token, int column) const {
    const rf_dense_matrix &out = params.problem.out;
    return static_cast<Element *>(out.data) + batch * out.batch_stride +
           ((int64_t)first_token + token) * out.row_stride + column;
  }

  // Stages the units of `tokens` tokens from `place` on, and from the `rows_16`-th 16 of the 64
  // weight rows on. With kTranspose a thread's pairs are of two tokens, and otherwise of two weight
  // rows.
  template <bool kTranspose, int kCount>
  __device__ void stage(const float (&units)[kCount], int place, int rows_16, int tokens) const {
    if (Kind::dtype(params) == RAFTER_BF16)
      stage_as<RAFTER_BF16, kTranspose>(units, place, rows_16, tokens);
    else
      stage_as<RAFTER_F16, kTranspose>(units, place, rows_16, tokens);
  }

  // Lane 0 starts the stores, and bulk_wait_until_read then tells it when the places are free. Each
  // further box has the next 64 weight rows.
  template <int kBoxes = 1>
  __device__ void store_boxes(int token, int column, int place, int box_places = 0) const {
    if (lane_index() != 0) return;
    const int matrix = params.problem.out.batch_stride ? batch : 0;
#pragma unroll
    for (int box = 0; box < kBoxes; box++)
      tma_store(
          params.out_map,
          {column + column_of(box * RF_SHELL_CONSUMER_ROWS), first_token + token, 0, 0, matrix},
          staging + (place + box * box_places) * pitch);
    bulk_commit();
  }

  // `threads` threads store what TMA cannot: part of a box, or rows that are not aligned.
  __device__ void copy(int token, int column, int end_column, int place, int count,
                       int threads) const {
    const int shift = gated() ? 2 : 3, thread = (int)(fresh_thread_index() % threads);
    const int chunk = thread & ((1 << shift) - 1);
    const int columns = min(end_column - column - 8 * chunk, 8);
    if (columns <= 0) return;
    const int stride = threads >> shift;
    uint16_t *to = at<uint16_t>(token + (thread >> shift), column + 8 * chunk);
#pragma unroll 1
    for (int i = thread >> shift; i < count;
         i += stride, to += stride * params.problem.out.row_stride) {
      const uint32_t from = staged_chunk(place + i, chunk);
      if (Kind::aligned(params)) {
        *reinterpret_cast<uint4 *>(to) = load_shared_16(from);
        continue;
      }
#pragma unroll 1
      for (int j = 0; j < columns; j++) to[j] = load_shared(from + j / 2 * 4) >> j % 2 * 16;
    }
  }
};

} // namespace rf::shell
