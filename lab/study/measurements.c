/* Reading probes and benchmarks: a user's own, and those that come with Rafter. */
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lab/built_in.h"
#include "lab/input/csv.h"
#include "lab/input/json_file.h"
#include "lab/probes/folder.h"
#include "lab/study/sections.h"

#define RECORDED_FOLDER "data/probes/"
#define PUBLISHED_TCGEN05 "data/report/tcgen05_published.csv"

/* Each probe that the report shows, and a column by which its header is found. */
static const struct probe_file {
  const char *name, *column;
} probe_files[] = {
    {"wgmma_latency", "cycles"},  {"wgmma_throughput", "cycles"}, {"mma_latency", "cycles"},
    {"mma_throughput", "cycles"}, {"tcgen05_latency", "cycles"},  {"tcgen05_throughput", "cycles"},
    {"tmem_bw", "operation"},     {"mem_latency", "cycles"},      {"mem_bw", "gb_per_s"},
    {"l2_sweep", "cycles"},       {"launch", "time_us"},          {"exp", "function"},
    {"decompress", "codec"},
};

typedef struct file_path {
  char text[PATH_MAX + 64];
} file_path;

static file_path path_in(const char *folder, const char *name, const char *extension) {
  file_path path;
  snprintf(path.text, sizeof path.text, "%s/%s.%s", folder, name, extension);
  return path;
}

/* As the facts spell it, if they know it. */
static const char *name_of(const rf_study *study, const char *gpu) {
  const rf_platform *platform = NULL;
  return rf_find_platform(study->platforms, gpu, &platform) == RAFTER_OK ? platform->name : gpu;
}

/* Every cell of a probe's file is a word or a number. */
static rafter_status read_numbers(const json_t *record, json_t *row) {
  const char *key = NULL;
  json_t *cell = NULL;
  json_object_foreach((json_t *)record, key, cell) {
    const char *text = json_string_value(cell);
    double number = 0;
    if (strcmp(key, "where") == 0 || strcmp(key, RF_DECIMAL_MARK) == 0) continue;
    if (text[0] < '0' || text[0] > '9') {
      json_object_set(row, key, cell);
      continue;
    }
    RF_TRY(rf_read_number(record, key, 0, 1e18, &number));
    const bool is_count = !text[strspn(text, "0123456789")];
    json_object_set_new(row, key, is_count ? json_integer((json_int_t)number) : json_real(number));
  }
  return RAFTER_OK;
}

/* From `text`, or if that is NULL from the file. */
static rafter_status add_table(rf_study *study, const struct probe_file *probe, const char *path,
                               const char *text, const char *gpu, unsigned provenance) {
  const rf_field fields[] = {{.name = probe->column, .required = true}, {0}};
  json_t *records = rf_keep(study, json_array());
  RF_TRY(text ? rf_parse_whole_csv(path, text, fields, records)
              : rf_read_whole_csv(path, fields, records));
  if (!json_object_get(study->probes, probe->name))
    json_object_set_new(study->probes, probe->name, json_array());
  for (size_t i = 0; i < json_array_size(records); i++) {
    json_t *row = rf_add_row(json_object_get(study->probes, probe->name));
    RF_TRY(read_numbers(json_array_get(records, i), row));
    rf_set_text(row, "gpu", "%s", gpu);
    rf_set_origin(row, provenance);
  }
  return RAFTER_OK;
}

static void add_input(const rf_study *study, const char *what, const char *source,
                      const json_t *run, unsigned provenance) {
  static const char *const kept[] = {"gpu", "driver", "cuda", "commit", "clocks"};
  json_t *row = rf_add_row(study->inputs);
  rf_set_text(row, "what", "%s", what);
  rf_set_text(row, "source", "%s", source);
  if (rf_get_text(run, "timestamp"))
    rf_set_text(row, "date", "%.10s", rf_get_text(run, "timestamp"));
  for (int i = 0; i < RF_COUNT(kept); i++)
    json_object_set(row, kept[i], json_object_get(json_object_get(run, "environment"), kept[i]));
  rf_set_origin(row, provenance);
}

