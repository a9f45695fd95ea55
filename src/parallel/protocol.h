/* What ranks tell each other besides tokens, and what a rank remembers between calls. */
#pragma once

#include "parallel/partition.h"

RF_BEGIN_C

/* Rises with any change to this file's structs or to a record. */
enum { RF_PROTOCOL_VERSION = 1 };

/* What all ranks must agree on. */
typedef enum rf_term {
  RF_TERM_PROTOCOL,
  RF_TERM_RANKS,
  RF_TERM_EXPERTS,
  RF_TERM_TOP_K,
  RF_TERM_HIDDEN,
  RF_TERM_MAX_TOKENS,
  RF_TERM_CHUNKS,
  RF_TERM_DTYPE,
  RF_TERM_INTERMEDIATE,
  RF_TERM_ACTIVATION,
  RF_TERM_WEIGHT_ON_INPUT,
  RF_TERMS,
} rf_term;

/* Some of a sender's sorted rows. */
typedef struct rf_rows {
  int32_t first, count;
} rf_rows;

/* A call opens with one from each rank to each. Its size depends on no term, so ranks that disagree
 * find out before any of them writes where the other has no room. */
typedef struct rf_greeting {
  int32_t terms[RF_TERMS];
  int32_t gave_up;
  rf_rows rows[RAFTER_MAX_CHUNKS]; /* What the sender has for the receiver. */
} rf_greeting;

typedef enum rf_fault_kind {
  RF_NO_FAULT,
  RF_FAULT_DISAGREEMENT,
  RF_FAULT_SILENCE,
  RF_FAULT_PEER_GAVE_UP,
} rf_fault_kind;

typedef struct rf_fault {
  uint32_t kind; /* rf_fault_kind */
  int32_t peer;
  int32_t term, ours, theirs; /* Of a disagreement. */
} rf_fault;

RF_INLINE rf_fault rf_judge(const int32_t *terms, const rf_greeting *greeting, int peer) {
  int term = 0;
  while (term < RF_TERMS - 1 && greeting->terms[term] == terms[term]) term++;
  rf_fault fault = {RF_NO_FAULT, peer, term, terms[term], greeting->terms[term]};
  if (fault.ours != fault.theirs)
    fault.kind = RF_FAULT_DISAGREEMENT;
  else if (greeting->gave_up)
    fault.kind = RF_FAULT_PEER_GAVE_UP;
  return fault;
}

/* A rank's memory on its device. Calls are counted there, so that a graph can be replayed. */
typedef struct rf_rank_state {
  char *buffers[RAFTER_MAX_RANKS];
  /* The weights of the final sum: ones, and NaN after a failure, so that no output looks right. */
  float trust[RAFTER_MAX_TOP_K];
  int32_t zero; /* The shared expert's id. */
  uint32_t call, failed, finished_blocks;
} rf_rank_state;

/* Host memory that kernels reach too. */
typedef struct rf_board {
  rf_fault fault;       /* Its kind is written last. */
  uint32_t progress;    /* NCCL: odd while the GPU is inside a call. */
  uint32_t interrupted; /* NCCL: set by the watchdog. */
  rf_greeting sent[RAFTER_MAX_RANKS], received[RAFTER_MAX_RANKS]; /* NCCL: the host's copies. */
} rf_board;

/* A symmetric buffer is a mailbox, an inbox for each chunk with room for every peer's rows, and the
 * rows that come back. A peer raises a signal to the call's number once its writes are visible.
 * Nothing is written twice in a call, and a rank greets only when it has finished the call before,
 * so no write needs an acknowledgement. */
enum { RF_GREETED, RF_RETURNED, RF_DISPATCHED /* plus the chunk */ };

typedef struct rf_mailbox {
  uint32_t signals[RF_DISPATCHED + RAFTER_MAX_CHUNKS][RAFTER_MAX_RANKS];
  rf_greeting greetings[RAFTER_MAX_RANKS];
} rf_mailbox;

RF_INLINE int64_t rf_inbox_offset(const rf_partition *p, int chunk, int sender) {
  return rf_round_up(sizeof(rf_mailbox), 256) +
         (chunk * p->ranks + sender) * rf_peer_rows(p) * rf_record_bytes(p);
}

RF_INLINE int64_t rf_returns_offset(const rf_partition *p) {
  return rf_inbox_offset(p, p->chunks, 0);
}

RF_INLINE int64_t rf_buffer_bytes(const rf_partition *p) {
  return rf_returns_offset(p) + (int64_t)p->max_tokens * rf_fan_out(p) * rf_row_bytes(p);
}

RF_END_C
