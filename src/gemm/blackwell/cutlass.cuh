// CUTLASS's headers, cut off from the driver, and what every configuration shares.
#pragma once

#include <cuda.h>
#include <string.h>

#include "gemm/blackwell/output.cuh"

namespace rf::blackwell {

inline thread_local rf_map_encoder current_encoder;

// CUTLASS prints when this fails, so it is told of no failure. The encoder's owner reports it.
inline CUresult encode_map(CUtensorMap *map, int type, int rank, void *address,
                           const cuuint64_t *sizes, const cuuint64_t *stride_bytes,
                           const cuuint32_t *box, const cuuint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  rf_map_request request = {type, rank,       address, {},        {},  {},
                            {},   interleave, swizzle, promotion, fill};
  memcpy(request.sizes, sizes, rank * sizeof *sizes);
  memcpy(request.stride_bytes, stride_bytes, (rank - 1) * sizeof *stride_bytes);
  memcpy(request.box, box, rank * sizeof *box);
  memcpy(request.steps, steps, rank * sizeof *steps);
  current_encoder.encode(current_encoder.state, &request, map);
  return CUDA_SUCCESS;
}

// CUTLASS 4.3 asks in order to mend the maps of older drivers, which the encoder has done.
inline CUresult newest_driver_version(int *version) {
  *version = INT32_MAX;
  return CUDA_SUCCESS;
}

} // namespace rf::blackwell

// A direct call to the driver would also keep the library from loading without one.
#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#define cuTensorMapEncodeTiled rf::blackwell::encode_map
#define cuDriverGetVersion rf::blackwell::newest_driver_version
#define CUTLASS_ENABLE_GDC_FOR_SM100

// clang-format off: each relies on those before it.
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal_decl.h>
#include <cutlass/gemm/kernel/tile_scheduler.hpp>
#include <cutlass/epilogue/collective/detail.hpp>
// clang-format on

namespace rf::blackwell {

using cute::Int;
using ProblemShape = cute::Shape<int, int, int, int>; // M, N, K and L.

// A 128-byte swizzle repeats after this many bytes.
constexpr int kSwizzleBytes = 1024;

template <int kBits>
using Element = cute::conditional_t<
    kBits == 4, cutlass::nv_float4_t<cutlass::float_e2m1_t>,
    cute::conditional_t<kBits == 8, cutlass::float_e4m3_t, cutlass::bfloat16_t>>;

// CUTLASS's main loop for a configuration. K is contiguous in both operands.
template <int kVariant, typename Architecture, typename Cluster, typename Schedule>
struct BuildMainloop {
  static constexpr rf_cutlass_config kConfig = rf_cutlass_configs[kVariant];
  static constexpr int kAlignment = 128 / kConfig.bits;
  template <typename Layout>
  using OfEachGroup = cute::conditional_t<kConfig.grouped, Layout *, Layout>;

  using Type = typename cutlass::gemm::collective::CollectiveBuilder<
      Architecture,
      cute::conditional_t<kConfig.bits == 4, cutlass::arch::OpClassBlockScaledTensorOp,
                          cutlass::arch::OpClassTensorOp>,
      Element<kConfig.bits>, OfEachGroup<cutlass::layout::RowMajor>, kAlignment,
      Element<kConfig.bits>, OfEachGroup<cutlass::layout::ColumnMajor>, kAlignment, float,
      cute::Shape<Int<RF_CUTLASS_ROWS * kConfig.sms>, Int<kConfig.n>, Int<kConfig.k>>, Cluster,
      cutlass::gemm::collective::StageCount<kConfig.stages>, Schedule>::CollectiveOp;
};

template <typename Arguments>
void set_operands(const rf_cutlass_call &call, Arguments *arguments) {
  arguments->ptr_A = static_cast<decltype(arguments->ptr_A)>(call.a.data);
  arguments->ptr_B = static_cast<decltype(arguments->ptr_B)>(call.b.data);
  arguments->dA = {call.a.row_stride, Int<1>{}, call.a.batch_stride};
  arguments->dB = {call.b.row_stride, Int<1>{}, call.b.batch_stride};
}

template <typename Arguments>
void set_scales(const rf_cutlass_call &call, Arguments *arguments) {
  using Layouts = cutlass::detail::Sm1xxBlockScaledConfig<16>;
  const ProblemShape shape = {call.m, call.n, call.k, call.batch};
  arguments->ptr_SFA = reinterpret_cast<decltype(arguments->ptr_SFA)>(call.a.scales);
  arguments->ptr_SFB = reinterpret_cast<decltype(arguments->ptr_SFB)>(call.b.scales);
  arguments->layout_SFA = Layouts::tile_atom_to_shape_SFA(shape);
  arguments->layout_SFB = Layouts::tile_atom_to_shape_SFB(shape);
}

// Whether a thread's sum `kIndex` lies so many rows and columns from its first.
template <typename Places, int kIndex, int kRows, int kColumns>
constexpr bool kLies = [] {
  constexpr auto kOffset =
      cute::ArithmeticTuple<Int<0>, Int<0>>{} + typename Places::layout_type{}(Int<kIndex>{});
  return cute::get<0>(kOffset) == kRows && cute::get<1>(kOffset) == kColumns;
}();

// `Gemm` derives from CUTLASS's kernel, so that profilers show a short name.
template <typename Gemm>
__global__ void __launch_bounds__(Gemm::MaxThreadsPerBlock, 1)
    cutlass_gemm(const __grid_constant__ typename Gemm::Params params) {
  extern __shared__ __align__(kSwizzleBytes) char shared[];
  Gemm{}(params, shared);
}

template <int kVariant, typename Gemm>
bool prepare(const typename Gemm::Arguments &arguments, void *workspace, size_t workspace_bytes,
             rf_map_encoder encoder, rf_cutlass_launch *launch) {
  using Params = typename Gemm::Params;
  constexpr int kSharedBytes = RF_CUTLASS_SHARED_BYTES(rf_cutlass_configs[kVariant]);
  static_assert(Gemm::SharedStorageSize <= kSharedBytes, "the planner counts on no more");
  static_assert(sizeof(Params) <= RF_MOST_PARAMETER_BYTES, "a launch takes no more");
  static_assert(alignof(Params) % 64 == 0, "tensor maps lie in the parameters");
  if (!Gemm::can_implement(arguments) || Gemm::get_workspace_size(arguments) > workspace_bytes)
    return false;
  current_encoder = encoder;
  const auto *params =
      new (launch->parameters) Params(Gemm::to_underlying_arguments(arguments, workspace));
  const dim3 grid = Gemm::get_grid_shape(*params);
  launch->kernel = reinterpret_cast<const void *>(cutlass_gemm<Gemm>);
  launch->grid[0] = grid.x;
  launch->grid[1] = grid.y;
  launch->grid[2] = grid.z;
  launch->threads = Gemm::MaxThreadsPerBlock;
  launch->shared_bytes = Gemm::SharedStorageSize;
  return true;
}

} // namespace rf::blackwell
