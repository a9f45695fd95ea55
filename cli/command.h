/* What the commands share: their description, their options, and how they end. */
#pragma once

#include "lab/input/fields.h"
#include "lab/input/presets.h"
#include "lab/report/report.h"

typedef enum cli_exit { CLI_SUCCESS = 0, CLI_FAILED = 1, CLI_BAD_INPUT = 2 } cli_exit;

typedef struct cli_section {
  const char *heading;
  const rf_field *options;
} cli_section;

typedef struct cli_command {
  const char *name;
  const char *operand; /* The option that a bare word stands for, if any. */
  const char *about, *examples;
  cli_section sections[4];
  const rf_preset *presets;
} cli_command;

/* Each gets the arguments after its name. */
cli_exit cli_check(int count, char **arguments);
cli_exit cli_bench(int count, char **arguments);
cli_exit cli_facts(int count, char **arguments);
cli_exit cli_roofline(int count, char **arguments);
cli_exit cli_probe(int count, char **arguments);
cli_exit cli_predict(int count, char **arguments);
cli_exit cli_report(int count, char **arguments);
cli_exit cli_record(int count, char **arguments);
cli_exit cli_fit(int count, char **arguments);
cli_exit cli_validate(int count, char **arguments);

bool cli_wants_help(int count, char **arguments);
cli_exit cli_print_help(const cli_command *command);

/* Reads the arguments into a record, with "1" for a flag that has no value. */
rafter_status cli_parse(const cli_command *command, int count, char **arguments, json_t *options);

/* Reads --backend's value. */
rafter_status cli_read_backend(const char *name, rafter_backend *backend);

/* Where results go: --format, --output and --json, which every command has. */
typedef struct cli_output {
  rf_style style;
  const char *path, *json_path;
} cli_output;

extern const rf_field cli_output_options[];

/* Also makes sure that the files can be written. Without --format, the extension of --output
 * decides, and then `usual`. */
rafter_status cli_read_output(const json_t *options, rf_style usual, cli_output *output);

/* Refuses an output that is the file `input`, which may be NULL. */
rafter_status cli_protect_input(const cli_output *output, const char *input);

/* To standard error. */
void cli_print_notes(const rf_report *report);

/* Writes the report, and returns `result` unless that fails. */
cli_exit cli_finish(const cli_output *output, const rf_report *report, cli_exit result);

/* The whole of a command that only fills a report from its options. */
typedef rafter_status cli_filler(const json_t *options, const cli_output *output,
                                 rf_report *report);
cli_exit cli_run_report(const cli_command *command, cli_filler *fill, int count, char **arguments);

/* Whether a status blames the user's input or the run. */
cli_exit cli_exit_for(rafter_status status);

/* Prints the latest error, and returns the status's exit code. */
cli_exit cli_fail(rafter_status status);
