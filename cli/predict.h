/* What the forms of `rafter predict` share. */
#pragma once

#include "cli/command.h"
#include "lab/explain/analysis.h"

extern const rf_field cli_target_options[];

typedef struct cli_targets {
  rf_platforms *platforms;
  rf_selection gpus;
  bool is_guess; /* No GPU was named, and this machine has none that is known. */
} cli_targets;

/* Reads --facts, --kernels and --gpu, whose default is this machine's GPU. Free the platforms
 * whatever the status. */
rafter_status cli_read_targets(const json_t *options, const cli_output *output,
                               cli_targets *targets);

void cli_note_guess(const cli_targets *targets, rf_report *report);

cli_exit cli_predict_shapes(int count, char **arguments);
