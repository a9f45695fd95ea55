/* The sections on what is unknown, and on method and provenance. */
#include <math.h>

#include "lab/report/fact_rows.h"
#include "lab/study/sections.h"

static const struct {
  rf_metric metric;
  const char *what, *probe;
} measurable[] = {
    {RF_L2_SIZE, "The size of L2", "l2_sweep"},
    {RF_L2_BANDWIDTH, "L2's bandwidth", "mem_bw"},
    {RF_MEMORY_BANDWIDTH_MEASURED, "The bandwidth that device memory sustains", "mem_bw"},
    {RF_TMEM_BANDWIDTH, "TMEM's bandwidth and latency", "tmem_bw"},
    {RF_EXP_PER_CLOCK, "The rate of exponentials", "exp"},
};

static bool has(const rf_study *study, const json_t *rows, const rf_platform *gpu) {
  return json_array_size(rf_rows_with(study, rows, "gpu", gpu->target.sheet->name));
}

static void add_unknown(json_t *rows, const char *what, const rf_name_list *gpus, const char *how) {
  if (!gpus->text[0]) return;
  json_t *row = json_pack("{ss ss}", "unknown", what, "how", how);
  rf_set_text(row, "gpus", "%s", gpus->text);
  json_array_append_new(rows, row);
}

static void add_missing_facts(const rf_study *study, json_t *rows) {
  for (int i = 0; i < RF_COUNT(measurable); i++) {
    const rf_topic topic = {.metric = measurable[i].metric};
    rf_name_list gpus = {""};
    for (int g = 0; g < study->gpus->count; g++) {
      const rf_platform *gpu = study->gpus->platforms[g];
      if (rf_is_expected(gpu->target.sheet, &(rf_fact_filter){0}, topic) &&
          isnan(rf_value(gpu->target.sheet, topic)) &&
          !has(study, json_object_get(study->probes, measurable[i].probe), gpu))
        rf_list_name(&gpus, gpu->name);
    }
    char how[64];
    snprintf(how, sizeof how, "`rafter probe %s`", measurable[i].probe);
    add_unknown(rows, measurable[i].what, &gpus, how);
  }
}

void rf_write_unknowns(rf_study *study) {
  static const rf_column columns[] = {{"unknown", "unknown", RF_PLAIN},
                                      {"gpus", "on", RF_PLAIN},
                                      {"how", "how to measure it", RF_PLAIN},
                                      {0}};
  rf_document *d = study->document;
  rf_section(d, "unknown", "What is unknown, and how to measure it");
  rf_paragraph(d, 0,
               "Where a figure is unknown the model assumes one, and predictions that depend on it "
               "are the least certain. Give this report your measurements with `--probes` and "
               "`--bench`, and the model with `--facts` and `--constants`.");
  json_t *rows =
      rf_add_table(d, "unknowns", 0, columns, NULL, "What this report has no measurement of.");
  add_missing_facts(study, rows);
  const json_t *errors = json_object_get(study->evidence, "errors");
  rf_name_list vendor = {""}, own = {""}, engines = {""}, all = {""};
  for (int g = 0; g < study->gpus->count; g++) {
    const rf_platform *gpu = study->gpus->platforms[g];
    rf_list_name(&all, gpu->name);
    if (!has(study, rf_where(study, errors, "family=vendor op=attention"), gpu))
      rf_list_name(&vendor, gpu->name);
    if (!has(study, rf_where(study, errors, "family=rafter"), gpu)) rf_list_name(&own, gpu->name);
    if (rf_figure(gpu->target.sheet, RF_DECOMPRESS_PEAK) != 0 &&
        gpu->target.architecture == RF_TCGEN05 &&
        !has(study, rf_probed(study, "decompress", "done_by=engine"), gpu))
      rf_list_name(&engines, gpu->name);
  }
  add_unknown(rows, "The decompression engine's real rate", &engines, "`rafter probe decompress`");
  add_unknown(rows, "The model's error for library attention", &vendor,
              "Time some shapes, and run `rafter validate FILE`");
  add_unknown(rows, "The model's error for Rafter's kernels", &own,
              "`rafter record`, then `rafter validate` and `rafter fit` on its output");
  add_unknown(rows, "The model's error for library MoE kernels", &all,
              "Time some layers, and run `rafter validate FILE`");
  add_unknown(rows, "The links' latency, and the share of their rate that carries data", &all,
              "Time NCCL's all-to-all, and give `rafter predict moe` its `--link-latency-us` and "
              "`--link-efficiency`");
}

