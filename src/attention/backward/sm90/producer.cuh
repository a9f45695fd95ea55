// The warp that draws the block's tasks and issues their loads.
#pragma once

#include "attention/backward/sm90/config.cuh"

namespace rf::backward {

// Under a causal mask the first keys and the last queries take longest, so they go first.
template <typename C>
__device__ inline int place_of_ticket(const Params &params, int ticket) {
  const int first_late = params.tickets - params.last_runs * params.run_slots;
  const int late = ticket - first_late;
  const int place =
      late < 0 ? ticket
               : first_late + late % params.last_runs * params.run_slots + late / params.last_runs;
  return C::kOwnsKeys ? place : place + params.slots - 1 - place % params.slots * 2;
}

template <typename C>
__device__ inline void draw_task(const Params &params, Task &task) {
  do {
    const int ticket = (int)atomicAdd(params.tickets_drawn, 1);
    if (ticket >= params.tickets) {
      task.own.first_row = -1;
      return;
    }
    task.place = place_of_ticket<C>(params, ticket);
    const int split = task.place / params.slots;
    task.own = rf_own_rows_at(&params.problem.forward, C::kOwnsKeys, kOwnRows,
                              split / params.splits, task.place % params.slots);
    if (C::kOwnsKeys) task.own.first_streamed_head = split * params.streamed_heads;
  } while (task.own.first_row < 0);
  task.tiles =
      rf_visible_tiles(&params.mask, &task.own.sequence, task.own.first_row, kOwnRows, C::kRows);
  // Keys past the sequence would add to dq.
  if (C::kAddsDq && task.own.sequence.q_len - task.own.first_row < kOwnRows)
    task.tiles.clear_end = task.tiles.clear_begin;
}

template <int kRows, int kDim>
__device__ inline void load_rows(uint32_t tile, const RowsMap &rows, int index, int head, int token,
                                 int count, Barrier landed) {
  Coordinates5 from = rows_at(rows, index, head, token, min(count, kRows));
#pragma unroll 1
  for (; from.x < kDim; from.x += kSlabColumns, tile += kRows * kSlabBytes)
    tma_load(tile, rows.map, from, landed);
}

template <typename C>
__device__ inline void load_own_rows(const Params &params, const rf_own_rows &own, Ring &ring) {
  ring.wait_empty();
  if (elect_one()) {
    const int token = own.sequence.q_start + own.first_row,
              count = own.sequence.q_len - own.first_row;
    ring.full().arrive_expecting(C::kOwnBytes);
    load_rows<kOwnRows, C::kQkDim>(Shared<C>::own_scoring(), params.own_scoring, own.index,
                                   own.head, token, count, ring.full());
    if constexpr (C::kSumsScoring)
      load_rows<kOwnRows, C::kVDim>(Shared<C>::own_mixing(), params.own_mixing, own.index, own.head,
                                    token, count, ring.full());
  }
  __syncwarp();
  ring.advance();
}

// `kScoring` or mixing; the former brings the per-query values along.
template <typename C, bool kScoring, typename Tiles>
__device__ inline void load_streamed_tile(const Params &params, const Task &task, int tile,
                                          int head, Tiles &ring) {
  constexpr int kDim = kScoring ? C::kQkDim : C::kVDim;
  constexpr int kValueBytes = kScoring ? C::kValueBytes : 0;
  ring.wait_empty();
  if (elect_one()) {
    const rf_own_rows &own = task.own;
    ring.full().arrive_expecting(C::kRows * kDim * 2 + kValueBytes);
    load_rows<C::kRows, kDim>(
        ring.tile(), kScoring ? params.streamed_scoring : params.streamed_mixing, own.index,
        own.first_streamed_head + head, own.sequence.k_start + tile * C::kRows,
        own.sequence.k_len - tile * C::kRows, ring.full());
    if constexpr (kValueBytes > 0) {
      const int64_t row = padded_row_of<C>(params, task, tile, head);
      bulk_load(Shared<C>::lse_log2(ring.stage), params.problem.lse_log2 + row, kValueBytes / 2,
                ring.full());
      bulk_load(Shared<C>::delta(ring.stage), params.problem.delta + row, kValueBytes / 2,
                ring.full());
    }
  }
  __syncwarp();
  ring.advance();
}

// A task is drawn once the last one's scoring tiles are on their way, which is a few steps before
// it ends: early enough to hide the drawing, and too late to take work from an idle block.
template <typename C>
__device__ inline void run_scoring_warp(const Params &params) {
  auto tiles = Shared<C>::scoring();
  for (Ring queue = Shared<C>::queue();; queue.advance()) {
    Task &task = Shared<C>::control().queue[queue.stage];
    queue.wait_empty();
    if (elect_one()) {
      draw_task<C>(params, task);
      queue.full().arrive();
    }
    __syncwarp();
    if (uniform(task.own.first_row) < 0) return;
    for_each_step<C>(params, task, [&](int tile, int head) {
      load_streamed_tile<C, true>(params, task, tile, head, tiles);
    });
  }
}

template <typename C>
__device__ inline void run_mixing_warp(const Params &params) {
  auto tiles = Shared<C>::mixing();
  follow_tasks<C>([&](const Task &task) {
    for_each_step<C>(params, task, [&](int tile, int head) {
      load_streamed_tile<C, false>(params, task, tile, head, tiles);
    });
  });
}

// The own rows have one buffer, so the next ones wait in L2 until the last task is done with it.
template <typename C>
__device__ inline void run_own_warp(const Params &params) {
  Ring ring = Shared<C>::own();
  follow_tasks<C>([&](const Task &task) {
    const rf_own_rows &own = task.own;
    const bool of_mixing = lane_index() % 2;
    const RowsMap &rows = of_mixing ? params.own_mixing : params.own_scoring;
    Coordinates5 from = rows_at(rows, own.index, own.head, own.sequence.q_start + own.first_row,
                                min(own.sequence.q_len - own.first_row, kOwnRows));
    from.x = lane_index() / 2 * kSlabColumns;
    if (from.x < (of_mixing ? C::kSumsScoring * C::kVDim : C::kQkDim))
      tma_prefetch_l2(rows.map, from);
    __syncwarp();
    load_own_rows<C>(params, own, ring);
  });
}

} // namespace rf::backward