static const json_t *first_run(json_t *manifest) {
  const char *name = NULL;
  json_t *run = NULL;
  json_object_foreach(json_object_get(manifest, "probes"), name, run) {
    if (json_object_get(run, "environment")) return run;
  }
  return NULL;
}

static bool has_rows(const rf_study *study, const char *probe, const char *gpu) {
  return json_array_size(rf_rows_with(study, json_object_get(study->probes, probe), "gpu", gpu));
}

/* A table that is there already for this GPU is the fresher, and stays. */
static rafter_status add_folder(rf_study *study, const char *folder, json_t *manifest,
                                unsigned provenance) {
  const char *gpu = name_of(study, rf_get_text(manifest, "gpu"));
  bool is_used = false;
  for (const struct probe_file *p = probe_files; p < probe_files + RF_COUNT(probe_files); p++) {
    const file_path path = path_in(folder, p->name, "csv");
    const char *text = provenance == RF_RECORDED ? rf_built_in_text(path.text) : NULL;
    const bool exists = provenance == RF_RECORDED ? text != NULL : access(path.text, F_OK) == 0;
    if (!exists || has_rows(study, p->name, gpu)) continue;
    RF_TRY(add_table(study, p, path.text, text, gpu, provenance));
    is_used = true;
  }
  if (is_used) add_input(study, "rafter probe", folder, first_run(manifest), provenance);
  return RAFTER_OK;
}

/* The caller frees the manifest, whatever the status. */
static rafter_status read_manifest(const char *folder, json_t **manifest) {
  const file_path path = path_in(folder, "probes", "json");
  RF_TRY(rf_read_json_file(path.text, manifest));
  if (rf_get_text(*manifest, "gpu") &&
      rf_get_number(*manifest, "format_version") == RF_PROBES_VERSION)
    return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR, "%s does not list probes in format version %d", path.text,
                 RF_PROBES_VERSION);
}

rafter_status rf_read_probed_gpu(const char *folder, rf_text *name) {
  json_t *manifest = NULL;
  const rafter_status status = read_manifest(folder, &manifest);
  if (status == RAFTER_OK)
    snprintf(name->text, sizeof name->text, "%s", rf_get_text(manifest, "gpu"));
  json_decref(manifest);
  return status;
}

static rafter_status add_recorded(rf_study *study, const char *gpu) {
  rf_text folder;
  snprintf(folder.text, sizeof folder.text, RECORDED_FOLDER "%s", gpu);
  const char *text = rf_built_in_text(path_in(folder.text, "probes", "json").text);
  if (!text) return RAFTER_OK;
  return add_folder(study, folder.text, rf_keep(study, json_loads(text, 0, NULL)), RF_RECORDED);
}

rafter_status rf_read_probes(rf_study *study) {
  static const struct probe_file tcgen05 = {"tcgen05_latency", "cycles"};
  if (study->files->probes) {
    json_t *manifest = NULL;
    const rafter_status status = read_manifest(study->files->probes, &manifest);
    rf_keep(study, manifest);
    RF_TRY(status);
    RF_TRY(add_folder(study, study->files->probes, manifest, RF_MEASURED_HERE));
  }
  for (int i = 0; i < study->gpus->count; i++)
    RF_TRY(add_recorded(study, study->gpus->platforms[i]->target.sheet->name));
  if (json_object_size(study->probes) == 0) RF_TRY(add_recorded(study, "h100"));
  if (json_object_get(study->probes, tcgen05.name)) return RAFTER_OK;
  add_input(study, "tcgen05 timings", "github.com/SemiAnalysisAI/microbench-blackwell at 9a068d8",
            rf_keep(study, json_pack("{s{ss}}", "environment", "gpu", "b200")), RF_PUBLISHED);
  return add_table(study, &tcgen05, PUBLISHED_TCGEN05, rf_built_in_text(PUBLISHED_TCGEN05), "b200",
                   RF_PUBLISHED);
}

