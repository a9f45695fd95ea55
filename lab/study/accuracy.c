/* The section on prediction against measurement. */
#include <math.h>
#include <string.h>

#include "lab/explain/shapes_file.h"
#include "lab/study/sections.h"
#include "lab/validate/evidence.h"

/* Fewer rows say nothing of a regime. */
enum { FEWEST_ROWS = 20, MISMATCHES = 3, WORST_POINTS = 8, RANKED_KERNELS = 25 };

static const rf_column error_columns[] = {
    {"family", "kernels", RF_PLAIN},
    RF_GPU_COLUMN,
    {"op", "operator", RF_PLAIN},
    {"source", "timings", RF_PLAIN},
    {.key = "rows"},
    {"unseen_rows", "unseen rows", RF_PLAIN},
    {"error", "error", RF_PERCENT},
    {"bias", "bias", RF_PERCENT},
    {"roofline_error", "a plain roofline's error", RF_PERCENT},
    {"bar", "bar", RF_PERCENT},
    RF_ORIGIN_COLUMN,
    {0},
};

static const rf_column point_columns[] = {
    RF_GPU_COLUMN,
    {"op", "operator", RF_PLAIN},
    {"name", "name", RF_PLAIN},
    {"shape", "shape", RF_PLAIN},
    {"precision", "precision", RF_PLAIN},
    {.key = "options"},
    {.key = "kernel"},
    {"measured_us", "measured µs", RF_FIGURES},
    {"predicted_us", "predicted µs", RF_FIGURES},
    {"error", "error", RF_PERCENT},
    {"limit", "limit", RF_PLAIN},
    {"tflops", "TFLOP/s", RF_FIGURES},
    {"speedup_bf16", "vs cuBLAS BF16", RF_RATIO},
    {"check", "check", RF_PLAIN},
    {0},
};

/* What the model leaves out in each regime. These are likely causes, not findings. */
static const struct {
  const char *limit, *cause;
} causes[] = {
    {"latency", "Such calls last a few microseconds, and the model gives a whole family of kernels "
                "one launch cost, though their prologues differ."},
    {"tensor", "The clock falls with power and data, and a library's tile is not always the best "
               "one, which the model assumes."},
    {"memory", "How much of a small operand stays in L2 between calls, and how evenly few blocks "
               "load the memory, are only approximated."},
    {"l2", "L2 is taken as one pool, but has two partitions, and multicast depends on the kernel."},
    {"shared", "Bank conflicts and the unpacking of operands are averaged over a family."},
    {"softmax", "How well exponentials overlap with products depends on the compiler's schedule."},
};

static json_t *table(const rf_study *study, const char *key) {
  return json_object_get(study->evidence, key);
}

static const rf_column *columns_of(const char *key) {
  const rf_appendix *found = rf_evidence_tables;
  while (found->key && strcmp(found->key, key) != 0) found++;
  return found->columns;
}

static void fold(const rf_study *study, const char *key, const char *id, const char *caption) {
  rf_add_folded_table(study->document, id, RF_RECORDED | RF_PREDICTED, columns_of(key),
                      table(study, key), caption);
}

static double mean_size(const json_t *rows, const char *key) {
  double sum = 0;
  int count = 0;
  for (size_t i = 0; i < json_array_size(rows); i++) {
    const json_t *value = json_object_get(json_array_get(rows, i), key);
    sum += fabs(json_number_value(value));
    count += json_is_number(value);
  }
  return count ? sum / count : NAN;
}

/* The `count` rows whose error is furthest from zero, the furthest first. */
static json_t *worst(const rf_study *study, const json_t *rows, size_t count) {
  json_t *sorted = rf_keep(study, json_array());
  for (size_t i = 0; i < json_array_size(rows); i++) {
    const double error = fabs(rf_get_number(json_array_get(rows, i), "error"));
    size_t at = 0;
    while (at < json_array_size(sorted) &&
           fabs(rf_get_number(json_array_get(sorted, at), "error")) >= error)
      at++;
    json_array_insert(sorted, at, json_array_get(rows, i));
    json_array_remove(sorted, count);
  }
  return sorted;
}

