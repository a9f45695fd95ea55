// Grouped FP8.
#include "gemm/blackwell/sm100_grouped.cuh"

bool rf_sm100_grouped_e4m3_128x256(const rf_cutlass_call *call, rf_map_encoder encoder,
                                   rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100_grouped<RF_SM100_GROUPED_E4M3_128X256>(*call, encoder,
                                                                             launch);
}
