// The shell's policies for FP8 operands. The tensor cores sum FP8 products in too few bits, so each
// step's sums are "promoted": added to the tile's in FP32, with their block scales.
#pragma once

#include "gemm/sm90/dense_operands.cuh"

namespace rf::shell {

template <int kTokens, bool kBlockScaled>
using Fp8Form = DenseForm<RAFTER_F8_E4M3, kTokens, false, false, kBlockScaled>;

__device__ inline float2 load_scales(uint32_t address) {
  return bit_cast<float2>(load_shared_8(address));
}

// For up to 128 tokens, with the weights on wgmma's M side.
template <int kMostTokens, bool kBlockScaled>
class SwappedFp8Operands : public DenseOperands<Fp8Form<kMostTokens, kBlockScaled>> {
  using Base = DenseOperands<Fp8Form<kMostTokens, kBlockScaled>>;
  using Base::stages;

  // Starts the next step's products, and returns its stage.
  template <int kCount>
  __device__ DenseStages start_step(ConsumerWarp self, float (&partial)[kCount]) {
    const DenseStages stage = stages;
    this->wait_for_stage();
    Base::issue(partial, stages.descriptor(stages.weight_slab(self.consumer)),
                stages.descriptor(stages.token_slab(0)), false);
    stages.ring.advance();
    return stage;
  }

  template <int kPendingSteps, int kCount>
  __device__ void finish_step(const DenseStages &stage, ConsumerWarp self, float (&partial)[kCount],
                              float (&sums)[kCount]) const {
    if constexpr (kBlockScaled) {
      const uint32_t of_tokens = stage.token_scales() + lane_in_quad() * 8;
      const float2 of_rows = load_scales(stage.weight_scales() + self.upper_row() / 16 * 8);
      wgmma_wait<kPendingSteps>();
      pin_registers(partial);
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float2 scales = load_scales(of_tokens + 8 * i);
#pragma unroll
        for (int j = 0; j < 4; j++)
          sums[i + j] =
              fmaf(partial[i + j], (j < 2 ? of_rows.x : of_rows.y) * (j % 2 ? scales.y : scales.x),
                   sums[i + j]);
      }
      pin_registers(sums);
      __syncwarp();
      this->release(stage.ring.empty());
    } else {
      wgmma_wait<kPendingSteps>();
      pin_registers(partial);
      this->release(stage.ring.empty());
#pragma unroll
      for (int i = 0; i < kCount; i++) sums[i] += partial[i];
      pin_registers(sums);
    }
  }

  // Where registers allow, one step is promoted while the next is multiplied.
  template <int kCount>
  __device__ void multiply_steps(int steps, ConsumerWarp self, float (&sums)[kCount]) {
    if constexpr (!kBlockScaled || 2 * kCount < kMostTokens) {
#pragma unroll 1
      for (; steps >= 2; steps -= 2) {
        float partials[2][kCount]; // A step's first product overwrites them.
        const DenseStages first = start_step(self, partials[0]);
        const DenseStages second = start_step(self, partials[1]);
        finish_step<1>(first, self, partials[0], sums);
        finish_step<0>(second, self, partials[1], sums);
      }
    }
#pragma unroll 1
    for (; steps > 0; steps--) {
      float partial[kCount];
      finish_step<0>(start_step(self, partial), self, partial, sums);
    }
  }

public:
  using Base::Base;

  __device__ void multiply(const Tile &tile, ConsumerWarp self, float (&sums)[kMostTokens / 2]) {
    const int steps = StepRange(this->params).count;
    constexpr int kUnit = kMostTokens > RF_SHELL_NARROW_TOKENS ? 32 : 16;
    with_width<kUnit, kMostTokens>(uniform(tile.tokens), [&](auto width) {
      multiply_steps(steps, self, reinterpret_cast<float (&)[decltype(width)::kTokens / 2]>(sums));
    });
  }
};

