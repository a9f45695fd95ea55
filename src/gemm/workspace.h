/* Cutting a call's workspace into buffers. Doing so without one measures it. */
#pragma once

#include "gemm/problem.h"

enum { RF_BUFFER_ALIGNMENT = 256 };

typedef struct rf_workspace {
  void *start;
  size_t used;
} rf_workspace;

/* Without a start the addresses are made up, but not NULL, which planners read as absent. */
static inline void *rf_next_address(const rf_workspace *memory) {
  const uintptr_t start = memory->start ? (uintptr_t)memory->start : RF_BUFFER_ALIGNMENT;
  return (void *)(start + memory->used); /* NOLINT(*-no-int-to-ptr) */
}

static inline void *rf_take(rf_workspace *memory, int64_t bytes) {
  void *address = rf_next_address(memory);
  memory->used += (size_t)rf_round_up(bytes, RF_BUFFER_ALIGNMENT);
  return address;
}

static inline rf_dense_matrix rf_take_matrix(rf_workspace *memory, rafter_dtype dtype, int64_t rows,
                                             int64_t pitch) {
  return (rf_dense_matrix){.data = rf_take(memory, rows * pitch * (rafter_dtype_bits(dtype) / 8)),
                           .dtype = dtype,
                           .row_stride = pitch};
}
