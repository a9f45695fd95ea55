/* What the MoE model asks of Rafter's family of kernels. */
#pragma once

#include "lab/predict/gemm_families.h"
#include "lab/predict/moe.h"

/* Adds each step to its part of the explanation, whose experts and rows are already counted. */
rafter_status rf_price_rafter_moe(const rf_target *target, const rf_moe_shape *shape,
                                  rf_moe_explanation *explanation);

/* Adds a pass over memory, or a product, to the layer and to `part`. */
void rf_add_moe_pass(double latency_us, double memory_us, double *part, rf_moe_explanation *layer);
void rf_add_moe_product(const rf_target *target, const rf_gemm_shape *shape,
                        const rf_gemm_choice *choice, double *part, rf_moe_explanation *layer);

/* The precision of the experts' inputs: FP8 weights have theirs quantised, and so have a vendor's
 * FP4 ones where the tensor cores multiply FP4. */
rf_precision rf_moe_input_precision(const rf_target *target, const rf_moe_shape *shape);
