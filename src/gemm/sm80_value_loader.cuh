// Brings one step of K of a 16-bit operand from global to shared memory, and reads nothing outside
// it. What lies past K arrives as zeros. Rows past the last are left as they are, since they reach
// only sums that are never written.
//
// A slab is made of swizzled lines of 64 values. Usually a line is a row. If K is the strided
// dimension, a line is one k of 64 rows, and each 64 rows have 64 lines of their own.
#pragma once

#include "gemm/sm80_config.cuh"

namespace rf::gemm80 {

// Shares out kRows rows of kPieces pieces. A thread keeps its piece, and takes a row in each pass.
template <int kThreads, int kRows, int kPieces>
struct Share {
  static_assert(kThreads % kPieces == 0, "a pass covers whole rows");
  static constexpr int kRowsPerPass = kThreads / kPieces;
  static constexpr int kPasses = (kRows + kRowsPerPass - 1) / kRowsPerPass;

  static __device__ int piece() { return (int)(threadIdx.x % kPieces); }
  static __device__ int row(int pass) { return (int)(threadIdx.x / kPieces) + pass * kRowsPerPass; }

  // Whether the thread's row in this pass is one of the tile's first `rows`.
  static __device__ bool has_row(int pass, int rows) {
    if constexpr (kRows % kRowsPerPass != 0) rows = min(rows, kRows);
    return pass * kRowsPerPass < rows - row(0);
  }
};

__device__ inline int clamp_count(int count, int most) { return min(max(count, 0), most); }

// A piece of `count` values and then zeros, at any alignment.
__device__ inline void gather_piece(uint32_t to, const uint16_t *from, int count) {
  uint32_t pairs[4] = {};
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (i < count) pairs[i / 2] |= (uint32_t)__ldg(from + i) << (i % 2 * 16);
  store_shared_16(to, {pairs[0], pairs[1], pairs[2], pairs[3]});
}

// Where each row of a tile starts, or NULL if there is no such row. Gathered tokens and paired
// weights are just other tables, and a table in shared memory costs the main loop no registers.
using RowTable = const uint16_t **;

template <typename C, int kRows>
class ValueLoader {
public:
  // Only dense products have operands that are strided in K, unaligned, or end within a piece.
  static constexpr bool kCanStride = C::kDense && kRows % RF_SM80_SLAB_K == 0;

  // `row_of` gives the operand's row behind each of the tile's, or -1. Sync before loading.
  template <typename RowOf>
  __device__ ValueLoader(const rf_dense_matrix &matrix, bool is_aligned, int batch, RowTable table,
                         RowOf row_of)
      : matrix(matrix), aligned(is_aligned), rows(table) {
    const uint16_t *start =
        static_cast<const uint16_t *>(matrix.data) + batch * matrix.batch_stride;
    for (int i = (int)threadIdx.x; i < kRows; i += C::kThreads) {
      const int64_t row = row_of(i);
      table[i] = row < 0 ? nullptr : start + row * (k_strided() ? 1 : matrix.row_stride);
    }
  }

  // How many steps, from the first on, this thread can leave to load_plain. Call it after the sync.
  __device__ unsigned plain_steps(unsigned k) const {
    if constexpr (kCanStride)
      if (k_strided() && strided_rows() % 8 != 0) return 0;
    return !C::kDense || aligned ? k / C::kK : 0;
  }

  // A whole step, or nothing. It takes no branch.
  template <bool kStrided>
  __device__ void load_plain(bool wanted, unsigned step, uint32_t to) const {
    if constexpr (kStrided)
      copy_lines(wanted, step, C::kK, to);
    else
      copy_rows(wanted, step, to, 16);
  }

  // Any step of any operand. A copy is whole or empty, since a partial one may touch the bytes
  // after a row's end.
  __device__ void load(unsigned step, int k_left, uint32_t to) const {
    const int count = clamp_count(k_left - Rows::piece() * 8, 8);
    if constexpr (kCanStride)
      if (k_strided()) return load_strided(step, k_left, to);
    if constexpr (C::kDense)
      if (!aligned || count % 8 != 0) return gather_rows(step, to, count);
    copy_rows(true, step, to, count ? 16 : 0);
  }

private:
  using Rows = Share<C::kThreads, kRows, C::kK / 8>;
  static_assert(kRows % Rows::kRowsPerPass == 0, "passes are whole");
  static constexpr int kSlabBytes = kRows * C::kLineBytes;

  __device__ bool k_strided() const { return kCanStride && matrix.k_strided; }

  static __device__ unsigned piece_start(unsigned step) { return step * C::kK + Rows::piece() * 8; }

  static __device__ uint32_t row_target(uint32_t to, int pass) {
    const int piece = Rows::piece();
    return to + piece / 8 * kSlabBytes + swizzled_offset(Rows::row(pass), piece % 8);
  }

  __device__ void copy_rows(bool wanted, unsigned step, uint32_t to, int bytes) const {
    const uint16_t *from[Rows::kPasses]; // All are read before the first copy, to share one wait.
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; pass++) from[pass] = rows[Rows::row(pass)];
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; pass++)
      if (wanted && from[pass])
        copy_async<16>(row_target(to, pass), from[pass] + piece_start(step), bytes);
  }

  __device__ void gather_rows(unsigned step, uint32_t to, int count) const {
#pragma unroll 1
    for (int pass = 0; pass < Rows::kPasses; pass++)
      if (const uint16_t *row = rows[Rows::row(pass)])
        gather_piece(row_target(to, pass), row + piece_start(step), count);
  }

  // Where K is strided, a piece is one k of 8 rows.
  using Lines = Share<C::kThreads, C::kK, kRows / 8>;

  // How many of those rows exist.
  __device__ int strided_rows() const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) count += rows[Lines::piece() * 8 + i] != nullptr;
    return count;
  }

  static __device__ uint32_t line_target(uint32_t to, int pass) {
    const unsigned piece = Lines::piece(), k = Lines::row(pass);
    const unsigned line = piece / 8 * RF_SM80_SLAB_K + k % RF_SM80_SLAB_K;
    return to + k / RF_SM80_SLAB_K * kSlabBytes + swizzled_offset(line, piece % 8);
  }

  __device__ int64_t line_offset(unsigned step, int pass) const {
    return (step * C::kK + Lines::row(pass)) * matrix.row_stride;
  }

  __device__ void copy_lines(bool wanted, unsigned step, int k_left, uint32_t to) const {
    const uint16_t *start = rows[Lines::piece() * 8];
    int64_t offset = line_offset(step, 0);
#pragma unroll
    for (int pass = 0; pass < Lines::kPasses; pass++) {
      if (wanted && start)
        copy_async<16>(line_target(to, pass), start + offset,
                       k_left == C::kK || Lines::has_row(pass, k_left) ? 16 : 0);
      offset += Lines::kRowsPerPass * matrix.row_stride;
    }
  }

  __device__ void load_strided(unsigned step, int k_left, uint32_t to) const {
    const int count = strided_rows();
    if (count == 0 || (aligned && count == 8)) return copy_lines(true, step, k_left, to);
#pragma unroll 1
    for (int pass = 0; pass < Lines::kPasses; pass++)
      gather_piece(line_target(to, pass), rows[Lines::piece() * 8] + line_offset(step, pass),
                   Lines::has_row(pass, k_left) ? count : 0);
  }

  const rf_dense_matrix &matrix;
  bool aligned;
  const uint16_t *const *rows;
};

} // namespace rf::gemm80
