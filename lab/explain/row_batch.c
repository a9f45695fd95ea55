/* Only GNU says which cores a process may use. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier) */

#include "lab/explain/row_batch.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum { ROWS_IN_A_TURN = 16, ROWS_WORTH_A_THREAD = 128, MOST_TEXT_BYTES = 1 << 20 };

static rafter_status no_memory(void) {
  return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the rows");
}

static rafter_status open_text(rf_waiting_text *t, bool is_needed) {
  t->file = is_needed ? open_memstream(&t->text, &t->size) : NULL;
  return is_needed && !t->file ? no_memory() : RAFTER_OK;
}

static void close_text(rf_waiting_text *t) {
  if (t->file) fclose(t->file);
  free(t->text);
}

/* It brings the text and its size up to date. */
static rafter_status end_half(rf_waiting_text *t) {
  if (!t->file) return RAFTER_OK;
  putc_unlocked('\0', t->file);
  return fflush(t->file) == 0 && !ferror(t->file) ? RAFTER_OK : no_memory();
}

/* Returns the next half. */
static const char *copy_half(const char *half, FILE *file) {
  if (!file) return NULL;
  fputs(half, file);
  return half + strlen(half) + 1;
}

static rafter_status empty_text(rf_waiting_text *t) {
  return !t->file || fseek(t->file, 0, SEEK_SET) == 0 ? RAFTER_OK : no_memory();
}

rafter_status rf_open_batch(rf_row_batch *batch, rf_row_files files) {
  RF_TRY(open_text(&batch->csv, files.csv != NULL));
  return open_text(&batch->json, files.json != NULL);
}

rafter_status rf_add_to_batch(rf_row_batch *batch, rf_row_writer *writer, const rf_csv_row *row,
                              const rf_predicted_row *unpredicted) {
  const char *name = rf_get_text(row->record, "name");
  rf_file_row *added = &batch->rows[batch->count++];
  *added = (rf_file_row){*unpredicted, row->line, ""};
  if (name) snprintf(added->name, sizeof added->name, "%s", name);
  RF_TRY(
      rf_write_given(writer, row, unpredicted, (rf_row_files){batch->csv.file, batch->json.file}));
  RF_TRY(end_half(&batch->csv));
  return end_half(&batch->json);
}

bool rf_batch_is_full(const rf_row_batch *batch) {
  return batch->count == RF_BATCH_ROWS || batch->csv.size + batch->json.size > MOST_TEXT_BYTES;
}

static void predict(rf_predicted_row *p) {
  if (rf_predict_shape(&p->platform->target, &p->shape, &p->prediction) == RAFTER_OK) return;
  p->prediction = (rf_prediction){.us = NAN, .roofline_us = NAN};
  snprintf(p->refusal, sizeof p->refusal, "%s", rafter_last_error());
}

static void *work(void *context) {
  rf_row_batch *batch = context;
  for (;;) {
    const int first = atomic_fetch_add(&batch->taken, ROWS_IN_A_TURN);
    if (first >= batch->count) return NULL;
    for (int i = first; i < rf_min(first + ROWS_IN_A_TURN, batch->count); i++)
      predict(&batch->rows[i].predicted);
  }
}

static int other_cores(void) {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) - 1 : 0;
}

/* A thread that cannot start leaves its share to the others. */
void rf_start_batch(rf_row_batch *batch) {
  const int64_t wanted =
      rf_min(rf_min(other_cores(), RF_MOST_BATCH_THREADS), batch->count / ROWS_WORTH_A_THREAD);
  batch->thread_count = 0;
  while (batch->thread_count < wanted &&
         pthread_create(&batch->threads[batch->thread_count], NULL, work, batch) == 0)
    batch->thread_count++;
}

static void join_threads(rf_row_batch *batch) {
  while (batch->thread_count) pthread_join(batch->threads[--batch->thread_count], NULL);
}

void rf_finish_batch(rf_row_batch *batch) {
  work(batch);
  join_threads(batch);
  batch->taken = 0;
}

rafter_status rf_drain_batch(rf_row_batch *batch, const rf_row_writer *writer, rf_row_files files) {
  const char *csv = batch->csv.text, *json = batch->json.text;
  for (int i = 0; i < batch->count; i++) {
    csv = copy_half(csv, files.csv);
    json = copy_half(json, files.json);
    rf_write_predicted(writer, &batch->rows[i].predicted, files);
  }
  batch->count = 0;
  RF_TRY(empty_text(&batch->csv));
  return empty_text(&batch->json);
}

void rf_close_batch(rf_row_batch *batch) {
  join_threads(batch);
  close_text(&batch->csv);
  close_text(&batch->json);
}
