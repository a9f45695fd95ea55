// NVFP4 with a pair of SMs to each instruction.
#include "gemm/blackwell/sm100_gemm.cuh"

bool rf_sm100_nvfp4_256x128(const rf_cutlass_call *call, rf_map_encoder encoder,
                            rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100<RF_SM100_NVFP4_256X128>(*call, encoder, launch);
}

bool rf_sm100_nvfp4_256x256(const rf_cutlass_call *call, rf_map_encoder encoder,
                            rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100<RF_SM100_NVFP4_256X256>(*call, encoder, launch);
}
