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

// Half a tile's outputs, on their way out. All SMs end a tile at about the same time, and L2 takes
// thousands of cycles to accept their stores. So a tile's second half waits in registers until the
// middle of the next tile. They need no factors and TMA clips them, but they have either layout.
template <rafter_dtype kType>
class HeldOutputs {
  static constexpr int kBoxes = RF_SHELL_ROUND_TOKENS / RF_DENSE_SLAB;

  const Params &params;
  const CUtensorMap &map;
  const uint32_t staging;
  uint32_t units[4 * kBoxes][4];
  int batch, first_row, first_token, tokens = 0;

  template <bool kTokensAreRows>
  __device__ void stage(uint32_t to, int warp) const {
    const unsigned line = threadIdx.x % 8, lower = threadIdx.x / 8 % 2,
                   later = threadIdx.x / 16 % 2;
#pragma unroll
    for (int i = 0; i < 4 * kBoxes; i++) {
      const uint32_t offset =
          kTokensAreRows ? swizzled_offset(8 * later + line, 2 * warp + lower) + i % 4 * 16 * 128
                         : swizzled_offset(16 * warp + 8 * lower + line, i % 4 * 2 + later);
      store_matrices<kTokensAreRows>(to + i / 4 * kSlabBytes + offset, units[i]);
    }
  }

public:
  __device__ HeldOutputs(const Params &p, const CUtensorMap &out_map, const Header &header)
      : params(p), map(out_map), staging(shared_address(&header) + p.layout.staging) {}

  // Takes the sums of a round of the tile's tokens, from its `first` on.
  __device__ void hold(const Tile &tile, int first, const float *sums) {
    batch = uniform(tile.batch);
    first_row = uniform(tile.first_row);
    first_token = uniform(tile.first_token) + first;
    tokens = uniform(tile.tokens) - first;
#pragma unroll
    for (int i = 0; i < 16 * kBoxes; i++)
      units[i / 4][i % 4] = pack_pair<kType>(sums[2 * i], sums[2 * i + 1]);
  }

