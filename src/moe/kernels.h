/* The layer's own kernels, which surround its GEMMs. They run on any GPU; with `overlap`, which
 * needs Hopper, each starts while the one before still runs.
 *
 * A slot is one of a token's k choices. Dispatch sorts the slots by expert into rows, keeping their
 * order within an expert, and the GEMMs work on those rows. */
#pragma once

#include "moe/problem.h"

RF_BEGIN_C

enum {
  RF_FEW_SLOTS = 256, /* One block sorts this many by comparing them all. */
  RF_ROUTE_BLOCK_TOKENS = 8,
  RF_LEAST_CHUNK_SLOTS = 1024, /* More slots are cut into chunks, one for each block. */
  RF_MOST_CHUNKS = 128,
  RF_TICKET_COUNTERS = 2,
};

typedef struct rf_dispatch {
  rf_route_problem route;
  int slots;
  int chunks;            /* Zero for few slots. */
  int32_t *chunk_counts; /* [chunks, E] */
  /* The results. */
  int32_t *ends;     /* [E + 1]: each expert's last row plus one, then T for a shared expert. */
  int32_t *rows;     /* [slots]; -1 for a skipped slot. */
  int32_t *sources;  /* [slots]: each row's token. */
  float *row_scales; /* [slots]: each row's weight. NULL unless weights scale the input. */
  uint32_t *tickets; /* [RF_TICKET_COUNTERS]: zeros, for GEMMs to draw from. Needs chunks. */
} rf_dispatch;

/* The `chunks` of a dispatch. */
RF_INLINE int rf_dispatch_chunks(int slots) {
  if (slots <= RF_FEW_SLOTS) return 0;
  return (int)rf_min(rf_ceil_div(slots, RF_LEAST_CHUNK_SLOTS), RF_MOST_CHUNKS);
}

typedef struct rf_combine {
  int64_t tokens, hidden;
  int top_k;
  const int32_t *rows;
  rf_dense_matrix weights; /* Absent if they scaled the input. */
  rf_dense_matrix routed, shared, out;
  rf_dense_matrix addends[2]; /* Optional; like `out`, which may be one of them. */
  const float *shared_logits; /* [T], or NULL if the shared expert has no gate. */
  bool only_routed;           /* A token whose slots are all skipped is not written. */
} rf_combine;

rafter_status rf_logits_launch(const rf_logits_problem *problem, bool overlap,
                               rafter_stream stream);

/* Routes, and then dispatches unless dispatch->slots is zero. Doing both takes few slots and at
 * most RF_ROUTE_BLOCK_TOKENS tokens. */
rafter_status rf_route_launch(const rf_dispatch *dispatch, bool overlap, rafter_stream stream);

/* One launch for few slots, and otherwise two. */
rafter_status rf_dispatch_launch(const rf_dispatch *dispatch, bool overlap, rafter_stream stream);

rafter_status rf_combine_launch(const rf_combine *combine, bool overlap, rafter_stream stream);

RF_END_C
