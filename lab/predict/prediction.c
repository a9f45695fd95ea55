#include "lab/predict/prediction.h"

#include <math.h>

/* The tensor work in a call at which the clock is halfway down. It is assumed, not fitted. */
#define THROTTLING_US 300.0

const rf_choice rf_resources[] = {
    {"latency", RF_BY_LATENCY}, {"tensor", RF_BY_TENSOR},
    {"memory", RF_BY_MEMORY},   {"l2", RF_BY_L2},
    {"shared", RF_BY_SHARED},   {"tmem", RF_BY_TMEM},
    {"softmax", RF_BY_SOFTMAX}, {0},
};

void rf_finish_prediction(const rf_target *target, rf_precision product,
                          rf_prediction *prediction) {
  prediction->roofline_us = fmax(prediction->flops / rf_peak_flops_per_us(target, product),
                                 prediction->bytes / target->gpu.memory_bytes_per_second * 1e6);
  prediction->limit = RF_BY_LATENCY;
  for (rf_resource resource = 0; resource < RF_RESOURCES; resource++)
    if (prediction->resource_us[resource] > prediction->resource_us[prediction->limit])
      prediction->limit = resource;
}

double rf_clock_share(double burst, double sustained, double busy_us) {
  return burst * (sustained + (1 - sustained) / (1 + busy_us / THROTTLING_US));
}

double rf_closely_overlapped(double a, double b) { return sqrt(rf_overlapped(a * a, b * b)); }

double rf_missed_share(const rf_target *target, double bytes, int sets) {
  /* L2 has two halves, and each keeps its own copy of what its SMs read. Addresses spread
   * unevenly over its sets, so some overflow early and some late. */
  const double held = (double)target->gpu.l2_bytes / 2 / sets;
  return fmin(fmax(bytes / held - 0.5, 0), 1);
}
