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

/* Either may be NULL. JSON rows have commas between them, and no brackets around them. */
typedef struct rf_row_files {
  FILE *csv, *json;
} rf_row_files;

/* It starts as zeros. */
typedef struct rf_row_writer {
  struct rf_written_column *columns;
  int given, count; /* The first `given` columns do not wait for the prediction. */
} rf_row_writer;

/* A row is written in two halves, since the file has moved on by the time that it is predicted.
 * The first row's first half includes the header. */
rafter_status rf_write_given(rf_row_writer *writer, const rf_csv_row *row,
                             const rf_predicted_row *predicted, rf_row_files files);
void rf_write_predicted(const rf_row_writer *writer, const rf_predicted_row *predicted,
                        rf_row_files files);
void rf_close_row_writer(rf_row_writer *writer);
