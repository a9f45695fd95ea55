/* The portable backward kernel's compiled tiles, which the planner and the kernel share. */
#pragma once

#include "attention/backward/passes.h"

/* A block owns this many keys or queries, and streams the others past them. */
enum { RF_SM80_BACKWARD_OWN_ROWS = 64, RF_SM80_BACKWARD_THREADS = 128 };

typedef struct rf_sm80_backward_tile {
  int qk_dim, v_dim;    /* Smaller dims are padded with zeros. */
  int streamed_rows;    /* As many as fit twice in 99 KiB, and as the registers hold scores for. */
  bool joins_dk_and_dv; /* Whether the registers hold both. */
} rf_sm80_backward_tile;

#define RF_SM80_BACKWARD_TILES                                                                     \
  {                                                                                                \
    {64, 64, 64, true}, {128, 128, 32, true}, {192, 128, 16, true}, { 256, 256, 16, false }        \
  }
