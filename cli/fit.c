/* rafter fit */
#include "lab/validate/fit.h"
#include "cli/timings.h"

static const cli_command command = {
    .name = "fit",
    .operand = "file",
    .about =
        "Fits the models' constants to measured times, and lists them all with their meanings.\n"
        "Half of the shapes are left out, for `rafter validate` to report on. Without a file,\n"
        "it takes the timings that come with Rafter.",
    .examples = "  rafter fit my-gpu.csv --output constants.csv\n"
                "  rafter validate my-gpu.csv --constants constants.csv\n",
    .sections = {{"Timings", cli_timings_options}, {"Output", cli_output_options}},
};

static rafter_status fit(const json_t *given, rf_sampler *sampler, const json_t *paths,
                         rf_report *report) {
  (void)given;
  rf_set_text(report->document, "title", "The models' constants");
  report->result_columns[0] = rf_constant_columns;
  return rf_fit(sampler, paths, report);
}

static rafter_status fill(const json_t *given, const cli_output *output, rf_report *report) {
  return cli_fill_from_timings(given, output, fit, report);
}

cli_exit cli_fit(int count, char **arguments) {
  return cli_run_report(&command, fill, count, arguments);
}
