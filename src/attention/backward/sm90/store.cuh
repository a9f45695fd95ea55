// Rounding a warp's 16 rows of a gradient, and storing them from its registers.
#pragma once

#include "attention/backward/passes.h"
#include "attention/sm90_warps.cuh"
#include "attention/softmax.cuh"

namespace rf::backward {

// `sums` are those of the block's warp `warp`, from `first_column` on.
template <rafter_dtype kType, int kCount>
__device__ inline void store_warp_rows(const float (&sums)[kCount], float factor,
                                       const rf_own_rows &own, int warp,
                                       const rf_head_tensor &gradient, int first_column, int dim) {
  const int own_column = first_column + lane_index() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = own.first_row + warp * sm90_attention::kWarpRows + lane_index() / 4 + 8 * half;
    uint16_t *to = static_cast<uint16_t *>(gradient.data) + own_column +
                   rf_row_offset(&gradient, own.index, own.sequence.q_start + row, own.head);
    const int room = row < own.sequence.q_len ? dim - own_column : 0;
#pragma unroll
    for (int column = 0; column < 2 * kCount; column += 32) {
      uint32_t pairs[4];
#pragma unroll
      for (int chunk = 0; chunk < 4; chunk++) {
        const int i = column / 2 + 4 * chunk + 2 * half;
        pairs[chunk] = pack_pair<kType>(sums[i] * factor, sums[i + 1] * factor);
      }
      const uint4 values = sm90_attention::transpose_in_quad(pairs);
      if (column < room) *reinterpret_cast<uint4 *>(to + column) = values;
    }
  }
}

} // namespace rf::backward
