/* A plain kernel in the place of CUTLASS's, for GPUs that cannot run those. It reads what they
 * read, and hands its sums to the same code in the same pieces. */
#pragma once

#include "core/status.h"
#include "gemm/blackwell/call.h"

RF_BEGIN_C

rafter_status launch_stand_in(rf_cutlass_variant variant, const rf_cutlass_call *call,
                              rafter_stream stream);

RF_END_C
