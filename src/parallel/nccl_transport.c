/* The transport over a communicator. The host reads the greetings, so it knows every message's
 * size, and a chunk's records arrive packed, in the order of their senders. */
#include <sched.h>

#include "moe/plan.h"
#include "parallel/handle.h"
#include "parallel/nccl.h"

static rafter_status swap_greetings(const rafter_parallel *parallel, const rf_exchange *e,
                                    rafter_stream stream) {
  rf_swap swaps[RAFTER_MAX_RANKS];
  for (int peer = 0; peer < e->partition.ranks; peer++)
    swaps[peer] =
        (rf_swap){&e->sent[peer], sizeof(rf_greeting), &e->received[peer], sizeof(rf_greeting)};
  return rf_nccl_swap(parallel->communicator, swaps, e->partition.ranks, stream);
}

static rafter_status fetch_greetings(const rafter_parallel *parallel, const rf_exchange *e,
                                     rafter_stream stream) {
  const size_t size = (size_t)e->partition.ranks * sizeof(rf_greeting);
  RF_TRY(RF_WITH_CUDA(rf_queue_fetch(e->board->sent, e->sent, size, stream)));
  RF_TRY(RF_WITH_CUDA(rf_queue_fetch(e->board->received, e->received, size, stream)));
  for (bool idle = false; !idle;) {
    RF_TRY(RF_WITH_CUDA(rf_is_idle(stream, &idle)));
    RF_TRY(rafter_parallel_status(parallel));
    if (!idle) sched_yield();
  }
  return RAFTER_OK;
}

static rafter_status greet(const rafter_parallel *parallel, const rf_exchange *e,
                           rafter_stream stream) {
  RF_TRY(RF_WITH_CUDA(rf_opening_launch(e, stream)));
  RF_TRY(swap_greetings(parallel, e, stream));
  RF_TRY(fetch_greetings(parallel, e, stream));
  for (int peer = 0; peer < e->partition.ranks; peer++) {
    const rf_fault fault = rf_judge(e->terms, &e->board->received[peer], peer);
    if (fault.kind == RF_NO_FAULT) continue;
    /* Every rank sees a disagreement and stops here, so the communicator needs no revoking. */
    __atomic_store_n(&e->board->progress, 0, __ATOMIC_RELEASE);
    return rf_explain_fault(parallel, &fault);
  }
  return RAFTER_OK;
}

static rafter_status dispatch(const rafter_parallel *parallel, const rf_exchange *e, int chunk,
                              rafter_stream stream) {
  RF_TRY(RF_WITH_CUDA(rf_dispatch_records_launch(e, chunk, stream)));
  const int64_t bytes = rf_record_bytes(&e->partition);
  const char *sent = e->outbox;
  char *received = e->inboxes[chunk % RF_TURNS];
  rf_swap swaps[RAFTER_MAX_RANKS];
  for (int peer = 0; peer < e->partition.ranks; peer++) {
    swaps[peer] = (rf_swap){sent, e->board->sent[peer].rows[chunk].count * bytes, received,
                            e->board->received[peer].rows[chunk].count * bytes};
    sent += swaps[peer].sent_bytes;
    received += swaps[peer].received_bytes;
  }
  return rf_nccl_swap(parallel->communicator, swaps, e->partition.ranks, stream);
}

static rafter_status admit(const rafter_parallel *parallel, const rf_exchange *e, int chunk,
                           rf_arrivals *arrivals, rafter_stream stream) {
  (void)parallel, (void)stream;
  const rf_partition *p = &e->partition;
  int64_t rows = 0;
  for (int peer = 0; peer < p->ranks; peer++) rows += e->board->received[peer].rows[chunk].count;
  /* A token's k slots are spread over the ranks that it visits, as over experts. */
  const double visits = rf_likely_experts(p->ranks, 1, p->top_k);
  *arrivals = (rf_arrivals){.rows = rows,
                            .likely_slots = (double)rows * p->top_k / visits,
                            .records = e->inboxes[chunk % RF_TURNS]};
  return RAFTER_OK;
}

static rafter_status give_back(const rafter_parallel *parallel, const rf_exchange *e, int chunk,
                               rafter_stream stream) {
  const int64_t bytes = rf_row_bytes(&e->partition);
  const char *results = e->results[chunk % RF_TURNS];
  rf_swap swaps[RAFTER_MAX_RANKS];
  for (int peer = 0; peer < e->partition.ranks; peer++) {
    const rf_rows own = e->board->sent[peer].rows[chunk];
    swaps[peer] = (rf_swap){results, e->board->received[peer].rows[chunk].count * bytes,
                            e->returns + own.first * bytes, own.count * bytes};
    results += swaps[peer].sent_bytes;
  }
  return rf_nccl_swap(parallel->communicator, swaps, e->partition.ranks, stream);
}

/* A revoked rank's kernels stop waiting, and may send what they never received. So results count
 * only once every rank has said that it did not give up. */
static rafter_status settle(const rafter_parallel *parallel, const rf_exchange *e,
                            rafter_stream stream) {
  RF_TRY(RF_WITH_CUDA(rf_closing_launch(e, stream)));
  RF_TRY(swap_greetings(parallel, e, stream));
  return RF_WITH_CUDA(rf_verdict_launch(e, stream));
}

const rf_transport rf_nccl_transport = {greet, dispatch, admit, give_back, settle};
