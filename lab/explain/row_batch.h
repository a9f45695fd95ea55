/* Rows of a shapes file, which other threads predict while the next ones are being read. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "lab/explain/shape_rows.h"

enum { RF_BATCH_ROWS = 2048, RF_MOST_BATCH_THREADS = 15 };

typedef struct rf_file_row {
  rf_predicted_row predicted;
  int64_t line;
  char name[96];
} rf_file_row;

/* The first halves of the rows as they will be written, each ended by a zero. */
typedef struct rf_waiting_text {
  FILE *file;
  char *text;
  size_t size;
} rf_waiting_text;

typedef struct rf_row_batch {
  rf_file_row rows[RF_BATCH_ROWS];
  int count;
  rf_waiting_text csv, json;
  atomic_int taken; /* The rows that some thread has begun. */
  int thread_count;
  pthread_t threads[RF_MOST_BATCH_THREADS];
} rf_row_batch;

/* For a batch of zeros, whose rows will go to `files`. Close it whatever the status. */
rafter_status rf_open_batch(rf_row_batch *batch, rf_row_files files);
void rf_close_batch(rf_row_batch *batch);

rafter_status rf_add_to_batch(rf_row_batch *batch, rf_row_writer *writer, const rf_csv_row *row,
                              const rf_predicted_row *unpredicted);
bool rf_batch_is_full(const rf_row_batch *batch);

/* Sets the other cores to work, and returns at once. */
void rf_start_batch(rf_row_batch *batch);

/* Joins in the work, whether it was started or not, until every row is predicted. */
void rf_finish_batch(rf_row_batch *batch);

/* Writes the finished rows, and leaves the batch empty. */
rafter_status rf_drain_batch(rf_row_batch *batch, const rf_row_writer *writer, rf_row_files files);
