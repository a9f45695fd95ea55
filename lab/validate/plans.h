/* What sweeps over a GEMM's plans show: how good the planner's pick is, what SwapAB gains, and how
 * the time moves with the tile. */
#pragma once

#include "lab/predict/gemm_rafter.h"
#include "lab/report/report.h"
#include "lab/validate/sample.h"

extern const rf_column rf_pick_columns[], rf_swap_columns[], rf_tile_columns[];

/* The rows of one case follow each other. This holds those of the latest. */
typedef struct rf_plan_sweep {
  json_t *tables; /* Its "picks", "swaps" and "tiles" get rows. */
  rf_sample sample;
  char group[32];
  int count;
  struct rf_timed_plan {
    char name[64];
    double us;
    bool picked;
  } plans[RF_GEMM_MAX_PLANS];
} rf_plan_sweep;

/* Passes over the plans of other operators. */
rafter_status rf_add_timed_plan(rf_plan_sweep *sweep, const rf_sample *sample,
                                const json_t *record);

/* Call it after the last row. */
rafter_status rf_finish_plan_sweep(rf_plan_sweep *sweep);

/* A row of `rows` with the sample's gpu, op, shape and precision. */
json_t *rf_add_shape_row(const rf_sample *sample, json_t *rows);
