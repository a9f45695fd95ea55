// What Rafter adds to each of CUTLASS's main loops for sm_100.
#pragma once

#include "gemm/blackwell/sm100_epilogue.cuh"

namespace rf::blackwell {

// Aligns the stages, and lets the loop for BF16 take FP16: they differ in two fields of the
// instruction's descriptor, which is how CUTLASS itself picks among 8-bit types at run time.
template <typename Base>
struct Sm100Mainloop : Base {
  struct alignas(kSwizzleBytes) TensorStorage : Base::TensorStorage {};

  using Base::Base;

  template <typename Mma>
  static __device__ void choose_type(bool is_f16, Mma *mma) {
    if constexpr (cute::sizeof_bits_v<typename Base::ElementA> == 16) {
      using Format = cute::UMMA::F16F32Format;
      mma->idesc_.a_format_ = mma->idesc_.b_format_ = uint8_t(is_f16 ? Format::F16 : Format::BF16);
    }
  }
};

// The columns of tensor memory that a kernel's sums and scales take.
template <typename Gemm>
constexpr int tensor_memory_columns() {
  using Mainloop = typename Gemm::CollectiveMainloop;
  constexpr int kN = cute::size<1>(typename Gemm::TileShape{});
  // Two sums of 256 columns overlap by a patch, to leave room for the scales.
  int columns = Gemm::IsOverlappingAccum ? 2 * kN - RF_PATCH_COLUMNS
                                         : kN * Gemm::AccumulatorPipelineStageCount;
  // Each tile of 512 scales is copied to all four quarters of the lanes, where it takes 4 columns.
  if constexpr (!cute::is_void_v<typename Gemm::ElementSF>)
    columns += (cute::cosize_v<typename Mainloop::SmemLayoutAtomSFA> +
                cute::cosize_v<typename Mainloop::SmemLayoutAtomSFB>) /
               RF_SCALE_TILE_BYTES * 4;
  return columns;
}

} // namespace rf::blackwell