static void plot_agreement(const rf_study *study, const char *id, unsigned provenance, json_t *rows,
                           const char *caption) {
  rf_add_plot(study->document, id, provenance | RF_PREDICTED,
              (rf_plot){RF_SCATTER,
                        {"measured_us", "measured µs", .log_base = 10},
                        {"predicted_us", "predicted µs", .log_base = 10},
                        "op"},
              rows, caption);
}

static void plot_errors(const rf_study *study, const json_t *sets) {
  json_t *bars = rf_add_plot(
      study->document, "errors-by-gpu", 0,
      (rf_plot){
          RF_BARS, {"error", "mean absolute error", .notation = RF_PERCENT}, {.key = "set"}, "gpu"},
      NULL, "The error on unseen shapes, for each set of timings.");
  for (size_t i = 0; i < json_array_size(sets); i++) {
    json_t *row = json_copy(json_array_get(sets, i));
    rf_set_text(row, "set", "%s %s", rf_get_text(row, "family"), rf_get_text(row, "op"));
    size_t at = json_array_size(bars);
    for (size_t j = 0; j < json_array_size(bars); j++)
      if (json_equal(json_object_get(json_array_get(bars, j), "set"), json_object_get(row, "set")))
        at = j + 1;
    json_array_insert_new(bars, at, row);
  }
}

static void add_range_headline(const rf_study *study, const json_t *sets, const char *meaning) {
  double low = INFINITY;
  double high = 0;
  for (size_t i = 0; i < json_array_size(sets); i++) {
    low = fmin(low, rf_get_number(json_array_get(sets, i), "error"));
    high = fmax(high, rf_get_number(json_array_get(sets, i), "error"));
  }
  if (low <= high)
    rf_add_finding(study, rf_origin_of(json_array_get(sets, 0)),
                   rf_json_text("%.1f to %.1f%%", 100 * low, 100 * high), json_string(meaning));
}

static void write_errors(const rf_study *study) {
  rf_document *d = study->document;
  json_t *errors = table(study, "errors");
  for (size_t i = 0; i < json_array_size(errors); i++) {
    json_t *row = json_array_get(errors, i);
    const bool is_ours = rf_same_name(rf_get_text(row, "source"), "rafter record");
    rf_set_origin(row, (is_ours ? RF_RECORDED : RF_PUBLISHED) | RF_PREDICTED);
  }
  json_t *sets = rf_where(study, errors, "regime=all");
  const json_t *own = rf_where(study, sets, "family=rafter op=gemm");
  rf_name_list gpus = {""};
  for (size_t i = 0; i < json_array_size(own); i++)
    rf_list_name(&gpus, rf_get_text(json_array_get(own, i), "gpu"));
  json_t *unseen = rf_where(study, table(study, "points"), "unseen=1");
  plot_agreement(study, "predicted-against-measured", RF_RECORDED, unseen,
                 rf_kept_text(study,
                              "Rafter's kernels (%s), in %zu timings that no fit saw. On the "
                              "diagonal, the prediction is exact.",
                              gpus.text, json_array_size(unseen)));
  plot_errors(study, sets);
  rf_add_table(
      d, "errors", 0, error_columns, sets,
      "Errors on rows that no fit saw. A bias above zero is a prediction that is too long.");
  add_range_headline(study, rf_where(study, sets, "family=vendor op=gemm*,attention"),
                     "is the mean error of predicted times for library kernels, by GPU and "
                     "operator, on shapes that no fit saw.");
  add_range_headline(study, rf_where(study, sets, "family=rafter"),
                     "is the same error for Rafter's own GEMM, attention and MoE.");
}

