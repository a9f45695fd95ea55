/* The stages of the Hopper GEMMs with FP4 weights, as both the planner and the kernels see them. */
#pragma once

#include "gemm/sm90/layout.h"

RF_BEGIN_C

enum {
  RF_FP4_ROW_BYTES = 128,      /* The widest that TMA swizzles. */
  RF_FP4_STEP_K = 256,         /* That many bytes of codes. */
  RF_FP4_SLAB_K = 64,          /* That many bytes of activations. */
  RF_FP4_SCALE_PITCH = 48,     /* Aligned for 16-byte copies, and 8 rows fall in different banks. */
  RF_FP4_BARRIER_BYTES = 1024, /* Outside the shell they come first; stages need this alignment. */
};

#define RF_FP4_WEIGHT_STAGE_BYTES(rows, steps)                                                     \
  ((((steps) * RF_FP4_ROW_BYTES + RF_FP4_SCALE_PITCH) * (rows) + 1023) / 1024 * 1024)

/* The grouped kernel is compiled three times, by the most tokens of a tile. The short one waits for
 * two slabs at a time, since issue slots are its limit; four would make ptxas serialise its wgmma.
 */
enum { RF_FP4_SHORT_TOKENS = 96, RF_FP4_MIDDLE_TOKENS = 192 };
#define RF_FP4_SLABS_PER_STAGE(tokens) ((tokens) <= RF_FP4_SHORT_TOKENS ? 2 : 1)

/* The instruction widths, which are also the heights of tiles. The widest kernel has registers for
 * only one. */
#define RF_FP4_LEAST_WIDTH(tokens)                                                                 \
  ((tokens) <= RF_FP4_SHORT_TOKENS ? 16 : (tokens) <= RF_FP4_MIDDLE_TOKENS ? 128 : 256)
#define RF_FP4_WIDTH_AFTER(width)                                                                  \
  ((width) + ((width) < 32 ? 16 : (width) < RF_FP4_MIDDLE_TOKENS ? 32 : 64))

/* The grouped kernel has a ring of weights, and behind it one of tokens. */
typedef struct rf_fp4_rings {
  int token_stages, token_stage_bytes, first_token_stage;
  int bytes_per_weight_stage; /* Of both rings, which is how the shell counts. */
} rf_fp4_rings;

rf_fp4_rings rf_fp4_rings_of(const rf_gemm_plan *plan);

/* Elements from one row of packed activations to the next. */
RF_INLINE int64_t rf_fp4_packed_pitch(const rf_gemm_problem *problem) {
  return rf_round_up(problem->k, RF_FP4_STEP_K);
}

/* The lean kernel: X(tokens, consumer warpgroups of 64 weight rows each) */
#define RF_LEAN_VARIANTS(X)                                                                        \
  X(16, 2) X(32, 1) X(32, 2) X(64, 1) X(64, 2) X(128, 1) X(128, 2) X(256, 2)

/* The widest tile borrows registers from a whole warpgroup; the others need only two more warps. */
#define RF_LEAN_THREADS(tokens, consumers) (128 * (consumers) + ((tokens) > 128 ? 128 : 64))

enum {
  RF_LEAN_PARTIAL_BYTES = 512,                 /* One warp's sums for 16 rows and 8 tokens. */
  RF_LEAN_MOST_TAILS = 128,                    /* Tiles whose last steps spare blocks can take. */
  RF_LEAN_TAIL_FLAGS = RF_LEAN_MOST_TAILS * 8, /* One for each of their warps. */
};

/* The tails' flags and sums follow these in the workspace. */
size_t rf_fp4_packed_bytes(const rf_gemm_problem *problem, int tile_tokens);

/* Offsets into its shared memory, where the weight stages follow the barriers. */
typedef struct rf_lean_layout {
  int weight_stages, activation_stages;
  int activations, partials;
  bool partials_reuse_stages;
  int bytes;
} rf_lean_layout;

rf_lean_layout rf_lean_layout_of(const rf_gemm_plan *plan);

/* The streaming kernel: X(tokens, weight rows) */
#define RF_STREAM_ROWS(X, tokens)                                                                  \
  X(tokens, 16) X(tokens, 24) X(tokens, 32) X(tokens, 40) X(tokens, 48) X(tokens, 56) X(tokens, 64)
#define RF_STREAM_VARIANTS(X) RF_STREAM_ROWS(X, 8) RF_STREAM_ROWS(X, 16)

enum {
  RF_STREAM_STEPS = 2, /* In a stage. */
  RF_STREAM_WARPS = 8, /* That multiply. */
  RF_STREAM_SLABS = 2, /* That each of them has in flight. */
};

RF_END_C
