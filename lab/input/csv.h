/* Reading records from delimited text, a row at a time, in memory that does not grow.
 *
 * The header is the first row that names all required fields, and sets the delimiter: a comma,
 * semicolon, tab, bar or spaces. Rows above it, blank rows, totals, repeated headers and comments
 * are passed over. */
#pragma once

#include "lab/input/fields.h"
#include "lab/input/text_file.h"

/* It lasts until the visitor returns. */
typedef struct rf_csv_row {
  json_t *record; /* The cells that are fields and not empty, and "where". */
  int64_t line;
  int count; /* Of the header's columns, and so of each list below. */
  const char *const *headings, *const *cells;
  const rf_field *const *fields; /* NULL for a column that is no field. */
} rf_csv_row;

typedef rafter_status rf_csv_visitor(const rf_csv_row *row, void *context);

/* Calls `visit` for each row, and stops at the first failure. `kinds` holds lists of fields and
 * ends with NULL. The header needs the required fields of one of the lists that have any, and a
 * record has the fields of all. The visitor checks that a row has what it needs. */
rafter_status rf_stream_csv(const char *path, const rf_field *const *kinds, rf_csv_visitor *visit,
                            void *context);

/* These append a record for each row, of up to 100,000. `source` names the text in messages. */
rafter_status rf_read_csv(const char *path, const rf_field *fields, json_t *records);
rafter_status rf_parse_csv(const char *source, const char *text, const rf_field *fields,
                           json_t *records);

/* These also keep the other columns, under their own headings, and let any cell be empty. */
rafter_status rf_read_whole_csv(const char *path, const rf_field *fields, json_t *records);
rafter_status rf_parse_whole_csv(const char *source, const char *text, const rf_field *fields,
                                 json_t *records);
