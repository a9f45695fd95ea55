/* The compiled shapes of the Hopper prefill kernel, as both its planner and its code read them.
 * docs/attention-kernels.md explains the kernel. */
#pragma once

#include "attention/plan.h"
#include "attention/rows_map.h"

#ifdef __cplusplus
#define RF_PREFILL_TABLE constexpr
#define RF_PREFILL_FUNCTION RF_INLINE constexpr
#else
#define RF_PREFILL_TABLE static const
#define RF_PREFILL_FUNCTION RF_INLINE
#endif

RF_BEGIN_C

enum {
  RF_PREFILL_GROUP_ROWS = 64,       /* The queries of one consumer warpgroup. */
  RF_PREFILL_SLAB_BYTES = 128,      /* Tiles lie in shared memory as columns this wide. */
  RF_PREFILL_CONTROL_BYTES = 2048,  /* Barriers, and the queue of tasks. */
  RF_PREFILL_PART_SCALE_BYTES = 32, /* For each query of an E4M3 shape. */
  RF_PREFILL_MAX_CLUSTER = 2,
  RF_PREFILL_COUNTER_BYTES = 128, /* The start of the workspace. */
};

typedef struct rf_prefill_shape {
  int element_bytes; /* Of the products' operands: 2, or 1 for E4M3. */
  int qk_dim, v_dim; /* Smaller dims are padded with zeros. */
  int groups;        /* Consumer warpgroups. */
  int tile_k, stages;
  bool q_in_registers;
  bool staged_output; /* There is room to store the output through shared memory. */
} rf_prefill_shape;

RF_PREFILL_TABLE rf_prefill_shape rf_prefill_shapes[] = {
    {2, 64, 64, 3, 128, 4, false, true},   {2, 128, 128, 2, 128, 2, true, true},
    {2, 128, 128, 3, 80, 3, false, true},  {2, 192, 128, 2, 128, 2, false, false},
    {2, 256, 256, 2, 80, 2, false, false}, {1, 64, 64, 3, 128, 3, true, true},
    {1, 128, 128, 3, 96, 3, false, true},  {1, 256, 256, 2, 96, 2, false, false},
};

RF_PREFILL_FUNCTION int rf_prefill_slabs(int dim, int element_bytes) {
  return (dim * element_bytes + RF_PREFILL_SLAB_BYTES - 1) / RF_PREFILL_SLAB_BYTES;
}

RF_PREFILL_FUNCTION int rf_prefill_tile_bytes(int rows, int dim, int element_bytes) {
  return rows * rf_prefill_slabs(dim, element_bytes) * RF_PREFILL_SLAB_BYTES;
}

/* An E4M3 tile of values is held twice: as it is loaded, and transposed. */
RF_PREFILL_FUNCTION int rf_prefill_value_stage_bytes(rf_prefill_shape s) {
  return rf_prefill_tile_bytes(s.tile_k, s.v_dim, s.element_bytes) +
         (s.element_bytes == 1 ? s.v_dim * RF_PREFILL_SLAB_BYTES : 0);
}

RF_PREFILL_FUNCTION int rf_prefill_shared_bytes(rf_prefill_shape s) {
  const int rows = s.groups * RF_PREFILL_GROUP_ROWS;
  return s.stages * (rf_prefill_tile_bytes(s.tile_k, s.qk_dim, s.element_bytes) +
                     rf_prefill_value_stage_bytes(s)) +
         rf_prefill_tile_bytes(rows, s.qk_dim, s.element_bytes) +
         (s.staged_output ? rf_prefill_tile_bytes(rows, s.v_dim, 2) : 0) +
         (s.element_bytes == 1 ? rows * RF_PREFILL_PART_SCALE_BYTES : 0) + RF_PREFILL_CONTROL_BYTES;
}

/* The keys that one copy moves: each block of a cluster loads its share of a tile, and a copy stays
 * within a page. */
int rf_prefill_box_rows(const rf_attention_problem *problem, int tile_k, int cluster);

/* A plan's variant is a shape and a cluster size. */
RF_INLINE int rf_prefill_variant(int shape, int cluster) {
  return shape * RF_PREFILL_MAX_CLUSTER + cluster - 1;
}
RF_INLINE int rf_prefill_shape_of(int variant) { return variant / RF_PREFILL_MAX_CLUSTER; }

RF_END_C
