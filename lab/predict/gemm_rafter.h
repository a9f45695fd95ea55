/* Rafter's GEMM plans on a GPU that is not there, for a product or for a layer's experts. */
#pragma once

#include "gemm/plan.h"
#include "lab/predict/absent.h"
#include "lab/predict/gemm_families.h"

/* The first constants of Rafter's GEMM and of its MoE layer. */
/* clang-format off */
#define RF_RATE_CONSTANT_ROWS \
    {"memory_share", 0.94, 0.5, 1, "Of the peak bandwidth, in reading weights"}, \
    {"fp4_memory_share", 0.94, 0.5, 1, "The same for FP4 weights, whose scales come in short runs"}, \
    {"clock_share", 0.95, 0.5, 1.08, "Of the rated clock, in the main loop with 16-bit operands"}, \
    {"fp8_clock_share", 0.95, 0.5, 1.08, "The same with FP8 operands"}, \
    {"fp4_clock_share", 0.95, 0.5, 1.08, "The same with FP4 weights"}
/* clang-format on */
enum { RF_RATE_CONSTANTS = 5 };

/* Makes the GPU run at those rates. */
void rf_calibrate_for_weights(const rf_target *target, rf_model model, rf_precision weights,
                              rf_absent_gpu *gpu);

/* Every plan for the product, and their number. Each `predicted_us` is the lab's. */
rafter_status rf_list_rafter_gemms(const rf_target *target, const rf_gemm_shape *shape,
                                   rf_gemm_plan plans[RF_GEMM_MAX_PLANS], int *count);

void rf_describe_rafter_gemm(const rf_target *target, const rf_gemm_shape *shape, const rf_gpu *gpu,
                             const rf_gemm_plan *plan, rf_gemm_choice *choice);