static void discuss_regime(const rf_study *study, const json_t *row) {
  const char *cause = "";
  for (int i = 0; i < RF_COUNT(causes); i++)
    if (rf_same_name(causes[i].limit, rf_get_text(row, "regime"))) cause = causes[i].cause;
  rf_item(study->document, rf_origin_of(row),
          "On %s, %s %s that is limited by %s is off by %.0f%%, with a bias of %+.0f%%. %s",
          rf_get_text(row, "gpu"), rf_get_text(row, "family"), rf_get_text(row, "op"),
          rf_get_text(row, "regime"), 100 * rf_get_number(row, "error"),
          100 * rf_get_number(row, "bias"), cause);
}

static void write_mismatches(const rf_study *study) {
  rf_document *d = study->document;
  const json_t *errors = table(study, "errors");
  rf_subsection(d, "mismatches", "Where the model misses");
  rf_paragraph(d, 0,
               "These are its worst cases under three different limits, each with a likely cause. "
               "The causes have not "
               "been isolated by experiment.");
  json_t *candidates = rf_keep(study, json_array());
  for (int c = 0; c < RF_COUNT(causes); c++) {
    json_t *rows = rf_rows_with(study, errors, "regime", causes[c].limit);
    for (size_t i = json_array_size(rows); i-- > 0;)
      if (rf_get_number(json_array_get(rows, i), "unseen_rows") < FEWEST_ROWS)
        json_array_remove(rows, i);
    json_array_extend(candidates, worst(study, rows, 1));
  }
  const json_t *regimes = worst(study, candidates, MISMATCHES);
  for (size_t i = 0; i < json_array_size(regimes); i++)
    discuss_regime(study, json_array_get(regimes, i));
  const json_t *sets = rf_where(study, errors, "regime=all");
  for (size_t i = 0; i < json_array_size(sets); i++) {
    const json_t *row = json_array_get(sets, i);
    if (rf_get_number(row, "bar") > 0 && rf_get_number(row, "error") > rf_get_number(row, "bar"))
      rf_item(d, rf_origin_of(row), "On %s, %s %s misses its bar: %.1f%%, not %.0f%%.",
              rf_get_text(row, "gpu"), rf_get_text(row, "family"), rf_get_text(row, "op"),
              100 * rf_get_number(row, "error"), 100 * rf_get_number(row, "bar"));
  }
  rf_add_table(d, "worst-shapes", RF_RECORDED | RF_PREDICTED, point_columns,
               worst(study, table(study, "points"), WORST_POINTS),
               "The shapes on which Rafter's kernels are predicted worst.");
  rf_add_folded_table(d, "errors-by-limit", 0, columns_of("errors"), (json_t *)errors,
                      "Every error, by the predicted limit.");
}

/* A dot for each measurement, and a line through the predictions. */
static json_t *dots_and_lines(const rf_study *study, const json_t *rows, const char *gpu) {
  const json_t *own = rf_rows_with(study, rows, "gpu", gpu);
  json_t *both = rf_keep(study, json_array());
  rf_add_series(both, own, "predicted_us", NULL);
  rf_add_series(both, own, "measured_us", NULL);
  for (size_t i = 0; i < json_array_size(both); i++)
    rf_set_origin(json_array_get(both, i), i < json_array_size(own) ? RF_PREDICTED : RF_RECORDED);
  return both;
}

