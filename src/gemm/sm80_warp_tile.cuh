// One warp's sums, and how it adds a stage to them.
//
// A fragment is 32 of K for 8 rows, in four registers that are the same on either side of the
// instruction. The operand order is then only a matter of which is passed where.
#pragma once

#include "device/mma.cuh"
#include "gemm/sm80_config.cuh"

namespace rf::gemm80 {

template <typename C>
class WarpTile {
public:
  __device__ WarpTile() {
    const int warp = warp_index();
    first_row = warp % C::kWarpsN * C::kWeightGroups * 8;
    first_token = warp / C::kWarpsN % C::kWarpsM * C::kTokenGroups * 8;
    first_slab = warp / (C::kWarpsN * C::kWarpsM);
  }

  template <bool kTokensStrided, bool kWeightsStrided>
  __device__ void multiply_stage(const uint8_t *stage, int step) {
#pragma unroll
    for (int i = 0; i < C::kSlabs; i += C::kWarpsK)
      if constexpr (C::kDense)
        multiply_dense_slab<kTokensStrided, kWeightsStrided>(shared_address(stage), first_slab + i);
      else
        multiply_fp4_slab(stage, first_slab + i, step);
  }

  // Writes the sums to [kWarpsK][kM][kSumPitch].
  __device__ void store_sums(float *to) const {
    to += (first_slab * C::kM + first_token) * C::kSumPitch + first_row;
#pragma unroll
    for (int i = 0; i < kMGroups / 2; i++)
#pragma unroll
      for (int j = 0; j < kNGroups; j++)
#pragma unroll
        for (int r = 0; r < 4; r++) {
          const int m_side = 16 * i + r / 2 * 8 + lane_row();
          const int n_side = 8 * j + 2 * lane_part() + r % 2;
          to[C::kSwap ? n_side * C::kSumPitch + m_side : m_side * C::kSumPitch + n_side] =
              sums[i][j][r];
        }
  }

private:
  static constexpr int kMGroups = C::kSwap ? C::kWeightGroups : C::kTokenGroups;
  static constexpr int kNGroups = C::kSwap ? C::kTokenGroups : C::kWeightGroups;
  using Tokens = uint32_t[C::kTokenGroups][4];
  using Weights = uint32_t[C::kWeightGroups][4];

  static __device__ int lane_row() { return (int)(threadIdx.x % kWarpSize / 4); }
  static __device__ int lane_part() { return (int)(threadIdx.x % 4); }

  // The four lanes that share a row each take 16 consecutive codes, which is not the order that
  // the instruction gives K. The activations are read alike, so the sums are the same.
  __device__ void multiply_fp4_slab(const uint8_t *stage, int slab, int step) {
    const int row = first_row + lane_row();
    // Where a word of scales serves two steps, the odd step has its second half.
    const int first_scale = step * (C::kK / C::kBlock) % 4;
    const uint8_t *code_bytes = stage + C::kWeightsAt + slab * C::kCodeSlabBytes +
                                row * C::kSlabCodeBytes + lane_part() * 8;
    const uint8_t *scale_bytes = stage + C::kScalesAt + row * C::kScaleWords * 4 + first_scale +
                                 (slab * RF_SM80_SLAB_K + lane_part() * 16) / C::kBlock;
    uint2 codes[C::kWeightGroups];
    uint32_t scales[C::kWeightGroups];
#pragma unroll
    for (int g = 0; g < C::kWeightGroups; g++) {
      codes[g] = *reinterpret_cast<const uint2 *>(code_bytes + g * 8 * C::kSlabCodeBytes);
      scales[g] = C::Unpacker::scale(scale_bytes[g * 8 * C::kScaleWords * 4], 0);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const uint4 *values =
          reinterpret_cast<const uint4 *>(stage + (slab * C::kM + first_token) * C::kLineBytes +
                                          swizzled_offset(lane_row(), 2 * lane_part() + half));
      Tokens tokens;
      Weights weights;
#pragma unroll
      for (int g = 0; g < C::kTokenGroups; g++) {
        const uint4 pairs = pair_like_codes(values[g * 8 * C::kLineBytes / sizeof(uint4)]);
        tokens[g][0] = pairs.x, tokens[g][1] = pairs.y;
        tokens[g][2] = pairs.z, tokens[g][3] = pairs.w;
      }
#pragma unroll
      for (int g = 0; g < C::kWeightGroups; g++)
        C::Unpacker::unpack(half ? codes[g].y : codes[g].x, scales[g], weights[g]);
      multiply(tokens, weights);
    }
  }

