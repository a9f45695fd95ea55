// The two warps that issue loads: the scheduler's loads queries, the other keys and values.
#pragma once

#include "attention/prefill_sm90/scheduler.cuh"

namespace rf::prefill {

// The next ticket is drawn this many steps before a task ends. That is time enough to decode it and
// to load its queries, and a cluster that drew earlier would take work from an idle one.
constexpr int kLookaheadSteps = 6;

__device__ inline Coordinates5 key_rows(const Params &params, const RowsMap &rows,
                                        const Assignment &task, int key) {
  const rf_attention_problem &problem = params.problem;
  const int count = rf_clamp(task.sequence.k_len - key, 0, params.box_rows);
  if (!problem.page_table || count == 0)
    return rows_at(rows, task.sequence_index, task.kv_head, task.sequence.k_start + key, count);
  const int slot = (int)((uint64_t)(uint32_t)key * params.page_reciprocal >> params.page_shift);
  return rows_at(rows, rf_page_at(&problem, task.sequence_index, slot), task.kv_head,
                 key - slot * problem.page_size, count);
}

// Fills the ring's next stage with a tile of keys or of values. Each block of the cluster loads a
// share of the rows for all, and each lane a box of them. E4M3 that is yet to be widened lands in
// every other slab.
template <typename C, int kDim, typename Tiles>
__device__ inline void load_tile(const Params &params, const RowsMap &rows, const Assignment &task,
                                 int step, bool converted, Tiles &ring) {
  constexpr int kSlabs = rf_prefill_slabs(kDim, C::kElementBytes);
  const bool widened = !C::kFp8 && converted;
  const int share = C::kTileK >> (params.cluster - 1), first_row = cluster_rank() * share;
  const Barrier landed = converted ? ring.landed() : ring.full();

  for (int pass = 0; pass < share; pass += kWarpSize * params.box_rows) {
    const int row = first_row + pass + lane_index() * params.box_rows;
    const bool has_box = row < first_row + share;
    Coordinates5 from = {};
    if (has_box) from = key_rows(params, rows, task, task.first_key + step * C::kTileK + row);
    if (pass == 0) {
      ring.wait_empty();
      if (lane_index() == 0)
        landed.arrive_expecting((widened ? (kSlabs + 1) / 2 : kSlabs) * C::kTileSlabBytes);
    }
    __syncwarp();
    if (!has_box) continue;
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; slab += widened ? 2 : 1) {
      const uint32_t to = ring.tile() + slab * C::kTileSlabBytes + row * kSlabBytes;
      from.x = slab * kSlabBytes / C::kElementBytes;
      if (params.cluster > 1)
        tma_load_multicast(to, rows.map, from, landed, (1 << RF_PREFILL_MAX_CLUSTER) - 1);
      else
        tma_load(to, rows.map, from, landed);
    }
  }
  __syncwarp();
  ring.advance();
}

// Tiles are loaded in the order of their use: a step's keys, then the values of the step before.
template <typename C>
__device__ inline void run_tile_warp(const Params &params, bool loads_keys, bool loads_values) {
  auto keys = Shared<C>::keys();
  auto values = Shared<C>::values();
  follow_tasks<C>([&](const Assignment &task) {
    const int step_count = uniform(task.steps.count);
#pragma unroll 1
    for (int step = 0; step <= step_count; step++) {
      if (loads_keys && step < step_count)
        load_tile<C, C::kQkDim>(params, params.k, task, step, converts_keys<C>(params), keys);
      if (loads_values && step > 0)
        load_tile<C, C::kVDim>(params, params.v, task, step - 1, converts_values<C>(params),
                               values);
      if (loads_keys && step > 0 && step == step_count - kLookaheadSteps)
        arrive_as_warp(Shared<C>::nearly_done());
    }
  });
}

// Consumers that keep their queries in registers free the buffer when a task starts. The others do
// when it ends, and need the next ones soon after, so those wait in L2.
template <typename C>
__device__ inline void load_queries(const Params &params, const Assignment *task, uint32_t n) {
  constexpr int kSlabColumns = kSlabBytes / C::kElementBytes;
  if (!C::kQInRegisters && lane_index() < C::kGroups * C::kQkSlabs) {
    Coordinates5 from = query_rows(params.q, task[lane_index() / C::kQkSlabs], 0, kGroupRows);
    from.x = lane_index() % C::kQkSlabs * kSlabColumns;
    tma_prefetch_l2(params.q.map, from);
  }
  __syncwarp();
#pragma unroll 1
  for (int group = 0; group < C::kGroups; group++) {
    Coordinates5 from = query_rows(params.q, task[group], 0, kGroupRows);
    const Ring ring = Shared<C>::query_ring(group, n);
    ring.wait_empty();
    if (elect_one()) {
      ring.full().arrive_expecting(C::kQueryBytes);
      for (int slab = 0; slab < C::kQkSlabs; slab++, from.x += kSlabColumns)
        tma_load(Shared<C>::queries(group) + slab * kGroupRows * kSlabBytes, params.q.map, from,
                 ring.full(), L2Policy::kEvictFirst);
    }
    __syncwarp();
  }
}

template <typename C>
__device__ inline void run_scheduler_warp(const Params &params) {
  Scheduler<C> scheduler(params);
  for (uint32_t n = 0, long_tasks = 0;; n++) {
    const Assignment *task = scheduler.publish(n);
    const int step_count = uniform(task->steps.count);
    if (step_count == 0) return;
    load_queries<C>(params, task, n);
    if (step_count > kLookaheadSteps) Shared<C>::nearly_done().wait(long_tasks++ % 2);
  }
}

} // namespace rf::prefill
