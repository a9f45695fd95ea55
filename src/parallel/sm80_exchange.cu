// The kernels that move tokens and signals between ranks.
//
// Those that copy never wait, and take one SM a block. Those that wait copy next to nothing, and
// give up at a deadline. A rank that has failed sends nothing more and waits for nothing more.
#include <cuda/atomic>

#include "device/half.cuh"
#include "device/launch.cuh"
#include "device/memory.cuh"
#include "parallel/exchange.h"

namespace rf {
namespace {

constexpr int kCopyThreads = 1024;
constexpr int kCopyWarps = kCopyThreads / kWarpSize;
constexpr int kLoadsInFlight = 4;
constexpr int kSlotThreads = 256;
constexpr int kAdmittedSlotsPerBlock = 2048, kMostAdmittingBlocks = 64;
constexpr unsigned kPollNs = 100;

static_assert(RAFTER_MAX_RANKS <= kSlotThreads, "a thread waits for each peer");
static_assert(RAFTER_MAX_TOP_K <= kWarpSize, "a lane packs each slot");

__device__ auto across_system(uint32_t &word) {
  return cuda::atomic_ref<uint32_t, cuda::thread_scope_system>(word);
}

__device__ bool has_failed(const rf_exchange &e) {
  return across_system(e.state->failed).load(cuda::memory_order_relaxed);
}

// Only the first fault is reported.
__device__ void report(const rf_exchange &e, rf_fault fault) {
  const uint32_t kind = fault.kind;
  if (kind == RF_NO_FAULT || atomicExch(&e.state->failed, 1)) return;
  fault.kind = RF_NO_FAULT;
  e.board->fault = fault;
  across_system(e.board->fault.kind).store(kind, cuda::memory_order_release);
}

__device__ int64_t now_ns() {
  int64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ void raise_signal(const rf_exchange &e, int signal, int peer) {
  across_system(rf_mailbox_of(&e, peer)->signals[signal][e.partition.rank])
      .store(e.state->call, cuda::memory_order_release);
}

__device__ bool await(const rf_exchange &e, int signal, int peer) {
  const auto word = across_system(rf_mailbox_of(&e, e.partition.rank)->signals[signal][peer]);
  const uint32_t call = e.state->call;
  const int64_t deadline = now_ns() + e.timeout_ns;
  while (!has_failed(e)) {
    // The clock comes first, since a kernel on a shared GPU may be set aside between the two.
    const bool late = now_ns() > deadline;
    if (word.load(cuda::memory_order_acquire) == call) return true;
    if (late) report(e, {RF_FAULT_SILENCE, peer, 0, 0, 0});
    __nanosleep(kPollNs);
  }
  return false;
}

// The whole block calls it, and may then read what the peers wrote, if it returns true.
__device__ bool await_all(const rf_exchange &e, int signal) {
  const int peer = (int)threadIdx.x;
  return __syncthreads_and(peer >= e.partition.ranks || await(e, signal, peer));
}

// The whole grid calls it. The last block to finish tells every peer.
__device__ void raise_when_all_have_written(const rf_exchange &e, int signal) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence_system();
    last = atomicInc(&e.state->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
    __threadfence_system();
  }
  if (__syncthreads_or(last) && (int)threadIdx.x < e.partition.ranks && !has_failed(e))
    raise_signal(e, signal, (int)threadIdx.x);
}

__device__ void copy_row(void *to, const void *from, int vectors) {
  for (int first = lane_index(); first < vectors; first += kLoadsInFlight * kWarpSize) {
    uint4 values[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; j++)
      if (const int i = first + j * kWarpSize; i < vectors)
        values[j] = __ldcg(static_cast<const uint4 *>(from) + i);
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; j++)
      if (const int i = first + j * kWarpSize; i < vectors) static_cast<uint4 *>(to)[i] = values[j];
  }
}

// Deals all peers' rows out to the grid's warps, however unevenly the peers have them. Each rank
// starts with its neighbour, so that they do not all write to the same one at once.
template <typename Count, typename Move>
__device__ void deal_rows(const rf_partition &p, Count count_for, Move move) {
  __shared__ int counts[RAFTER_MAX_RANKS];
  if ((int)threadIdx.x < p.ranks) counts[threadIdx.x] = count_for((int)threadIdx.x);
  __syncthreads();
  int64_t row = warp_index() * gridDim.x + blockIdx.x;
  for (int turn = 1; turn <= p.ranks; turn++) {
    const int peer = (p.rank + turn) % p.ranks;
    for (; row < counts[peer]; row += gridDim.x * kCopyWarps) move(peer, row);
    row -= counts[peer];
  }
}

__global__ void __launch_bounds__(kSlotThreads)
    address_kernel(const __grid_constant__ rf_exchange e) {
  const int64_t slot = (int64_t)blockIdx.x * kSlotThreads + threadIdx.x;
  const int top_k = e.partition.top_k;
  if (slot < e.sorted.slots)
    static_cast<int32_t *>(e.sorted.route.ids.data)[slot] =
        rf_destination(&e.partition, &e.route, (int)slot / top_k, (int)slot % top_k);
}

__device__ void pack_record(const rf_exchange &e, char *record, int64_t token, int peer) {
  const rf_partition *p = &e.partition;
  copy_row(record, static_cast<const uint16_t *>(e.x.data) + token * e.x.row_stride,
           (int)rf_row_bytes(p) / 16);
  const int slot = lane_index();
  if (slot >= p->top_k) return;
  const rf_dense_matrix &weights = e.route.weights;
  reinterpret_cast<int32_t *>(record + rf_ids_offset(p))[slot] =
      rf_id_on_rank(p, rf_expert_at(&e.route.ids, p->experts, token, slot), peer);
  reinterpret_cast<float *>(record + rf_weights_offset(p))[slot] =
      load_float(weights.data, token * weights.row_stride + slot, weights.dtype);
}

__global__ void __launch_bounds__(kCopyThreads, 1)
    dispatch_records_kernel(const __grid_constant__ rf_exchange e, const int chunk) {
  deal_rows(
      e.partition, [&](int peer) { return has_failed(e) ? 0 : rf_rows_for(&e, chunk, peer).count; },
      [&](int peer, int64_t row) {
        pack_record(e, rf_records_for(&e, chunk, peer) + row * rf_record_bytes(&e.partition),
                    e.sorted.sources[rf_rows_for(&e, chunk, peer).first + row], peer);
      });
  if (!e.outbox) raise_when_all_have_written(e, RF_DISPATCHED + chunk);
}

__global__ void __launch_bounds__(kCopyThreads, 1)
    return_results_kernel(const __grid_constant__ rf_exchange e, const int chunk) {
  const int64_t bytes = rf_row_bytes(&e.partition);
  deal_rows(
      e.partition, [&](int peer) { return has_failed(e) ? 0 : e.received[peer].rows[chunk].count; },
      [&](int peer, int64_t row) {
        copy_row(rf_returns_of(&e, chunk, peer) + row * bytes,
                 rf_results_for(&e, chunk, peer) + row * bytes, (int)bytes / 16);
      });
  // The stream orders the earlier chunks' writes before this signal too.
  if (chunk == e.partition.chunks - 1) raise_when_all_have_written(e, RF_RETURNED);
}

// This and the other kernels of one block have a thread for each peer.
__global__ void __launch_bounds__(RAFTER_MAX_RANKS)
    greet_kernel(const __grid_constant__ rf_exchange e) {
  const int peer = (int)threadIdx.x, rank = e.partition.rank;
  if (peer == 0) e.state->call++;
  if (__syncthreads_or(has_failed(e)) || peer >= e.partition.ranks) return;
  rf_compose(&e, peer, false, &rf_mailbox_of(&e, peer)->greetings[rank]);
  raise_signal(e, RF_GREETED, peer);
  if (!await(e, RF_GREETED, peer)) return;
  e.received[peer] = rf_mailbox_of(&e, rank)->greetings[peer];
  report(e, rf_judge(e.terms, &e.received[peer], peer));
}

// The layer gets a copy of the ids, which a peer that writes after the deadline cannot change.
__global__ void __launch_bounds__(kSlotThreads)
    admit_kernel(const __grid_constant__ rf_exchange e, const int chunk, const int64_t slots) {
  const bool arrived = await_all(e, RF_DISPATCHED + chunk);
  for (int64_t slot = blockIdx.x * kSlotThreads + threadIdx.x; slot < slots;
       slot += gridDim.x * kSlotThreads)
    e.admitted_ids[slot] = arrived ? rf_arrived_id(&e, chunk, (int)slot) : -1;
}

__device__ void distrust(const rf_exchange &e) {
  if (threadIdx.x < RAFTER_MAX_TOP_K) e.state->trust[threadIdx.x] = NAN;
}

__global__ void __launch_bounds__(RAFTER_MAX_RANKS)
    settle_kernel(const __grid_constant__ rf_exchange e) {
  if (!await_all(e, RF_RETURNED)) distrust(e);
}

__device__ bool is_interrupted(const rf_exchange &e) {
  return across_system(e.board->interrupted).load(cuda::memory_order_acquire);
}

__device__ void set_progress(const rf_exchange &e, uint32_t progress) {
  across_system(e.board->progress).store(progress, cuda::memory_order_release);
}

__global__ void __launch_bounds__(RAFTER_MAX_RANKS)
    compose_kernel(const __grid_constant__ rf_exchange e, const bool opens) {
  const int peer = (int)threadIdx.x;
  if (opens && peer == 0) set_progress(e, 2 * ++e.state->call - 1);
  if (peer < e.partition.ranks) rf_compose(&e, peer, is_interrupted(e), &e.sent[peer]);
}

__global__ void __launch_bounds__(RAFTER_MAX_RANKS)
    verdict_kernel(const __grid_constant__ rf_exchange e) {
  const int peer = (int)threadIdx.x;
  const bool interrupted = is_interrupted(e);
  if (!interrupted && peer < e.partition.ranks)
    report(e, rf_judge(e.terms, &e.received[peer], peer));
  if (__syncthreads_or(interrupted) || has_failed(e)) distrust(e);
  if (peer == 0) set_progress(e, 2 * e.state->call);
}

Launch for_each_peer() { return {dim3(1), RAFTER_MAX_RANKS}; }

Launch copying(const rf_exchange *e, int64_t most_rows) {
  return {dim3((unsigned)rf_max(1, rf_min(most_rows, e->copy_blocks))), kCopyThreads};
}

} // namespace
} // namespace rf

