/* rafter record */
#include "cli/command.h"
#include "lab/bench/run.h"
#include "lab/data/memory.h"
#include "lab/report/environment.h"
#include "lab/validate/survey.h"

/* A case gets as long as in `rafter bench`, since the clock depends on how long the load lasts. */
#define CASE_BUDGET_MS 30.0
#define PLAN_BUDGET_MS 2.0

static const rf_field options[] = {
    {"group", "PATTERNS",
     "gemm, attention, moe, each with -trend, gemm-plans, gemm-swap or gemm-tiles (all)", false},
    {"seed", "NUMBER", "for the shapes and the data (1)", false},
    {0},
};

static const cli_command command = {
    .name = "record",
    .operand = "group",
    .about = "Times Rafter's kernels on seeded shapes, for `rafter fit` and `rafter validate`.\n"
             "It needs a GPU.",
    .examples = "  rafter record --output my-gpu.csv\n"
                "  rafter record gemm,gemm-plans --seed 2 --output other-shapes.csv\n",
    .sections = {{"Cases", options}, {"Output", cli_output_options}},
};

static const rf_column columns[] = {
    {.key = "gpu"},
    {.key = "op"},
    {"group", "group", RF_PLAIN},
    {"shape", "shape", RF_PLAIN},
    {"mode", "mode", RF_PLAIN},
    {.key = "dtype"},
    {.key = "m"},
    {.key = "n"},
    {.key = "k"},
    {.key = "batch"},
    {.key = "heads"},
    {.key = "kv_heads"},
    {.key = "head_dim"},
    {.key = "q_len"},
    {.key = "kv_len"},
    {.key = "causal"},
    {.key = "kv_dtype"},
    {.key = "tokens"},
    {.key = "experts"},
    {.key = "top_k"},
    {.key = "hidden"},
    {.key = "intermediate"},
    {.key = "expert_format"},
    {"kernel", "plan", RF_PLAIN},
    {"picked", "pick", RF_PLAIN},
    {"time_us", "time µs", RF_FIGURES},
    {"clock_mhz", "MHz", RF_PLAIN},
    {0},
};

static rafter_status run_survey(rf_bench *bench, const rf_survey *survey, rf_report *report) {
  json_t *records = json_array(), *descriptions = json_array();
  double flops = 0;
  int wrong = 0;
  bench->sweep = survey->every_plan;
  bench->budget_ms = survey->every_plan ? PLAN_BUDGET_MS : CASE_BUDGET_MS;
  rf_add_survey(survey, bench->rig.seed, records);
  rafter_status status = rf_describe_cases(survey->benchmark, records, descriptions, &flops);
  if (status == RAFTER_OK)
    status = rf_run_cases(bench, survey->benchmark, records, descriptions, stderr, report, &wrong);
  json_decref(descriptions);
  json_decref(records);
  if (wrong) return RF_FAIL(RAFTER_CUDA_ERROR, "%d results of %s were wrong", wrong, survey->name);
  /* A GPU may have no kernel for some cases, such as FP8 on an A100. The notes name them. */
  return status == RAFTER_UNSUPPORTED_ARGUMENT ? RAFTER_OK : status;
}

static rafter_status run_surveys(rf_bench *bench, const char *patterns, rf_report *report) {
  if (!rf_is_gpu(bench->rig.device))
    return RF_FAIL(RAFTER_UNSUPPORTED_HARDWARE,
                   "record times kernels on a GPU, and none is in use; `rafter validate` without "
                   "a file shows the timings that come with Rafter");
  bench->nvml = rf_nvml_open(bench->rig.device.index);
  for (const rf_survey *survey = rf_surveys; survey->name; survey++)
    if (rf_name_matches(patterns, survey->name)) RF_TRY(run_survey(bench, survey, report));
  json_array_clear(report->summary);
  rf_add_environment(report, bench->rig.context, bench->nvml);
  rf_add_note(report, "Rafter %s, commit %s; %s, driver %s.", rafter_version(), rf_commit,
              bench->rig.context->gpu.name, rf_nvml_driver(bench->nvml));
  return RAFTER_OK;
}

static rafter_status check_groups(const json_t *given, const char *patterns) {
  rf_name_list names = {""};
  for (const rf_survey *survey = rf_surveys; survey->name; survey++) {
    if (rf_name_matches(patterns, survey->name)) return RAFTER_OK;
    rf_list_name(&names, survey->name);
  }
  return rf_refuse_field(given, "group", "among %s", names.text);
}

static rafter_status fill(const json_t *given, const cli_output *output, rf_report *report) {
  (void)output;
  const char *patterns = rf_get_text(given, "group") ? rf_get_text(given, "group") : "*";
  int64_t seed = 1;
  rf_bench bench = {0};
  RF_TRY(check_groups(given, patterns));
  RF_TRY(rf_read_integer(given, "seed", 0, UINT32_MAX, &seed));
  RF_TRY(rf_rig_open(RAFTER_BACKEND_AUTO, false, &bench.rig));
  bench.rig.seed = (uint64_t)seed;
  rf_set_text(report->document, "title", "Rafter's kernels on seeded shapes");
  report->result_columns[0] = columns;
  const rafter_status status = run_surveys(&bench, patterns, report);
  rf_nvml_close(bench.nvml);
  rf_rig_close(&bench.rig);
  return status;
}

cli_exit cli_record(int count, char **arguments) {
  return cli_run_report(&command, fill, count, arguments);
}
