// FP8.
#include "gemm/blackwell/sm100_gemm.cuh"

bool rf_sm100_e4m3_128x64(const rf_cutlass_call *call, rf_map_encoder encoder,
                          rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100<RF_SM100_E4M3_128X64>(*call, encoder, launch);
}

bool rf_sm100_e4m3_256x256(const rf_cutlass_call *call, rf_map_encoder encoder,
                           rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100<RF_SM100_E4M3_256X256>(*call, encoder, launch);
}
