// The main loop of the wgmma kernels with FP4 weights, which are unpacked in registers as the A
// operand.
#pragma once

#include "device/unpack_fp4.cuh"
#include "device/wgmma.cuh"
#include "gemm/sm90/fp4_loader.cuh"

namespace rf::shell {

// The factor that unpacking leaves to the epilogue, for one operand or both.
template <typename Unpacker>
__device__ float remainder_of(const rf_gemm_problem &problem) {
  return Unpacker::kRemainder * (rf_gemm_is_w4a4(&problem) ? Unpacker::kRemainder : 1);
}

// A consumer thread reads 64 consecutive codes of each of its two rows from every step.
template <typename Stage, typename Unpacker>
class WeightReader {
  static constexpr int kScalesPerThread = Stage::kStepScales / 4;

  const bool scales_off_words;
  uint32_t code_offsets[2], scale_offsets[2];

public:
  // Half a step: 32 codes of each row, and a word that starts with their scales.
  struct Chunk {
    uint4 codes[2];
    uint32_t scales[2];
  };

  __device__ WeightReader(const rf_gemm_problem &problem, const WeightSource &source, int batch,
                          int first_row, const int (&rows)[2], int lane = lane_index())
      : scales_off_words(source.scale_path == ScalePath::kAnyRows) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      code_offsets[half] = swizzled_offset(rows[half], lane % 4 * 2);
      scale_offsets[half] = Stage::scale_offset(problem, source, batch, first_row, rows[half],
                                                lane % 4 * kScalesPerThread);
    }
  }

  __device__ Chunk read_first(uint32_t stage) const {
    Chunk chunk;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint32_t word = stage + (scale_offsets[half] & ~3u);
      chunk.scales[half] = __funnelshift_r(
          load_shared(word), scales_off_words ? load_shared(word + 4) : 0, scale_offsets[half] * 8);
      chunk.codes[half] = load_shared_16(stage + code_offsets[half]);
    }
    return chunk;
  }

  __device__ Chunk read_second(uint32_t stage, const Chunk &first) const {
    Chunk chunk;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      chunk.scales[half] = first.scales[half] >> (8 * kScalesPerThread / 2);
      chunk.codes[half] = load_shared_16(stage + (code_offsets[half] ^ 16));
    }
    return chunk;
  }

  // The A operands of a slab's four instructions: 16 codes of each row, which share one scale.
  static __device__ void unpack(const Chunk &chunk, int slab, uint32_t (&operands)[4][4]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint4 &codes = chunk.codes[half];
      const uint32_t words[2] = {slab ? codes.z : codes.x, slab ? codes.w : codes.y};
      const uint32_t multiplier = Unpacker::scale(chunk.scales[half], slab * 16 / Stage::kBlock);
#pragma unroll
      for (int word = 0; word < 2; word++) {
        uint32_t pairs[4];
        Unpacker::unpack(words[word], multiplier, pairs);
#pragma unroll
        for (int i = 0; i < 4; i++) operands[2 * word + i / 2][i % 2 * 2 + half] = pairs[i];
      }
    }
  }
};

// Adds `steps`, at least one, to a consumer's sums. While the tensor cores multiply one slab, it
// unpacks the next and reads the one after. weight_stage() and token_slab(i) give addresses in the
// rings' current stages.
template <rafter_dtype kType, int kSlabsPerStage, typename Reader, typename WeightStageAt,
          typename TokenSlabAt, int kCount>
__device__ void multiply_steps(int steps, const Reader &reader, Ring &weights, Ring &tokens,
                               WeightStageAt weight_stage, TokenSlabAt token_slab,
                               float (&sums)[kCount]) {
  typename Reader::Chunk chunks[2] = {};
  Barrier finished_tokens = {0};
  const auto start_step = [&] {
    weights.wait_full();
    chunks[0] = reader.read_first(weight_stage());
  };
  start_step();
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
#pragma unroll
    for (int slab = 0; slab < RF_FP4_STEP_K / RF_FP4_SLAB_K; slab++) {
      if (slab == 1) chunks[1] = reader.read_second(weight_stage(), chunks[0]);
      if (slab == 3) {
        release_stage(weights.empty());
        weights.advance();
        if (step + 1 < steps) start_step();
      }
      uint32_t operands[4][4];
      Reader::unpack(chunks[slab / 2], slab % 2, operands);
#pragma unroll
      for (auto &operand : operands) pin_registers(operand);

      const int in_stage = slab % kSlabsPerStage;
      const uint64_t b = wgmma_descriptor(token_slab(in_stage), Swizzle::k128, 1024);
      if (in_stage == 0) tokens.wait_full();
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 4; i++) wgmma<kType>(sums, operands[i], wgmma_advance(b, 32 * i));
      wgmma_commit();
      wgmma_wait<1>();

      if (in_stage == 0) release_stage(finished_tokens, slab > 0 || step > 0);
      if (in_stage == kSlabsPerStage - 1) {
        finished_tokens = tokens.empty();
        tokens.advance();
      }
    }
  }
  wgmma_wait<0>();
  pin_registers(sums);
  release_stage(finished_tokens);
}

} // namespace rf::shell
