// Plain and batched products on sm_100. The cluster's shape is chosen at each launch.
#pragma once

#include "gemm/blackwell/sm100_mainloop.cuh"

#include <cutlass/gemm/kernel/sm100_gemm_tma_warpspecialized.hpp>

namespace rf::blackwell {

// Lets two blocks share a tile. The kernel then sees twice the batches with half the K, and this
// takes its coordinates back to the operands' own. A step past K reads zeros.
template <typename Base>
struct HalvingMainloop : Sm100Mainloop<Base> {
  struct Whole {
    ProblemShape shape;
    int half_steps; // Zero unless K is halved.
    bool is_f16;
  };
  struct Arguments : Base::Arguments {
    Whole whole;
  };
  struct Params : Base::Params {
    Whole whole;
  };
  struct Steps {
    int at;
    __device__ int operator*() const { return at; }
    __device__ void operator++() { at++; }
  };

  const Whole &whole;

  __device__ HalvingMainloop(const Params &params,
                             typename Base::DispatchPolicy::ClusterShape cluster, uint32_t rank)
      : Sm100Mainloop<Base>(params, cluster, rank), whole(params.whole) {}

  static bool can_implement(const ProblemShape &, const Arguments &arguments) {
    ProblemShape shape = arguments.whole.shape;
    // CUTLASS takes K for the rows' stride. The planner has checked the real one, and TMA can end a
    // row at any byte.
    if (cute::sizeof_bits_v<typename Base::ElementA> >= 8)
      cute::get<2>(shape) = cute::get<2>(shape) / 16 * 16;
    return Base::can_implement(shape, arguments);
  }

  static Params to_underlying_arguments(const ProblemShape &, const Arguments &arguments,
                                        void *workspace, const cutlass::KernelHardwareInfo &gpu) {
    return {Base::to_underlying_arguments(arguments.whole.shape, arguments, workspace, gpu),
            arguments.whole};
  }

  __device__ auto load_init(const ProblemShape &, typename Base::TensorStorage &stages) const {
    return Base::load_init(whole.shape, stages);
  }

  template <typename Pipeline, typename State, typename Inputs, typename Tile, typename Iterator>
  __device__ auto load(Pipeline pipeline, State state, const Inputs &inputs, Tile tile,
                       Iterator next, int count) {
    int &layer = cute::get<3>(tile);
    const int first = *next + layer % 2 * whole.half_steps;
    if (whole.half_steps) layer /= 2;
    const auto loaded = Base::load(pipeline, state, inputs, tile, Steps{first}, count);
    return cute::make_tuple(cute::get<0>(loaded), Steps{*next + count});
  }

  template <typename Sums>
  __device__ auto mma_init(Sums sums, typename Base::TensorStorage &stages) const {
    auto inputs = Base::mma_init(sums, stages);
    this->choose_type(whole.is_f16, &inputs.tiled_mma);
    return inputs;
  }
};

template <int kBits, int kSms>
using Sm100Schedule = cute::conditional_t<
    kBits == 4,
    cute::conditional_t<kSms == 1, cutlass::gemm::KernelTmaWarpSpecialized1SmNvf4Sm100,
                        cutlass::gemm::KernelTmaWarpSpecialized2SmNvf4Sm100>,
    cute::conditional_t<kSms == 1, cutlass::gemm::KernelTmaWarpSpecialized1SmSm100,
                        cutlass::gemm::KernelTmaWarpSpecialized2SmSm100>>;

template <int kVariant>
struct Sm100Gemm
    : cutlass::gemm::kernel::GemmUniversal<
          ProblemShape,
          HalvingMainloop<
              typename BuildMainloop<kVariant, cutlass::arch::Sm100, cute::Shape<int, int, Int<1>>,
                                     Sm100Schedule<rf_cutlass_configs[kVariant].bits,
                                                   rf_cutlass_configs[kVariant].sms>>::Type>,
          Sm100Epilogue> {};

template <int kVariant>
bool prepare_sm100(const rf_cutlass_call &call, rf_map_encoder encoder, rf_cutlass_launch *launch) {
  using Gemm = Sm100Gemm<kVariant>;
  constexpr rf_cutlass_config kConfig = rf_cutlass_configs[kVariant];
  const int half_steps = call.k_splits == 2 ? (int)rf_ceil_div(call.k, 2 * kConfig.k) : 0;
  typename Gemm::Arguments arguments = {};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {call.m, call.n, half_steps ? half_steps * kConfig.k : call.k,
                             call.batch * call.k_splits};
  arguments.mainloop.whole = {
      {call.m, call.n, call.k, call.batch}, half_steps, call.dtype == RAFTER_F16};
  set_operands(call, &arguments.mainloop);
  if constexpr (kConfig.bits == 4) set_scales(call, &arguments.mainloop);
  arguments.epilogue.thread = call.out;
  arguments.hw_info.cluster_shape = dim3(call.cluster_m, call.cluster_n);
  arguments.hw_info.cluster_shape_fallback = arguments.hw_info.cluster_shape;
  launch->tensor_memory_columns = tensor_memory_columns<Gemm>();
  launch->overlaps_previous = true;
  return prepare<kVariant, Gemm>(arguments, nullptr, 0, encoder, launch);
}

} // namespace rf::blackwell
