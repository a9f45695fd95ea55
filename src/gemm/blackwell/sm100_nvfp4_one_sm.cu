// NVFP4 with an SM to each instruction.
#include "gemm/blackwell/sm100_gemm.cuh"

bool rf_sm100_nvfp4_128x64(const rf_cutlass_call *call, rf_map_encoder encoder,
                           rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100<RF_SM100_NVFP4_128X64>(*call, encoder, launch);
}

bool rf_sm100_nvfp4_128x128(const rf_cutlass_call *call, rf_map_encoder encoder,
                            rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100<RF_SM100_NVFP4_128X128>(*call, encoder, launch);
}
