/* The models against what `rafter probe` and Nsight Compute recorded. */
#pragma once

#include "lab/report/report.h"
#include "lab/validate/sample.h"

extern const rf_column rf_probe_check_columns[], rf_limit_columns[];

rafter_status rf_check_against_probes(rf_sampler *sampler, json_t *rows);
rafter_status rf_check_limits(rf_sampler *sampler, json_t *rows);
