// NVFP4 on sm_120: CUTLASS's loop of block-scaled mma.sync, whose sums stay in registers.
#include "gemm/blackwell/cutlass.cuh"

#include <cutlass/gemm/kernel/sm90_gemm_tma_warpspecialized_cooperative.hpp>

namespace rf::blackwell {

struct PairStorer {
  using ElementC = void;
  using ElementD = void;
  using StrideC = cute::Stride<int64_t, Int<1>, int64_t>;
  using StrideD = StrideC;
  using Arguments = rf_cutlass_output;
  using Params = rf_cutlass_output;
  struct SharedStorage {};

  const Params &out;

  __host__ __device__ explicit PairStorer(const Params &params) : out(params) {}

  static Params to_underlying_arguments(const ProblemShape &, const Arguments &arguments, void *) {
    return arguments;
  }
  static size_t get_workspace_size(const ProblemShape &, const Arguments &) { return 0; }
  static bool can_implement(const ProblemShape &, const Arguments &) { return true; }

  // `sums` is ((2 columns, 2 rows), instructions down, instructions across).
  template <typename TileShape, typename Tile, typename Sums, typename Mma, typename Residue>
  __device__ void operator()(ProblemShape shape, TileShape tile_shape, Tile tile, const Sums &sums,
                             Mma mma, Residue, int thread, char *) const {
    using namespace cute;
    const auto places =
        mma.get_thread_slice(thread).partition_C(make_identity_tensor(take<0, 2>(tile_shape)));
    constexpr typename Sums::layout_type kSums;
    static_assert(kLies<decltype(places), 1, 0, 1> && kLies<decltype(places), 2, 8, 0>,
                  "a thread holds pairs of columns in two rows");
    const int batch = get<3>(tile);
    constexpr int kRows = 2 * size<1>(kSums);
    Row rows[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      const int row = get<0>(tile) * size<0>(tile_shape) + get<0>(places(i % 2 * 2, i / 2, 0));
      rows[i] = row_at(out, batch, row, get<0>(shape));
    }
#pragma unroll
    for (int across = 0; across < size<2>(kSums); across++) {
      const int column = get<1>(tile) * size<1>(tile_shape) + get<1>(places(0, 0, across));
      const Column columns[] = {column_at(out, batch, column), column_at(out, batch, column + 1)};
#pragma unroll
      for (int i = 0; i < kRows; i++)
        finish_pair(out, rows[i], column, columns, sums(i % 2 * 2, i / 2, across),
                    sums(i % 2 * 2 + 1, i / 2, across));
    }
    __syncwarp();
  }
};

using Sm120Mainloop =
    BuildMainloop<RF_SM120_NVFP4_128X128, cutlass::arch::Sm120, cute::Shape<Int<1>, Int<1>, Int<1>>,
                  cutlass::gemm::KernelTmaWarpSpecializedCooperative>::Type;

// These versions of CUTLASS leave the scales wherever the codes end.
static_assert(offsetof(Sm120Mainloop::TensorStorage, smem_SFA) % 128 == 0 &&
                  offsetof(Sm120Mainloop::TensorStorage, smem_SFB) % 128 == 0,
              "TMA writes to multiples of 128 bytes");

struct Sm120Gemm
    : cutlass::gemm::kernel::GemmUniversal<
          ProblemShape, Sm120Mainloop,
          cutlass::epilogue::collective::detail::Sm90TmaWarpSpecializedAdapter<PairStorer>> {};

} // namespace rf::blackwell

bool rf_sm120_nvfp4_128x128(const rf_cutlass_call *call, rf_map_encoder encoder,
                            rf_cutlass_launch *launch) {
  using namespace rf::blackwell;
  Sm120Gemm::Arguments arguments = {};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = {call->m, call->n, call->k, call->batch};
  set_operands(*call, &arguments.mainloop);
  set_scales(*call, &arguments.mainloop);
  arguments.epilogue = call->out;
  arguments.hw_info.sm_count = call->sm_count;
  launch->tensor_memory_columns = 0;
  launch->overlaps_previous = false;
  return prepare<RF_SM120_NVFP4_128X128, Sm120Gemm>(arguments, nullptr, 0, encoder, launch);
}
