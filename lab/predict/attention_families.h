/* What the attention model asks of each family of kernels, and what they share. */
#pragma once

#include "lab/predict/attention.h"

/* A shape's sizes as arithmetic needs them. */
typedef struct rf_attention_work {
  const rf_attention_shape *shape;
  rf_precision product;
  double qk_dim, v_dim;
  double group;                     /* Query heads of a KV head. */
  double mean_keys;                 /* That a query sees. */
  double most_keys;                 /* That any one does. */
  double key_bytes;                 /* Of one head's key and value. */
  double row_bytes;                 /* Of one head's query and result. */
  double cache_bytes, flops, bytes; /* Of the whole call. */
} rf_attention_work;

/* A family's kernel for a shape. */
typedef struct rf_attention_choice {
  double us;
  double latency_us, memory_us; /* Its fixed costs, and its traffic in device memory. */
  double clocks_per_us;
  int tile_q, tile_k;
  double steps;  /* Tiles of scores on the busiest SM. */
  char plan[96]; /* Empty unless `named`. */
} rf_attention_choice;

void rf_choose_vendor_attention(const rf_target *target, const rf_attention_work *work, bool named,
                                rf_attention_choice *choice);
rafter_status rf_choose_rafter_attention(const rf_target *target, const rf_attention_work *work,
                                         bool named, rf_attention_choice *choice);

/* What an SM takes in from L2 through TMA, as `rafter probe mem_bw` finds it on a busy H100. */
#define RF_ATTENTION_FEED_BYTES_PER_CLOCK 64.0

/* Fills the explanation's stages, schedules and variants. */
void rf_design_attention(const rf_target *target, const rf_attention_work *work,
                         rf_attention_explanation *explanation);
