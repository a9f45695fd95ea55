/* The compiled passes of the Hopper backward kernel, as both its planner and its code read them.
 * docs/attention-backward.md explains the kernel. */
#pragma once

#include "attention/backward/passes.h"
#include "attention/rows_map.h"

#ifdef __cplusplus
#define RF_PASS_TABLE constexpr
#define RF_PASS_FUNCTION RF_INLINE constexpr
#else
#define RF_PASS_TABLE static const
#define RF_PASS_FUNCTION RF_INLINE
#endif

RF_BEGIN_C

enum {
  RF_PASS_OWN_ROWS = 128,           /* Two warpgroups' worth. */
  RF_PASS_CONTROL_BYTES = 512,      /* Barriers, and the queue of tasks. */
  RF_PASS_D_SCORE_STAGES = 2,       /* Between the consumers and the warpgroup that sums dq. */
  RF_PASS_STAGING_BYTES = 16 << 10, /* A piece of dq, on its way out. */
  /* The start of the kernel's workspace, with each pass's ticket counter. It also takes the reads
   * of a ragged tile that runs past the per-query arrays. */
  RF_PASS_COUNTER_BYTES = 512,
};

typedef struct rf_pass_shape {
  int qk_dim, v_dim; /* Smaller dims are padded with zeros. */
  rf_gradients gradients;
  int streamed_rows, stages;
} rf_pass_shape;

/* A plan's variant is its first pass, and it runs on to the first that yields dq. A thread has room
 * for about 200 floats: its sums, and a score or two for each two streamed rows. */
RF_PASS_TABLE rf_pass_shape rf_pass_shapes[] = {
    {64, 64, RF_ALL_GRADIENTS, 128, 3},
    {64, 64, RF_DK_AND_DV, 128, 4},
    {64, 64, RF_DQ, 128, 4},
    {128, 128, RF_ALL_GRADIENTS, 64, 3},
    {128, 128, RF_DK_AND_DV, 64, 4},
    {128, 128, RF_DQ, 96, 3},
    {192, 128, RF_DK_AND_DV, 32, 6},
    {192, 128, RF_DQ, 64, 3},
    {256, 256, RF_DK, 48, 2},
    {256, 256, RF_DV, 80, 2},
    {256, 256, RF_DQ, 48, 2},
};

RF_PASS_FUNCTION bool rf_pass_adds_dq(rf_pass_shape s) { return s.gradients == RF_ALL_GRADIENTS; }

RF_PASS_FUNCTION bool rf_pass_is_last(rf_pass_shape s) {
  return s.gradients == RF_DQ || rf_pass_adds_dq(s);
}

RF_PASS_FUNCTION int rf_pass_own_bytes(rf_pass_shape s) {
  return RF_PASS_OWN_ROWS * 2 * (s.qk_dim + (s.gradients == RF_DV ? 0 : s.v_dim));
}

/* The LSE and delta of a stage's queries. */
RF_PASS_FUNCTION int rf_pass_value_bytes(rf_pass_shape s) {
  return s.gradients == RF_DQ ? 0 : 2 * s.streamed_rows * (int)sizeof(float);
}

RF_PASS_FUNCTION int rf_pass_shared_bytes(rf_pass_shape s) {
  const int stage = s.streamed_rows * 2 * (s.qk_dim + s.v_dim) + rf_pass_value_bytes(s);
  const int d_scores = RF_PASS_D_SCORE_STAGES * RF_PASS_OWN_ROWS * s.streamed_rows * 2;
  return rf_pass_own_bytes(s) + s.stages * stage +
         (rf_pass_adds_dq(s) ? d_scores + RF_PASS_STAGING_BYTES : 0) + RF_PASS_CONTROL_BYTES;
}

RF_PASS_FUNCTION int rf_pass_threads(rf_pass_shape s) { return rf_pass_adds_dq(s) ? 512 : 384; }

/* After the counters, the kernel's workspace holds the sums of dq if a pass adds to them. Where a
 * plan splits the query heads of each KV head, every split's part of dk follows, then those of dv.
 */
typedef struct rf_pass_sums {
  size_t dq_bytes, dk_bytes, dv_bytes;
} rf_pass_sums;

rf_pass_sums rf_pass_sums_of(const rf_attention_problem *problem, const rf_pass_shape *first,
                             int splits);

RF_END_C
