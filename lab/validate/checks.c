#include "lab/validate/checks.h"

#include <math.h>
#include <string.h>

#include "lab/predict/stream.h"
#include "lab/validate/plans.h"

/* A kernel that keeps no unit this busy spends most of its time waiting. */
#define BUSY_SHARE 0.4
/* A stream from memory keeps L2 about as busy, so L2 is the limit only beyond this much more. */
#define L2_MARGIN 0.1

const rf_column rf_probe_check_columns[] = {
    {"gpu", "gpu", RF_PLAIN},
    {"model", "model", RF_PLAIN},
    {"figure", "figure", RF_PLAIN},
    {"rows", "rows", RF_PLAIN},
    {"measured", "measured", RF_FIGURES},
    {"predicted", "predicted", RF_FIGURES},
    {"unit", "unit", RF_PLAIN},
    {"error", "error", RF_PERCENT},
    {0},
};

const rf_column rf_limit_columns[] = {
    {"gpu", "gpu", RF_PLAIN},
    {"op", "op", RF_PLAIN},
    {"shape", "shape", RF_PLAIN},
    {"precision", "precision", RF_PLAIN},
    {"predicted_limit", "predicted limit", RF_PLAIN},
    {"profiled_limit", "profiled limit", RF_PLAIN},
    {"tensor_share", "tensor", RF_PERCENT},
    {"memory_share", "memory", RF_PERCENT},
    {"l2_share", "L2", RF_PERCENT},
    {0},
};

/* A row of a probe against its prediction. It has no figure if no model predicts that row. */
typedef struct comparison {
  const char *figure;
  double measured, predicted;
} comparison;

typedef rafter_status comparer(rf_sampler *sampler, const rf_target *target, const json_t *record,
                               comparison *c);

static bool has(const json_t *record, const char *key, const char *patterns) {
  const char *text = rf_get_text(record, key);
  return text && rf_name_matches(patterns, text);
}

static double number(const json_t *record, const char *key) {
  double value = NAN;
  return rf_read_number(record, key, 0, INFINITY, &value) == RAFTER_OK ? value : NAN;
}

static rafter_status compare_wgmma(rf_sampler *sampler, const rf_target *target,
                                   const json_t *record, comparison *c) {
  (void)sampler;
  if (!has(record, "sparsity", "dense") || !has(record, "dtype", "fp16,bf16,fp8")) return RAFTER_OK;
  const bool a_in_shared = has(record, "a_source", "shared");
  *c = (comparison){a_in_shared ? "A in shared memory" : "A in registers", number(record, "cycles"),
                    rf_mma_cycles(target, has(record, "dtype", "fp8") ? RF_FP8 : RF_BF16, 64,
                                  (int)number(record, "n"), 1, a_in_shared)};
  return RAFTER_OK;
}

static rafter_status compare_stream(rf_sampler *sampler, const rf_target *target,
                                    const json_t *record, comparison *c) {
  (void)sampler;
  if (!has(record, "tier", "hbm") || has(record, "access", "tma") ||
      number(record, "sms") != target->gpu.sm_count)
    return RAFTER_OK;
  int kind = 0;
  RF_TRY(rf_read_choice(record, "access", rf_stream_kinds, &kind));
  const double bytes = number(record, "footprint_bytes");
  const rf_stream_shape arrays = rf_stream_shape_of(kind, 1);
  const rf_stream_shape shape =
      rf_stream_shape_of(kind, bytes / (arrays.read_bytes + arrays.written_bytes));
  *c = (comparison){rf_choice_name(rf_stream_kinds, kind), number(record, "gb_per_s"),
                    bytes / rf_predict_stream(target, &shape).us / 1e3};
  return RAFTER_OK;
}

static rafter_status compare_exp(rf_sampler *sampler, const rf_target *target, const json_t *record,
                                 comparison *c) {
  (void)sampler;
  if (has(record, "function", "exp2"))
    *c = (comparison){"exponentials", number(record, "values_per_sm_clock"), target->exp_per_clock};
  return RAFTER_OK;
}

