/* Copying block scales between layouts on a GPU, which Blackwell's GEMM also needs. */
#pragma once

#include "core/gpu.h"
#include "formats/fp4_matrix.h"

RF_BEGIN_C

rafter_status rf_convert_scales_sm80(const rf_gpu *gpu, const rf_fp4_matrix *input,
                                     const rf_fp4_matrix *out, rafter_stream stream);

RF_END_C
