// Attention's gradients for every GPU from A100 on, in the passes of passes.h: one for dq, and one
// or two for dk and dv. Each sum stays in one thread, so the result is deterministic.
#include "attention/backward/sm80_shapes.h"
#include "attention/backward/weights.cuh"
#include "attention/sm80_tile.cuh"
#include "device/launch.cuh"

namespace rf {
namespace {

using namespace sm80_tile;

constexpr rf_sm80_backward_tile kTiles[] = RF_SM80_BACKWARD_TILES;
constexpr int kOwnRows = RF_SM80_BACKWARD_OWN_ROWS;
static_assert(kThreads == RF_SM80_BACKWARD_THREADS && kOwnRows == kThreads / kWarpSize * 16,
              "a warp owns the height of one mma");

template <int kVariant, rafter_dtype kDtype, rf_gradients kGradients>
struct Config {
  static constexpr rafter_dtype kType = kDtype;
  static constexpr int kQkDim = kTiles[kVariant].qk_dim;
  static constexpr int kVDim = kTiles[kVariant].v_dim;
  static constexpr int kStreamedRows = kTiles[kVariant].streamed_rows;
  static constexpr bool kOwnsKeys = kGradients != RF_DQ;
  static constexpr bool kSumsScoring = kGradients != RF_DV;
  static constexpr bool kSumsMixing = kOwnsKeys && kGradients != RF_DK;
};

// The problem as the owning side sees it.
struct View {
  rf_attention_problem mask;
  rf_head_tensor own_scoring, own_mixing, streamed_scoring, streamed_mixing;
  int slots;
};

template <typename C, int kRows>
struct Side {
  SharedTile<kRows, C::kQkDim> scoring;
  SharedTile<kRows, C::kVDim> mixing;
  static constexpr int kBytes = kRows * (C::kQkDim + C::kVDim) * 2;

  __device__ explicit Side(uint32_t address)
      : scoring{address}, mixing{address + kRows * C::kQkDim * 2} {}
};

// Rows past the sequence become zero, since a weight of zero would not cancel a NaN there.
template <int kRows, int kColumns>
__device__ void load_rows(SharedTile<kRows, kColumns> tile, const rf_head_tensor &tensor, int index,
                          int first_token, int head, int count, int dim) {
  const uint16_t *first =
      static_cast<const uint16_t *>(tensor.data) + rf_row_offset(&tensor, index, first_token, head);
#pragma unroll
  for (int base_row = 0; base_row < kRows; base_row += kRowsPerPass) {
    const int row = base_row + copied_row();
    copy_row(tile, base_row, first + min(row, count - 1) * tensor.token_stride,
             row < count ? dim : 0);
  }
}

// A streamed tile, and for queries their LSE and delta.
template <typename C>
struct Stage {
  static constexpr int kRows = C::kStreamedRows;
  static constexpr int kValueBytes = kRows * (int)sizeof(float);
  Side<C, kRows> rows;
  uint32_t lse_log2, delta;

  __device__ Stage(uint32_t first, int step)
      : rows(first + step % 2 * rows.kBytes),
        lse_log2(first + 2 * rows.kBytes + step % 2 * 2 * kValueBytes),
        delta(lse_log2 + kValueBytes) {}

