// A stable counting sort of slots by expert. One kernel counts each chunk's slots; in the next,
// each block adds up those counts for itself, so no block waits for another. Atomics only count,
// and never decide a row.
#include "device/chain.cuh"
#include "device/memory.cuh"
#include "moe/dispatch.cuh"

namespace rf {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

__global__ void __launch_bounds__(2 * RF_FEW_SLOTS) dispatch_few_kernel(const rf_dispatch d) {
  __shared__ uint32_t keys[RF_FEW_SLOTS];
  await_turn();
  const int slot = (int)threadIdx.x;
  if (slot < d.slots) keys[slot] = sort_key(expert_of_slot(d.route, slot), slot);
  __syncthreads();
  dispatch_few(d, keys);
}

// The slots of this thread's warp. Warps follow one another within a chunk.
struct Run {
  int64_t first, end;

  __device__ explicit Run(const rf_dispatch &d) {
    const int length = (d.slots - 1) / (d.chunks * kWarps) + 1;
    first = (int64_t)(blockIdx.x * kWarps + warp_index()) * length;
    end = rf_min(first + length, d.slots);
  }
};

__device__ void count_run(const rf_dispatch &d, const Run &run, int *counts) {
#pragma unroll 4
  for (int64_t slot = run.first + lane_index(); slot < run.end; slot += kWarpSize) {
    const int expert = expert_of_slot(d.route, (int)slot);
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  }
}

__device__ void clear(int *counts, int size) {
  for (int i = (int)threadIdx.x; i < size; i += kThreads) counts[i] = 0;
  __syncthreads();
}

__global__ void __launch_bounds__(kThreads) dispatch_count_kernel(const rf_dispatch d) {
  extern __shared__ int counts[]; // [E]
  const int experts = d.route.experts;
  clear(counts, experts);
  await_turn();
  count_run(d, Run(d), counts);
  __syncthreads();
  for (int e = (int)threadIdx.x; e < experts; e += kThreads)
    d.chunk_counts[blockIdx.x * experts + e] = counts[e];
}

// One warp replaces each value by the sum of those up to it.
__device__ void accumulate(int *values, int count) {
  const int share = (count + kWarpSize - 1) / kWarpSize;
  const int first = lane_index() * share, end = min(first + share, count);
  int own = 0;
  for (int i = first; i < end; i++) own += values[i];
  int through = own;
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int before = __shfl_up_sync(~0u, through, distance);
    if (lane_index() >= distance) through += before;
  }
  for (int i = first, sum = through - own; i < end; i++) values[i] = sum += values[i];
}

// `next` holds the place, within each expert's rows, of the run's first slot for that expert.
__device__ void place_run(const rf_dispatch &d, const Run &run, const int *ends, int *next) {
  for (int64_t first = run.first; first < run.end; first += kWarpSize) {
    const int64_t slot = first + lane_index();
    const int expert = slot < run.end ? expert_of_slot(d.route, (int)slot) : -1;
    const unsigned peers = __match_any_sync(~0u, expert);
    const int rank = __popc(peers & ((1u << lane_index()) - 1));
    const int row = expert < 0 ? -1 : (expert ? ends[expert - 1] : 0) + next[expert] + rank;
    __syncwarp();
    if (expert >= 0 && rank == 0) next[expert] += __popc(peers);
    __syncwarp();
    if (slot < run.end) place_slot(d, (int)slot, row);
  }
}

__global__ void __launch_bounds__(kThreads) dispatch_place_kernel(const rf_dispatch d) {
  extern __shared__ int counts[]; // [kWarps, E], then the ends.
  const int experts = d.route.experts;
  int *const of_warp = &counts[warp_index() * experts];
  int *const ends = &counts[kWarps * experts];
  const Run run(d);
  clear(counts, kWarps * experts);
  await_turn();
  count_run(d, run, of_warp);
  __syncthreads();

  for (int e = (int)threadIdx.x; e < experts; e += kThreads) {
    int total = 0, before = 0;
#pragma unroll 16
    for (int chunk = 0; chunk < d.chunks; chunk++) {
      const int count = d.chunk_counts[chunk * experts + e];
      total += count;
      before += chunk < (int)blockIdx.x ? count : 0;
    }
    ends[e] = total;
    for (int warp = 0; warp < kWarps; warp++) {
      const int count = counts[warp * experts + e];
      counts[warp * experts + e] = before;
      before += count;
    }
  }
  __syncthreads();
  if (threadIdx.x < kWarpSize) accumulate(ends, experts);
  __syncthreads();

  place_run(d, run, ends, of_warp);
  if (blockIdx.x > 0) return;
  for (int e = (int)threadIdx.x; e <= experts; e += kThreads)
    d.ends[e] = e < experts ? ends[e] : (int)d.route.tokens;
  if (d.tickets && threadIdx.x < RF_TICKET_COUNTERS) d.tickets[threadIdx.x] = 0;
}

} // namespace
} // namespace rf

rafter_status rf_dispatch_launch(const rf_dispatch *dispatch, bool overlap, rafter_stream stream) {
  using namespace rf;
  const rf_dispatch &d = *dispatch;
  if (d.chunks == 0)
    return launch<dispatch_few_kernel>("dispatching", chained(1, 2 * RF_FEW_SLOTS, overlap), stream,
                                       d);
  const int row_bytes = d.route.experts * (int)sizeof(int);
  RF_TRY(launch<dispatch_count_kernel>("counting slots",
                                       chained(d.chunks, kThreads, overlap, row_bytes), stream, d));
  return launch<dispatch_place_kernel>(
      "dispatching", chained(d.chunks, kThreads, overlap, (kWarps + 1) * row_bytes), stream, d);
}