using namespace rf;

rafter_status rf_address_launch(const rf_exchange *e, rafter_stream stream) {
  const Launch shape = {dim3((unsigned)rf_ceil_div(e->sorted.slots, kSlotThreads)), kSlotThreads};
  return launch<address_kernel>("addressing tokens", shape, stream, *e);
}

rafter_status rf_dispatch_records_launch(const rf_exchange *e, int chunk, rafter_stream stream) {
  const int64_t rows = rf_chunk_tokens(&e->partition, e->route.tokens) * rf_fan_out(&e->partition);
  return launch<dispatch_records_kernel>("dispatching tokens", copying(e, rows), stream, *e, chunk);
}

rafter_status rf_return_results_launch(const rf_exchange *e, int chunk, rafter_stream stream) {
  return launch<return_results_kernel>("returning results",
                                       copying(e, rf_inbox_rows(&e->partition)), stream, *e, chunk);
}

rafter_status rf_greet_launch(const rf_exchange *e, rafter_stream stream) {
  return launch<greet_kernel>("greeting peers", for_each_peer(), stream, *e);
}

rafter_status rf_admit_launch(const rf_exchange *e, int chunk, rafter_stream stream) {
  const int64_t slots = rf_inbox_rows(&e->partition) * e->partition.top_k;
  const int64_t blocks = rf_min(rf_ceil_div(slots, kAdmittedSlotsPerBlock), kMostAdmittingBlocks);
  return launch<admit_kernel>("admitting tokens", {dim3((unsigned)blocks), kSlotThreads}, stream,
                              *e, chunk, slots);
}

rafter_status rf_settle_launch(const rf_exchange *e, rafter_stream stream) {
  return launch<settle_kernel>("awaiting results", for_each_peer(), stream, *e);
}

rafter_status rf_opening_launch(const rf_exchange *e, rafter_stream stream) {
  return launch<compose_kernel>("opening a call", for_each_peer(), stream, *e, true);
}

rafter_status rf_closing_launch(const rf_exchange *e, rafter_stream stream) {
  return launch<compose_kernel>("closing a call", for_each_peer(), stream, *e, false);
}

rafter_status rf_verdict_launch(const rf_exchange *e, rafter_stream stream) {
  return launch<verdict_kernel>("judging a call", for_each_peer(), stream, *e);
}