  template <bool kTokensStrided, bool kWeightsStrided>
  __device__ void multiply_dense_slab(uint32_t stage, int slab) {
    const uint32_t token_slab = stage + slab * C::kM * C::kLineBytes;
    const uint32_t weight_slab = stage + C::kWeightsAt + slab * C::kN * C::kLineBytes;
#if __CUDA_ARCH__ >= 1000
    // Blackwell's compiler spills the largest tile if it holds both halves' fragments.
#pragma unroll(C::kM == 128 ? 1 : 2)
#else
#pragma unroll
#endif
    for (int half = 0; half < 2; half++) {
      Tokens tokens;
      Weights weights;
      load_fragments<!C::kSwap, kTokensStrided>(tokens, token_slab, first_token / 8, half);
      load_fragments<C::kSwap, kWeightsStrided>(weights, weight_slab, first_row / 8, half);
      multiply(tokens, weights);
    }
  }

  // Each ldmatrix fills registers that an instruction wants side by side: on the M side 16 of K
  // for two groups, and on the N side 32 of K for one.
  template <bool kMSide, bool kStrided, int kGroups>
  static __device__ void load_fragments(uint32_t (&fragments)[kGroups][4], uint32_t slab,
                                        unsigned first_group, int half) {
    const unsigned line = threadIdx.x % 8, part = threadIdx.x % kWarpSize / 8;
#pragma unroll
    for (int i = 0; i < kGroups; i++) {
      const auto group_of = [i](unsigned p) { return kMSide ? i / 2 * 2 + p % 2 : i; };
      const auto register_of = [i](unsigned p) { return kMSide ? i % 2 * 2 + p / 2 : p; };
      const unsigned group = first_group + group_of(part), chunk = 4 * half + register_of(part);
      const unsigned first_line = kStrided ? group / 8 * RF_SM80_SLAB_K + chunk * 8 : group * 8;
      uint32_t parts[4];
      load_matrices<kStrided>(parts, slab + first_line * C::kLineBytes +
                                         swizzled_offset(line, kStrided ? group % 8 : chunk));
#pragma unroll
      for (unsigned p = 0; p < 4; p++) fragments[group_of(p)][register_of(p)] = parts[p];
    }
  }

  __device__ void multiply(const Tokens &tokens, const Weights &weights) {
    if constexpr (C::kSwap)
      multiply_sides(weights, tokens);
    else
      multiply_sides(tokens, weights);
  }

  __device__ void multiply_sides(const uint32_t (&m_side)[kMGroups][4],
                                 const uint32_t (&n_side)[kNGroups][4]) {
#pragma unroll
    for (int p = 0; p < 4; p += 2)
#pragma unroll
      for (int i = 0; i < kMGroups; i += 2) {
        const uint32_t a[4] = {m_side[i][p], m_side[i + 1][p], m_side[i][p + 1],
                               m_side[i + 1][p + 1]};
#pragma unroll
        for (int j = 0; j < kNGroups; j++)
          mma<C::kType>(sums[i / 2][j], a, n_side[j][p], n_side[j][p + 1]);
      }
  }

  int first_token, first_row, first_slab;
  float sums[kMGroups / 2][kNGroups][4] = {};
};

} // namespace rf::gemm80