  __device__ void load(const rf_backward_problem &problem, const View &view,
                       const rf_own_rows &work, int head, int tile) const {
    const int first_token = work.sequence.k_start + tile * kRows;
    const int count = work.sequence.k_len - tile * kRows;
    load_rows(rows.scoring, view.streamed_scoring, work.index, first_token, head, count,
              view.mask.qk_dim);
    load_rows(rows.mixing, view.streamed_mixing, work.index, first_token, head, count,
              view.mask.v_dim);
    const int row = 4 * (int)threadIdx.x;
    if (C::kOwnsKeys && row < kRows) {
      const int64_t at =
          work.first_query_value + head * rf_padded_rows(&problem.forward) + tile * kRows + row;
      copy_async<16>(lse_log2 + row * sizeof(float), problem.lse_log2 + at);
      copy_async<16>(delta + row * sizeof(float), problem.delta + at);
    }
    copy_async_commit();
  }
};

// A warp stages its rows where its own operand was, and stores them 16 bytes to a thread.
template <rafter_dtype kType, int kColumns>
__device__ void store_gradient(const float (&sums)[kColumns / 2], float factor,
                               SharedTile<kOwnRows, kColumns> staging, const rf_own_rows &work,
                               const rf_head_tensor &gradient, int dim) {
  const int warp_row = warp_index() * 16;
  __syncwarp();
  for (int half = 0; half < 2; half++) stage_row<kType>(staging, warp_row, half, sums, factor);
  __syncwarp();
  store_staged_rows<16, kColumns>(
      staging, warp_row, gradient,
      rf_row_offset(&gradient, work.index, work.sequence.q_start + work.first_row, work.head),
      work.sequence.q_len - work.first_row, dim);
}

template <typename C>
__global__ void __launch_bounds__(kThreads)
    sm80_backward(const __grid_constant__ rf_backward_problem problem,
                  const __grid_constant__ View view) {
  extern __shared__ __align__(kPanelRowBytes) uint8_t shared[];
  // Under a causal mask the first keys and the last queries take longest, so they go first.
  const int place = (int)blockIdx.x % view.slots;
  const rf_own_rows work =
      rf_own_rows_at(&problem.forward, C::kOwnsKeys, kOwnRows, (int)blockIdx.x / view.slots,
                     C::kOwnsKeys ? place : view.slots - 1 - place);
  if (work.first_row < 0) return;
  const rf_attention_problem &mask = view.mask;
  const Side<C, kOwnRows> own(shared_address(shared));
  const uint32_t stages = shared_address(shared) + own.kBytes;
  const rf_key_tiles tiles =
      rf_visible_tiles(&mask, &work.sequence, work.first_row, kOwnRows, C::kStreamedRows);
  const int streamed_heads = C::kOwnsKeys ? mask.heads / mask.kv_heads : 1;
  const int end_head = work.first_streamed_head + (tiles.begin < tiles.end) * streamed_heads;
  int head = work.first_streamed_head;
  int tile = tiles.begin;
  if (head < end_head) {
    const int first_token = work.sequence.q_start + work.first_row;
    const int count = work.sequence.q_len - work.first_row;
    load_rows(own.scoring, view.own_scoring, work.index, first_token, work.head, count,
              mask.qk_dim);
    if (C::kSumsScoring)
      load_rows(own.mixing, view.own_mixing, work.index, first_token, work.head, count, mask.v_dim);
    Stage<C>(stages, 0).load(problem, view, work, head, tile);
  }

  const int warp_row = warp_index() * 16;
  const int row = work.first_row + warp_row + lane_index() / 4;
  QueryValues<C::kOwnsKeys> lse_log2 = {}, delta = {};
  for (int half = 0; half < 2 && !C::kOwnsKeys; half++) {
    const int64_t at =
        work.first_query_value + work.head * rf_padded_rows(&problem.forward) + row + 8 * half;
    lse_log2.of_rows[half] = problem.lse_log2[at];
    delta.of_rows[half] = problem.delta[at];
  }

  float d_scoring[1][C::kQkDim / 2] = {};
  float d_mixing[1][C::kVDim / 2] = {};
  for (int step = 0; head < end_head; step ^= 1) {
    const int current = tile++;
    if (tile == tiles.end) tile = tiles.begin, head++;
    wait_for_loads();
    if (head < end_head) Stage<C>(stages, step + 1).load(problem, view, work, head, tile);
    const Stage<C> stage(stages, step);
    lse_log2.of_columns = stage.lse_log2;
    delta.of_columns = stage.delta;

    float weights[1][C::kStreamedRows / 2] = {};
    float d_scores[1][C::kStreamedRows / 2] = {};
    multiply_rows<C::kType>(weights, own.scoring, warp_row, stage.rows.scoring);
    if (C::kSumsScoring) multiply_rows<C::kType>(d_scores, own.mixing, warp_row, stage.rows.mixing);
    if (mask.softcap > 0) {
      differentiate_capped(weights[0], d_scores[0], mask, lse_log2, delta);
    } else {
      to_weights(weights[0], mask.scale * kLog2E, lse_log2);
      to_d_scores(d_scores[0], weights[0], delta);
    }
    if (rf_tile_needs_mask(&tiles, current)) {
      const rf_key_range visible[2] = {rf_visible_keys(&mask, &work.sequence, row),
                                       rf_visible_keys(&mask, &work.sequence, row + 8)};
      mask_scores(weights[0], current * C::kStreamedRows, visible, 0);
      mask_scores(d_scores[0], current * C::kStreamedRows, visible, 0);
    }
    if (C::kSumsMixing) add_weighted_rows<C::kType>(d_mixing, weights, stage.rows.mixing);
    if (C::kSumsScoring) add_weighted_rows<C::kType>(d_scoring, d_scores, stage.rows.scoring);
  }

  if (C::kSumsScoring)
    store_gradient<C::kType>(d_scoring[0], mask.scale, own.scoring, work,
                             C::kOwnsKeys ? problem.dk : problem.dq, mask.qk_dim);
  if (C::kSumsMixing)
    store_gradient<C::kType>(d_mixing[0], 1, own.mixing, work, problem.dv, mask.v_dim);
}

template <typename C>
rafter_status launch_pass(const rf_backward_problem &problem, int shared_bytes,
                          rafter_stream stream) {
  const rf_attention_problem &forward = problem.forward;
  const int slots = (int)rf_own_slots(&forward, C::kOwnsKeys, kOwnRows);
  if (slots == 0 || forward.batch == 0) return RAFTER_OK;
  const View view = C::kOwnsKeys
                        ? View{rf_transposed_windows(&forward),
                               forward.k,
                               forward.v,
                               forward.q,
                               problem.d_out,
                               slots}
                        : View{forward, forward.q, problem.d_out, forward.k, forward.v, slots};
  const int blocks = slots * (C::kOwnsKeys ? forward.kv_heads : forward.heads);
  return launch<sm80_backward<C>>("the sm80 backward kernel",
                                  {dim3(blocks), kThreads, shared_bytes}, stream, problem, view);
}

template <rafter_dtype kType, int kVariant = 0>
rafter_status launch_variant(const rf_backward_problem &problem, const rf_attention_kernel &kernel,
                             rafter_stream stream) {
  if constexpr (kVariant + 1 < RF_COUNT(kTiles))
    if (kernel.variant > kVariant)
      return launch_variant<kType, kVariant + 1>(problem, kernel, stream);
  const int bytes = kernel.shared_bytes;
  if constexpr (kTiles[kVariant].joins_dk_and_dv) {
    RF_TRY((launch_pass<Config<kVariant, kType, RF_DK_AND_DV>>(problem, bytes, stream)));
  } else {
    RF_TRY((launch_pass<Config<kVariant, kType, RF_DK>>(problem, bytes, stream)));
    RF_TRY((launch_pass<Config<kVariant, kType, RF_DV>>(problem, bytes, stream)));
  }
  return launch_pass<Config<kVariant, kType, RF_DQ>>(problem, bytes, stream);
}

} // namespace
} // namespace rf

rafter_status rf_backward_sm80_launch(const rf_backward_problem *problem,
                                      const rf_attention_kernel *kernel, rafter_stream stream) {
  RF_TRY(rf_backward_prepare(problem, 0, stream));
  return problem->forward.q.dtype == RAFTER_F16
             ? rf::launch_variant<RAFTER_F16>(*problem, *kernel, stream)
             : rf::launch_variant<RAFTER_BF16>(*problem, *kernel, stream);
}
