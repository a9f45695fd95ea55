#include "lab/validate/evidence.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lab/input/text_file.h"
#include "lab/validate/checks.h"
#include "lab/validate/errors.h"
#include "lab/validate/plans.h"

static const rf_column point_columns[] = {
    {"gpu", "gpu", RF_PLAIN},
    {"op", "op", RF_PLAIN},
    {"group", "group", RF_PLAIN},
    {"shape", "shape", RF_PLAIN},
    {"precision", "precision", RF_PLAIN},
    {.key = "size"},
    {"measured_us", "measured µs", RF_FIGURES},
    {"predicted_us", "predicted µs", RF_FIGURES},
    {"error", "error", RF_PERCENT},
    {"limit", "limit", RF_PLAIN},
    {"unseen", "unseen", RF_PLAIN},
    {0},
};

const rf_appendix rf_evidence_tables[] = {
    {"errors", rf_error_columns}, {"points", point_columns},
    {"picks", rf_pick_columns},   {"swaps", rf_swap_columns},
    {"tiles", rf_tile_columns},   {"probes", rf_probe_check_columns},
    {"limits", rf_limit_columns}, {0},
};

typedef struct validation {
  rf_tallies tallies;
  rf_plan_sweep sweep;
  json_t *points; /* NULL if they are not kept. */
  int64_t untimed;
} validation;

static int64_t swept_size(const rf_shape *shape) {
  switch (shape->op) {
  case RF_GEMM_MODEL: return shape->gemm.m;
  case RF_ATTENTION_MODEL: return shape->attention.batch;
  default: return shape->moe.tokens;
  }
}

static void add_point(const rf_sample *sample, const json_t *record,
                      const rf_prediction *prediction, json_t *points) {
  json_t *row = rf_add_shape_row(sample, points);
  json_object_set(row, "group", json_object_get(record, "group"));
  rf_set_integer(row, "size", swept_size(&sample->shape));
  rf_set_number(row, "measured_us", sample->measured);
  rf_set_number(row, "predicted_us", prediction->us);
  rf_set_number(row, "error", prediction->us / sample->measured - 1);
  rf_set_text(row, "limit", "%s", rf_choice_name(rf_resources, (int)prediction->limit));
  json_object_set_new(row, "unseen", json_boolean(sample->unseen));
}

static rafter_status add_sample(const rf_sample *sample, const json_t *record, void *context) {
  validation *v = context;
  v->untimed += isnan(sample->measured) ? 1 : 0;
  if (isnan(sample->measured)) return RAFTER_OK;
  if (sample->is_one_plan) return rf_add_timed_plan(&v->sweep, sample, record);
  rf_prediction prediction;
  RF_TRY(rf_predict_sample(sample, &prediction));
  if (v->points) add_point(sample, record, &prediction, v->points);
  return rf_tally_sample(&v->tallies, sample, &prediction);
}

static void add_tables(json_t *evidence) {
  for (const rf_appendix *table = rf_evidence_tables; table->key; table++)
    if (!json_object_get(evidence, table->key))
      json_object_set_new(evidence, table->key, json_array());
}

/* `status` is that of reading the samples. */
static rafter_status finish(validation *v, rafter_status status, const rf_sampler *sampler,
                            const char *source, bool by_limit) {
  if (status == RAFTER_OK) status = rf_finish_plan_sweep(&v->sweep);
  rf_add_error_rows(&v->tallies, sampler, source, by_limit,
                    json_object_get(v->sweep.tables, "errors"));
  free(v->tallies.items);
  return status;
}

rafter_status rf_validate_file(rf_sampler *sampler, const char *path, bool by_limit,
                               json_t *evidence, int64_t *untimed) {
  const char *source = rf_source_name(path), *slash = strrchr(source, '/');
  validation v = {.sweep.tables = evidence};
  add_tables(evidence);
  const rafter_status status = rf_stream_samples(sampler, path, add_sample, &v);
  const bool has_times = v.tallies.count > 0 || v.sweep.count > 0;
  RF_TRY(finish(&v, status, sampler, slash ? slash + 1 : source, by_limit));
  *untimed += v.untimed;
  if (has_times) return RAFTER_OK;
  return RF_INVALID("%s has no measured time to compare with; add a column time_us", source);
}

/* They are an earlier run's rows, as text. */
static rafter_status add_vendor_errors(bool by_limit, json_t *records, json_t *errors) {
  RF_TRY(rf_read_built_in_rows("data/validation/vendor.csv", records));
  for (size_t i = 0; i < json_array_size(records); i++) {
    const json_t *record = json_array_get(records, i);
    if (!by_limit && strcmp(rf_get_text(record, "regime"), "all") != 0) continue;
    json_t *row = rf_add_row(errors);
    for (const rf_column *column = rf_error_columns; column->key; column++) {
      double value = NAN;
      if (rf_read_number(record, column->key, -INFINITY, INFINITY, &value) != RAFTER_OK)
        json_object_set(row, column->key, json_object_get(record, column->key));
      else if (rf_name_matches("*rows", column->key))
        rf_set_integer(row, column->key, llround(value));
      else
        rf_set_number(row, column->key, value);
    }
  }
  return RAFTER_OK;
}

rafter_status rf_gather_evidence_with(rf_sampler *sampler, bool by_limit, json_t *evidence) {
  add_tables(evidence);
  json_t *records = json_array();
  rafter_status status = add_vendor_errors(by_limit, records, json_object_get(evidence, "errors"));
  json_decref(records);
  RF_TRY(status);
  validation v = {.sweep.tables = evidence, .points = json_object_get(evidence, "points")};
  status = rf_visit_built_in_samples(sampler, RF_BUILT_IN_TIMINGS, add_sample, &v);
  RF_TRY(finish(&v, status, sampler, "rafter record", by_limit));
  RF_TRY(rf_check_against_probes(sampler, json_object_get(evidence, "probes")));
  return rf_check_limits(sampler, json_object_get(evidence, "limits"));
}

rafter_status rf_gather_evidence(const rf_facts *facts, json_t *evidence) {
  rf_sampler sampler;
  rafter_status status = rf_sampler_open(facts, NULL, &sampler);
  if (status == RAFTER_OK) status = rf_gather_evidence_with(&sampler, true, evidence);
  rf_sampler_close(&sampler);
  return status;
}
