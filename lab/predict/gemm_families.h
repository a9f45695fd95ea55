/* What the GEMM model asks of each family of kernels, and what they share. */
#pragma once

#include "lab/predict/gemm.h"

typedef enum rf_operand_order { RF_USUAL_ORDER, RF_SWAPPED, RF_UNSWAPPED } rf_operand_order;

/* A family's best kernel for a product. */
typedef struct rf_gemm_choice {
  rf_gemm_tile tile;
  rf_precision product;
  double us;
  double latency_us, memory_us; /* Its fixed costs, and its traffic in device memory. */
  double clocks_per_us, memory_bytes_per_us;
  double launch_us;            /* The part of the fixed costs that every kernel has. */
  double feed_bytes_per_clock; /* What an SM takes in from L2. */
  char plan[64];               /* Empty unless `named`, since that takes long. */
} rf_gemm_choice;

typedef struct rf_gemm_request {
  const rf_target *target;
  rf_gemm_shape shape; /* Its batch is at least 1. */
  rf_operand_order order;
  bool grouped; /* A layer's experts, whose inputs are already quantised. */
  bool named;
} rf_gemm_request;

rafter_status rf_choose_gemm(const rf_gemm_request *request, rf_gemm_choice *choice);
void rf_choose_vendor_gemm(const rf_gemm_request *request, rf_gemm_choice *choice);
rafter_status rf_choose_rafter_gemm(const rf_gemm_request *request, rf_gemm_choice *choice);

static inline double rf_gemm_flops(const rf_gemm_shape *s) {
  return 2.0 * (double)s->batch * (double)s->m * (double)s->n * (double)s->k;
}

/* Each operand read once, and the result written. */
static inline double rf_gemm_bytes(const rf_gemm_shape *s) {
  const double m = (double)s->m, n = (double)s->n;
  const double line = m * rf_precision_bytes(s->activations) + n * rf_precision_bytes(s->weights);
  return (double)s->batch * (line * (double)s->k + 2 * m * n);
}

/* What a tile costs the busiest SM. */
typedef struct rf_tile_cost {
  double blocks, waves; /* The first counts each SM of a pair. */
  rf_mma mma;           /* For all of its instructions. */
  double loaded_bytes;  /* From L2. */
  double outputs;
} rf_tile_cost;

rf_tile_cost rf_cost_of_tile(const rf_target *target, const rf_gemm_shape *shape,
                             rf_precision product, const rf_gemm_tile *tile);

/* Adds the choice's time, work and resources to a prediction's. */
void rf_add_gemm(const rf_target *target, const rf_gemm_shape *shape, const rf_gemm_choice *choice,
                 rf_prediction *prediction);
