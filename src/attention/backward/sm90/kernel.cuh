// The Hopper backward kernel: two consumer warpgroups, a producer, and where it fits an adder of
// dq.
#pragma once

#include "attention/backward/sm90/adder.cuh"
#include "attention/backward/sm90/consumer.cuh"
#include "attention/backward/sm90/producer.cuh"
#include "device/launch.cuh"

namespace rf::backward {

constexpr int kScoringWarp = kConsumerWarps, kMixingWarp = kScoringWarp + 1,
              kOwnWarp = kScoringWarp + 2;
constexpr int kFirstAdderWarp = kConsumerWarps + kGroupWarps;

template <typename C>
__device__ inline void init_barriers() {
  const int readers = kConsumerWarps + (C::kAddsDq ? kGroupWarps : 0);
  Shared<C>::queue().init(1, readers + 2);
  Shared<C>::own().init(1, readers);
  Shared<C>::scoring().init(1, kConsumerWarps);
  Shared<C>::mixing().init(1, kConsumerWarps);
  Shared<C>::d_scores().init(kConsumerWarps, kGroupWarps);
  fence_barrier_init();
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_backward(const __grid_constant__ Params params) {
  const int warp = warp_index();
  if (warp == kScoringWarp) init_barriers<C>();
  if (warp == kOwnWarp && lane_index() < 4)
    prefetch_tensor_map((&params.own_scoring)[lane_index()].map);
  __syncthreads();
  wait_for_previous_kernel();
  allow_next_kernel();

  if (warp < kConsumerWarps) {
    claim_registers<C::kConsumerRegisters>();
    Consumer<C>(params, warp).run();
  } else if (warp < kFirstAdderWarp) {
    release_registers<C::kProducerRegisters>();
    if (warp == kScoringWarp) run_scoring_warp<C>(params);
    if (warp == kMixingWarp) run_mixing_warp<C>(params);
    if (warp == kOwnWarp) run_own_warp<C>(params);
  } else if constexpr (C::kAddsDq) {
    release_registers<C::kAdderRegisters>();
    run_adder_warp<C>(params, warp - kFirstAdderWarp);
  }
}

// Launches pass `shape` of the table, which is one of those from kShape on.
template <rafter_dtype kType, int kShape = 0>
rafter_status launch_shape(int shape, const Launch &grid, rafter_stream stream,
                           const Params &params) {
  if constexpr (kShape + 1 < RF_COUNT(rf_pass_shapes))
    if (shape > kShape) return launch_shape<kType, kShape + 1>(shape, grid, stream, params);
  const char *name = "launching the sm90 backward kernel";
  if constexpr (rf_pass_shapes[kShape].gradients != RF_ALL_GRADIENTS)
    if (params.mask.softcap > 0)
      return launch<attention_backward<Config<kType, kShape, true>>>(name, grid, stream, params);
  return launch<attention_backward<Config<kType, kShape, false>>>(name, grid, stream, params);
}

} // namespace rf::backward
