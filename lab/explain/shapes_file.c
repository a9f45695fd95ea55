#include "lab/explain/shapes_file.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lab/explain/row_batch.h"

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

typedef struct reading {
  rf_shapes_job *job;
  rf_report *report;
  rf_row_writer writer;
  rf_row_batch *filling, *working;
  int64_t rows, timed, refused, moved;
  bool has_begun, is_noted[RF_MAX_SHEETS][RF_MODELS];
  /* Room for twice the top, so that it is sorted only when it has filled again. */
  rf_file_row *kept;
  int64_t kept_count;
  double least_kept; /* No row that is nearer to its limit can reach the top. */
} reading;

/* A row without a time ranks below all that have one. */
static double score_of(const rf_predicted_row *row) { return fmax(0, rf_distance(row)); }

static int by_rank(const void *first, const void *second) {
  const rf_file_row *a = first;
  const rf_file_row *b = second;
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

static void keep(reading *r, const rf_file_row *row) {
  if (score_of(&row->predicted) <= r->least_kept) return;
  r->kept[r->kept_count++] = *row;
  if (r->kept_count == 2 * r->job->top) trim(r);
}

static void tally(reading *r, const rf_file_row *row) {
  const rf_predicted_row *p = &row->predicted;
  if (p->refusal[0] && !r->refused++)
    rf_add_note(r->report, "%s, line %" PRId64 " is not predicted on %s: %s.",
                rf_source_name(r->job->path), row->line, p->platform->name, p->refusal);
  bool *is_noted = &r->is_noted[p->platform - r->job->platforms->made][p->shape.op];
  if (!*is_noted) rf_note_assumptions(r->report, p->platform, p->shape.op);
  *is_noted = true;
  r->rows++;
  r->timed += !isnan(rf_distance(p));
  keep(r, row);
}

static rf_row_files files_of(const rf_shapes_job *job) {
  return (rf_row_files){job->csv, job->json};
}

/* One batch is predicted while the other is written and filled again. */
static rafter_status swap_batches(reading *r) {
  rf_row_batch *done = r->working;
  rf_finish_batch(done);
  r->working = r->filling;
  r->filling = done;
  rf_start_batch(r->working);
  for (int i = 0; i < done->count; i++) tally(r, &done->rows[i]);
  return rf_drain_batch(done, &r->writer, files_of(r->job));
}

static rafter_status predict_on(reading *r, const rf_csv_row *row, const rf_predicted_row *p) {
  RF_TRY(rf_add_to_batch(r->filling, &r->writer, row, p));
  return rf_batch_is_full(r->filling) ? swap_batches(r) : RAFTER_OK;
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
  if (!r->has_begun) note_other_columns(row, r->report);
  r->has_begun = true;
  if (job->dtype && !rf_get_text(row->record, "dtype"))
    rf_set_text(row->record, "dtype", "%s", job->dtype);
  RF_TRY(rf_read_shape(row->record, &p.shape));
  RF_TRY(rf_read_time_us(row->record, &p.time_us));
  const char *gpu = rf_get_text(row->record, "gpu");
  const rf_platform *own = NULL;
  if (gpu && rf_find_platform(job->platforms, gpu, &own) != RAFTER_OK && !job->overrides_gpu)
    return RF_INVALID("%s: %s", rf_get_text(row->record, "where"), rafter_last_error());
  p.platform = own;
  if (own && !job->overrides_gpu) return predict_on(r, row, &p);
  job->rows_without_gpu += !gpu;
  const double time_us = p.time_us;
  for (int i = 0; i < job->gpus->count; i++) {
    p.platform = job->gpus->platforms[i];
    const bool is_moved = own && own->target.sheet != p.platform->target.sheet;
    p.time_us = is_moved ? NAN : time_us;
    r->moved += is_moved;
    RF_TRY(predict_on(r, row, &p));
  }
  return RAFTER_OK;
}

static void add_kept(const reading *r, const rf_file_row *kept) {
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

static rafter_status read_all(reading *r) {
  RF_TRY(rf_open_batch(r->filling, files_of(r->job)));
  RF_TRY(rf_open_batch(r->working, files_of(r->job)));
  RF_TRY(rf_stream_csv(r->job->path, rf_shape_columns, visit, r));
  while (r->filling->count || r->working->count) RF_TRY(swap_batches(r));
  finish(r);
  return RAFTER_OK;
}

rafter_status rf_predict_file(rf_shapes_job *job, rf_report *report) {
  struct {
    rf_row_batch batches[2];
    rf_file_row kept[];
  } *room = calloc(1, sizeof *room + 2 * (size_t)job->top * sizeof(rf_file_row));
  if (!room) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the ranking");
  reading r = {job,
               report,
               .filling = &room->batches[0],
               .working = &room->batches[1],
               .kept = room->kept,
               .least_kept = -1};
  const rafter_status status = read_all(&r);
  rf_close_batch(r.filling);
  rf_close_batch(r.working);
  rf_close_row_writer(&r.writer);
  free(room);
  return status;
}
