/* The Hopper GEMM shell's threads and shared memory, as both planners and kernels see them. */
#pragma once

#include "gemm/plan.h"

RF_BEGIN_C

enum {
  RF_SHELL_CONSUMER_ROWS = 64, /* Weight rows of one consumer warpgroup. */
  RF_SHELL_MOST_CONSUMERS = 2,
  /* A kernel has registers for one of these many tokens. The narrow one takes half an SM. */
  RF_SHELL_NARROW_TOKENS = 64,
  RF_SHELL_WIDE_TOKENS = 256,
  RF_SHELL_WIDE_ROWS = 256,     /* With the tokens on the M side, and half as many of them. */
  RF_SHELL_TOKEN_UNIT = 16,     /* The fewest that are multiplied or stored together. */
  RF_SHELL_HEADER_BYTES = 3072, /* Barriers and the queue of tiles; the stages follow. */
  RF_SHELL_LIGHT_ROWS = 192,    /* A group of up to these many waits for memory, on an H100. */
  RF_SHELL_MOST_STAGES = 12,
  RF_SHELL_BOX_TOKENS = 32,                /* Of outputs, that one TMA store takes. */
  RF_SHELL_ROUND_TOKENS = 128,             /* A box for each warp of a consumer. */
  RF_SHELL_PARTIAL_BYTES = 64 * 16 * 4,    /* A consumer's sums for a unit of tokens. */
  RF_DENSE_NARROW_FP8_TOKENS = 32,         /* FP8 needs registers for a step's sums too. */
  RF_DENSE_SWAPPED_FP8_TOKENS = 128,       /* Higher FP8 tiles have the tokens on wgmma's M side. */
  RF_DENSE_FP8_ROWS = 128,                 /* The most of an FP8 tile. */
  RF_DENSE_WEIGHT_SCALE_BYTES = 64,        /* In a stage: a block scale for each 8 rows. */
  RF_DENSE_STEP_BYTES = 128,               /* Of each row: the widest that TMA swizzles. */
  RF_DENSE_SLAB = RF_DENSE_STEP_BYTES / 2, /* Rows of a box whose K is strided. */
};

typedef struct rf_shell_layout {
  int stage_bytes;
  int staging;        /* Where outputs wait for their stores. */
  int staging_tokens; /* A whole tile's, or one round's. */
  int bytes;
} rf_shell_layout;

/* How a plan shares out a product. */
typedef struct rf_shell_tile {
  int tokens, rows; /* Of one block. */
  int splits;
  bool paired;
  bool unswapped; /* The tokens are wgmma's M side. */
} rf_shell_tile;

RF_INLINE int rf_shell_threads(int consumers) { return 128 * (1 + consumers); }

/* Each takes 64 of whatever is on the M side, in turn. */
RF_INLINE int rf_shell_consumers(const rf_gemm_plan *plan) {
  return (int)rf_min((plan->swap_ab ? plan->tile_n : plan->tile_m) / RF_SHELL_CONSUMER_ROWS,
                     RF_SHELL_MOST_CONSUMERS);
}

/* Two blocks that have one operand in common, and each load half of it for both. */
RF_INLINE bool rf_shell_is_paired(const rf_gemm_plan *plan) {
  return plan->cluster > plan->k_splits;
}

/* A pair shares the larger operand, and low tiles their weights, which then leave memory once.
 * Gathered tokens cannot be shared, since only TMA can write to two blocks. */
RF_INLINE bool rf_shell_shares_weights(const rf_gemm_problem *problem, const rf_gemm_plan *plan) {
  return rf_shell_is_paired(plan) && (problem->groups.sources || plan->tile_n > plan->tile_m ||
                                      plan->tile_m == RF_SHELL_NARROW_TOKENS);
}

RF_INLINE bool rf_shell_shares_tokens(const rf_gemm_problem *problem, const rf_gemm_plan *plan) {
  return rf_shell_is_paired(plan) && !rf_shell_shares_weights(problem, plan);
}

/* Starts a plan with what does not depend on the operands, unless the tiles are too many. */
bool rf_shell_plan_grid(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_shell_tile tile,
                        rf_gemm_plan *plan);

/* Stages a whole tile's outputs if that fits in the plan's shared memory. */
rf_shell_layout rf_shell_layout_of(const rf_gemm_problem *problem, const rf_gemm_plan *plan,
                                   int stage_bytes);

/* A dense plan's `variant`. */
enum { RF_DENSE_NARROW, RF_DENSE_WIDE };

int64_t rf_dense_steps(const rf_gemm_problem *problem);

/* Weights, tokens and, if there are any, their block scales. */
int rf_dense_stage_bytes(const rf_gemm_problem *problem, const rf_gemm_plan *plan);

RF_END_C
