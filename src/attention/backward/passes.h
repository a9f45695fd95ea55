/* A pass over the scores, of which the backward kernels make one to three.
 *
 * Its blocks own some rows of one side, queries or keys, and stream the other side past them. Each
 * side has a scoring operand (q or k) and a mixing one (d_out or v):
 *   scores = own scoring * streamed scoring^T      dq or dk += d_scores * streamed scoring
 *   d_weights = own mixing * streamed mixing^T     dv += weights * streamed mixing
 * To mask.h the owned rows are queries, so for keys the sequence and the windows are transposed. */
#pragma once

#include "attention/backward/plan.h"

RF_BEGIN_C

/* What a pass sums for its own rows. */
typedef enum rf_gradients {
  RF_DQ,
  RF_DK,
  RF_DV,
  RF_DK_AND_DV,
  RF_ALL_GRADIENTS /* Those two, and a share of dq. */
} rf_gradients;

RF_INLINE int64_t rf_own_slots(const rf_attention_problem *problem, bool owns_keys, int rows) {
  return rf_slot_count(owns_keys ? problem->cu_seqlens_k : problem->cu_seqlens_q, problem->batch,
                       owns_keys ? problem->k_capacity : problem->q_capacity, rows);
}

/* One block's rows of one head. */
typedef struct rf_own_rows {
  int index;
  rf_sequence sequence; /* Transposed if they are keys. */
  int first_row;        /* Negative if the slot is empty. */
  int head, first_streamed_head;
  int64_t first_query_value; /* In the per-query arrays, for head 0. */
} rf_own_rows;

RF_INLINE rf_own_rows rf_own_rows_at(const rf_attention_problem *problem, bool owns_keys, int rows,
                                     int head, int slot) {
  const int32_t *offsets = owns_keys ? problem->cu_seqlens_k : problem->cu_seqlens_q;
  const int capacity = owns_keys ? problem->k_capacity : problem->q_capacity;
  const int index = rf_sequence_of_slot(offsets, problem->batch, capacity, rows, slot);
  const rf_sequence given = rf_sequence_at(problem, index);
  const rf_sequence sequence = owns_keys ? rf_transposed_sequence(&given) : given;
  const int64_t first_row =
      rows * (slot - rf_slot_of_sequence(offsets, index, sequence.q_start, capacity, rows));
  const int group = problem->heads / problem->kv_heads;
  const rf_own_rows own = {index,
                           sequence,
                           first_row >= 0 && first_row < sequence.q_len ? (int)first_row : -1,
                           head,
                           owns_keys ? head * group : head / group,
                           rf_padded_row(problem, index, &given, 0)};
  return own;
}

/* For planners: how many streamed rows a block of `rows` own ones visits in each head, on average
 * and at most, if every sequence is as long as the hints say. */
typedef struct rf_streamed_rows {
  double mean, most;
} rf_streamed_rows;

rf_streamed_rows rf_streamed_rows_of(const rf_attention_problem *problem, bool owns_keys, int rows,
                                     int tile_rows);

/* The blocks of `rows` own ones that those sequences make. */
double rf_own_blocks(const rf_attention_problem *problem, bool owns_keys, int rows);

RF_END_C
