// The product whose K is cut into groups, as a policy of Hopper's shell. See docs/training.md.
//
// The shell's "tokens" are columns of the sorted operand, which TMA brings, and its "weight rows"
// are columns of the gathered one. A step is 64 rows of both. A group's first step is its short
// one, and starts with zeros in both operands, since another group's rows may hold anything.
#include "gemm/backward/kernels.h"
#include "gemm/sm90/dense_operands.cuh"
#include "gemm/sm90/maps.cuh"

namespace rf::shell {
namespace {

constexpr int kStepRows = RF_DENSE_SLAB;
constexpr int kSlabBytes = DenseStages::kSlabBytes;

struct OuterSource {
  DenseSource maps; // Only the tokens have one.
  CUtensorMap out_map;
  rf_row_groups groups;
};

// The steps through one group.
struct GroupSteps {
  int first_row, count, padding;

  __device__ GroupSteps(const rf_row_groups &groups, int group)
      : first_row(group ? groups.ends[group - 1] : 0) {
    const unsigned rows = uniform(groups.ends[group] - first_row);
    count = (int)((rows + kStepRows - 1) / kStepRows);
    padding = (int)(-rows % kStepRows);
  }

  // The row at a place of a step. It is before the first where the place is padding.
  __device__ int row(int step, int place) const {
    return first_row - padding + step * kStepRows + place;
  }
};

template <rafter_dtype kType>
using OuterForm = DenseForm<kType, RF_SHELL_WIDE_TOKENS, true, true>;

template <rafter_dtype kType>
class OuterOperands : DenseOperands<OuterForm<kType>> {
  using Base = DenseOperands<OuterForm<kType>>;
  using Base::params;
  using Base::stages;
  using typename Base::Sums;

  static constexpr int kGatheringWarps = kStepRows / kWarpSize;

  const OuterSource &outer;
  const uint32_t staging;
  int staged_box = 0;

  // The map's second and third dimensions both step by rows. A box that starts before the second's
  // beginning so gets zeros there, wherever the third puts it.
  __device__ void load_sorted(const Tile &tile, const GroupSteps &steps) {
    const int boxes = (tile.tokens + RF_DENSE_SLAB - 1) / RF_DENSE_SLAB;
#pragma unroll 1
    for (int step = 0; step < steps.count; step++) {
      const int padding = step ? 0 : steps.padding;
      stages.ring.wait_empty();
      if (elect_one()) {
        const Barrier full = stages.ring.full();
        full.arrive_expecting(boxes * kSlabBytes);
#pragma unroll 1
        for (int box = params.paired ? (int)blockIdx.x : 0; box < boxes; box += 1 + params.paired) {
          const uint32_t to = stages.tokens() + box * kSlabBytes;
          const Coordinates5 at = {tile.first_token + box * RF_DENSE_SLAB, -padding,
                                   steps.row(step, padding), 0, 0};
          if (params.paired)
            tma_load_multicast(to, outer.maps.token_map, at, full, 0b11);
          else
            tma_load(to, outer.maps.token_map, at, full);
        }
      }
      stages.ring.advance();
    }
  }

  // A warp takes 32 of a step's rows, with 16 lanes to each. A lane looks up one, a step ahead.
  __device__ void load_gathered(const Tile &tile, const GroupSteps &steps, int first_place) {
    const auto source_in = [&](int step) {
      const int row = steps.row(step, first_place + lane_index());
      if (step >= steps.count || row < steps.first_row) return -1;
      return outer.groups.sources ? outer.groups.sources[row] : row;
    };
    const rf_dense_matrix &gathered = params.problem.b_dense;
    const unsigned chunk = threadIdx.x % 16, half = threadIdx.x / 16 % 2;
    const int column = tile.first_row + 8 * (int)chunk;
    const bool inside = column < params.problem.n;
    const char *const start = static_cast<const char *>(gathered.data) + (inside ? 2 * column : 0);
    const uint32_t row_bytes = 2 * (uint32_t)gathered.row_stride;
    int next = source_in(0);
#pragma unroll 1
    for (int step = 0; step < steps.count; step++) {
      const int own = next;
      next = source_in(step + 1);
      stages.ring.wait_empty();
      const uint32_t slab =
          stages.weights() + chunk / 8 * kSlabBytes + first_place * RF_DENSE_STEP_BYTES;
#pragma unroll
      for (unsigned i = 0; i < kWarpSize; i += 2) {
        const int source = __shfl_sync(~0u, own, i + half);
        copy_async<16>(slab + swizzled_offset(i + half, chunk % 8),
                       start + (uint64_t)(uint32_t)max(source, 0) * row_bytes,
                       inside && source >= 0 ? 16 : 0);
      }
      stages.ring.full().arrive_after_copies();
      stages.ring.advance();
    }
  }

  // Stages 64 x 64 outputs, with either operand's columns as the contiguous dimension.
  template <bool kSortedRows>
  static __device__ void stage_box(uint32_t box, const float *sums, int warp) {
    const unsigned line = threadIdx.x % 8, lower = threadIdx.x / 8 % 2,
                   later = threadIdx.x / 16 % 2;
#pragma unroll
    for (int unit = 0; unit < 4; unit++) {
      const auto pair = [&](int i) {
        return pack_pair<kType>(sums[unit * kSumsPerUnit + i], sums[unit * kSumsPerUnit + i + 1]);
      };
      const uint32_t offset = kSortedRows
                                  ? swizzled_offset(16 * unit + 8 * later + line, 2 * warp + lower)
                                  : swizzled_offset(16 * warp + 8 * lower + line, 2 * unit + later);
      store_matrices<kSortedRows>(box + offset, {pair(0), pair(2), pair(4), pair(6)});
    }
  }

