/* What `rafter validate` and `rafter fit` share: files of timings, and how they are read. */
#pragma once

#include "cli/command.h"
#include "lab/validate/sample.h"

extern const rf_field cli_timings_options[];

/* `paths` is an array of strings, which may be empty. */
typedef rafter_status cli_timings_filler(const json_t *options, rf_sampler *sampler,
                                         const json_t *paths, rf_report *report);

rafter_status cli_fill_from_timings(const json_t *options, const cli_output *output,
                                    cli_timings_filler *fill, rf_report *report);
