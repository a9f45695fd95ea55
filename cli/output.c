/* Where a command's results and errors go. */
#include <string.h>
#include <sys/stat.h>

#include "cli/command.h"
#include "lab/report/save.h"

const rf_field cli_output_options[] = {
    {"format", "NAME", "table, csv, json or markdown", false},
    {"output", "FILE", "write the results there, and not to standard output", false},
    {"json", "FILE", "also write them there as JSON", false},
    {0},
};

static const rf_choice styles[] = {{"table", RF_TABLE}, {"csv", RF_CSV},
                                   {"json", RF_JSON},   {"markdown", RF_MARKDOWN},
                                   {"md", RF_MARKDOWN}, {0}};

static bool is_same_file(const char *a, const char *b) {
  if (!a || !b) return false;
  struct stat first;
  struct stat second;
  if (stat(a, &first) != 0 || stat(b, &second) != 0)
    return strcmp(a, b) == 0 && strcmp(a, "-") != 0;
  return S_ISREG(first.st_mode) && first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

rafter_status cli_read_output(const json_t *options, rf_style usual, cli_output *output) {
  *output = (cli_output){.path = rf_get_text(options, "output"),
                         .json_path = rf_get_text(options, "json")};
  int style = usual;
  const char *extension = output->path ? strrchr(output->path, '.') : NULL;
  for (const rf_choice *choice = styles; extension && choice->name; choice++)
    if (rf_same_name(choice->name, extension)) style = choice->value;
  RF_TRY(rf_read_choice(options, "format", styles, &style));
  output->style = style;
  if (is_same_file(output->path, output->json_path))
    return RF_INVALID("--output and --json are both %s; give each a file of its own", output->path);
  RF_TRY(rf_check_destination(output->path));
  return rf_check_destination(output->json_path);
}

rafter_status cli_protect_input(const cli_output *output, const char *input) {
  if (!is_same_file(output->path, input) && !is_same_file(output->json_path, input))
    return RAFTER_OK;
  return RF_INVALID("%s is an input, and would be overwritten; name another file for the results",
                    input);
}

static void print_line(const char *prefix, const char *text) {
  fputs(prefix, stderr);
  rf_print_text(text, stderr);
  fputc('\n', stderr);
}

static bool save(const rf_report *report, rf_style style, const char *path) {
  if (rf_save_report(report, style, path) == RAFTER_OK) return true;
  print_line("rafter: ", rafter_last_error());
  return false;
}

void cli_print_notes(const rf_report *report) {
  for (size_t i = 0; i < json_array_size(report->notes); i++)
    print_line("", json_string_value(json_array_get(report->notes, i)));
}

cli_exit cli_finish(const cli_output *output, const rf_report *report, cli_exit result) {
  const bool notes_are_shown =
      !output->path && (output->style == RF_TABLE || output->style == RF_MARKDOWN);
  if (!notes_are_shown) cli_print_notes(report);
  bool saved = save(report, output->style, output->path);
  if (output->json_path) saved &= save(report, RF_JSON, output->json_path);
  return saved ? result : CLI_FAILED;
}

cli_exit cli_run_report(const cli_command *command, cli_filler *fill, int count, char **arguments) {
  if (cli_wants_help(count, arguments)) return cli_print_help(command);
  json_t *options = json_object();
  rf_report report = rf_report_start(command->name);
  cli_output output;
  rafter_status status = cli_parse(command, count, arguments, options);
  if (status == RAFTER_OK) status = cli_read_output(options, RF_TABLE, &output);
  if (status == RAFTER_OK) status = fill(options, &output, &report);
  const cli_exit result =
      status == RAFTER_OK ? cli_finish(&output, &report, CLI_SUCCESS) : cli_fail(status);
  json_decref(report.document);
  json_decref(options);
  return result;
}

cli_exit cli_exit_for(rafter_status status) {
  switch (status) {
  case RAFTER_OK: return CLI_SUCCESS;
  case RAFTER_INVALID_ARGUMENT:
  case RAFTER_UNSUPPORTED_ARGUMENT:
  case RAFTER_FILE_ERROR: return CLI_BAD_INPUT;
  default: return CLI_FAILED;
  }
}

cli_exit cli_fail(rafter_status status) {
  print_line("rafter: ", rafter_last_error());
  return cli_exit_for(status);
}
