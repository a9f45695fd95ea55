#include "lab/predict/stream.h"

#include "lab/explain/analysis.h"

static const rf_field fields[] = {
    {"bytes", "SIZE", "of each array, as in 4096, 64KiB or 1.5GB", true},
    {"kind", "NAME", "copy (default), triad, read or write", false},
    {"cached", NULL, "the arrays were just used, and are in L2 if they fit", false},
    {0},
};

static const rf_column times[] = {RF_CASE_COLUMNS, {.key = "array_bytes"}, RF_TIME_COLUMNS, {0}};

static rafter_status add(const rf_platform *platform, const json_t *record, rf_report *report) {
  double bytes = 0;
  int kind = RF_STREAM_COPY;
  RF_TRY(rf_require_fields(record, fields));
  RF_TRY(rf_read_bytes(record, "bytes", &bytes));
  RF_TRY(rf_read_choice(record, "kind", rf_stream_kinds, &kind));
  rf_stream_shape shape = rf_stream_shape_of(kind, bytes);
  RF_TRY(rf_read_flag(record, "cached", &shape.cached));
  const rf_prediction prediction = rf_predict_stream(&platform->target, &shape);
  char name[200];
  snprintf(name, sizeof name, "%s of %s%s", rf_choice_name(rf_stream_kinds, kind),
           rf_bytes_text(bytes).text, shape.cached ? ", cached" : "");
  json_t *row = rf_add_case(report->results, platform, name, NULL);
  rf_set_number(row, "array_bytes", bytes);
  rf_set_prediction(row, &prediction);
  if (prediction.limit == RF_BY_LATENCY)
    rf_advise(row, "The launch is the limit: fuse it into a neighbour.");
  else
    rf_advise(row,
              "Bandwidth is the limit: only fewer bytes help, from a narrower type or fusing.");
  rf_note_assumptions(report, platform, RF_MODELS);
  return RAFTER_OK;
}

const rf_analysis rf_stream_analysis = {
    .name = "stream",
    .about = "An operator that passes over its arrays once, such as STREAM's copy and triad.",
    .examples = "  rafter predict stream --gpu h100,gb10 --kind copy,triad --bytes 1MiB,1GiB\n",
    .fields = fields,
    .usual_sizes = "{\"bytes\": \"1GiB\"}",
    .tables = (const rf_appendix[]){{"results", times}, {"results", rf_resource_columns}, {0}},
    .add = add,
};
