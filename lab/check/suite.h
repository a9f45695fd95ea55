/* How an operator's workload hands its cases to `rafter check` and to the tests. */
#pragma once

#include "core/kernels.h"
#include "lab/data/compare.h"
#include "lab/rig.h"

RF_BEGIN_C

typedef struct rf_case {
  char name[96]; /* Unique in its suite, without spaces or commas. */
  bool quick;    /* Small, and one of the few that reach every kernel: for compute-sanitizer. */
  bool gpu_only; /* Too large for the cpu back end. */
} rf_case;

typedef struct rf_outcome {
  rf_comparison comparison; /* A case that compares nothing fails. */
  char plan[96];            /* What served the case; empty if the operator has no plans. */
  char skipped[160];        /* Why the case does not apply to this back end; empty if it does. */
} rf_outcome;

typedef struct rf_suite {
  int (*count)(void);
  void (*describe)(int index, rf_case *description);
  /* Gets an empty rig and a zeroed outcome. Any status but RAFTER_OK fails the case. */
  rafter_status (*run)(const rf_rig *rig, int index, rf_outcome *outcome);
} rf_suite;

/* Each is defined by its operator's workload, in lab/workloads. */
extern const rf_suite rf_quantize_suite, rf_gemm_suite, rf_attention_suite, rf_moe_suite;
extern const rf_suite rf_attention_backward_suite, rf_moe_backward_suite;

/* Runs one case on a reset rig, and checks the guard bands. An error or an overrun is recorded as a
 * failure in the outcome. Returns whether the case passed or was skipped. */
bool rf_run_case(const rf_rig *rig, const rf_suite *suite, int index, rf_outcome *outcome);

RF_END_C
