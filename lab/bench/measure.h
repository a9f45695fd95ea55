/* Measuring one case of any operator: its plans and its peers take turns, and each plan's output is
 * checked. */
#pragma once

#include "lab/bench/cublaslt.h"
#include "lab/bench/nvml.h"
#include "lab/bench/rotation.h"
#include "lab/bench/timer.h"
#include "lab/data/compare.h"
#include "lab/profile/kernels.h"
#include "lab/profile/timeline.h"
#include "lab/rig.h"
#include "rafter/checkpoint.h"

RF_BEGIN_C

enum { RF_MAX_CANDIDATES = 128, RF_MAX_PEERS = 2, RF_MAX_OUTPUTS = 10 };

/* What a whole run of measurements shares. */
typedef struct rf_bench {
  rf_rig rig;
  rf_nvml *nvml;       /* NULL if it is absent. */
  double budget_ms;    /* For each plan and each peer. */
  const char *pattern; /* Time the plans whose names match, and not the planner's pick. */
  bool sweep;          /* Time the pick and every plan, or the pick and those that match. */
  int most_plans;      /* Of those, only this many with the best predictions; zero for all. */
  rf_cublaslt cublas;
  bool peers[RF_MAX_PEERS];   /* Which of the operator's peers to time. */
  bool like_peer;             /* Also the one of each case's own dtype. */
  rafter_checkpoint *weights; /* Or NULL. */
  rf_timeline *timeline;      /* Or NULL. */
} rf_bench;

typedef struct rf_candidate {
  char name[96];
  double predicted_us;
  rf_timing timing;
  rf_comparison comparison;
  rf_launches launches;
} rf_candidate;

/* An operator's case, ready to run. The call's variant is a candidate's index. */
typedef struct rf_subject {
  rf_call call;
  rafter_tensor outputs[RF_MAX_OUTPUTS]; /* The first set's. They are poisoned before each check. */
  rafter_status (*compare)(const rf_rig *rig, const void *state, rf_comparison *comparison);
  rf_call peers[RF_MAX_PEERS]; /* One without a launch is absent. */
} rf_subject;

typedef struct rf_measurement {
  /* The operator sets these. */
  double flops, bytes;    /* Of one call: useful arithmetic, and the least memory traffic. */
  double roofline_us;     /* Zero on the CPU. */
  size_t memory_bytes;    /* One set of operands, with the workspace. */
  double quantizing_loss; /* For weights that were quantised here; else zero. */
  char pick[96];          /* The planner's choice. */
  char remark[256];       /* Why a peer, or a plan's launches, are missing. */
  int candidate_count;
  rf_candidate candidates[RF_MAX_CANDIDATES];
  int64_t tokens; /* Rows of activations, or queries. */
  /* rf_measure sets these, and the chosen candidates' timings and comparisons. */
  int sets;
  rf_timing peers[RF_MAX_PEERS];
  int clock_mhz; /* Under load; zero if unknown. */
} rf_measurement;

/* Rotates a call's tensors as the measurement's `bytes` require, and sets its `memory_bytes`. */
rafter_status rf_rotate_operands(const rf_rig *rig, rafter_tensor *const *tensors, int count,
                                 size_t workspace_size, rf_measurement *measurement,
                                 rf_rotation *rotation);

/* Marks the candidates that the bench's options ask for, and returns their number. */
int rf_choose_candidates(const rf_bench *bench, const rf_measurement *measurement,
                         bool chosen[RF_MAX_CANDIDATES]);

rafter_status rf_measure(const rf_bench *bench, const rf_subject *subject,
                         rf_measurement *measurement);

RF_END_C
