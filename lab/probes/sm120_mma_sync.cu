// Loops of sm_120's mma.sync with block scales.
#include <cute/arch/mma_sm120.hpp>

#include "lab/probes/blackwell.h"
#include "lab/probes/loop.cuh"

namespace rf {
namespace {

constexpr int kMostThreads = 512;
constexpr int kIndependentSums = 8;

template <typename Scale, int kBlock>
using Instruction =
    cute::SM120::BLOCKSCALED::SM120_16x8x64_TN_VS<cute::float_e2m1_t, cute::float_e2m1_t, float,
                                                  Scale, kBlock>;

struct nvfp4 : Instruction<cute::float_ue4m3_t, 16> {
  static constexpr const char *kName = "nvfp4";
  static constexpr uint32_t kUnitScales = 0x38383838;
};

struct mxfp4 : Instruction<cute::float_ue8m0_t, 32> {
  static constexpr const char *kName = "mxfp4";
  static constexpr uint16_t kUnitScales = 0x7F7F;
};

template <typename Format, int kSums>
__global__ void __launch_bounds__(kMostThreads, 1) time_block_scaled(rf_loop loop) {
  const auto *operands = static_cast<const uint4 *>(loop.data) + threadIdx.x;
  const uint4 a = operands[0];
  const auto scales = Format::kUnitScales;
  uint4 b[kSums];
  float sums[kSums][4] = {};
#pragma unroll
  for (int i = 0; i < kSums; i++) b[i] = operands[(i + 1) * kWarpSize];

  const Stopwatch stopwatch;
#pragma unroll 1
  for (int left = loop.iterations; left > 0; left--) {
#pragma unroll
    for (int i = 0; i < RF_UNROLL; i++) {
      float *d = sums[i % kSums];
      Format::fma(d[0], d[1], d[2], d[3], a.x, a.y, a.z, a.w, b[i % kSums].x, b[i % kSums].y, d[0],
                  d[1], d[2], d[3], scales, scales);
    }
  }
  float total = 0;
#pragma unroll
  for (const auto &d : sums) total += d[0] + d[1] + d[2] + d[3];
  stopwatch.stop(loop, __float_as_uint(total));
}

template <typename Format>
constexpr rf_mma describe() {
  return {Format::kName,
          "fp32",
          16,
          8,
          64,
          false,
          true,
          launch_loop<time_block_scaled<Format, 1>>,
          launch_loop<time_block_scaled<Format, kIndependentSums>>};
}

constexpr rf_mma forms[] = {describe<nvfp4>(), describe<mxfp4>()};

} // namespace
} // namespace rf

rafter_status rf_list_block_scaled_mma(const rf_mma **list, int *count) {
  *list = rf::forms;
  *count = RF_COUNT(rf::forms);
  return RAFTER_OK;
}
