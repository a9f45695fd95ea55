// The product whose K is cut into groups, for any GPU: the portable GEMM's warp tile, with both
// operands strided in K, behind a loader that looks its rows up. A block computes one tile.
#include "device/half.cuh"
#include "gemm/backward/kernels.h"
#include "gemm/sm80_value_loader.cuh"
#include "gemm/sm80_warp_tile.cuh"

namespace rf::gemm80 {
namespace {

template <rafter_dtype kType>
using OuterConfig = Config<kType, RAFTER_FORMAT_NONE, RF_OUTER_SM80_VARIANT>;

// A tile's columns of one operand. A thread keeps to eight of them.
template <typename C>
class ColumnLoader {
  static_assert(C::kDense && C::kM == C::kN && C::kSlabs == 1, "one loader serves both operands");
  using Lines = Share<C::kThreads, C::kK, C::kM / 8>;

  const int32_t *const sources;
  const int64_t row_stride;
  const uint16_t *start;
  int count;  // Of its columns, that exist.
  bool whole; // They can be copied at once.

public:
  __device__ ColumnLoader(const rf_dense_matrix &matrix, const int32_t *row_sources,
                          int64_t first_column, int64_t columns)
      : sources(row_sources), row_stride(matrix.row_stride) {
    const int64_t column = first_column + 8 * Lines::piece();
    start = static_cast<const uint16_t *>(matrix.data) + column;
    count = (int)rf_min(columns - column, 8);
    whole = count == 8 && ((uintptr_t)start | 2 * row_stride) % 16 == 0;
  }

  // The `rows` from `first_row` on, and then zeros. Columns that do not exist are left as they are.
  __device__ void load(int first_row, int rows, uint32_t to) const {
    if (count <= 0) return;
    const unsigned piece = Lines::piece();
    to += piece / 8 * RF_SM80_SLAB_K * C::kLineBytes;
    const auto row_at = [&](int pass) {
      const int row = first_row + min(Lines::row(pass), rows - 1);
      return start + (sources ? sources[row] : row) * row_stride;
    };
    const auto target = [&](int pass) { return to + swizzled_offset(Lines::row(pass), piece % 8); };
    if (whole) {
      const uint16_t *from[Lines::kPasses]; // All are looked up first, to share one wait.
#pragma unroll
      for (int pass = 0; pass < Lines::kPasses; pass++) from[pass] = row_at(pass);
#pragma unroll
      for (int pass = 0; pass < Lines::kPasses; pass++)
        copy_async<16>(target(pass), from[pass], Lines::has_row(pass, rows) ? 16 : 0);
      return;
    }
#pragma unroll 1
    for (int pass = 0; pass < Lines::kPasses; pass++)
      gather_piece(target(pass), row_at(pass), Lines::has_row(pass, rows) ? count : 0);
  }
};

// Neighbouring threads store along the output's contiguous dimension.
template <typename C>
__device__ void write_tile(const rf_outer_product &p, int group, int64_t first_m, int64_t first_n,
                           const float *sums) {
  const bool transposed = p.out.k_strided;
  const int across = (int)(threadIdx.x % C::kN);
#pragma unroll 4
  for (int along = (int)(threadIdx.x / C::kN); along < C::kM; along += C::kThreads / C::kN) {
    const int i = transposed ? across : along, j = transposed ? along : across;
    const int64_t m = first_m + i, n = first_n + j;
    const int64_t index = transposed ? n * p.out.row_stride + m : m * p.out.row_stride + n;
    if (m < p.m && n < p.n)
      store_float(p.out.data, group * p.out.batch_stride + index, C::kType,
                  sums[i * C::kSumPitch + j]);
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kBlocksPerSm)
    sm80_outer(const __grid_constant__ rf_outer_product p) {
  static_assert(RF_SM80_SUM_BYTES(C::kTile) <= C::kStages * C::kStageBytes, "sums reuse the ring");
  extern __shared__ __align__(128) uint8_t stages[];
  const auto m_tiles = (unsigned)rf_ceil_div(p.m, C::kM),
             n_tiles = (unsigned)rf_ceil_div(p.n, C::kN);
  const int group = (int)(blockIdx.x / n_tiles / m_tiles);
  const int64_t first_m = (int64_t)(blockIdx.x / n_tiles % m_tiles) * C::kM;
  const int64_t first_n = (int64_t)(blockIdx.x % n_tiles) * C::kN;
  const int first_row = group ? p.groups.ends[group - 1] : 0;
  const int rows = p.groups.ends[group] - first_row, steps = (int)rf_ceil_div(rows, C::kK);

  const ColumnLoader<C> sorted(p.sorted, nullptr, first_m, p.m);
  const ColumnLoader<C> gathered(p.gathered, p.groups.sources, first_n, p.n);
  constexpr int kAhead = C::kStages - 1;
  WarpTile<C> tile;
#pragma unroll 1
  for (int step = -kAhead; step < steps; step++) {
    copy_async_wait<kAhead - 1>();
    __syncthreads(); // This step has arrived, and every warp has left the stage of the last.
    if (const int next = step + kAhead; next < steps) {
      const uint32_t stage = shared_address(stages) + next % C::kStages * C::kStageBytes;
      const int done = next * C::kK;
      sorted.load(first_row + done, rows - done, stage);
      gathered.load(first_row + done, rows - done, stage + C::kWeightsAt);
    }
    copy_async_commit();
    if (step >= 0)
      tile.template multiply_stage<true, true>(stages + step % C::kStages * C::kStageBytes, step);
  }
  __syncthreads();
  tile.store_sums(reinterpret_cast<float *>(stages));
  __syncthreads();
  write_tile<C>(p, group, first_m, first_n, reinterpret_cast<const float *>(stages));
}

} // namespace
} // namespace rf::gemm80

rafter_status rf_outer_sm80_launch(const rf_outer_product *product, const rf_gemm_plan *plan,
                                   rafter_stream stream) {
  using namespace rf::gemm80;
  const char *const name = "the sm80 weight gradient";
  const rf::Launch shape = {dim3((unsigned)plan->blocks), plan->threads, plan->shared_bytes};
  return product->out.dtype == RAFTER_F16
             ? rf::launch<sm80_outer<OuterConfig<RAFTER_F16>>>(name, shape, stream, *product)
             : rf::launch<sm80_outer<OuterConfig<RAFTER_BF16>>>(name, shape, stream, *product);
}
