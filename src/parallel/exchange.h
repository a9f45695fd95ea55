/* One call's traffic, as kernels and their host twins see it, and the steps that move it. */
#pragma once

#include "moe/kernels.h"
#include "parallel/protocol.h"

RF_BEGIN_C

/* A chunk's results leave before the chunk after next arrives, so two buffers take turns. */
enum { RF_TURNS = 2 };

typedef struct rf_exchange {
  rf_partition partition;
  int32_t terms[RF_TERMS];
  rf_dense_matrix x;
  rf_route_problem route;           /* With the ids and weights of this rank's tokens. */
  rf_dispatch sorted;               /* Its ids are the slots' destinations. */
  rf_greeting *sent, *received;     /* [ranks] */
  char *results[RF_TURNS];          /* A row for each record of a chunk's inbox. */
  char *returns;                    /* A row for each that this rank sent. */
  char *outbox, *inboxes[RF_TURNS]; /* NCCL only. */
  int32_t *admitted_ids;            /* Symmetric only: [inbox rows, k]. */
  rf_rank_state *state;
  rf_board *board;
  int64_t timeout_ns;
  int copy_blocks;
} rf_exchange;

/* What this rank has for `peer` in a chunk. */
RF_INLINE rf_rows rf_rows_for(const rf_exchange *e, int chunk, int peer) {
  rf_rows rows = {0, 0};
  if (e->route.tokens == 0 || chunk >= e->partition.chunks) return rows;
  const int destination = chunk * e->partition.ranks + peer;
  rows.first = destination ? e->sorted.ends[destination - 1] : 0;
  rows.count = e->sorted.ends[destination] - rows.first;
  return rows;
}

RF_INLINE void rf_compose(const rf_exchange *e, int peer, bool gave_up, rf_greeting *greeting) {
  for (int term = 0; term < RF_TERMS; term++) greeting->terms[term] = e->terms[term];
  greeting->gave_up = gave_up;
  for (int chunk = 0; chunk < RAFTER_MAX_CHUNKS; chunk++)
    greeting->rows[chunk] = rf_rows_for(e, chunk, peer);
}

RF_INLINE rf_mailbox *rf_mailbox_of(const rf_exchange *e, int rank) {
  return (rf_mailbox *)e->state->buffers[rank];
}

/* Where this rank's records for `peer` start: in the peer's buffer, or else in the outbox. */
RF_INLINE char *rf_records_for(const rf_exchange *e, int chunk, int peer) {
  const rf_partition *p = &e->partition;
  if (!e->outbox) return e->state->buffers[peer] + rf_inbox_offset(p, chunk, p->rank);
  return e->outbox +
         (rf_rows_for(e, chunk, peer).first - rf_rows_for(e, chunk, 0).first) * rf_record_bytes(p);
}

/* Symmetric only: where the results for `peer` lie, and where they go. */
RF_INLINE const char *rf_results_for(const rf_exchange *e, int chunk, int peer) {
  const rf_partition *p = &e->partition;
  return e->results[chunk % RF_TURNS] + peer * rf_peer_rows(p) * rf_row_bytes(p);
}

RF_INLINE char *rf_returns_of(const rf_exchange *e, int chunk, int peer) {
  const rf_partition *p = &e->partition;
  return e->state->buffers[peer] + rf_returns_offset(p) +
         e->received[peer].rows[chunk].first * rf_row_bytes(p);
}

/* Symmetric only: the id in a slot of a chunk's inbox, or -1 if no token came to its row. */
RF_INLINE int32_t rf_arrived_id(const rf_exchange *e, int chunk, int slot) {
  const rf_partition *p = &e->partition;
  const int row = slot / p->top_k, peer_rows = (int)rf_peer_rows(p);
  if (row % peer_rows >= e->received[row / peer_rows].rows[chunk].count) return -1;
  const char *record =
      e->state->buffers[p->rank] + rf_inbox_offset(p, chunk, 0) + row * rf_record_bytes(p);
  return ((const volatile int32_t *)(record + rf_ids_offset(p)))[slot % p->top_k];
}

/* A chunk's records on the rank that computes them. */
typedef struct rf_arrivals {
  int64_t rows;
  double likely_slots; /* That are not skipped. */
  char *records;
  int32_t *ids; /* NULL if those in the records hold. */
} rf_arrivals;

/* Each step is queued on its stream. In the order of a call, every step that waits for a peer comes
 * after the step that this peer waits for, so ranks make progress even if no two kernels overlap.
 */
typedef rafter_status rf_call_step(const rf_exchange *e, rafter_stream stream);
typedef rafter_status rf_chunk_step(const rf_exchange *e, int chunk, rafter_stream stream);

/* Either transport: fills sorted.route.ids, and packs a chunk's records. */
rf_call_step rf_address_launch;
rf_chunk_step rf_dispatch_records_launch;

/* Symmetric. Admitting waits for a chunk's records, and settling for all results. */
rf_call_step rf_greet_launch, rf_settle_launch;
rf_chunk_step rf_admit_launch, rf_return_results_launch;

/* NCCL: kernels around an exchange of greetings, which opens a call and closes it again. */
rf_call_step rf_opening_launch, rf_closing_launch, rf_verdict_launch;

/* The same on the host, where a step has finished when it returns. */
void rf_sort_on_host(const rf_exchange *e);
void rf_sum_on_host(const rf_combine *sum);
rafter_status rf_greet_on_host(const rf_exchange *e);
rafter_status rf_dispatch_records_on_host(const rf_exchange *e, int chunk);
rafter_status rf_admit_on_host(const rf_exchange *e, int chunk);
rafter_status rf_return_results_on_host(const rf_exchange *e, int chunk);
rafter_status rf_settle_on_host(const rf_exchange *e);

RF_END_C
