// Rounding a warp's 16 rows of a gradient, and storing them from its registers.
#pragma once

#include "attention/sm90_warps.cuh"
#include "attention/softmax.cuh"

namespace rf::backward {

// `first` is where the warp's first row and column go, and `rows` by `columns` from there exist.
template <rafter_dtype kType, int kCount>
__device__ inline void store_warp_rows(const float (&sums)[kCount], float factor, uint16_t *first,
                                       int64_t token_stride, int rows, int columns) {
  const int own_column = lane_index() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = lane_index() / 4 + 8 * half;
    uint16_t *to = first + row * token_stride + own_column;
    const int room = row < rows ? columns - own_column : 0;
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
