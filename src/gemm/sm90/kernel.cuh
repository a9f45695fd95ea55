// The shell of the Hopper GEMMs: the warps' roles, around a policy that knows the operands.
// See docs/gemm-kernels.md.
//
// In the first warpgroup one warp finds tiles and three load them. Each further warpgroup is a
// consumer, with 64 of wgmma's M side: weight rows, unless the policy says otherwise. A policy has:
//
//   kTokens                     the most tokens of a tile
//   Source                      its part of the kernel's parameters
//   Operands(params, source, header)
//   init()                      one warp sets up its barriers
//   loader_warps()              how many of the three it needs
//   load(tile, warp, is_first)  fills stages with the block's steps of a tile; for the first tile,
//                               it waits for the previous kernel
//   multiply(tile, warp, sums)  adds those steps to a consumer's sums, laid out as wgmma does
//   static column_transform(problem, batch, weight row)
//   static with_output_kind(params, store), which gives `store` AnyOutputs or a UsualOutputs
#pragma once

#include "device/wgmma.cuh"
#include "gemm/sm90/schedule.cuh"
#include "gemm/sm90/split.cuh"

namespace rf::shell {

// Zero unless a policy puts the tokens on the M side, and then the most weight rows of its tiles.
// Such a policy never splits K.
template <typename Operands>
constexpr int kUnswappedRows = 0;

// Of one thread.
template <typename Operands>
constexpr int kSums =
    kUnswappedRows<Operands> ? Operands::kTokens * kUnswappedRows<Operands> / (2 * kWarpgroupSize)
                             : Operands::kTokens / 2;

// A policy that says true has store(tile, warp, sums) in place of the epilogue, and finish(warp)
// after its last tile. It never splits K.
template <typename Operands>
constexpr bool kStoresItself = false;

template <int kValue>
struct Width {
  static constexpr int kTokens = kValue;
};

// Calls `body` with the least multiple of kUnit from kLeast on that covers `tokens`, or with
// kWidth, as a constant.
template <int kUnit, int kWidth, int kLeast = kUnit, typename Body>
__device__ __forceinline__ void with_width(int tokens, Body body) {
  if constexpr (kWidth - kUnit >= kLeast)
    if (tokens <= kWidth - kUnit) return with_width<kUnit, kWidth - kUnit, kLeast>(tokens, body);
  body(Width<kWidth>());
}

template <typename Operands>
__device__ void load_tiles(Operands &operands, TileQueue &queue, int warp) {
#pragma unroll 1
  for (bool is_first = true; queue.wait_for_tile(); queue.pop(), is_first = false)
    operands.load(queue.front(), warp, is_first);
  copy_async_commit();
  copy_async_wait<0>();
}

template <typename Operands, int kCount>
__device__ __forceinline__ void store_tile(const Params &params, const Header &header,
                                           const Tile &tile, const float (&sums)[kCount]) {
  const ConsumerWarp self = ConsumerWarp::of_this_thread();
  if constexpr (kUnswappedRows<Operands> > 0) {
    Operands::with_output_kind(params, [&](auto kind) {
      UnswappedEpilogue<decltype(kind)>(params, header, tile, self)
          .template store<kUnswappedRows<Operands>>(sums);
    });
  } else if (params.splits == 1) {
    Operands::with_output_kind(params, [&](auto kind) {
      Epilogue<decltype(kind)>(params, header, tile, self).store(sums);
    });
  } else {
    const SplitSums split(params, header, tile, self);
    split.send(sums);
    Operands::with_output_kind(params, [&](auto kind) {
      split.add_and_store(Epilogue<decltype(kind)>(params, header, tile, self));
    });
  }
}

template <typename Operands>
__device__ __forceinline__ void consume_tiles(const Params &params, const Header &header,
                                              Operands &operands, TileQueue &queue) {
  const ConsumerWarp self = ConsumerWarp::of_this_thread();
  wait_for_previous_kernel();
  allow_next_kernel();
#pragma unroll 1
  for (; queue.wait_for_tile(); queue.pop()) {
    const Tile &tile = queue.front();
    float sums[kSums<Operands>] = {};
    pin_registers(sums);
    operands.multiply(tile, self, sums);
    queue.wait_for_factors();
    if constexpr (kStoresItself<Operands>)
      operands.store(tile, self, sums);
    else
      store_tile<Operands>(params, header, tile, sums);
  }
  if constexpr (kStoresItself<Operands>) operands.finish(self);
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
  if (params.paired) cluster_arrive();
  if (params.paired && warp > 0) cluster_wait();

  // A block of a pair stays until the other has made its last arrival at this one's barriers.
  if (warp < kWarpsPerConsumer) {
    if constexpr (kIsWide<Operands>) release_registers<kLoaderRegisters>();
    if (warp == 0)
      schedule<Operands>(params, header, queue);
    else if (warp <= operands.loader_warps())
      load_tiles(operands, queue, warp - 1);
    if (gridDim.x > 1) sync_cluster();
  } else {
    if constexpr (kIsWide<Operands>) claim_registers<kConsumerRegisters>();
    consume_tiles(params, header, operands, queue);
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
