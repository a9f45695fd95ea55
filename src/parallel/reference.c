/* The symmetric transport on the host, between threads or between processes that share memory. It
 * follows the kernels' protocol and layout, so that a machine without a GPU tests both. */
#include <math.h>
#include <string.h>

#include "formats/codec.h"
#include "parallel/clock.h"
#include "parallel/exchange.h"

enum { POLL_NS = 100000 };

static void report(const rf_exchange *e, rf_fault fault) {
  const uint32_t kind = fault.kind;
  if (kind == RF_NO_FAULT || e->state->failed) return;
  e->state->failed = 1;
  e->board->fault.peer = fault.peer;
  e->board->fault.term = fault.term;
  e->board->fault.ours = fault.ours;
  e->board->fault.theirs = fault.theirs;
  __atomic_store_n(&e->board->fault.kind, kind, __ATOMIC_RELEASE);
}

static void raise_signal(const rf_exchange *e, int signal) {
  for (int peer = 0; peer < e->partition.ranks && !e->state->failed; peer++)
    __atomic_store_n(&rf_mailbox_of(e, peer)->signals[signal][e->partition.rank], e->state->call,
                     __ATOMIC_RELEASE);
}

static bool await(const rf_exchange *e, int signal, int peer, int64_t deadline) {
  const uint32_t *word = &rf_mailbox_of(e, e->partition.rank)->signals[signal][peer];
  while (!e->state->failed) {
    const bool late = rf_now_ns() > deadline;
    if (__atomic_load_n(word, __ATOMIC_ACQUIRE) == e->state->call) return true;
    if (late) report(e, (rf_fault){.kind = RF_FAULT_SILENCE, .peer = peer});
    rf_sleep_ns(POLL_NS);
  }
  return false;
}

static bool await_all(const rf_exchange *e, int signal) {
  const int64_t deadline = rf_now_ns() + e->timeout_ns;
  for (int peer = 0; peer < e->partition.ranks; peer++) await(e, signal, peer, deadline);
  return !e->state->failed;
}

void rf_sort_on_host(const rf_exchange *e) {
  const rf_dispatch *d = &e->sorted;
  const int top_k = e->partition.top_k;
  int32_t *destinations = d->route.ids.data;
  memset(d->ends, 0, (size_t)d->route.experts * sizeof *d->ends);
  for (int slot = 0; slot < d->slots; slot++) {
    destinations[slot] = rf_destination(&e->partition, &e->route, slot / top_k, slot % top_k);
    if (destinations[slot] >= 0) d->ends[destinations[slot]]++;
  }
  /* Counts become first rows, which placing moves on to the ends. */
  for (int i = 0, first = 0; i < d->route.experts; i++) {
    const int count = d->ends[i];
    d->ends[i] = first;
    first += count;
  }
  for (int slot = 0; slot < d->slots; slot++) {
    d->rows[slot] = destinations[slot] < 0 ? -1 : d->ends[destinations[slot]]++;
    if (d->rows[slot] >= 0) d->sources[d->rows[slot]] = slot / top_k;
  }
}

rafter_status rf_greet_on_host(const rf_exchange *e) {
  const rf_partition *p = &e->partition;
  e->state->call++;
  for (int peer = 0; peer < p->ranks; peer++)
    rf_compose(e, peer, false, &rf_mailbox_of(e, peer)->greetings[p->rank]);
  raise_signal(e, RF_GREETED);
  const int64_t deadline = rf_now_ns() + e->timeout_ns;
  for (int peer = 0; peer < p->ranks && await(e, RF_GREETED, peer, deadline); peer++) {
    e->received[peer] = rf_mailbox_of(e, p->rank)->greetings[peer];
    report(e, rf_judge(e->terms, &e->received[peer], peer));
  }
  return RAFTER_OK;
}

static double element(const rf_dense_matrix *matrix, int64_t row, int64_t column) {
  return rf_load_double(matrix->data, row * matrix->row_stride + column, matrix->dtype);
}

static void pack_record(const rf_exchange *e, char *record, int64_t token, int peer) {
  const rf_partition *p = &e->partition;
  memcpy(record, (const uint16_t *)e->x.data + token * e->x.row_stride, (size_t)p->hidden * 2);
  for (int slot = 0; slot < p->top_k; slot++) {
    ((int32_t *)(record + rf_ids_offset(p)))[slot] =
        rf_id_on_rank(p, rf_expert_at(&e->route.ids, p->experts, token, slot), peer);
    ((float *)(record + rf_weights_offset(p)))[slot] =
        (float)element(&e->route.weights, token, slot);
  }
}

rafter_status rf_dispatch_records_on_host(const rf_exchange *e, int chunk) {
  for (int peer = 0; peer < e->partition.ranks && !e->state->failed; peer++) {
    const rf_rows rows = rf_rows_for(e, chunk, peer);
    for (int row = 0; row < rows.count; row++)
      pack_record(e, rf_records_for(e, chunk, peer) + row * rf_record_bytes(&e->partition),
                  e->sorted.sources[rows.first + row], peer);
  }
  raise_signal(e, RF_DISPATCHED + chunk);
  return RAFTER_OK;
}

rafter_status rf_admit_on_host(const rf_exchange *e, int chunk) {
  const bool arrived = await_all(e, RF_DISPATCHED + chunk);
  for (int slot = 0; slot < rf_inbox_rows(&e->partition) * e->partition.top_k; slot++)
    e->admitted_ids[slot] = arrived ? rf_arrived_id(e, chunk, slot) : -1;
  return RAFTER_OK;
}

rafter_status rf_return_results_on_host(const rf_exchange *e, int chunk) {
  const rf_partition *p = &e->partition;
  for (int peer = 0; peer < p->ranks && !e->state->failed; peer++)
    memcpy(rf_returns_of(e, chunk, peer), rf_results_for(e, chunk, peer),
           (size_t)(e->received[peer].rows[chunk].count * rf_row_bytes(p)));
  if (chunk == p->chunks - 1) raise_signal(e, RF_RETURNED);
  return RAFTER_OK;
}

rafter_status rf_settle_on_host(const rf_exchange *e) {
  if (await_all(e, RF_RETURNED)) return RAFTER_OK;
  for (int slot = 0; slot < RAFTER_MAX_TOP_K; slot++) e->state->trust[slot] = NAN;
  return RAFTER_OK;
}

void rf_sum_on_host(const rf_combine *sum) {
  for (int64_t token = 0; token < sum->tokens; token++)
    for (int64_t i = 0; i < sum->hidden; i++) {
      double total = sum->addends[0].dtype ? element(&sum->addends[0], token, i) : 0;
      for (int slot = 0; slot < sum->top_k; slot++) {
        const int row = sum->rows[token * sum->top_k + slot];
        if (row >= 0) total += element(&sum->weights, token, slot) * element(&sum->routed, row, i);
      }
      rf_store_double(sum->out.data, token * sum->out.row_stride + i, sum->out.dtype, total);
    }
}
