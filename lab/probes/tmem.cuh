// What the probes of tcgen05 share: tensor memory, operands, and a wait that gives up.
#pragma once

#include <cuda/ptx>

#include "lab/probes/blackwell.h"
#include "lab/probes/spaces.cuh"

namespace rf {

namespace ptx = cuda::ptx;

constexpr int kTmemColumns = 512;
constexpr int64_t kLongestWaitNs = 2'000'000'000;
// More than half of an SM's, so that no second block waits there for the tensor memory.
constexpr int kTrialSharedBytes = 128 << 10;

template <int kSms>
using CtaGroup =
    ptx::cta_group_t<kSms == 1 ? ptx::dot_cta_group::cta_group_1 : ptx::dot_cta_group::cta_group_2>;

// A block's operands in shared memory, and all of its SM's tensor memory. The whole block makes
// this and closes it.
template <int kSms>
struct Trial {
  struct Storage {
    uint32_t operands[RF_OPERAND_WORDS];
    uint64_t barrier;
    uint32_t tmem;
  };

  rf_tmem_trial &data;
  Storage &shared;
  uint32_t tmem, parity = 0;

  static __device__ Storage &storage() {
    extern __shared__ __align__(1024) char bytes[];
    return *reinterpret_cast<Storage *>(bytes);
  }

  __device__ explicit Trial(const rf_loop &loop)
      : data(*static_cast<rf_tmem_trial *>(loop.data)), shared(storage()) {
    for (unsigned i = threadIdx.x; i < RF_OPERAND_WORDS; i += blockDim.x)
      shared.operands[i] = data.operands[i];
    if (threadIdx.x == 0) Barrier{shared_address(&shared.barrier)}.init(1);
    fence_barrier_init();
    fence_async_proxy();
    meet(); // A pair allocates together.
    if (warp_index() == 0) {
      ptx::tcgen05_alloc(CtaGroup<kSms>{}, &shared.tmem, uint32_t{kTmemColumns});
      ptx::tcgen05_relinquish_alloc_permit(CtaGroup<kSms>{});
    }
    meet();
    tmem = __shfl_sync(~0u, shared.tmem, 0);
  }

  // Orders everything before it, in both SMs of a pair, before everything after it.
  static __device__ void meet() {
    __syncwarp();
    ptx::tcgen05_fence_before_thread_sync();
    kSms == 1 ? Shared::meet() : Peer::meet();
    ptx::tcgen05_fence_after_thread_sync();
  }

  // A warp reaches only its own quarter of the lanes.
  __device__ uint32_t own_lanes(int column) const {
    return tmem + (warp_index() % 4 * kWarpSize << 16) + column;
  }

  // Sets 32 columns.
  __device__ void fill(int column, uint32_t word) const {
    uint32_t words[32];
#pragma unroll
    for (uint32_t &each : words) each = word;
    ptx::tcgen05_st_32x32b(own_lanes(column), words);
    ptx::tcgen05_wait_st();
  }

  // The descriptor of 32 bytes of each swizzled row, from word `word` of the operands on.
  __device__ uint64_t matrix(int word) const {
    constexpr uint64_t kEightRows = 1024 >> 4, kVersion = 1, kSwizzle128 = 2;
    return shared_address(shared.operands + word) >> 4 & 0x3FFF | uint64_t{1} << 16 |
           kEightRows << 32 | kVersion << 46 | kSwizzle128 << 61;
  }

  // One thread waits for all that it has issued. If that takes too long, it ends the kernel.
  __device__ void finish_issued() {
    ptx::tcgen05_commit(CtaGroup<kSms>{}, &shared.barrier);
    const auto is_done = [&] { return ptx::mbarrier_try_wait_parity(&shared.barrier, parity); };
    if (!is_done())
      for (const int64_t deadline = timer_ns() + kLongestWaitNs; !is_done();)
        if (timer_ns() > deadline) __trap();
    parity ^= 1;
    ptx::tcgen05_fence_after_thread_sync();
  }

  __device__ void close() const {
    meet();
    if (warp_index() == 0) {
      uint32_t first[1];
      ptx::tcgen05_ld_32x32b(first, tmem);
      ptx::tcgen05_wait_ld();
      if (blockIdx.x == 0 && threadIdx.x == 0) data.figures.first_word = first[0];
    }
    meet();
    if (warp_index() == 0) ptx::tcgen05_dealloc(CtaGroup<kSms>{}, tmem, uint32_t{kTmemColumns});
  }
};

template <auto kKernel, int kSms = 1>
rafter_status launch_trial(const rf_loop *loop) {
  const Launch shape = {dim3(loop->blocks), loop->threads, kTrialSharedBytes, kSms};
  return launch<kKernel>("starting a probe", shape, nullptr, *loop);
}

} // namespace rf
