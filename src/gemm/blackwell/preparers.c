#include "gemm/blackwell/job.h"

rf_cutlass_prepare *rf_cutlass_preparer(rf_cutlass_variant variant) {
  static rf_cutlass_prepare *const preparers[RF_CUTLASS_VARIANTS] = {
#ifdef RAFTER_WITH_BLACKWELL
      [RF_SM100_NVFP4_128X64] = rf_sm100_nvfp4_128x64,
      [RF_SM100_NVFP4_128X128] = rf_sm100_nvfp4_128x128,
      [RF_SM100_NVFP4_256X128] = rf_sm100_nvfp4_256x128,
      [RF_SM100_NVFP4_256X256] = rf_sm100_nvfp4_256x256,
      [RF_SM100_HALF_128X64] = rf_sm100_half_128x64,
      [RF_SM100_HALF_256X256] = rf_sm100_half_256x256,
      [RF_SM100_E4M3_128X64] = rf_sm100_e4m3_128x64,
      [RF_SM100_E4M3_256X256] = rf_sm100_e4m3_256x256,
      [RF_SM100_GROUPED_HALF_128X128] = rf_sm100_grouped_half_128x128,
      [RF_SM100_GROUPED_HALF_128X256] = rf_sm100_grouped_half_128x256,
      [RF_SM100_GROUPED_E4M3_128X256] = rf_sm100_grouped_e4m3_128x256,
      [RF_SM120_NVFP4_128X128] = rf_sm120_nvfp4_128x128,
#else
      NULL
#endif
  };
  return preparers[variant];
}
