#include "lab/check/run.h"

#include "lab/bench/timer.h"
#include "lab/data/memory.h"
#include "lab/input/fields.h"
#include "lab/report/environment.h"

static const rf_suite *const suites[] = {
    [RF_OP_QUANTIZE] = &rf_quantize_suite,
    [RF_OP_GEMM] = &rf_gemm_suite,
    [RF_OP_ATTENTION] = &rf_attention_suite,
    [RF_OP_MOE] = &rf_moe_suite,
    [RF_OP_ATTENTION_BACKWARD] = &rf_attention_backward_suite,
    [RF_OP_MOE_BACKWARD] = &rf_moe_backward_suite,
};

static const rf_column case_columns[] = {
    {"op", "operator", RF_PLAIN},
    {"backend", "back end", RF_PLAIN},
    {"case", "case", RF_PLAIN},
    {"plan", "plan", RF_PLAIN},
    {"checked", "checked", RF_PLAIN},
    {"max_error", "error", RF_SCIENTIFIC},
    {"error_share", "of bound", RF_PERCENT},
    {.key = "seconds"},
    {"result", "result", RF_PLAIN},
    {.key = "reason"},
    {0},
};

static const rf_column kernel_columns[] = {
    {"op", "operator", RF_PLAIN},     {"backend", "back end", RF_PLAIN},
    {"passed", "passed", RF_PLAIN},   {"failed", "failed", RF_PLAIN},
    {"skipped", "skipped", RF_PLAIN}, {"seconds", "seconds", RF_FIGURES},
    {"reason", "remark", RF_PLAIN},   {0},
};

typedef struct checker {
  const rf_check_options *options;
  rf_report *report;
  rf_rig cpu, gpu; /* The GPU's is zeroed if it is absent or not wanted. */
  bool gpu_lost;
  int matched, failed;
} checker;

static bool is_selected(uint32_t mask, int value) { return !mask || (mask >> value & 1); }

static json_t *add_kernel_row(json_t *rows, const rf_kernel *kernel) {
  json_t *row = rf_add_row(rows);
  rf_set_text(row, "op", "%s", rf_operator_name(kernel->op));
  rf_set_text(row, "backend", "%s", rafter_backend_name(kernel->backend));
  return row;
}

static bool wants_case(const rf_check_options *options, const rf_suite *suite, int index,
                       rf_case *description) {
  *description = (rf_case){0};
  suite->describe(index, description);
  return (!options->quick || description->quick) &&
         (!options->cases || rf_name_matches(options->cases, description->name));
}

typedef struct tally {
  int passed, failed, skipped;
} tally;

static void run_case(checker *c, const rf_rig *rig, const rf_kernel *kernel, int index,
                     const char *name, tally *counts) {
  const char *op = rf_operator_name(kernel->op);
  const char *backend = rafter_backend_name(kernel->backend);
  if (c->options->verbose) fprintf(c->options->progress, "  %s\n", name);
  const double start_us = rf_now_us();
  rf_outcome outcome;
  const bool passed = rf_run_case(rig, suites[kernel->op], index, &outcome);
  const bool skipped = passed && outcome.skipped[0];
  const rf_comparison *comparison = &outcome.comparison;

  json_t *row = add_kernel_row(c->report->results, kernel);
  rf_set_text(row, "case", "%s", name);
  rf_set_text(row, "result", "%s", skipped ? "skipped" : passed ? "ok" : "FAILED");
  rf_set_number(row, "seconds", (rf_now_us() - start_us) / 1e6);
  if (skipped) {
    counts->skipped++;
    rf_set_text(row, "reason", "%s", outcome.skipped);
    return;
  }
  rf_set_text(row, "plan", "%s", outcome.plan);
  rf_set_integer(row, "checked", comparison->count);
  rf_set_number(row, "max_error", comparison->max_error);
  rf_set_number(row, "error_share", comparison->worst_share);
  counts->passed += passed;
  if (passed) return;
  counts->failed++;
  rf_set_text(row, "reason", "%s", comparison->first_failure);
  rf_add_note(c->report, "FAILED: %s %s %s %s: %s.", op, backend, name, outcome.plan,
              comparison->first_failure);
  fprintf(c->options->progress, "  FAILED %s %s: %s\n", name, outcome.plan,
          comparison->first_failure);
  if (rf_synchronize(rig->device) != RAFTER_OK) c->gpu_lost = true;
}

