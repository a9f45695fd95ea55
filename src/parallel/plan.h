/* One rank's call, as layers of moe/ with an exchange between them, and its workspace. */
#pragma once

#include "moe/plan.h"
#include "parallel/handle.h"

typedef struct rf_rank_plan {
  rf_exchange exchange;
  /* These three run one after another, and share their workspace. */
  rf_moe_problem routing; /* It has no tokens if the caller gave the ids. */
  rf_moe_problem shared;  /* It has no tokens without a shared expert. */
  rf_moe_problem shard;   /* This rank's experts on a full inbox; see rf_shard_layer. */
  rf_combine sum;
  size_t workspace_bytes;
} rf_rank_plan;

/* For a layer that fits the handle. */
void rf_plan_rank(const rafter_parallel *parallel, const rf_moe_problem *layer, rf_rank_plan *plan);

/* This rank's experts on what has arrived of a chunk. */
rf_moe_problem rf_shard_layer(const rf_rank_plan *plan, int chunk, const rf_arrivals *arrivals);

/* Queues the whole call. */
rafter_status rf_run_rank(rafter_parallel *parallel, const rf_rank_plan *plan,
                          rafter_stream stream);