static void write_constants(const rf_study *study) {
  static const rf_column columns[] = {{"architecture", "instruction", RF_PLAIN},
                                      {"op", "operator", RF_PLAIN},
                                      {"family", "kernels", RF_PLAIN},
                                      {"name", "constant", RF_PLAIN},
                                      {"value", "value", RF_PLAIN},
                                      {"meaning", "meaning", RF_PLAIN},
                                      {"fitted_on", "fitted on", RF_PLAIN},
                                      {0}};
  json_t *rows =
      rf_add_folded_table(study->document, "constants", RF_PREDICTED, columns, NULL,
                          "The model's fitted constants. A later row replaces an earlier.");
  if (rf_read_constants(NULL, rows) == RAFTER_OK)
    json_array_extend(rows, study->platforms->constants);
}

static void write_facts(const rf_study *study) {
  rf_report facts = rf_report_start("facts");
  rf_keep(study, facts.document);
  for (int g = 0; g < study->gpus->count; g++)
    rf_add_facts(&facts, study->gpus->platforms[g]->target.sheet, &(rf_fact_filter){0});
  const json_t *recorded = rf_where(study, facts.results, "source=data/*");
  for (size_t i = 0; i < json_array_size(recorded); i++)
    rf_set_origin(json_array_get(recorded, i), RF_RECORDED);
  rf_add_folded_table(
      study->document, "facts", RF_PUBLISHED, rf_fact_columns, facts.results,
      "Every hardware figure with its standing, those that were set aside included.");
  rf_add_folded_table(study->document, "sources", RF_PUBLISHED, rf_source_columns, facts.summary,
                      "Their sources.");
}

void rf_write_method(rf_study *study) {
  static const rf_column columns[] = {{"what", "measurements", RF_PLAIN},
                                      RF_GPU_COLUMN,
                                      {"date", "date", RF_PLAIN},
                                      {"driver", "driver", RF_PLAIN},
                                      {"cuda", "CUDA", RF_PLAIN},
                                      {"commit", "commit", RF_PLAIN},
                                      {.key = "clocks"},
                                      {"source", "from", RF_PLAIN},
                                      RF_ORIGIN_COLUMN,
                                      {0}};
  rf_document *d = study->document;
  rf_section(d, "method", "Method and provenance");
  rf_item(d, 0,
          "Probes time loops between readings of the SM's cycle counter, on random operands, and "
          "give medians. They measure the clock and never set it.");
  rf_item(d, 0,
          "Benchmarks replay CUDA graphs over enough sets of operands to defeat L2, give medians, "
          "and check the timed call's result.");
  rf_item(d, 0,
          "Predictions add up what each resource of the GPU must do for the best tile, in whole "
          "tiles and waves. Rafter's planners choose their kernels with the same model.");
  rf_item(d, 0,
          "Library kernels are compared with timings of SGLang 0.5.10 from "
          "github.com/ai-dynamo/aiconfigurator at 095f58a. Those do not come with Rafter; their "
          "errors do, as `rafter validate` computed them.");
  rf_item(d, 0,
          "Hardware figures were collected by a model from public sources. One that is marked "
          "second-hand was not confirmed in a vendor's own document.");
  rf_add_table(d, "inputs", 0, columns, study->inputs, "Where the measurements are from.");
  write_constants(study);
  write_facts(study);
}
