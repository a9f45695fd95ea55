// The shell's policy for FP16 and BF16 operands, both of which wgmma reads from shared memory.
// Those for FP8 differ only in how they multiply.
#pragma once

#include "gemm/sm90/dense_loader.cuh"
#include "gemm/sm90/kernel.cuh"

namespace rf::shell {

template <rafter_dtype kOperandType, int kMostTokens, bool kAKStrided = false,
          bool kBKStrided = false, bool kHasBlocks = false>
struct DenseForm {
  static constexpr rafter_dtype kType = kOperandType;
  static constexpr int kTokens = kMostTokens;
  static constexpr bool kTokensKStrided = kAKStrided, kWeightsKStrided = kBKStrided;
  static constexpr bool kBlockScaled = kHasBlocks;
  static constexpr bool kIsFp8 = kType == RAFTER_F8_E4M3;
  static constexpr int kElementBytes = kIsFp8 ? 1 : 2;

  // A tile is multiplied by the narrowest multiple of this that covers its tokens.
  static constexpr int kWidthUnit = kTokensKStrided ? RF_DENSE_SLAB : kWeightsKStrided ? 32 : 16;
};

template <typename Form>
class DenseOperands {
protected:
  using Loader = DenseLoader<Form>;
  using Sums = float[Form::kTokens / 2];

  const Params &params;
  const DenseSource &source;
  DenseStages stages;

  // Starts one step's products.
  template <int kCount>
  static __device__ void issue(float (&sums)[kCount], uint64_t a, uint64_t b, bool accumulate) {
    constexpr bool kWeightsStrided = Form::kWeightsKStrided, kTokensStrided = Form::kTokensKStrided;
    constexpr int kStrided = 16 * RF_DENSE_STEP_BYTES, kContiguous = 32; // To the next 16 of K.
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; i++)
      wgmma<Form::kType, kTokensStrided, kWeightsStrided>(
          sums, wgmma_advance(a, i * (kWeightsStrided ? kStrided : kContiguous)),
          wgmma_advance(b, i * (kTokensStrided ? kStrided : kContiguous)), accumulate || i > 0);
    wgmma_commit();
  }

  __device__ void release(Barrier empty, bool wanted = true) const {
    release_to_loaders(params, empty, wanted);
  }

  // wgmma reads through the async proxy, and cp.async did not write through it.
  __device__ void fence_gathered_operand() const {
    if (params.gathers) fence_async_proxy();
  }

  __device__ void wait_for_stage() const {
    stages.ring.wait_full();
    fence_gathered_operand();
  }

  // Spares the wait, if it says yes.
  __device__ bool stage_is_ready() const {
    int is_full;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;\n"
                 "selp.b32 %0, 1, 0, p; }"
                 : "=r"(is_full)
                 : "r"(stages.ring.full().address), "r"(stages.ring.lap)
                 : "memory");
    fence_gathered_operand();
    return __all_sync(~0u, is_full);
  }

  // Passes over a tile that has no tokens for this consumer.
  __device__ void skip_steps() {
#pragma unroll 1
    for (int step = 0; step < params.steps; step++) {
      stages.ring.wait_full();
      __syncwarp();
      release(stages.ring.empty());
      stages.ring.advance();
    }
  }

  // `m_side` and `n_side` are the stage's rows at which wgmma's operands start.
  template <int kWidth, int kCount>
  __device__ void multiply_in_place(int steps, int m_side, int n_side, float (&all)[kCount]) {
    auto &sums = reinterpret_cast<float (&)[kWidth / 2]>(all);
    Barrier finished = {0};
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      wait_for_stage();
      issue(sums, stages.descriptor(m_side), stages.descriptor(n_side), true);
      wgmma_wait<1>();
      release(finished, step > 0);
      finished = stages.ring.empty();
      stages.ring.advance();
    }
    wgmma_wait<0>();
    pin_registers(sums);
    release(finished);
  }

