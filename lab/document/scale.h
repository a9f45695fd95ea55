/* An axis: its range, its ticks, and where a value falls on it. */
#pragma once

#include "lab/document/document.h"

enum { RF_MOST_TICKS = 12 };

typedef struct rf_scale {
  const rf_axis *axis;
  double low, high;
  int tick_count;
  double ticks[RF_MOST_TICKS];
} rf_scale;

/* NaN if the row has no value that the axis can show. */
double rf_axis_value(const rf_axis *axis, const json_t *row);

/* A round range that holds `low` to `high`, and zero too if the axis is linear. */
rf_scale rf_make_scale(const rf_axis *axis, double low, double high);

/* From 0 to 1. */
double rf_place(const rf_scale *scale, double value);

rf_text rf_tick_text(const rf_axis *axis, double value);
