/* Fitting the constants to measured times. */
#pragma once

#include "lab/report/report.h"
#include "lab/validate/sample.h"

/* Those of the file that rf_read_constants reads. */
extern const rf_column rf_constant_columns[];

/* Fits each architecture, operator and family that the files have timings of, on the half of the
 * rows that are not kept unseen. Without files, takes the timings that come with Rafter. The
 * report's results are all constants: the new ones, and the sampler's for everything else. */
rafter_status rf_fit(rf_sampler *sampler, const json_t *paths, rf_report *report);
