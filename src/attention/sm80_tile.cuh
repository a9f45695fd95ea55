// Tiles of 16-bit rows in shared memory, as the portable attention kernels load, multiply and store
// them with four warps. A warp's accumulators are slabs of 16 rows, laid out as in softmax.cuh.
#pragma once

#include "attention/softmax.cuh"
#include "device/mma.cuh"

namespace rf::sm80_tile {

constexpr int kThreads = 4 * kWarpSize;

// A tile is a row of swizzled panels, each 64 columns wide.
constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 128;
constexpr int kChunkColumns = 8; // What a thread copies at once.
constexpr int kPanelChunks = kPanelColumns / kChunkColumns;
constexpr int kRowsPerPass = kThreads / kPanelChunks;

template <int kRows, int kColumns>
struct SharedTile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr int kBytes = kRows * kColumns * 2;
  uint32_t address;

  // Row `base_row + row`. The base is a multiple of 8, which the swizzle leaves alone, so that a
  // constant base and panel become an instruction's immediate.
  __device__ uint32_t at(int base_row, int row, int panel, int chunk) const {
    return address + (panel * kRows + base_row) * kPanelRowBytes + swizzled_offset(row, chunk);
  }
};

__device__ inline int copied_row() { return (int)(threadIdx.x / kPanelChunks); }
__device__ inline int copied_chunk() { return (int)(threadIdx.x % kPanelChunks); }

// Starts the copy of this thread's chunks of one row. Columns from `dim` on become zero.
template <int kRows, int kColumns>
__device__ void copy_row(SharedTile<kRows, kColumns> tile, int base_row, const uint16_t *source,
                         int dim) {
#pragma unroll
  for (int panel = 0; panel < tile.kPanels; panel++) {
    const int column = panel * kPanelColumns + copied_chunk() * kChunkColumns;
    copy_async<16>(tile.at(base_row, copied_row(), panel, copied_chunk()), source + column,
                   column < dim ? 16 : 0);
  }
}

__device__ inline void wait_for_loads() {
  copy_async_wait<0>();
  __syncthreads();
}

// Adds a 16 x 16 block, given as two B operands, to columns 16 * step and on of an accumulator.
template <rafter_dtype kType, int kCount>
__device__ void multiply_add(float (&sums)[kCount], int step, const uint32_t (&a)[4],
                             const uint32_t (&b)[4]) {
  mma<kType>(reinterpret_cast<float (&)[4]>(sums[8 * step]), a, b[0], b[1]);
  mma<kType>(reinterpret_cast<float (&)[4]>(sums[8 * step + 4]), a, b[2], b[3]);
}

// products += the rows of `left` from `warp_row` on, times `right` transposed.
template <rafter_dtype kType, int kSlabs, int kLeftRows, int kRightRows, int kColumns>
__device__ void multiply_rows(float (&products)[kSlabs][kRightRows / 2],
                              SharedTile<kLeftRows, kColumns> left, int warp_row,
                              SharedTile<kRightRows, kColumns> right) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < kColumns / 16; step++) {
    const int panel = step / 4;
    const int chunk = step % 4 * 2;
    uint32_t a[kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; slab++)
      load_matrices(a[slab], left.at(warp_row + 16 * slab, lane % 16, panel, chunk + lane / 16));
#pragma unroll
    for (int row_step = 0; row_step < kRightRows / 16; row_step++) {
      uint32_t b[4];
      load_matrices(b,
                    right.at(16 * row_step, lane / 16 * 8 + lane % 8, panel, chunk + lane / 8 % 2));
#pragma unroll
      for (int slab = 0; slab < kSlabs; slab++)
        multiply_add<kType>(products[slab], row_step, a[slab], b);
    }
  }
}

// sums += weights * rows.
template <rafter_dtype kType, int kSlabs, int kRows, int kColumns>
__device__ void add_weighted_rows(float (&sums)[kSlabs][kColumns / 2],
                                  const float (&weights)[kSlabs][kRows / 2],
                                  SharedTile<kRows, kColumns> rows) {
  const int lane = lane_index();
#pragma unroll
  for (int row_step = 0; row_step < kRows / 16; row_step++) {
    uint32_t a[kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; slab++) pack_weights<kType>(a[slab], weights[slab], row_step);
#pragma unroll
    for (int step = 0; step < kColumns / 16; step++) {
      uint32_t b[4];
      load_matrices<true>(b, rows.at(16 * row_step, lane % 16, step / 4, step % 4 * 2 + lane / 16));
#pragma unroll
      for (int slab = 0; slab < kSlabs; slab++) multiply_add<kType>(sums[slab], step, a[slab], b);
    }
  }
}

// Rounds a thread's part of its upper or lower row of a slab into rows `slab_row` and on of a tile.
template <rafter_dtype kType, int kRows, int kColumns, int kCount>
__device__ void stage_row(SharedTile<kRows, kColumns> tile, int slab_row, int half,
                          const float (&sums)[kCount], float factor) {
  const int lane = lane_index();
#pragma unroll
  for (int chunk = 0; chunk < 2 * kCount / kChunkColumns; chunk++) {
    const int i = 4 * chunk + 2 * half;
    store_shared(
        tile.at(slab_row + 8 * half, lane / 4, chunk / kPanelChunks, chunk % kPanelChunks) +
            lane % 4 * 4,
        pack_pair<kType>(sums[i] * factor, sums[i + 1] * factor));
  }
}

// A warp stores the rows that it staged. The tile's row 0 goes to element `first` of the target,
// which has room for `row_count` rows of `dim` columns.
template <int kWarpRows, int kStagedColumns, int kRows, int kColumns>
__device__ void store_staged_rows(SharedTile<kRows, kColumns> tile, int warp_row,
                                  const rf_head_tensor &target, int64_t first, int row_count,
                                  int dim) {
  const int chunk = copied_chunk();
#pragma unroll 2
  for (int row = lane_index() / kPanelChunks; row < kWarpRows; row += kWarpSize / kPanelChunks) {
    if (warp_row + row >= row_count) return;
    uint16_t *to =
        static_cast<uint16_t *>(target.data) + first + (warp_row + row) * target.token_stride;
#pragma unroll
    for (int panel = 0; panel < kStagedColumns / kPanelColumns; panel++) {
      const int column = panel * kPanelColumns + chunk * kChunkColumns;
      if (column < dim)
        *reinterpret_cast<uint4 *>(to + column) =
            load_shared_16(tile.at(warp_row, row, panel, chunk));
    }
  }
}

} // namespace rf::sm80_tile
