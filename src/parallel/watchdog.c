#include "parallel/watchdog.h"

#include "parallel/clock.h"
#include "parallel/nccl.h"

enum { ROUND_MS = 20 };

static void *watch(void *argument) {
  const rf_watchdog *w = argument;
  uint32_t seen = 0;
  int64_t since = 0;
  while (!__atomic_load_n(&w->stopping, __ATOMIC_ACQUIRE)) {
    rf_sleep_ns(ROUND_MS * RF_NS_PER_MS);
    const int64_t now = rf_now_ns();
    const uint32_t progress = __atomic_load_n(&w->board->progress, __ATOMIC_ACQUIRE);
    if (progress != seen) since = now;
    seen = progress;
    if (progress % 2 == 0 || now - since < (int64_t)w->timeout_ms * RF_NS_PER_MS) continue;
    __atomic_store_n(&w->board->interrupted, 1, __ATOMIC_SEQ_CST);
    rf_nccl_revoke(w->communicator);
    break;
  }
  return NULL;
}

rafter_status rf_watchdog_start(rf_watchdog *watchdog, void *communicator, rf_board *board,
                                int timeout_ms) {
  *watchdog = (rf_watchdog){.communicator = communicator, .board = board, .timeout_ms = timeout_ms};
  if (pthread_create(&watchdog->thread, NULL, watch, watchdog) != 0)
    return RF_FAIL(RAFTER_OUT_OF_MEMORY, "no thread could be started to watch the communicator");
  watchdog->running = true;
  return RAFTER_OK;
}

void rf_watchdog_stop(rf_watchdog *watchdog) {
  if (!watchdog->running) return;
  __atomic_store_n(&watchdog->stopping, true, __ATOMIC_RELEASE);
  pthread_join(watchdog->thread, NULL);
}