  __device__ void send(ConsumerWarp self) {
    if (tokens <= 0) return;
    const bool transposed = params.problem.out.k_strided;
    const uint32_t boxes = staging + self.consumer * kBoxes * kSlabBytes;
    bulk_wait_until_read();
    self.sync_consumer();
    if (transposed)
      stage<false>(boxes, self.warp);
    else
      stage<true>(boxes, self.warp);
    fence_async_proxy();
    self.sync_consumer();
    if (self.warp < kBoxes && self.warp * RF_DENSE_SLAB < tokens && lane_index() == 0) {
      const int row = first_row + self.consumer * RF_SHELL_CONSUMER_ROWS;
      const int token = first_token + self.warp * RF_DENSE_SLAB;
      tma_store(map, {transposed ? token : row, transposed ? row : token, 0, 0, batch},
                boxes + self.warp * kSlabBytes);
      bulk_commit();
    }
    __syncwarp();
    tokens = 0;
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
  HeldOutputs<kType> outputs;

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

  // A warp takes 32 of a step's rows, four at a time, with eight lanes to each slab of a row. Each
  // lane looks up one, two steps ahead. All addresses are ready before the stage is: a copy that
  // waits for its own would make this warp the kernel's limit.
  __device__ void load_gathered(const Tile &tile, const GroupSteps &steps, int first_place) {
    constexpr int kTurns = kWarpSize / 4;
    const auto source_in = [&](int step) {
      const int row = steps.row(step, first_place + lane_index());
      if (step >= steps.count || row < steps.first_row) return 0;
      return outer.groups.sources ? outer.groups.sources[row] : row;
    };
    const rf_dense_matrix &gathered = params.problem.b_dense;
    const unsigned chunk = threadIdx.x % 8, own_place = threadIdx.x / 8 % 4;
    // Columns past the last reach only sums that are never stored, so any others will do for them.
    const int column = tile.first_row + 8 * (int)chunk, columns = (int)params.problem.n;
    const char *const start =
        static_cast<const char *>(gathered.data) + 2 * (int64_t)(column < columns ? column : 0);
    const bool has_second_slab = column + RF_DENSE_SLAB < columns;
    const uint32_t row_bytes = 2 * (uint32_t)gathered.row_stride;
    const auto load_step = [&](int step, int padding, int &source) {
      const char *from[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; i++)
        from[i] =
            start + (uint64_t)(uint32_t)__shfl_sync(~0u, source, 4 * i + own_place) * row_bytes;
      source = source_in(step + 2);
      const uint32_t rows = stages.weights() + first_place * RF_DENSE_STEP_BYTES;
      stages.ring.wait_empty();
#pragma unroll
      for (int i = 0; i < kTurns; i++) {
        const uint32_t to =
            rows + i / 2 * 8 * RF_DENSE_STEP_BYTES + swizzled_offset(i % 2 * 4 + own_place, chunk);
        const int bytes = padding > 0 && first_place + 4 * i + (int)own_place < padding ? 0 : 16;
        copy_async<16>(to, from[i], bytes);
        if (has_second_slab) copy_async<16>(to + kSlabBytes, from[i] + RF_DENSE_STEP_BYTES, bytes);
      }
      stages.ring.full().arrive_after_copies();
      stages.ring.advance();
    };
    int even = source_in(0), odd = source_in(1);
    if (steps.count > 0) load_step(0, steps.padding, even);
#pragma unroll 1
    for (int step = 1; step < steps.count; step += 2) {
      load_step(step, 0, odd);
      if (step + 1 < steps.count) load_step(step + 1, 0, even);
    }
  }

  // Only the products that reach past the padding.
  template <int kCount>
  __device__ void issue_short(float (&sums)[kCount], uint64_t a, uint64_t b, int padding) const {
#pragma unroll 1
    for (int row = padding / 16 * 16; row < kStepRows; row += 16) {
      wgmma_fence();
      wgmma<kType, true, true>(sums, wgmma_advance(a, row * RF_DENSE_STEP_BYTES),
                               wgmma_advance(b, row * RF_DENSE_STEP_BYTES));
      wgmma_commit();
    }
  }

  template <int kWidth>
  __device__ void multiply_steps(const GroupSteps &steps, ConsumerWarp self, Sums &all) {
    auto &sums = reinterpret_cast<float (&)[kWidth / 2]>(all);
    const auto take_stage = [&](auto issue) {
      Base::wait_for_stage();
      issue(stages.descriptor(stages.weight_slab(self.consumer)),
            stages.descriptor(stages.token_slab(0)));
      const Barrier empty = stages.ring.empty();
      stages.ring.advance();
      return empty;
    };
    Barrier running =
        take_stage([&](uint64_t a, uint64_t b) { issue_short(sums, a, b, steps.padding); });
#pragma unroll 1
    for (int step = 1; step < steps.count; step++) {
      const Barrier next =
          take_stage([&](uint64_t a, uint64_t b) { Base::issue(sums, a, b, true); });
      wgmma_wait<1>();
      Base::release(running);
      running = next;
      if (step == steps.count / 2) outputs.send(self);
    }
    wgmma_wait<0>();
    pin_registers(sums);
    Base::release(running);
  }

public:
  static constexpr int kTokens = Base::kTokens;
  using Source = OuterSource;

  __device__ OuterOperands(const Params &p, const OuterSource &given, const Header &header)
      : Base(p, given.maps, header), outer(given), outputs(p, given.out_map, header) {}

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
    const GroupSteps steps(outer.groups, tile.batch);
    if (steps.count == 0) return;
    with_width<RF_DENSE_SLAB, kTokens>(uniform(tile.tokens), [&](auto width) {
      multiply_steps<decltype(width)::kTokens>(steps, self, sums);
    });
  }

  __device__ void store(const Tile &tile, ConsumerWarp self, const Sums &sums) {
#pragma unroll
    for (int first = 0; first < kTokens; first += RF_SHELL_ROUND_TOKENS) {
      outputs.send(self);
      outputs.hold(tile, first, &sums[first / 2]);
    }
  }

  __device__ void finish(ConsumerWarp self) { outputs.send(self); }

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