static rafter_status compare_decompression(rf_sampler *sampler, const rf_target *target,
                                           const json_t *record, comparison *c) {
  (void)target;
  rf_sample sample;
  rf_prediction prediction;
  RF_TRY(rf_read_sample(sampler, record, &sample));
  RF_TRY(rf_predict_sample(&sample, &prediction));
  if (sample.unseen)
    *c = (comparison){rf_choice_name(rf_codecs, (int)sample.decompression.codec), sample.measured,
                      prediction.us};
  return RAFTER_OK;
}

typedef struct probe_check {
  const char *files, *model, *unit;
  comparer *compare;
} probe_check;

static const probe_check probe_checks[] = {
    {"data/probes/*/wgmma_throughput.csv", "wgmma", "cycles", compare_wgmma},
    {"data/probes/*/exp.csv", "softmax", "an SM and clock", compare_exp},
    {"data/probes/*/mem_bw.csv", "stream", "GB/s", compare_stream},
    {RF_BUILT_IN_DECOMPRESSION, "decompression", "µs", compare_decompression},
};

static void merge(const probe_check *check, const char *gpu, const comparison *c, json_t *rows) {
  json_t *row = NULL;
  for (size_t i = 0; i < json_array_size(rows); i++) {
    json_t *other = json_array_get(rows, i);
    if (has(other, "gpu", gpu) && has(other, "model", check->model) &&
        has(other, "figure", c->figure))
      row = other;
  }
  const double before = rf_get_number(row, "rows"), error = fabs(c->predicted / c->measured - 1);
  if (!row) row = rf_add_row(rows);
  rf_set_text(row, "gpu", "%s", gpu);
  rf_set_text(row, "model", "%s", check->model);
  rf_set_text(row, "figure", "%s", c->figure);
  rf_set_text(row, "unit", "%s", check->unit);
  rf_set_integer(row, "rows", (int64_t)before + 1);
  rf_set_number(row, "measured", before > 0 ? NAN : c->measured);
  rf_set_number(row, "predicted", before > 0 ? NAN : c->predicted);
  rf_set_number(row, "error", (before * rf_get_number(row, "error") + error) / (before + 1));
}

static rafter_status run_check(rf_sampler *sampler, const probe_check *check, json_t *records,
                               json_t *rows) {
  RF_TRY(rf_read_built_in_rows(check->files, records));
  for (size_t i = 0; i < json_array_size(records); i++) {
    const json_t *record = json_array_get(records, i);
    rf_target *target = NULL;
    comparison c = {0};
    RF_TRY(rf_sampler_target(sampler, rf_get_text(record, "gpu"), RF_VENDOR_KERNELS, &target));
    RF_TRY(check->compare(sampler, target, record, &c));
    if (c.figure) merge(check, target->sheet->name, &c, rows);
  }
  return RAFTER_OK;
}

rafter_status rf_check_against_probes(rf_sampler *sampler, json_t *rows) {
  for (int i = 0; i < RF_COUNT(probe_checks); i++) {
    json_t *records = json_array();
    const rafter_status status = run_check(sampler, &probe_checks[i], records, rows);
    json_decref(records);
    RF_TRY(status);
  }
  return RAFTER_OK;
}

static rafter_status add_limit(const rf_sample *sample, const json_t *record, void *rows) {
  static const struct {
    const char *key;
    rf_resource resource;
  } counters[] = {
      {"tensor_share", RF_BY_TENSOR}, {"memory_share", RF_BY_MEMORY}, {"l2_share", RF_BY_L2}};
  rf_prediction prediction;
  RF_TRY(rf_predict_sample(sample, &prediction));
  json_t *row = rf_add_shape_row(sample, rows);
  rf_resource busiest = RF_BY_LATENCY;
  double most = BUSY_SHARE;
  for (int i = 0; i < RF_COUNT(counters); i++) {
    const double share = number(record, counters[i].key);
    rf_set_number(row, counters[i].key, share);
    if (share - (counters[i].resource == RF_BY_L2 ? L2_MARGIN : 0) > most)
      busiest = counters[i].resource;
    most = fmax(most, share);
  }
  rf_set_text(row, "predicted_limit", "%s", rf_choice_name(rf_resources, (int)prediction.limit));
  rf_set_text(row, "profiled_limit", "%s", rf_choice_name(rf_resources, (int)busiest));
  return RAFTER_OK;
}

rafter_status rf_check_limits(rf_sampler *sampler, json_t *rows) {
  return rf_visit_built_in_samples(sampler, "data/validation/limits.csv", add_limit, rows);
}
