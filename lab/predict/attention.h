/* The time of attention's forward pass, and why. */
#pragma once

#include "lab/predict/prediction.h"

/* Sizes are from 1 to 2^30 - 1, and `kv_heads` divides `heads`. */
typedef struct rf_attention_shape {
  int64_t batch, heads, kv_heads;
  int64_t head_dim, v_dim; /* A v_dim of zero is head_dim. */
  int64_t q_len, kv_len;
  int64_t window; /* The most keys that a query sees, as a config's sliding_window; zero for all. */
  bool causal;
  bool latent; /* The values are the first v_dim of the keys, so the cache holds only those. */
  rf_precision queries, cache; /* 16 bits or FP8. FP8 queries need an FP8 cache. */
} rf_attention_shape;

typedef enum rf_attention_stage_id {
  RF_STAGE_QK,
  RF_STAGE_SOFTMAX,
  RF_STAGE_PV,
  RF_ATTENTION_STAGES
} rf_attention_stage_id;

/* FLOPs and bytes are of the whole call, and cycles of one SM for one tile of scores. */
typedef struct rf_attention_stage {
  const char *name;
  double flops, memory_bytes, l2_bytes, shared_bytes, tmem_bytes;
  double cycles;
} rf_attention_stage;

/* One way to build the main loop. */
typedef struct rf_attention_design {
  char name[96];
  int tile_q, tile_k;
  int warpgroups; /* That take turns at the tensor cores. */
  int stages;     /* Of keys and values in shared memory. */
  double cycles;  /* Of an SM for 128 x 128 scores, so that tiles of any size compare. */
  rf_resource limit;
} rf_attention_design;

enum { RF_MOST_ATTENTION_DESIGNS = 16 };

typedef struct rf_attention_explanation {
  rf_prediction prediction;
  char plan[96]; /* The kernel, such as "prefill-q128k128" or the planner's name. */
  rf_attention_stage stages[RF_ATTENTION_STAGES]; /* For the tile of schedules[0]. */
  /* The schedules of warps and stages that fit the SM, the best first. */
  int schedule_count;
  rf_attention_design schedules[RF_MOST_ATTENTION_DESIGNS];
  /* The best schedule after one change of precision, accumulator or staging, which `name` gives. */
  int variant_count;
  rf_attention_design variants[RF_MOST_ATTENTION_DESIGNS];
} rf_attention_explanation;

/* Fails if the family has no kernel for the shape on this GPU, and says why. */
rafter_status rf_predict_attention(const rf_target *target, const rf_attention_shape *shape,
                                   rf_prediction *prediction);

rafter_status rf_explain_attention(const rf_target *target, const rf_attention_shape *shape,
                                   rf_attention_explanation *explanation);
