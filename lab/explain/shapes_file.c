#include "lab/explain/shapes_file.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lab/explain/shape_rows.h"

static const rf_column columns[] = {
    {"rank", "rank", RF_PLAIN},
    {"line", "line", RF_PLAIN},
    {"name", "name", RF_PLAIN},
    {"op", "op", RF_PLAIN},
    RF_CASE_COLUMNS,
    {"time_us", "your µs", RF_FIGURES},
    {"predicted_us", "predicted µs", RF_FIGURES},
    {"limit", "limit", RF_PLAIN},
    {"limit_us", "limit µs", RF_FIGURES},
    {"distance", "distance", RF_RATIO},
    {"vs_predicted", "vs predicted", RF_RATIO},
    {"not_predicted", "not predicted", RF_PLAIN},
    {0},
};

typedef struct kept_row {
  rf_predicted_row predicted;
  int64_t line;
  char name[96];
} kept_row;

typedef struct reading {
  rf_shapes_job *job;
  rf_report *report;
  rf_row_writer writer;
  int64_t rows, timed, refused, moved;
  bool is_noted[RF_MAX_SHEETS][RF_MODELS];
  /* Room for twice the top, so that it is sorted only when it has filled again. */
  kept_row *kept;
  int64_t kept_count;
  double least_kept; /* No row that is nearer to its limit can reach the top. */
} reading;

/* A row without a time ranks below all that have one. */
static double score_of(const rf_predicted_row *row) { return fmax(0, rf_distance(row)); }

static int by_rank(const void *first, const void *second) {
  const kept_row *a = first;
  const kept_row *b = second;
  const double difference = score_of(&b->predicted) - score_of(&a->predicted);
  if (difference != 0) return difference > 0 ? 1 : -1;
  if (a->line != b->line) return a->line > b->line ? 1 : -1;
  return (int)(a->predicted.platform - b->predicted.platform);
}

static void trim(reading *r) {
  qsort(r->kept, (size_t)r->kept_count, sizeof *r->kept, by_rank);
  if (r->kept_count < r->job->top) return;
  r->kept_count = r->job->top;
  r->least_kept = score_of(&r->kept[r->kept_count - 1].predicted);
}

static void keep(reading *r, const rf_csv_row *row, const rf_predicted_row *predicted) {
  if (score_of(predicted) <= r->least_kept) return;
  const char *name = rf_get_text(row->record, "name");
  kept_row *kept = &r->kept[r->kept_count++];
  *kept = (kept_row){*predicted, row->line, ""};
  snprintf(kept->name, sizeof kept->name, "%s", name ? name : "");
  if (r->kept_count == 2 * r->job->top) trim(r);
}

static rafter_status predict_on(reading *r, const rf_csv_row *row, rf_predicted_row p) {
  const rafter_status status = rf_predict_shape(&p.platform->target, &p.shape, &p.prediction);
  if (status != RAFTER_OK) {
    p.prediction = (rf_prediction){.us = NAN, .roofline_us = NAN};
    snprintf(p.refusal, sizeof p.refusal, "%s", rafter_last_error());
    if (!r->refused++)
      rf_add_note(r->report, "%s is not predicted on %s: %s.", rf_get_text(row->record, "where"),
                  p.platform->name, p.refusal);
  }
  bool *is_noted = &r->is_noted[p.platform - r->job->platforms->made][p.shape.op];
  if (!*is_noted) rf_note_assumptions(r->report, p.platform, p.shape.op);
  *is_noted = true;
  r->rows++;
  r->timed += !isnan(rf_distance(&p));
  keep(r, row, &p);
  return rf_write_row(&r->writer, row, &p);
}

/* A misspelt setting would otherwise pass for its default. */
static void note_other_columns(const rf_csv_row *row, rf_report *report) {
  rf_name_list others = {""};
  for (int i = 0; i < row->count; i++)
    if (!row->fields[i] && row->headings[i][0]) rf_list_name(&others, row->headings[i]);
  if (others.text[0])
    rf_add_note(report, "These columns do not affect the predictions: %s.", others.text);
}

