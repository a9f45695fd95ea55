// Grouped FP16 and BF16.
#include "gemm/blackwell/sm100_grouped.cuh"

bool rf_sm100_grouped_half_128x128(const rf_cutlass_call *call, rf_map_encoder encoder,
                                   rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100_grouped<RF_SM100_GROUPED_HALF_128X128>(*call, encoder,
                                                                             launch);
}

bool rf_sm100_grouped_half_128x256(const rf_cutlass_call *call, rf_map_encoder encoder,
                                   rf_cutlass_launch *launch) {
  return rf::blackwell::prepare_sm100_grouped<RF_SM100_GROUPED_HALF_128X256>(*call, encoder,
                                                                             launch);
}
