/* NCCL waits for a peer for ever, in its kernels and while it connects. This thread ends that. */
#pragma once

#include <pthread.h>

#include "parallel/protocol.h"

typedef struct rf_watchdog {
  pthread_t thread;
  bool running, stopping;
  void *communicator;
  rf_board *board;
  int timeout_ms;
} rf_watchdog;

/* Once the GPU has been inside one call for the timeout, it marks the board as interrupted and
 * revokes the communicator. It makes no CUDA call before that, so it disturbs no graph capture. */
rafter_status rf_watchdog_start(rf_watchdog *watchdog, void *communicator, rf_board *board,
                                int timeout_ms);

/* It need not have started. */
void rf_watchdog_stop(rf_watchdog *watchdog);
