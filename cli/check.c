/* rafter check */
#include <stdlib.h>

#include "cli/command.h"
#include "lab/check/run.h"

static const rf_field check_options[] = {
    {"operator", "NAMES",
     "quantize, gemm, attention, moe, or either of the last two with -backward; the option's name "
     "may be left out",
     false},
    {"backend", "NAMES", "cpu, sm80, sm90, sm100 or sm120 ($RAFTER_BACKEND, or all that can run)",
     false},
    {"case", "PATTERNS", "only the cases whose names match, with * and ?", false},
    {"quick", NULL, "a few small cases in exact buffers, for compute-sanitizer", false},
    {"list", NULL, "name the cases, and run nothing", false},
    {"verbose", NULL, "name each case before it runs", false},
    {"seed", "NUMBER", "for the random data (1)", false},
    {0},
};

static const cli_command command = {
    .name = "check",
    .operand = "operator",
    .about = "Compares every kernel that this machine can run with the double-precision reference, "
             "element\n"
             "by element, with poisoned outputs and guard bands. Commas separate several values.",
    .examples = "  rafter check\n"
                "  rafter check gemm --backend sm90 --case '*ragged*'\n"
                "  compute-sanitizer rafter check --quick --backend sm80,sm90\n",
    .sections = {{"Cases", check_options}, {"Output", cli_output_options}},
};

static rafter_status read_operator(const char *name, uint32_t *mask) {
  for (int i = 0; i < rf_kernel_count; i++)
    if (rf_same_name(name, rf_operator_name(rf_kernels[i].op))) {
      *mask |= 1U << rf_kernels[i].op;
      return RAFTER_OK;
    }
  return RF_INVALID("--operator is \"%.80s\"; it must be quantize, gemm, attention or moe, or "
                    "either of the last two with -backward",
                    name);
}

static rafter_status read_backend(const char *name, uint32_t *mask) {
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(cli_read_backend(name, &backend));
  if (backend != RAFTER_BACKEND_AUTO) *mask |= 1U << backend;
  return RAFTER_OK;
}

static rafter_status read_mask(const char *list, rafter_status (*read)(const char *, uint32_t *),
                               uint32_t *mask) {
  if (!list) return RAFTER_OK;
  json_t *names = rf_split(list, ',');
  rafter_status status = RAFTER_OK;
  for (size_t i = 0; status == RAFTER_OK && i < json_array_size(names); i++)
    status = read(json_string_value(json_array_get(names, i)), mask);
  json_decref(names);
  return status;
}

static rafter_status read_options(const json_t *options, rf_check_options *check) {
  int64_t seed = 1;
  RF_TRY(read_mask(rf_get_text(options, "operator"), read_operator, &check->operators));
  RF_TRY(read_mask(rf_get_text(options, "backend"), read_backend, &check->backends));
  RF_TRY(rf_read_flag(options, "quick", &check->quick));
  RF_TRY(rf_read_flag(options, "list", &check->list));
  RF_TRY(rf_read_flag(options, "verbose", &check->verbose));
  RF_TRY(rf_read_integer(options, "seed", 0, UINT32_MAX, &seed));
  check->cases = rf_get_text(options, "case");
  check->seed = (uint64_t)seed;
  if (check->backends) return RAFTER_OK;
  rafter_backend forced = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_forced_backend(&forced));
  return read_backend(rafter_backend_name(forced), &check->backends);
}

static rafter_status run(int count, char **arguments, json_t *options, rf_report *report,
                         cli_exit *result) {
  rf_check_options check = {.progress = stderr};
  cli_output output;
  int failed = 0;
  RF_TRY(cli_parse(&command, count, arguments, options));
  RF_TRY(read_options(options, &check));
  RF_TRY(cli_read_output(options, RF_TABLE, &output));
  rf_set_integer(report->document, "seed", (int64_t)check.seed);
  RF_TRY(rf_run_checks(&check, report, &failed));
  *result = cli_finish(&output, report, failed ? CLI_FAILED : CLI_SUCCESS);
  return RAFTER_OK;
}

cli_exit cli_check(int count, char **arguments) {
  if (cli_wants_help(count, arguments)) return cli_print_help(&command);
  json_t *options = json_object();
  rf_report report = rf_report_start(command.name);
  cli_exit result = CLI_SUCCESS;
  const rafter_status status = run(count, arguments, options, &report, &result);
  json_decref(report.document);
  json_decref(options);
  return status == RAFTER_OK ? result : cli_fail(status);
}