static rafter_status visit(const rf_csv_row *row, void *context) {
  reading *r = context;
  rf_shapes_job *job = r->job;
  rf_predicted_row p = {0};
  if (r->rows == 0) note_other_columns(row, r->report);
  if (job->dtype && !rf_get_text(row->record, "dtype"))
    rf_set_text(row->record, "dtype", "%s", job->dtype);
  RF_TRY(rf_read_shape(row->record, &p.shape));
  RF_TRY(rf_read_time_us(row->record, &p.time_us));
  const char *gpu = rf_get_text(row->record, "gpu");
  const rf_platform *own = NULL;
  if (gpu && rf_find_platform(job->platforms, gpu, &own) != RAFTER_OK && !job->overrides_gpu)
    return RF_INVALID("%s: %s", rf_get_text(row->record, "where"), rafter_last_error());
  p.platform = own;
  if (own && !job->overrides_gpu) return predict_on(r, row, p);
  job->rows_without_gpu += !gpu;
  const double time_us = p.time_us;
  for (int i = 0; i < job->gpus->count; i++) {
    p.platform = job->gpus->platforms[i];
    const bool is_moved = own && own->target.sheet != p.platform->target.sheet;
    p.time_us = is_moved ? NAN : time_us;
    r->moved += is_moved;
    RF_TRY(predict_on(r, row, p));
  }
  return RAFTER_OK;
}

static void add_kept(const reading *r, const kept_row *kept) {
  const rf_predicted_row *p = &kept->predicted;
  json_t *row = rf_add_shape(r->report->results, p->platform, &p->shape);
  rf_set_integer(row, "line", kept->line);
  if (kept->name[0]) rf_set_text(row, "name", "%s", kept->name);
  rf_set_text(row, "op", "%s", rf_choice_name(rf_models, (int)p->shape.op));
  rf_set_number(row, "time_us", p->time_us);
  rf_set_number(row, "predicted_us", p->prediction.us);
  if (p->refusal[0]) {
    rf_set_text(row, "not_predicted", "%s", p->refusal);
    return;
  }
  rf_set_text(row, "limit", "%s", rf_choice_name(rf_resources, (int)p->prediction.limit));
  rf_set_number(row, "limit_us", rf_limit_us(&p->prediction));
  if (isnan(p->time_us)) return;
  rf_set_integer(row, "rank", kept - r->kept + 1);
  rf_set_number(row, "distance", rf_distance(p));
  rf_set_number(row, "vs_predicted", p->time_us / p->prediction.us);
}

static void finish(reading *r) {
  rf_report *report = r->report;
  trim(r);
  for (int64_t i = 0; i < r->kept_count; i++) add_kept(r, &r->kept[i]);
  report->result_columns[0] = columns;
  rf_set_integer(report->document, "rows", r->rows);
  rf_set_text(report->document, "title", "%s (%" PRId64 " of %" PRId64 " rows)",
              r->timed ? "Kernels by their distance from the limit" : "Predictions", r->kept_count,
              r->rows);
  if (r->refused > 1) rf_add_note(report, "%" PRId64 " rows are not predicted in all.", r->refused);
  if (r->moved)
    rf_add_note(report, "--gpu replaced the GPU of %" PRId64 " rows, whose times are left out.",
                r->moved);
  if (r->timed)
    rf_add_note(report,
                "Distance is your time over the limit: the roofline, plus launch and latency.");
  if (r->kept_count < r->rows && !r->job->csv && !r->job->json)
    rf_add_note(report, "--top shows more rows, and --format csv all of them in order.");
}

rafter_status rf_predict_file(rf_shapes_job *job, rf_report *report) {
  reading r = {job, report, {.csv = job->csv, .json = job->json}, .least_kept = -1};
  r.kept = malloc(2 * (size_t)job->top * sizeof *r.kept);
  if (!r.kept) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the ranking");
  const rafter_status status = rf_stream_csv(job->path, rf_shape_columns, visit, &r);
  if (status == RAFTER_OK) finish(&r);
  rf_close_row_writer(&r.writer);
  free(r.kept);
  return status;
}
