/* Attention's backward pass as an experiment: a forward case, its gradients, and their check. */
#pragma once

#include "attention/backward/plan.h"
#include "lab/workloads/attention.h"

RF_BEGIN_C

typedef enum rf_d_out_layout {
  RF_D_OUT_LIKE_OUT,
  RF_D_OUT_TRANSPOSED, /* Heads and columns change places. */
  RF_D_OUT_BROADCAST,  /* One value, as out.sum() gives. */
  RF_D_OUT_UNALIGNED,
  RF_D_OUT_FAR, /* Its last tokens lie beyond element 2^31. */
} rf_d_out_layout;

typedef struct rf_backward_spec {
  rf_attention_spec forward; /* Its LSE is implied. */
  rf_d_out_layout d_out;
  bool d_lse, deterministic;
  bool drops_ends; /* Packed queries and keys lose their first and last sequence to no owner. */
} rf_backward_spec;

/* It points into itself, so it stays where it was made. */
typedef struct rf_backward_call {
  rafter_attention_args forward;
  rafter_attention_backward_args args;
} rf_backward_call;

/* Makes the tensors and the workspace in the rig's memory, and runs the forward pass. */
rafter_status rf_backward_make(const rf_rig *rig, const rf_backward_spec *spec, uint64_t seed,
                               rf_backward_call *call);

/* The reference's gradients with their bounds, for a sample of the rows. It serves any plan. */
typedef struct rf_backward_expected rf_backward_expected;

rafter_status rf_backward_expect(const rf_rig *rig, const rf_backward_call *call,
                                 rf_backward_expected **expected);

/* Compares those rows. Of a gradient that is not large, it also requires that no row holds a NaN,
 * that tokens without a sequence are zero, and that the gaps between rows are still poisoned. */
rafter_status rf_backward_compare(const rf_rig *rig, const rf_backward_expected *expected,
                                  const rf_backward_call *call, rf_comparison *comparison);

/* As rf_attention_run_afresh. */
rafter_status rf_backward_run_afresh(const rf_rig *rig, const rf_backward_call *call,
                                     const rf_backward_plan *plan);

/* As rf_attention_check_plans. A deterministic call must also repeat its bits. */
rafter_status rf_backward_check_plans(const rf_rig *rig, const rf_backward_call *call,
                                      rf_outcome *outcome);

RF_END_C
