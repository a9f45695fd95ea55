// The shell of the Hopper GEMMs: the warps' roles, around a policy that knows the operands.
// See docs/gemm-kernels.md.
//
// The weights are wgmma's M side and the tokens its N. In the first warpgroup one warp finds tiles
// and three load them; each further warpgroup is a consumer of 64 weight rows. A policy has:
//
//   kTokens                   the most tokens of a tile
//   Source                    its part of the kernel's parameters
//   Operands(params, source, header)
//   init()                    one warp sets up its barriers
//   loader_warps()            how many of the three it needs
//   prefetch(tile, warp)      before the previous kernel has ended, for the first tile
//   load(tile, warp)          fills stages with the block's steps of a tile
//   multiply(tile, warp, sums)  adds those steps to a consumer's sums, laid out as wgmma does
//   column_transform(problem, batch, weight row), which is static
#pragma once

#include "device/wgmma.cuh"
#include "gemm/sm90/schedule.cuh"
#include "gemm/sm90/split.cuh"

namespace rf::shell {

// A policy that says false puts the tokens on the M side, has two consumers, and never splits K.
template <typename Operands>
constexpr bool kSwapsOperands = true;

// A policy that says true has store(tile, warp, sums) in place of the epilogue, and never splits K.
template <typename Operands>
constexpr bool kStoresItself = false;

template <int kValue>
struct Width {
  static constexpr int kTokens = kValue;
};

// Calls `body` with the least multiple of kUnit that covers `tokens`, or with kWidth, as a
// constant.
template <int kUnit, int kWidth, typename Body>
__device__ __forceinline__ void with_width(int tokens, Body body) {
  if constexpr (kWidth > kUnit)
    if (tokens <= kWidth - kUnit) return with_width<kUnit, kWidth - kUnit>(tokens, body);
  body(Width<kWidth>());
}

template <typename Operands>
__device__ void load_tiles(Operands &operands, TileQueue &queue, int warp) {
  bool started = false;
  queue.for_each([&](const Tile &tile) {
    if (!started) {
      operands.prefetch(tile, warp);
      wait_for_previous_kernel();
    }
    started = true;
    operands.load(tile, warp);
  });
  copy_async_commit();
  copy_async_wait<0>();
}

template <typename Operands>
__device__ void consume_tiles(const Params &params, const Header &header, Operands &operands,
                              TileQueue &queue, ConsumerWarp self) {
  wait_for_previous_kernel();
  allow_next_kernel();
  queue.for_each([&](const Tile &tile) {
    float sums[Operands::kTokens / 2] = {};
    pin_registers(sums);
    operands.multiply(tile, self, sums);
    queue.wait_for_factors();
    if constexpr (kStoresItself<Operands>) {
      operands.store(tile, self, sums);
    } else if constexpr (!kSwapsOperands<Operands>) {
      UnswappedEpilogue(params, header, tile, self).store(sums);
    } else if (const Epilogue epilogue(params, header, tile, self); params.splits == 1) {
      epilogue.store(sums);
    } else {
      const SplitSums split(params, header, tile, self);
      split.send(sums);
      split.add_and_store(epilogue);
    }
  });
  bulk_wait_until_read();
}

// Whole warps call this.
__device__ inline void sync_cluster() {
  __syncwarp();
  cluster_arrive();
  cluster_wait();
}

// Of a wide kernel, whose warps all start with 168.
constexpr int kLoaderRegisters = 72, kConsumerRegisters = 216;

template <typename Operands>
constexpr bool kIsWide = Operands::kTokens > RF_SHELL_NARROW_TOKENS;

template <typename Operands>
__global__ __launch_bounds__((1 + RF_SHELL_MOST_CONSUMERS) * kWarpgroupSize,
                             kIsWide<Operands> ? 1 : 2) //
    void hopper_gemm(const __grid_constant__ Params params,
                     const __grid_constant__ typename Operands::Source source) {
  extern __shared__ __align__(1024) uint8_t memory[];
  Header &header = *reinterpret_cast<Header *>(memory);
  Operands operands(params, source, header);
  TileQueue queue(header);
  const int warp = warp_index(), consumer_warps = params.consumers * kWarpsPerConsumer;
  if (warp == 0) {
    queue.init(operands.loader_warps() + consumer_warps);
    if (lane_index() == 0) Barrier{shared_address(&header.partials_barrier)}.init(consumer_warps);
  } else if (warp == 1) {
    operands.init();
  }
  fence_barrier_init();
  __syncthreads();
  if (params.paired) sync_cluster();

  // A block of a pair stays until the other has made its last arrival at this one's barriers.
  if (warp < kWarpsPerConsumer) {
    if constexpr (kIsWide<Operands>) release_registers<kLoaderRegisters>();
    if (warp == 0)
      schedule<Operands>(params, queue);
    else if (warp <= operands.loader_warps())
      load_tiles(operands, queue, warp - 1);
    if (gridDim.x > 1) sync_cluster();
  } else {
    if constexpr (kIsWide<Operands>) claim_registers<kConsumerRegisters>();
    consume_tiles(
        params, header, operands, queue,
        {(int)((unsigned)warp / kWarpsPerConsumer) - 1, (int)((unsigned)warp % kWarpsPerConsumer)});
    if (params.paired) sync_cluster();
  }
}

template <typename Operands>
rafter_status launch_shell(const Params &params, const typename Operands::Source &source,
                           const rf_gemm_plan &plan, rafter_stream stream) {
  const dim3 grid(plan.cluster, (unsigned)plan.blocks / plan.cluster);
  const Launch shape = {grid, plan.threads, plan.shared_bytes, plan.cluster, true, true};
  return launch<hopper_gemm<Operands>>("the Hopper GEMM", shape, stream, params, source);
}

} // namespace rf::shell
