/* The little that Rafter needs of NCCL, which is loaded at run time. */
#pragma once

#include "core/status.h"

/* Loads NCCL, and checks that the communicator is what the configuration says. It comes first. */
rafter_status rf_nccl_check(void *communicator, int rank, int ranks, int device);

/* What goes to one peer, and what comes from it. */
typedef struct rf_swap {
  const void *sent;
  int64_t sent_bytes;
  void *received;
  int64_t received_bytes;
} rf_swap;

/* Queues a swap with every rank, this one included. */
rafter_status rf_nccl_swap(void *communicator, const rf_swap *swaps, int ranks,
                           rafter_stream stream);

/* Ends the communicator's operations, from any thread. Unlike aborting, it frees nothing. */
void rf_nccl_revoke(void *communicator);
