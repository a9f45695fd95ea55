/* The portable prefill kernel's compiled tiles and its grid, which the planner and the kernel
 * share. */
#pragma once

#include "attention/plan.h"
#include "attention/slots.h"

RF_BEGIN_C

enum { RF_SM80_PREFILL_WARPS = 4 };

/* Shared memory for a block's description of its task, and for the addresses of two tiles' rows. */
#define RF_SM80_PREFILL_DIRECTORY_BYTES(keys) (128 + 32 * (keys))

typedef struct rf_sm80_prefill_tile {
  int qk_dim, v_dim; /* Smaller dims are padded with zeros. */
  int queries, keys;
  int blocks_per_sm; /* As far as the registers go. */
} rf_sm80_prefill_tile;

/* A warp with 32 queries uses each fragment of k and v twice, which shared memory's bandwidth
 * needs; at a v dim of 256 the registers hold the output of only 16. */
#define RF_SM80_PREFILL_TILES                                                                      \
  {{64, 64, 128, 128, 2}, {128, 128, 128, 64, 2}, {192, 128, 128, 64, 2}, {256, 256, 64, 64, 2}}

/* A block computes one slot of one lane. Dense queries have a lane for each sequence and head, and
 * a slot for each tile. Packed ones have a lane for each head, and all sequences share the slots:
 * see rf_first_slot. So the grid does not depend on the length hints. */
typedef struct rf_sm80_prefill_grid {
  int64_t lanes, slots;
  int band_lanes; /* Lanes that run side by side; their keys and values fit in L2 together. */
} rf_sm80_prefill_grid;

rf_sm80_prefill_grid rf_sm80_prefill_grid_of(const rf_attention_problem *problem, int tile_q);

RF_END_C
