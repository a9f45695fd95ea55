#include "parallel/nccl.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "core/library.h"

/* From nccl.h, which a build does not need. */
enum { NCCL_SUCCESS = 0, NCCL_IN_PROGRESS = 7, NCCL_UINT8 = 1, NCCL_REVOKE_DEFAULT = 0 };

static struct {
  bool loaded;
  int (*count)(void *communicator, int *ranks);
  int (*user_rank)(void *communicator, int *rank);
  int (*device)(void *communicator, int *device);
  int (*progress)(void *communicator, int *result);
  int (*revoke)(void *communicator, int flags);
  int (*group_start)(void);
  int (*group_end)(void);
  int (*send)(const void *data, size_t count, int dtype, int peer, void *communicator,
              void *stream);
  int (*receive)(void *data, size_t count, int dtype, int peer, void *communicator, void *stream);
  const char *(*explain)(int result);
} nccl;

/* By its plain name, the loader gives the copy that the process already has, and so the one that
 * made the communicator. */
static rafter_status load(void) {
  static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
  const rf_symbol symbols[] = {
      {"ncclCommCount", &nccl.count},     {"ncclCommUserRank", &nccl.user_rank},
      {"ncclCommCuDevice", &nccl.device}, {"ncclCommGetAsyncError", &nccl.progress},
      {"ncclCommRevoke", &nccl.revoke},   {"ncclGroupStart", &nccl.group_start},
      {"ncclGroupEnd", &nccl.group_end},  {"ncclSend", &nccl.send},
      {"ncclRecv", &nccl.receive},        {"ncclGetErrorString", &nccl.explain},
  };
  const char *given = getenv("RAFTER_NCCL");
  const char *path = given && given[0] ? given : "libnccl.so.2";
  pthread_mutex_lock(&loading);
  if (!nccl.loaded) nccl.loaded = rf_load_library(path, symbols, RF_COUNT(symbols)) == RAFTER_OK;
  const bool loaded = nccl.loaded;
  pthread_mutex_unlock(&loading);
  if (loaded) return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR,
                 "%s; a communicator needs a shared NCCL such as 2.28.9, and RAFTER_NCCL may give "
                 "the path of the one that made it",
                 rafter_last_error());
}

static rafter_status check(int result, const char *action) {
  if (result == NCCL_SUCCESS) return RAFTER_OK;
  return RF_FAIL(RAFTER_PEER_ERROR, "NCCL failed while %s: %s", action, nccl.explain(result));
}

rafter_status rf_nccl_check(void *communicator, int rank, int ranks, int device) {
  RF_TRY(load());
  int own_rank = 0, own_ranks = 0, own_device = 0;
  RF_TRY(check(nccl.user_rank(communicator, &own_rank), "reading the communicator's rank"));
  RF_TRY(check(nccl.count(communicator, &own_ranks), "counting the communicator's ranks"));
  RF_TRY(check(nccl.device(communicator, &own_device), "reading the communicator's GPU"));
  if (rank == own_rank && ranks == own_ranks && device == own_device) return RAFTER_OK;
  return RF_INVALID("this is rank %d of %d on cuda:%d, but the communicator is rank %d of %d on "
                    "cuda:%d; they must match",
                    rank, ranks, device, own_rank, own_ranks, own_device);
}

/* A communicator that does not block finishes its calls in the background. */
static int finish(void *communicator, int result) {
  while (result == NCCL_IN_PROGRESS) {
    sched_yield();
    const int asked = nccl.progress(communicator, &result);
    if (asked != NCCL_SUCCESS) return asked;
  }
  return result;
}

static bool is_accepted(int result) { return result == NCCL_SUCCESS || result == NCCL_IN_PROGRESS; }

rafter_status rf_nccl_swap(void *communicator, const rf_swap *swaps, int ranks,
                           rafter_stream stream) {
  RF_TRY(check(nccl.group_start(), "starting a transfer"));
  int result = NCCL_SUCCESS;
  for (int peer = 0; peer < ranks && is_accepted(result); peer++) {
    const rf_swap *swap = &swaps[peer];
    if (swap->sent_bytes)
      result =
          nccl.send(swap->sent, (size_t)swap->sent_bytes, NCCL_UINT8, peer, communicator, stream);
    if (swap->received_bytes && is_accepted(result))
      result = nccl.receive(swap->received, (size_t)swap->received_bytes, NCCL_UINT8, peer,
                            communicator, stream);
  }
  const int ended = finish(communicator, nccl.group_end());
  return check(is_accepted(result) ? ended : result, "queueing a transfer");
}

void rf_nccl_revoke(void *communicator) { nccl.revoke(communicator, NCCL_REVOKE_DEFAULT); }