public:
  static constexpr int kTokens = Form::kTokens;
  using Source = DenseSource;

  template <typename Store>
  static __device__ void with_output_kind(const Params &params, Store store) {
    constexpr rafter_dtype kUsualType = Form::kIsFp8 ? RAFTER_BF16 : Form::kType;
    using Plain = UsualOutputs<kUsualType, RF_ACTIVATION_NONE>;
    using SwiGlu = UsualOutputs<kUsualType, RF_ACTIVATION_SWIGLU>;
    using Training = UsualOutputs<kUsualType, RF_ACTIVATION_SWIGLU, true>;
    if (Plain::describes(params)) return store(Plain());
    if constexpr (!Form::kTokensKStrided && !Form::kWeightsKStrided) {
      if (SwiGlu::describes(params)) return store(SwiGlu());
      if constexpr (!Form::kIsFp8 && kTokens == RF_SHELL_WIDE_TOKENS)
        if (Training::describes(params)) return store(Training());
    }
    store(AnyOutputs());
  }

  __device__ DenseOperands(const Params &p, const DenseSource &maps, const Header &header)
      : params(p), source(maps), stages(p, header) {}

  __device__ int loader_warps() const {
    return Loader::threads_copy(params.problem) ? kLoaderWarps : 2;
  }

  __device__ void init() const {
    if (params.steps > 0 && elect_one()) {
      prefetch_tensor_map(source.weight_map);
      if (!params.problem.groups.sources) prefetch_tensor_map(source.token_map);
    }
    stages.ring.init(Loader::arrivals(params.problem),
                     params.consumers * kWarpsPerConsumer * (1 + params.paired));
  }

  __device__ void load(const Tile &tile, int warp, bool is_first) {
    Loader::load(params, source, stages, tile, warp, is_first);
  }

  __device__ void multiply(const Tile &tile, ConsumerWarp self, Sums &sums) {
    const int steps = StepRange(params).count;
    if (steps == 0) return;
    with_width<Form::kWidthUnit, kTokens>(uniform(tile.tokens), [&](auto width) {
      multiply_in_place<decltype(width)::kTokens>(steps, stages.weight_slab(self.consumer),
                                                  stages.token_slab(0), sums);
    });
  }

  static __device__ ColumnTransform column_transform(const rf_gemm_problem &problem, int batch,
                                                     int row) {
    if constexpr (!Form::kIsFp8) return rf::column_transform(problem, batch, row, 1);
    const float of_a =
        scales_each_token(problem.a_scale) ? 1 : rf_row_scale_at(&problem.a_scale, batch, 0);
    return rf::column_transform(problem, batch, row,
                                of_a * rf_row_scale_at(&problem.b_scale, batch, row));
  }
};

// With the tokens on the M side, so that a tile can have any multiple of 32 weight rows.
template <rafter_dtype kType>
class UnswappedOperands : public DenseOperands<DenseForm<kType, RF_SHELL_WIDE_TOKENS / 2>> {
  using Base = DenseOperands<DenseForm<kType, RF_SHELL_WIDE_TOKENS / 2>>;
  using Base::params;
  using Base::stages;

public:
  using Base::Base;

  __device__ void multiply(const Tile &tile, ConsumerWarp self,
                           float (&sums)[RF_SHELL_WIDE_ROWS / 2]) {
    if (params.steps == 0 || uniform(tile.tokens) <= 64 * self.consumer) return this->skip_steps();
    with_width<32, RF_SHELL_WIDE_ROWS, 64>(params.tile_rows, [&](auto width) {
      this->template multiply_in_place<decltype(width)::kTokens>(
          params.steps, stages.token_slab(self.consumer), stages.weight_slab(0), sums);
    });
  }
};

template <rafter_dtype kType>
constexpr int kUnswappedRows<UnswappedOperands<kType>> = RF_SHELL_WIDE_ROWS;

} // namespace rf::shell
