/* Writing a shapes file's rows again as CSV or JSON, each with its prediction.
 *
 * Known columns get their usual names and spellings, so that the result does not depend on how the
 * file was saved. Other columns are kept as text. */
#pragma once

#include <math.h>

#include "lab/input/csv.h"
#include "lab/predict/platform.h"
#include "lab/predict/shape.h"

typedef struct rf_predicted_row {
  const rf_platform *platform;
  rf_shape shape;
  double time_us;           /* NaN for none. */
  rf_prediction prediction; /* Its times are NaN if there is a refusal. */
  char refusal[200];
} rf_predicted_row;

/* The roofline's time and latency, unless the best known kernel is faster, as it is from L2. */
static inline double rf_limit_us(const rf_prediction *p) {
  return fmin(p->us, p->roofline_us + p->resource_us[RF_BY_LATENCY]);
}

static inline double rf_distance(const rf_predicted_row *row) {
  return row->time_us / rf_limit_us(&row->prediction);
}

/* Set the two files, either of which may be NULL, and zero the rest. JSON rows have commas between
 * them, and no brackets around them. */
typedef struct rf_row_writer {
  FILE *csv, *json;
  struct rf_written_column *columns;
  int count;
} rf_row_writer;

rafter_status rf_write_row(rf_row_writer *writer, const rf_csv_row *row,
                           const rf_predicted_row *predicted);
void rf_close_row_writer(rf_row_writer *writer);
