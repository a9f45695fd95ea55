/* Runs an operator that needs a workspace. Asking for the size checks every argument, as the
 * operator will again, so sizes are remembered by the call's fingerprint. A remembered size is only
 * a guess: the operator refuses one that is too small, before it writes, and is then asked. */
#ifndef RAFTER_PYTHON_WORKSPACE_H
#define RAFTER_PYTHON_WORKSPACE_H

#include "call.h"

bool rf_run_gemm(rf_call *call, rafter_gemm_args *args);
bool rf_run_attention(rf_call *call, rafter_attention_args *args);
bool rf_run_experts(rf_call *call, rafter_experts_args *args);
bool rf_run_moe(rf_call *call, rafter_moe_args *args);

#endif
