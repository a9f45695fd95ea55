/* The errors of predictions, summed up for each GPU, operator and limit. */
#pragma once

#include "lab/report/report.h"
#include "lab/validate/sample.h"

extern const rf_column rf_error_columns[];

typedef struct rf_tallies {
  size_t count;
  struct rf_tally *items; /* The caller frees them. */
} rf_tallies;

rafter_status rf_tally_sample(rf_tallies *tallies, const rf_sample *sample,
                              const rf_prediction *prediction);

/* Appends a row for each GPU and operator, and with `by_limit` one for each of its regimes too. */
void rf_add_error_rows(const rf_tallies *tallies, const rf_sampler *sampler, const char *source,
                       bool by_limit, json_t *rows);
