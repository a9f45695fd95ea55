/* A checked backward call, in the form that the planner, the reference and the kernels read. */
#pragma once

#include "attention/mask.h"
#include "attention/slots.h"
#include "rafter/attention_backward.h"

RF_BEGIN_C

typedef struct rf_backward_problem {
  /* Has an LSE, 16-bit operands and no page table. Its backend and workspace are this call's. */
  rf_attention_problem forward;
  rf_head_tensor given_d_out; /* The caller's. */
  int64_t given_d_out_column_stride;
  bool copies_d_out;
  rf_head_tensor d_lse; /* NULL data if absent. */
  rf_head_tensor dq, dk, dv;
  void *d_sinks; /* Contiguous, or NULL. */
  rafter_dtype d_sinks_dtype;
  bool deterministic;

  /* The rest is for GPUs, and is set just before the launches. The first pass fills it in. */
  rf_head_tensor d_out; /* Laid out as q must be: the caller's, or its copy. */
  /* At rf_padded_row, aligned to 256 bytes. The LSE is to base 2, and +infinity for padding and
   * for a row without keys, so that their weights vanish. Delta is d_out . out - d_lse, or 0. */
  float *lse_log2, *delta;
  void *kernel_workspace; /* Aligned to 256 bytes. */
} rf_backward_problem;

/* Per-query arrays give each sequence whole slots, so that a tile's part can be copied in bulk. */
enum { RF_SLOT_ROWS = 128 };

/* A head's rows in a per-query array. */
RF_INLINE int64_t rf_padded_rows(const rf_attention_problem *problem) {
  return RF_SLOT_ROWS *
         rf_slot_count(problem->cu_seqlens_q, problem->batch, problem->q_capacity, RF_SLOT_ROWS);
}

/* Where a sequence's first query is in a per-query array. */
RF_INLINE int64_t rf_padded_row(const rf_attention_problem *problem, int index,
                                const rf_sequence *sequence, int head) {
  return head * rf_padded_rows(problem) +
         RF_SLOT_ROWS * rf_slot_of_sequence(problem->cu_seqlens_q, index, sequence->q_start,
                                            problem->q_capacity, RF_SLOT_ROWS);
}

/* The sequence with its queries and keys exchanged: the functions of mask.h, given these two, say
 * which queries see a key. */
RF_INLINE rf_sequence rf_transposed_sequence(const rf_sequence *s) {
  const rf_sequence transposed = {s->k_start, s->k_len, s->q_start, s->q_len, -s->diagonal};
  return transposed;
}

RF_INLINE rf_attention_problem rf_transposed_windows(const rf_attention_problem *problem) {
  rf_attention_problem transposed = *problem;
  transposed.window_left = problem->window_right;
  transposed.window_right = problem->window_left;
  return transposed;
}

/* As rf_attention_read_args. */
rafter_status rf_backward_read_args(const rafter_context *context,
                                    const rafter_attention_backward_args *args, bool need_data,
                                    rf_backward_problem *problem);

RF_END_C
