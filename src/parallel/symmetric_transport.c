/* The transport that writes straight into the peers' buffers. The host never learns a count, so the
 * layer runs on a whole inbox, in which the rows that got no token have all slots skipped. */
#include "parallel/handle.h"

static rafter_status greet(const rafter_parallel *parallel, const rf_exchange *e,
                           rafter_stream stream) {
  return rf_on_host(parallel) ? rf_greet_on_host(e) : RF_WITH_CUDA(rf_greet_launch(e, stream));
}

static rafter_status dispatch(const rafter_parallel *parallel, const rf_exchange *e, int chunk,
                              rafter_stream stream) {
  return rf_on_host(parallel) ? rf_dispatch_records_on_host(e, chunk)
                              : RF_WITH_CUDA(rf_dispatch_records_launch(e, chunk, stream));
}

static rafter_status admit(const rafter_parallel *parallel, const rf_exchange *e, int chunk,
                           rf_arrivals *arrivals, rafter_stream stream) {
  const rf_partition *p = &e->partition;
  /* If the peers are like this rank, it gets as many slots as it sends. */
  const int64_t tokens = e->route.tokens ? e->route.tokens : p->max_tokens;
  *arrivals = (rf_arrivals){.rows = rf_inbox_rows(p),
                            .likely_slots = (double)rf_chunk_tokens(p, tokens) * p->top_k,
                            .records = parallel->buffer + rf_inbox_offset(p, chunk, 0),
                            .ids = e->admitted_ids};
  return rf_on_host(parallel) ? rf_admit_on_host(e, chunk)
                              : RF_WITH_CUDA(rf_admit_launch(e, chunk, stream));
}

static rafter_status give_back(const rafter_parallel *parallel, const rf_exchange *e, int chunk,
                               rafter_stream stream) {
  return rf_on_host(parallel) ? rf_return_results_on_host(e, chunk)
                              : RF_WITH_CUDA(rf_return_results_launch(e, chunk, stream));
}

static rafter_status settle(const rafter_parallel *parallel, const rf_exchange *e,
                            rafter_stream stream) {
  return rf_on_host(parallel) ? rf_settle_on_host(e) : RF_WITH_CUDA(rf_settle_launch(e, stream));
}

const rf_transport rf_symmetric_transport = {greet, dispatch, admit, give_back, settle};
