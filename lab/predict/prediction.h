/* A predicted time, and what it is made of. */
#pragma once

#include "lab/predict/target.h"

typedef enum rf_resource {
  RF_BY_LATENCY, /* Launches, and the filling and draining of pipelines. */
  RF_BY_TENSOR,
  RF_BY_MEMORY,
  RF_BY_L2,
  RF_BY_SHARED,
  RF_BY_TMEM,
  RF_BY_SOFTMAX, /* The exponential units. */
  RF_RESOURCES,
} rf_resource;

/* "latency", "tensor", "memory", "l2", "shared", "tmem" and "softmax". */
extern const rf_choice rf_resources[];

typedef struct rf_prediction {
  double us;
  double flops, bytes; /* Useful arithmetic, and the least traffic in device memory. */
  double roofline_us;  /* Those two at the GPU's peak rates, which no kernel beats from memory. */
  /* What each resource alone would take for the chosen kernel, padding and idle SMs included.
   * Zero for one that the GPU lacks or the operator does not use. */
  double resource_us[RF_RESOURCES];
  rf_resource limit; /* The largest of those. */
} rf_prediction;

/* Sets `roofline_us` and `limit` from the other members. */
void rf_finish_prediction(const rf_target *target, rf_precision product, rf_prediction *prediction);

/* The share of the rated clock that the SMs hold in a kernel with `busy_us` of tensor work at the
 * peak rate. It starts at `burst`, and sinks to `sustained` of that as the power limit takes hold.
 */
double rf_clock_share(double burst, double sustained, double busy_us);

/* The share of a call's bytes that come from device memory, if calls take turns on `sets` copies of
 * their operands: none while those take a quarter of L2, and all from three quarters on. */
double rf_missed_share(const rf_target *target, double bytes, int sets);

/* As rf_overlapped, for two limits that disturb each other only when they are all but equal: the
 * ends of a deep queue, or a kernel's time at full clock and at the power limit. */
double rf_closely_overlapped(double a, double b);
