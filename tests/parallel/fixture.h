/* A seeded layer, shared out to ranks that are threads with symmetric buffers on one device. */
#pragma once

#include "lab/workloads/moe.h"
#include "support/backends.h"

enum { MOST_RANKS = 5 };

/* It points into itself. */
typedef struct rank_call {
  rafter_parallel_config config;
  rafter_parallel *handle;
  rafter_stream stream;
  rafter_moe_args args;
  rafter_expert_weights shard;
  rafter_quantization quantizations[2];
  bool absent; /* It misses the call. */
  rafter_status status;
  char message[256];
} rank_call;

typedef struct world {
  int size;
  rf_moe_layer whole; /* Its tokens are those of all ranks, in their order. */
  void *buffers[MOST_RANKS];
  rank_call ranks[MOST_RANKS];
} world;

typedef struct world_spec {
  int ranks, tokens[MOST_RANKS];
  int chunks, reserved_sms;
  rf_moe_spec layer; /* Without its tokens. */
} world_spec;

/* It lives until the rig is reset. A test may change the ranks before it opens them. */
world *make_world(world_spec spec);

/* Gives every rank its buffer, handle and workspace. */
void open_world(world *w);
void close_world(const world *w);

/* The call, with the function that fits the arguments. */
rafter_status call_rank(const rank_call *rank);

/* All ranks call at once, on outputs that hold nonsense. Each is left with the call's final status.
 */
void run_world(world *w);

/* Runs it, and compares all ranks' outputs with the reference for the whole layer. */
void assert_world_is_right(world *w);

/* Ranks in one process wait for each other on the GPU, so none may wait for the driver. */
void let_ranks_share_the_process(void);