static const char *obstacle(const checker *c, const rf_kernel *kernel) {
  if (kernel->backend == RAFTER_BACKEND_CPU) return NULL;
  if (!c->gpu.context) return RAFTER_WITH_CUDA ? "there is no GPU" : "this build has no GPU code";
  const int capability = c->gpu.context->gpu.capability;
  if (capability < kernel->min_capability || capability > kernel->max_capability)
    return "it is for another GPU";
  if (!rf_kernel_runs(kernel, c->gpu.context)) return "it needs -DRAFTER_BLACKWELL=ON";
  return c->gpu_lost ? "an earlier fault left the GPU unusable" : NULL;
}

static void check_kernel(checker *c, const rf_kernel *kernel) {
  const rf_suite *suite = suites[kernel->op];
  rf_rig rig = kernel->backend == RAFTER_BACKEND_CPU ? c->cpu : c->gpu;
  rig.backend = kernel->backend;
  rig.seed = c->options->seed;
  if (!obstacle(c, kernel))
    fprintf(c->options->progress, "Checking %s on %s\n", rf_operator_name(kernel->op),
            rafter_backend_name(kernel->backend));
  const double start_us = rf_now_us();
  tally counts = {0};
  rf_case description;
  for (int i = 0; i < suite->count(); i++) {
    if (!wants_case(c->options, suite, i, &description)) continue;
    c->matched++;
    if (obstacle(c, kernel))
      counts.skipped++;
    else
      run_case(c, &rig, kernel, i, description.name, &counts);
  }
  c->failed += counts.failed;
  json_t *row = add_kernel_row(c->report->summary, kernel);
  rf_set_integer(row, "passed", counts.passed);
  rf_set_integer(row, "failed", counts.failed);
  rf_set_integer(row, "skipped", counts.skipped);
  if (counts.passed || counts.failed) rf_set_number(row, "seconds", (rf_now_us() - start_us) / 1e6);
  if (obstacle(c, kernel)) rf_set_text(row, "reason", "%s", obstacle(c, kernel));
}

static void list_cases(checker *c) {
  rf_case description;
  for (int op = 0; op < RF_COUNT(suites); op++)
    for (int i = 0; is_selected(c->options->operators, op) && i < suites[op]->count(); i++) {
      if (!wants_case(c->options, suites[op], i, &description)) continue;
      json_array_append_new(c->report->results, json_pack("{ss ss}", "op", rf_operator_name(op),
                                                          "case", description.name));
      c->matched++;
    }
}

/* A back end that was asked for by name must run: its absence is no success. */
static rafter_status open_gpu(checker *c) {
  const uint32_t named = c->options->backends & ~(1U << RAFTER_BACKEND_CPU);
  if (c->options->backends ? !named : rafter_gpu_count() == 0) return RAFTER_OK;
  RF_TRY(rf_rig_open(RAFTER_BACKEND_SM80, c->options->quick, &c->gpu));
  for (int i = 0; i < rf_kernel_count; i++) {
    const rf_kernel *kernel = &rf_kernels[i];
    rafter_backend backend = kernel->backend;
    if (named >> backend & 1)
      RF_TRY(rf_select_backend(c->gpu.context, kernel->op, backend, c->gpu.device, &backend));
  }
  return RAFTER_OK;
}

static rafter_status check_kernels(checker *c) {
  RF_TRY(rf_rig_open(RAFTER_BACKEND_CPU, c->options->quick, &c->cpu));
  RF_TRY(open_gpu(c));
  const rafter_context *context = c->gpu.context ? c->gpu.context : c->cpu.context;
  rf_nvml *nvml = c->gpu.context && !c->options->quick ? rf_nvml_open(context->device.index) : NULL;
  rf_add_environment(c->report, context, nvml);
  rf_nvml_close(nvml);
  rf_set_text(c->report->document, "title", "Checks on %s",
              c->gpu.context ? context->gpu.name : "the CPU reference; no GPU kernel was run");
  for (int i = 0; i < rf_kernel_count; i++)
    if (is_selected(c->options->operators, rf_kernels[i].op) &&
        is_selected(c->options->backends, rf_kernels[i].backend))
      check_kernel(c, &rf_kernels[i]);
  return RAFTER_OK;
}

rafter_status rf_run_checks(const rf_check_options *options, rf_report *report, int *failed) {
  report->result_columns[0] = case_columns;
  report->summary_columns = kernel_columns;
  checker c = {.options = options, .report = report};
  rafter_status status = RAFTER_OK;
  if (options->list)
    list_cases(&c);
  else
    status = check_kernels(&c);
  rf_rig_close(&c.gpu);
  rf_rig_close(&c.cpu);
  *failed = c.failed;
  if (status != RAFTER_OK || c.matched) return status;
  if (!options->cases) return RF_INVALID("no kernel has that operator and back end");
  return RF_INVALID("--case is \"%.80s\"; it must match the whole of a name that --list shows, as "
                    "'*ragged*' does",
                    options->cases);
}