static void write_trends(const rf_study *study) {
  rf_document *d = study->document;
  const json_t *trends = rf_where(study, table(study, "points"), "group=*-trend");
  const char *gpu = rf_get_text(json_array_get(trends, 0), "gpu");
  rf_subsection(d, "trends", "Trends, SwapAB and the planner");
  rf_add_plot(
      d, "trend-over-batch", 0,
      (rf_plot){RF_LINES,
                {"size", "tokens, or sequences in decode", .log_base = 2},
                {"value", "µs", .log_base = 10},
                "op"},
      dots_and_lines(study, trends, gpu),
      rf_kept_text(study, "Sweeps of Rafter's kernels over the batch, on %s.", gpu ? gpu : ""));
  rf_add_plot(d, "swap-measured", RF_RECORDED | RF_PREDICTED,
              (rf_plot){RF_SCATTER,
                        {"measured_gain", "measured gain", .notation = RF_RATIO},
                        {"predicted_gain", "predicted gain", .notation = RF_RATIO},
                        "precision"},
              table(study, "swaps"), "SwapAB on against off, each with its best tile.");
  rf_add_plot(d, "trend-over-tile", 0,
              (rf_plot){RF_LINES,
                        {"tile_m", "tokens in a tile", .log_base = 2},
                        {"value", "µs", .log_base = 10},
                        "shape"},
              dots_and_lines(study, table(study, "tiles"), gpu), "Sweeps over the tile.");
  const json_t *picks = table(study, "picks");
  const json_t *poorest = rf_largest(picks, "loss");
  if (poorest)
    rf_paragraph(d, RF_RECORDED,
                 "The GEMM planner asks the same model. Over %zu shapes on which every plan was "
                 "timed, its pick is %.1f%% slower than the best on average, and %.0f%% at worst.",
                 json_array_size(picks), 100 * mean_size(picks, "loss"),
                 100 * rf_get_number(poorest, "loss"));
  rf_add_table(d, "limits-profiled", RF_RECORDED | RF_PREDICTED, columns_of("limits"),
               table(study, "limits"), "Predicted limits against Nsight Compute's.");
  fold(study, "probes", "models-against-probes", "The other models against the probes.");
  fold(study, "picks", "planner-picks", "The planner's pick beside the best plan.");
  fold(study, "swaps", "swaps", "SwapAB on and off.");
}

static void write_benches(const rf_study *study) {
  rf_document *d = study->document;
  if (json_array_size(study->benched) == 0) return;
  rf_subsection(d, "benchmarks", "This machine's benchmarks");
  const double error = mean_size(study->benched, "error");
  if (!isnan(error)) {
    rf_paragraph(d, RF_MEASURED_HERE | RF_PREDICTED,
                 "The model is off by %.1f%% on average over these %zu cases. It sees their sizes "
                 "and precisions, but not options such as paging or skewed routing.",
                 100 * error, json_array_size(study->benched));
    rf_add_finding(
        study, RF_MEASURED_HERE | RF_PREDICTED, rf_json_text("%.1f%%", 100 * error),
        json_string("is the mean error on the benchmarks that were run for this report."));
    plot_agreement(study, "benchmarks-against-model", RF_MEASURED_HERE, study->benched,
                   "Rafter's kernels as `rafter bench` timed them.");
  }
  rf_add_table(d, "benchmarks", RF_MEASURED_HERE | RF_PREDICTED, point_columns, study->benched,
               "Each case.");
}

static rafter_status write_ranking(const rf_study *study) {
  const rf_selection first = {1, {study->gpus->platforms[0]}};
  rf_shapes_job job = {study->files->shapes, study->platforms, &first, .top = RANKED_KERNELS};
  rf_report report = rf_report_start("predict");
  rf_keep(study, report.document);
  RF_TRY(rf_predict_file(&job, &report));
  const bool is_timed = rf_largest(report.results, "time_us") != NULL;
  rf_subsection(study->document, "your-kernels", "Your kernels");
  rf_add_table(study->document, "your-kernels", RF_PREDICTED | (is_timed ? RF_MEASURED_HERE : 0),
               report.result_columns[0], report.results,
               rf_kept_text(study, "%s, from %s.", rf_get_text(report.document, "title"),
                            study->files->shapes));
  return RAFTER_OK;
}

rafter_status rf_write_accuracy(rf_study *study) {
  rf_section(study->document, "accuracy", "Prediction against measurement");
  rf_paragraph(study->document, 0,
               "The model has at most ten fitted constants for each architecture, operator and "
               "family of kernels, and no table of shapes. Half of each set of timings is kept "
               "from the fit, and errors are of that half. The rule for `tcgen05` is an exception: "
               "it was written with the published rows in view.");
  write_errors(study);
  write_mismatches(study);
  write_trends(study);
  write_benches(study);
  return study->files->shapes ? write_ranking(study) : RAFTER_OK;
}