/* A result's settings as the text that a shapes file would have. */
static json_t *record_of(const json_t *result, const char *path, size_t index) {
  json_t *record = json_object();
  const char *key = NULL;
  json_t *value = NULL;
  json_object_foreach((json_t *)result, key, value) {
    if (json_is_string(value)) json_object_set(record, key, value);
    if (json_is_number(value)) rf_set_text(record, key, "%.17e", json_number_value(value));
    if (json_is_boolean(value)) rf_set_text(record, key, "%d", json_is_true(value));
  }
  rf_set_text(record, "where", "%s, result %zu", path, index + 1);
  return record;
}

static rafter_status add_result(const rf_study *study, const json_t *result, const json_t *record,
                                const char *gpu, const rf_target *target) {
  static const char *const kept[] = {"op",     "shape",    "name",         "options", "kernel",
                                     "tflops", "gb_per_s", "speedup_bf16", "check"};
  double us = NAN;
  RF_TRY(rf_read_time_us(record, &us));
  json_t *row = rf_add_row(study->benched);
  rf_set_text(row, "gpu", "%s", gpu);
  rf_set_number(row, "measured_us", us);
  for (int i = 0; i < RF_COUNT(kept); i++)
    json_object_set(row, kept[i], json_object_get(result, kept[i]));
  /* The model has no backward passes. */
  if (!rf_get_text(record, "op") ||
      !rf_name_matches("gemm,attention,moe", rf_get_text(record, "op")))
    return RAFTER_OK;
  rf_shape shape;
  RF_TRY(rf_read_shape(record, &shape));
  rf_set_text(row, "shape", "%s", rf_describe_sizes(&shape).text);
  rf_set_text(row, "precision", "%s", rf_describe_precisions(&shape).text);
  rf_prediction prediction;
  if (!target || rf_predict_shape(target, &shape, &prediction) != RAFTER_OK) return RAFTER_OK;
  rf_set_number(row, "predicted_us", prediction.us);
  rf_set_number(row, "error", prediction.us / us - 1);
  rf_set_text(row, "limit", "%s", rf_choice_name(rf_resources, (int)prediction.limit));
  return RAFTER_OK;
}

static rafter_status read_bench(rf_study *study, const char *path) {
  json_t *run = NULL;
  RF_TRY(rf_read_json_file(path, &run));
  rf_keep(study, run);
  const char *command = rf_get_text(run, "command");
  if (!command || strncmp(command, "bench", 5) != 0 ||
      rf_get_number(run, "format_version") != RF_REPORT_VERSION)
    return RF_FAIL(RAFTER_FILE_ERROR, "%s is not the JSON of `rafter bench`, in format version %d",
                   path, RF_REPORT_VERSION);
  /* The CPU reference's times say nothing of the kernels. */
  const char *gpu = rf_get_text(json_object_get(run, "environment"), "gpu");
  if (!gpu) return RAFTER_OK;
  rf_target target;
  const bool is_known =
      rf_find_target(study->platforms->facts, gpu, RF_RAFTER_KERNELS, &target) == RAFTER_OK;
  if (is_known) RF_TRY(rf_use_constants(study->platforms->constants, &target));
  const json_t *results = json_object_get(run, "results");
  for (size_t i = 0; i < json_array_size(results); i++) {
    const json_t *result = json_array_get(results, i);
    if (json_is_false(json_object_get(result, "picked"))) continue;
    RF_TRY(add_result(study, result, rf_keep(study, record_of(result, path, i)),
                      name_of(study, gpu), is_known ? &target : NULL));
  }
  add_input(study, "rafter bench", path, run, RF_MEASURED_HERE);
  return RAFTER_OK;
}

rafter_status rf_read_benches(rf_study *study) {
  for (size_t i = 0; i < json_array_size(study->files->benches); i++)
    RF_TRY(read_bench(study, json_string_value(json_array_get(study->files->benches, i))));
  return RAFTER_OK;
}
