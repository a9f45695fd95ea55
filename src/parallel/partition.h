/* Which rank holds an expert, which chunk carries a token, and how a token is packed.
 *
 * A token's destination is a chunk and a rank. Sorting a call's slots by destination numbers the
 * rows that this rank sends, and the partial sums come back to rows of the same numbers. */
#pragma once

#include "moe/problem.h"
#include "rafter/parallel.h"

RF_BEGIN_C

typedef struct rf_partition {
  int rank, ranks, experts, top_k, hidden, max_tokens, chunks;
} rf_partition;

/* Checks the shared fields of a configuration, and picks the chunks. */
rafter_status rf_read_partition(const rafter_parallel_config *config, rf_partition *partition);

RF_INLINE int rf_first_expert(const rf_partition *p, int rank) {
  return rank * p->experts / p->ranks;
}

RF_INLINE int rf_own_experts(const rf_partition *p) {
  return rf_first_expert(p, p->rank + 1) - rf_first_expert(p, p->rank);
}

/* -1 for a skipped slot's expert, which is -1. */
RF_INLINE int rf_owner(const rf_partition *p, int expert) {
  return expert < 0 ? -1 : ((expert + 1) * p->ranks - 1) / p->experts;
}

/* An expert's id within the shard of `rank`, or -1 if it lies elsewhere. */
RF_INLINE int rf_id_on_rank(const rf_partition *p, int expert, int rank) {
  return rf_owner(p, expert) == rank ? expert - rf_first_expert(p, rank) : -1;
}

/* The most ranks that one token visits. */
RF_INLINE int rf_fan_out(const rf_partition *p) { return (int)rf_min(p->top_k, p->ranks); }

/* The tokens in each chunk but the last, for a rank that has `tokens`. */
RF_INLINE int64_t rf_chunk_tokens(const rf_partition *p, int64_t tokens) {
  return rf_ceil_div(tokens, p->chunks);
}

/* The most rows that one rank sends to one other in a chunk, and that all send to one. */
RF_INLINE int64_t rf_peer_rows(const rf_partition *p) { return rf_chunk_tokens(p, p->max_tokens); }
RF_INLINE int64_t rf_inbox_rows(const rf_partition *p) { return p->ranks * rf_peer_rows(p); }

/* chunk * ranks + rank for a token's first slot on that rank, and -1 for every other slot. */
RF_INLINE int rf_destination(const rf_partition *p, const rf_route_problem *route, int64_t token,
                             int slot) {
  const int rank = rf_owner(p, rf_expert_at(&route->ids, p->experts, token, slot));
  if (rank < 0) return -1;
  for (int earlier = 0; earlier < slot; earlier++)
    if (rf_owner(p, rf_expert_at(&route->ids, p->experts, token, earlier)) == rank) return -1;
  return (int)(token / rf_chunk_tokens(p, route->tokens)) * p->ranks + rank;
}

/* A row of 16-bit values: a token's, or a partial sum's. */
RF_INLINE int64_t rf_row_bytes(const rf_partition *p) {
  return rf_round_up((int64_t)p->hidden * 2, 16);
}

/* A token travels as a record: its row, its k ids on the receiving rank, and its k FP32 weights.
 * The layer reads records where they land, so each starts on a cache line. */
RF_INLINE int64_t rf_ids_offset(const rf_partition *p) { return rf_row_bytes(p); }
RF_INLINE int64_t rf_weights_offset(const rf_partition *p) {
  return rf_ids_offset(p) + 4 * p->top_k;
}
RF_INLINE int64_t rf_record_bytes(const rf_partition *p) {
  return rf_round_up(rf_weights_offset(p) + 4 * p->top_k, 128);
}

RF_END_C
