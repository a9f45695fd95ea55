/* A rank's handle, and the transports that it chooses between. */
#pragma once

#include <pthread.h>

#include "core/context.h"
#include "parallel/exchange.h"
#include "parallel/streams.h"
#include "parallel/watchdog.h"

/* A call's steps, in their order. `admit` is queued with the computation, and the rest with the
 * transfers. A fault that the GPU finds goes to the board, and is no step's status. */
typedef struct rf_transport {
  rafter_status (*greet)(const rafter_parallel *, const rf_exchange *, rafter_stream);
  rafter_status (*dispatch)(const rafter_parallel *, const rf_exchange *, int chunk, rafter_stream);
  rafter_status (*admit)(const rafter_parallel *, const rf_exchange *, int chunk, rf_arrivals *,
                         rafter_stream);
  rafter_status (*give_back)(const rafter_parallel *, const rf_exchange *, int chunk,
                             rafter_stream);
  rafter_status (*settle)(const rafter_parallel *, const rf_exchange *, rafter_stream);
} rf_transport;

extern const rf_transport rf_nccl_transport, rf_symmetric_transport;

struct rafter_parallel {
  rafter_context context; /* Without the reserved SMs. */
  rf_partition partition;
  int reserved_sms, timeout_ms;
  const rf_transport *transport;
  void *communicator;
  rf_watchdog watchdog; /* With a communicator. */
  char *buffer;         /* Without one: this rank's own. */
  rf_streams streams;   /* On a GPU. */
  rf_rank_state *state;
  rf_board *board;
  pthread_mutex_t calling;
  /* Why the host broke a call off. The status is written last. */
  rafter_status broken;
  char reason[256];
};

static inline bool rf_on_host(const rafter_parallel *parallel) {
  return parallel->context.device.type == RAFTER_DEVICE_CPU;
}

/* Takes SMs out of the numbers by which planners size their grids. */
void rf_reserve_sms(rf_gpu *gpu, int reserved);

/* Gives a fault its status and message. */
rafter_status rf_explain_fault(const rafter_parallel *parallel, const rf_fault *fault);

/* Makes this thread's latest failure final, unless an earlier one caused it. Returns the first. */
rafter_status rf_break(rafter_parallel *parallel, rafter_status status);