  // These outputs need no factors and TMA clips them, but they may have either layout.
  template <bool kSortedRows>
  __device__ void store_as(const Tile &tile, ConsumerWarp self, const Sums &sums) {
    const int room = params.layout.staging_tokens / RF_DENSE_SLAB;
    const int tokens = uniform(tile.tokens);
    const int row = tile.first_row + self.consumer * RF_SHELL_CONSUMER_ROWS;
    const bool stores = threadIdx.x % kWarpgroupSize == 0;
#pragma unroll
    for (int first = 0; first < kTokens; first += RF_DENSE_SLAB) {
      if (first >= tokens) break;
      const uint32_t box = staging + (self.consumer * room + staged_box) * kSlabBytes;
      staged_box = staged_box + 1 < room ? staged_box + 1 : 0;
      if (room == 2)
        asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
      else
        asm volatile("cp.async.bulk.wait_group.read 3;" ::: "memory");
      self.sync_consumer();
      stage_box<kSortedRows>(box, &sums[first / 2], self.warp);
      fence_async_proxy();
      self.sync_consumer();
      if (!stores) continue;
      const int token = tile.first_token + first;
      tma_store(outer.out_map,
                {kSortedRows ? row : token, kSortedRows ? token : row, 0, 0, tile.batch}, box);
      bulk_commit();
    }
  }

public:
  static constexpr int kTokens = Base::kTokens;
  using Source = OuterSource;

  __device__ OuterOperands(const Params &p, const OuterSource &given, const Header &header)
      : Base(p, given.maps, header), outer(given),
        staging(shared_address(&header) + p.layout.staging) {}

  __device__ int loader_warps() const { return 1 + kGatheringWarps; }

  __device__ void init() const {
    if (elect_one()) prefetch_tensor_map(outer.maps.token_map);
    stages.ring.init(1 + kGatheringWarps * kWarpSize,
                     params.consumers * kWarpsPerConsumer * (1 + params.paired));
  }

  __device__ void load(const Tile &queued, int warp, bool is_first) {
    if (is_first) wait_for_previous_kernel();
    const Tile tile = queued;
    const GroupSteps steps(outer.groups, tile.batch);
    if (warp == 0)
      load_sorted(tile, steps);
    else
      load_gathered(tile, steps, (warp - 1) * kWarpSize);
  }

  __device__ void multiply(const Tile &tile, ConsumerWarp self, Sums &sums) {
    const int steps = GroupSteps(outer.groups, tile.batch).count;
    if (steps == 0) return;
    with_width<RF_DENSE_SLAB, kTokens>(uniform(tile.tokens), [&](auto width) {
      this->template multiply_in_place<decltype(width)::kTokens>(
          steps, stages.weight_slab(self.consumer), stages.token_slab(0), sums);
    });
  }

  __device__ void store(const Tile &tile, ConsumerWarp self, const Sums &sums) {
    if (params.problem.out.k_strided)
      store_as<false>(tile, self, sums);
    else
      store_as<true>(tile, self, sums);
  }

  static __device__ ColumnTransform column_transform(const rf_gemm_problem &, int, int) {
    return {1, 0};
  }
};

rafter_status describe_outer(const rf_outer_product &product, OuterSource *source) {
  source->groups = product.groups;
  const int64_t rows = product.groups.rows;
  TensorMapShape sorted = matrix_shape(product.sorted, 1, rows, product.m, kStepRows);
  sorted.size[1] = kStepRows;
  sorted.size[2] = rows;
  sorted.stride_bytes[1] = sorted.stride_bytes[0];
  sorted.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
  RF_TRY(make_tensor_map("a gradient", sorted, &source->maps.token_map));
  const bool transposed = product.out.k_strided;
  return make_tensor_map("a weight's gradient",
                         matrix_shape(product.out, product.groups.count,
                                      transposed ? product.n : product.m,
                                      transposed ? product.m : product.n, RF_DENSE_SLAB),
                         &source->out_map);
}

} // namespace

template <rafter_dtype kType>
constexpr bool kStoresItself<OuterOperands<kType>> = true;

} // namespace rf::shell

rafter_status rf_outer_sm90_launch(const rf_outer_product *product, const rf_gemm_plan *plan,
                                   rafter_stream stream) {
  using namespace rf::shell;
  const rf_gemm_problem gemm = rf_outer_as_gemm(product);
  Params params = {};
  OuterSource source = {};
  RF_TRY(describe(gemm, *plan, 0, rf_dense_stage_bytes(&gemm, plan), &params));
  params.token_unit = RF_DENSE_SLAB; // A box of outputs belongs to one tile.
  params.gathers = true;
  RF_TRY(describe_outer(*product, &source));
  return product->out.dtype == RAFTER_F16
             ? launch_shell<OuterOperands<RAFTER_F16>>(params, source, *plan, stream)
             : launch_shell<OuterOperands<RAFTER_BF16>>(params, source, *plan, stream);
}
