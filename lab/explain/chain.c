#include "lab/predict/chain.h"

#include "lab/explain/analysis.h"

static const rf_field fields[] = {
    {"m", "SIZE", "rows of the input", true},
    {"k", "SIZE", "the input's width", true},
    {"inner", "SIZE", "the intermediate's width", true},
    {"n", "SIZE", "the result's width", true},
    {"dtype", "NAME", "bf16 (default), fp16, fp8, nvfp4 or mxfp4", false},
    {0},
};

static const rf_column columns[] = {
    RF_CASE_COLUMNS,
    {.key = "m"},
    {.key = "k"},
    {.key = "inner"},
    {.key = "n"},
    {.key = "predicted_us"},
    {"separate_us", "through memory µs", RF_FIGURES},
    {"separate_limit", "limit", RF_PLAIN},
    {"fused_us", "fused µs", RF_FIGURES},
    {"fused_limit", "limit", RF_PLAIN},
    {"gain", "gain", RF_RATIO},
    {"home", "kept in", RF_PLAIN},
    {"tile", "tile", RF_PLAIN},
    {"passes", "passes", RF_PLAIN},
    {"intermediate_mb", "MB kept", RF_FIGURES},
    {.key = "advice"},
    {0},
};

static rafter_status read_chain(const json_t *record, rf_chain_shape *shape) {
  *shape = (rf_chain_shape){0};
  RF_TRY(rf_require_fields(record, fields));
  RF_TRY(rf_read_integer(record, "m", 1, INT32_MAX, &shape->m));
  RF_TRY(rf_read_integer(record, "k", 1, INT32_MAX, &shape->k));
  RF_TRY(rf_read_integer(record, "inner", 1, INT32_MAX, &shape->inner));
  RF_TRY(rf_read_integer(record, "n", 1, INT32_MAX, &shape->n));
  return rf_read_precision(record, "dtype", &shape->precision);
}

static void advise(json_t *row, const rf_chain_explanation *e) {
  if (e->gain > 1)
    rf_advise(row, "Fuse them: keeping %s in %s gains %.2fx.",
              rf_bytes_text(e->intermediate_bytes).text, e->home, e->gain);
  else if (e->passes > 1)
    rf_advise(row,
              "Keep them apart: the result's rows exceed the %s of %s, so fusing repeats the "
              "first product %d times.",
              rf_bytes_text(e->home_bytes).text, e->home, e->passes);
  else
    rf_advise(row, "Keep them apart: the intermediate's traffic is not what limits them.");
}

static rafter_status add(const rf_platform *platform, const json_t *record, rf_report *report) {
  rf_chain_shape s;
  rf_chain_explanation e;
  RF_TRY(read_chain(record, &s));
  RF_TRY(rf_explain_chain(&platform->target, &s, &e));
  char name[96];
  snprintf(name, sizeof name, "%d rows, %d to %d to %d", (int)s.m, (int)s.k, (int)s.inner,
           (int)s.n);
  json_t *row =
      rf_add_case(report->results, platform, name, rf_choice_name(rf_precisions, (int)s.precision));
  rf_set_integer(row, "m", s.m);
  rf_set_integer(row, "k", s.k);
  rf_set_integer(row, "inner", s.inner);
  rf_set_integer(row, "n", s.n);
  rf_set_number(row, "predicted_us", e.gain > 1 ? e.fused.us : e.separate.us);
  rf_set_number(row, "separate_us", e.separate.us);
  rf_set_text(row, "separate_limit", "%s", rf_choice_name(rf_resources, (int)e.separate.limit));
  rf_set_number(row, "fused_us", e.fused.us);
  rf_set_text(row, "fused_limit", "%s", rf_choice_name(rf_resources, (int)e.fused.limit));
  rf_set_number(row, "gain", e.gain);
  rf_set_text(row, "home", "%s", e.home);
  rf_set_text(row, "tile", "%dx%dx%d", e.tile_m, e.tile_inner, e.tile_n);
  rf_set_integer(row, "passes", e.passes);
  rf_set_number(row, "intermediate_mb", e.intermediate_bytes / 1e6);
  advise(row, &e);
  rf_note_assumptions(report, platform, RF_GEMM_MODEL);
  rf_note_once(report, rf_json_text("The fused time is a design's: Rafter has no such kernel."));
  return RAFTER_OK;
}

const rf_analysis rf_chain_analysis = {
    .name = "chain",
    .about = "Two products in a row, with the intermediate in TMEM or registers, or in memory.",
    .examples = "  rafter predict chain --gpu h100,b200 --m 65536 --k 256 --inner 1024 --n 256\n",
    .fields = fields,
    .usual_sizes = "{\"m\": \"65536\", \"k\": \"256\", \"inner\": \"1024\", \"n\": \"256\"}",
    .tables = (const rf_appendix[]){{"results", columns}, {0}},
    .add = add,
};
