// CUTLASS's epilogue without shared memory, which reads the sums from tensor memory, and a visitor
// that stores them. So one kernel serves every output dtype, scale, bias and alignment.
#pragma once

#include "gemm/blackwell/cutlass.cuh"

// clang-format off: each relies on those before it.
#include <cutlass/epilogue/fusion/callbacks.hpp>
#include <cutlass/epilogue/collective/collective_epilogue.hpp>
// clang-format on

namespace rf::blackwell {

namespace fusion = cutlass::epilogue::fusion;

// The element of the output that CUTLASS would store itself, and never does.
using Unstored = uint8_t;

struct PatchStorer : fusion::Sm90VisitorImpl<> {
  using Arguments = rf_cutlass_output;
  using Params = rf_cutlass_output;
  struct SharedStorage {};

  const Params &out;

  __device__ PatchStorer(const Params &params, const SharedStorage &) : out(params) {}

  template <typename Shape>
  static Params to_underlying_arguments(const Shape &, const Arguments &arguments, void *) {
    return arguments;
  }
  template <typename Shape>
  static bool can_implement(const Shape &, const Arguments &) {
    return true;
  }
  __device__ bool is_C_load_needed() const { return false; }

  struct Callbacks : fusion::EmptyConsumerStoreCallbacks {
    const Params &out;
    int layer, row, m, first_column;

    __device__ auto visit(const cutlass::Array<float, RF_PATCH_COLUMNS> &fragment, int, int,
                          int patch) const {
      Patch sums;
#pragma unroll
      for (int i = 0; i < RF_PATCH_COLUMNS; i++) sums[i] = fragment[i];
      finish_patch(out, layer, row, m, first_column + patch * RF_PATCH_COLUMNS, sums);
      return cutlass::Array<Unstored, RF_PATCH_COLUMNS>{};
    }
  };

  template <bool, typename Tile>
  __device__ Callbacks get_consumer_store_callbacks(const Tile &tile) const {
    using namespace cute;
    using Places = decltype(tile.tCcD);
    constexpr int kLast = size<1>(decltype(tile.tile_shape_mnk){}) - 1;
    static_assert(kLies<Places, 1, 0, 1> &&
                      kLies<Places, RF_PATCH_COLUMNS - 1, 0, RF_PATCH_COLUMNS - 1> &&
                      kLies<Places, kLast, 0, kLast>,
                  "a thread holds one whole row of the tile, in order");
    const int m = get<0>(tile.problem_shape_mnkl);
    return {{},
            out,
            get<3>(tile.tile_coord_mnkl),
            m - get<0>(tile.residue_tCcD),
            m,
            get<1>(tile.problem_shape_mnkl) - get<1>(tile.residue_tCcD)};
  }
};

} // namespace rf::blackwell

template <>
struct cutlass::epilogue::fusion::FusionCallbacksTraits<rf::blackwell::PatchStorer> {
  struct Operation : FusionOperation {
    // Keeps the loop over patches from being unrolled.
    struct ActivationFn {
      static constexpr bool kIsHeavy = true;
    };
  };
  using ElementCompute = float;
};

namespace rf::blackwell {

using OutputStride = cute::Stride<int64_t, Int<1>, int64_t>;
using DirectEpilogue = cutlass::epilogue::collective::CollectiveEpilogue<
    cutlass::epilogue::Sm100NoSmem, cute::Shape<Int<RF_CUTLASS_ROWS>, Int<RF_PATCH_COLUMNS>>, void,
    OutputStride, Unstored, OutputStride, PatchStorer, cute::SM100_TMEM_LOAD_32dp32b64x, Int<16>,
    Int<16>, void>;

struct VisitingEpilogue : DirectEpilogue {
  using DirectEpilogue::DirectEpilogue;
  // For the grouped kernel.
  using InternalStrideC = OutputStride;
  using InternalStrideD = OutputStride;
  static constexpr uint32_t NumMaxSchedulerPipelineStageCount = 8;

  template <typename... Ignored>
  static size_t get_workspace_size(const Ignored &...) {
    return 0;
  }

  // An output without columns leaves all storing to the visitor.
  template <bool kReusesTmem, typename Pipeline, typename State, typename Shape, typename... Rest>
  __device__ auto operator()(Pipeline pipeline, State state, Shape shape, Rest &...rest) {
    const ProblemShape no_columns = {cute::get<0>(shape), 0, cute::get<2>(shape), 1};
    return DirectEpilogue::operator()<kReusesTmem>(pipeline, state, no_columns, rest...);
  }
};

using Sm100Epilogue =
    cutlass::epilogue::collective::detail::Sm100TmaWarpSpecializedAdapter<VisitingEpilogue>;

} // namespace rf::blackwell
