/* Predictions for each row of a shapes file, in memory that does not grow with the rows. */
#pragma once

#include "lab/explain/analysis.h"

typedef struct rf_shapes_job {
  const char *path;
  rf_platforms *platforms;
  const rf_selection *gpus; /* For rows that name none, */
  bool overrides_gpu;       /* or for all rows. */
  const char *dtype;        /* For rows that have none; may be NULL. */
  int64_t top;              /* The rows that the report keeps. */
  FILE *csv, *json;         /* Each gets every row as it is read, unless it is NULL. */
  int64_t rows_without_gpu; /* Counted as they are read. */
} rf_shapes_job;

/* The report's results are the timed rows that lie furthest from their limit, the furthest first,
 * or without times the file's first rows. */
rafter_status rf_predict_file(rf_shapes_job *job, rf_report *report);
