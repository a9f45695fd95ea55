// The shell's policy for groups of FP4 weights, which are unpacked in registers as wgmma's A
// operand. The tokens come from sm90_fp4_pack.cu, permuted along K to match.
#pragma once

#include "gemm/sm90/fp4_multiply.cuh"
#include "gemm/sm90/kernel.cuh"

namespace rf::shell {

struct Fp4Source {
  WeightSource weights;
  CUtensorMap token_map; // [slab][token][64 values]
  rf_fp4_rings rings;
  int box_tokens;
};

template <rafter_dtype kType, rafter_format kFormat, int kMostTokens>
class Fp4Operands {
  static constexpr int kRows = RF_SHELL_CONSUMER_ROWS;
  static constexpr int kSlabsPerStep = RF_FP4_STEP_K / RF_FP4_SLAB_K;
  static constexpr int kSlabsPerStage = RF_FP4_SLABS_PER_STAGE(kMostTokens);
  // The loading warps meet once, so that the first weights do not queue behind a ring of tokens.
  static constexpr int kFirstWeightsIssued = 1 + RF_SHELL_MOST_CONSUMERS;

  using Unpacker = Fp4Unpacker<kType, kFormat>;
  using Stage = WeightStage<kFormat, kRows, 1>;
  using Loader = WeightLoader<kFormat, kRows, 1>;
  using Reader = WeightReader<Stage, Unpacker>;
  using Sums = float[kMostTokens / 2];

  const Params &params;
  const Fp4Source &source;
  const uint32_t first_stage;
  Ring weights, tokens;
  bool started = false;

  // Each consumer has its own weights in a stage, and a warp that loads them.
  __device__ uint32_t weight_stage(int consumer) const {
    return first_stage + (consumer * params.stages + weights.stage) * Stage::kBytes;
  }
  __device__ uint32_t token_stage() const {
    return first_stage + source.rings.first_token_stage +
           tokens.stage * source.rings.token_stage_bytes;
  }

  __device__ Loader loader_of(const Tile &tile, int consumer) const {
    return Loader(params.problem, source.weights, uniform(tile.batch),
                  uniform(tile.first_row) + consumer * kRows);
  }

  __device__ void load_weights(const Tile &tile, int consumer) {
    // Weights that one tile alone reads should not push the tokens out of L2.
    const L2Policy policy =
        uniform(tile.weights_shared) ? L2Policy::kNormal : L2Policy::kEvictFirst;
    const Loader loader = loader_of(tile, consumer);
    const StepRange steps(params);
#pragma unroll 1
    for (int step = steps.first; step < steps.first + steps.count; step++) {
      weights.wait_empty();
      loader.load(step, weight_stage(consumer), weights.full(), policy);
      weights.advance();
      if (!started) named_barrier_arrive(kFirstWeightsIssued, loader_warps() * kWarpSize);
      started = true;
    }
  }

  __device__ void load_tokens(const Tile &tile) {
    const StepRange steps(params);
    const int first_token = uniform(tile.first_token);
    const int boxes = (int)((unsigned)(uniform(tile.tokens) - 1) / source.box_tokens) + 1;
    const int box_bytes = kSlabsPerStage * source.box_tokens * RF_FP4_ROW_BYTES;
    const int end_slab = (steps.first + steps.count) * kSlabsPerStep;
#pragma unroll 1
    for (int slab = steps.first * kSlabsPerStep; slab < end_slab; slab += kSlabsPerStage) {
      tokens.wait_empty();
      if (elect_one()) {
        tokens.full().arrive_expecting(boxes * box_bytes);
#pragma unroll 1
        for (int box = 0; box < boxes; box++)
          tma_load(token_stage() + box * box_bytes, source.token_map,
                   {0, first_token + box * source.box_tokens, slab, 0, 0}, tokens.full());
      }
      tokens.advance();
      if (!started) named_barrier_sync(kFirstWeightsIssued, loader_warps() * kWarpSize);
      started = true;
    }
  }

  // A tile is multiplied by the narrowest instruction that covers its tokens.
  template <int kWidth>
  __device__ void multiply_from(int count, int steps, int consumer, const Reader &reader,
                                Sums &sums) {
    if constexpr (kWidth < kMostTokens)
      if (count > kWidth)
        return multiply_from<RF_FP4_WIDTH_AFTER(kWidth)>(count, steps, consumer, reader, sums);
    multiply_steps<kType, kSlabsPerStage>(
        steps, reader, weights, tokens, [&] { return weight_stage(consumer); },
        [&](int slab) { return token_stage() + slab * params.tile_tokens * RF_FP4_ROW_BYTES; },
        reinterpret_cast<float (&)[kWidth / 2]>(sums));
  }

public:
  static constexpr int kTokens = kMostTokens;
  using Source = Fp4Source;

  template <typename Store>
  static __device__ void with_output_kind(const Params &, Store store) {
    store(AnyOutputs());
  }

  __device__ Fp4Operands(const Params &p, const Fp4Source &from, const Header &header)
      : params(p), source(from), first_stage(header.stages()),
        weights{shared_address(header.operand_barriers), p.stages},
        tokens{weights.barriers + Ring::barrier_bytes(RF_SHELL_MOST_STAGES),
               from.rings.token_stages} {}

  __device__ int loader_warps() const { return 1 + params.consumers; }

  __device__ void init() const {
    if (elect_one()) {
      prefetch_tensor_map(source.token_map);
      if (source.weights.codes_by_tma) prefetch_tensor_map(source.weights.code_map);
    }
    const int consumer_warps = params.consumers * kWarpsPerConsumer;
    weights.init(params.consumers * kLoaderArrivals, consumer_warps);
    tokens.init(1, consumer_warps);
  }

  __device__ void load(const Tile &tile, int warp, bool is_first) {
    if (is_first) wait_for_previous_kernel();
    if (warp < params.consumers)
      load_weights(tile, warp);
    else
      load_tokens(tile);
  }

  __device__ void multiply(const Tile &tile, ConsumerWarp self, Sums &sums) {
    const int lane = (int)(fresh_thread_index() % kWarpSize), row = 16 * self.warp + lane / 4;
    const Reader reader(params.problem, source.weights, tile.batch,
                        tile.first_row + self.consumer * kRows, {row, row + 8}, lane);
    const int steps = StepRange(params).count;
    multiply_from<RF_FP4_LEAST_WIDTH(kTokens)>(uniform(tile.tokens), steps, self.consumer, reader,
                                               sums);
  }

  static __device__ ColumnTransform column_transform(const rf_gemm_problem &problem, int batch,
                                                     int row) {
    return rf::column_transform(problem, batch, row, remainder_of<Unpacker>(problem));
  }
};

} // namespace rf::shell
