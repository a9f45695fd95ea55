// Grouped products on sm_100. The groups' sizes and addresses are read on the device.
#pragma once

#include "gemm/blackwell/sm100_mainloop.cuh"

#include <cutlass/gemm/kernel/sm100_gemm_array_tma_warpspecialized.hpp>

namespace rf::blackwell {

using GroupShape = cute::Shape<int, int, int>;

template <typename Base>
struct GroupedMainloop : Sm100Mainloop<Base> {
  static_assert(sizeof(GroupShape) == 3 * sizeof(int32_t) &&
                    sizeof(typename Base::InternalStrideA) == sizeof(int64_t) &&
                    sizeof(typename Base::InternalStrideB) == sizeof(int64_t),
                "rf_cutlass_groups holds these as plain numbers");

  struct Arguments : Base::Arguments {
    bool is_f16;
  };
  struct Params : Base::Params {
    bool is_f16;
  };

  bool is_f16;

  __device__ GroupedMainloop(const Params &params,
                             typename Base::DispatchPolicy::ClusterShape cluster, uint32_t rank)
      : Sm100Mainloop<Base>(params, cluster, rank), is_f16(params.is_f16) {}

  template <typename Shapes>
  static Params to_underlying_arguments(Shapes shapes, const Arguments &arguments, void *workspace,
                                        const cutlass::KernelHardwareInfo &gpu) {
    return {Base::to_underlying_arguments(shapes, arguments, workspace, gpu), arguments.is_f16};
  }

  template <typename Sums>
  __device__ auto mma_init(Sums sums, typename Base::TensorStorage &stages) const {
    auto inputs = Base::mma_init(sums, stages);
    this->choose_type(is_f16, &cute::get<0>(inputs));
    return inputs;
  }
};

template <int kVariant>
struct Sm100GroupedGemm
    : cutlass::gemm::kernel::GemmUniversal<
          cutlass::gemm::GroupProblemShape<GroupShape>,
          GroupedMainloop<typename BuildMainloop<
              kVariant, cutlass::arch::Sm100, cute::Shape<Int<1>, Int<1>, Int<1>>,
              cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100>::Type>,
          Sm100Epilogue> {};

template <int kVariant>
bool prepare_sm100_grouped(const rf_cutlass_call &call, rf_map_encoder encoder,
                           rf_cutlass_launch *launch) {
  using Gemm = Sm100GroupedGemm<kVariant>;
  const rf_cutlass_groups &groups = call.groups;
  typename Gemm::Arguments arguments = {};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {call.batch, reinterpret_cast<GroupShape *>(groups.shapes), nullptr};
  auto &operands = arguments.mainloop;
  operands.ptr_A = reinterpret_cast<decltype(operands.ptr_A)>(groups.a);
  operands.ptr_B = reinterpret_cast<decltype(operands.ptr_B)>(groups.b);
  operands.dA = reinterpret_cast<decltype(operands.dA)>(groups.a_strides);
  operands.dB = reinterpret_cast<decltype(operands.dB)>(groups.b_strides);
  operands.is_f16 = call.dtype == RAFTER_F16;
  arguments.epilogue.thread = call.out;
  arguments.hw_info.sm_count = call.sm_count;
  // A group's tokens share each tile of its weights while that is in L2.
  arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongM;
  launch->tensor_memory_columns = tensor_memory_columns<Gemm>();
  launch->overlaps_previous = false; // It reads the groups' sizes before it waits.
  return prepare<kVariant, Gemm>(arguments, groups.tensor_maps,
                                 (size_t)call.sm_count * RF_GROUP_MAP_BYTES, encoder, launch);
}

} // namespace rf::blackwell
