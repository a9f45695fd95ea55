/* What the forms of `rafter predict`, and `rafter report`, share. */
#pragma once

#include "cli/command.h"
#include "lab/explain/analysis.h"

/* clang-format off */
#define CLI_MODEL_OPTIONS \
    {"kernels", "NAME", "vendor, for the best library kernels (default), or rafter", false}, \
    {"facts", "FILE", "a CSV file that adds GPUs or overrides figures", false}, \
    {"constants", "FILE", "the output of `rafter fit`, in place of the built-in constants", false}
/* clang-format on */

/* Reads those three. Free the platforms whatever the status. */
rafter_status cli_load_platforms(const json_t *options, rf_platforms **platforms);

/* Refuses an output that is one of the files of the model at `path`, which may be NULL. */
rafter_status cli_protect_model(const cli_output *output, const char *path);

/* Those, and --gpu. */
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
