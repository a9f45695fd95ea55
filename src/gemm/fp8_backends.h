/* Which back ends multiply FP8. The portable one has no such instruction. */
#pragma once

#include <stdbool.h>

#include "rafter/core.h"

static inline bool rf_backend_takes_fp8(rafter_backend backend, bool block_scales) {
  return backend == RAFTER_BACKEND_CPU || backend == RAFTER_BACKEND_SM90 ||
         (backend == RAFTER_BACKEND_SM100 && !block_scales);
}