// For many tokens, with them on the M side. A thread then needs only two tokens' scales for each 64
// sums, where the other order has it read 32, which shared memory has no bandwidth left for. While
// one consumer promotes, the other has the tensor cores.
template <bool kBlockScaled>
class UnswappedFp8Operands : public DenseOperands<Fp8Form<RF_SHELL_WIDE_TOKENS, kBlockScaled>> {
  using Base = DenseOperands<Fp8Form<RF_SHELL_WIDE_TOKENS, kBlockScaled>>;
  using Base::params;
  using Base::stages;
  static constexpr int kCount = RF_DENSE_FP8_ROWS / 2; // A thread's sums for 64 tokens.

  // [gate or up][upper or lower token]. The tile's gates lie in one block, and so do its ups.
  __device__ void read_scales(int upper_token, float (&scales)[4]) const {
    const uint32_t of_tokens = stages.token_scales() + 4 * upper_token;
    const float2 of_rows = load_scales(stages.weight_scales());
    const float upper = __uint_as_float(load_shared(of_tokens));
    const float lower = __uint_as_float(load_shared(of_tokens + 4 * 8));
    scales[0] = of_rows.x * upper, scales[1] = of_rows.x * lower;
    scales[2] = of_rows.y * upper, scales[3] = of_rows.y * lower;
    pin_registers(scales);
  }

  // The other consumer's products leave time for a promotion and little else. So the next stage is
  // looked at, and its descriptor worked out, while this one's own products run.
  template <int kRows, int kPieces>
  __device__ void multiply_steps(ConsumerWarp self, float (&sums)[2 * kCount]) {
    uint64_t weights = stages.descriptor(stages.weight_slab(0));
    uint64_t tokens = stages.descriptor(stages.token_slab(self.consumer));
    bool is_ready = false;
#pragma unroll 1
    for (int step = params.steps; step > 0; step--) {
      if (__builtin_expect(!is_ready, false)) this->wait_for_stage();
#pragma unroll
      for (int piece = 0; piece < kPieces; piece++) {
        const bool is_last = piece == kPieces - 1;
        const Barrier empty = stages.ring.empty();
        float partial[kRows / 2], scales[4] = {}; // The first product overwrites `partial`.
        Base::issue(partial, wgmma_advance(tokens, 2 * piece * DenseStages::kSlabBytes), weights,
                    false);
        if constexpr (kBlockScaled) read_scales(128 * piece + self.upper_row(), scales);
        if (is_last) {
          stages.ring.advance();
          weights = stages.follow(weights), tokens = stages.follow(tokens);
          is_ready = this->stage_is_ready();
        }
        wgmma_wait<0>();
        pin_registers(partial);
        if (is_last) this->release(empty);
        float *const own = sums + piece * kCount;
#pragma unroll
        for (int i = 0; i < kRows / 2; i++)
          own[i] = kBlockScaled ? fmaf(partial[i], scales[i / 2 % 4], own[i]) : own[i] + partial[i];
        pin_registers(sums);
      }
    }
  }

public:
  using Base::Base;

  __device__ void multiply(const Tile &tile, ConsumerWarp self, float (&sums)[2 * kCount]) {
    const int pieces = (uniform(tile.tokens) + 63) / 64;
    if (pieces <= self.consumer) return this->skip_steps();
    // A tile with block scales has the rows of a block.
    with_width<kBlockScaled ? RF_DENSE_FP8_ROWS : 16, RF_DENSE_FP8_ROWS, 64>(
        params.tile_rows, [&](auto width) {
          if (pieces > 2 + self.consumer)
            multiply_steps<decltype(width)::kTokens, 2>(self, sums);
          else
            multiply_steps<decltype(width)::kTokens, 1>(self, sums);
        });
  }
};

template <bool kBlockScaled>
constexpr int kUnswappedRows<UnswappedFp8Operands<kBlockScaled>> = RF_DENSE_FP8_ROWS;

} // namespace rf::shell
