/* The host's clock, for deadlines. */
#pragma once

#include <stdint.h>
#include <time.h>

enum { RF_NS_PER_MS = 1000000 };

static inline int64_t rf_now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000 * RF_NS_PER_MS + now.tv_nsec;
}

/* For less than a second. */
static inline void rf_sleep_ns(long duration) {
  nanosleep(&(struct timespec){.tv_nsec = duration}, NULL);
}
