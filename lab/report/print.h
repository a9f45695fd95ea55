/* The pieces that a report is printed from, for printers of other documents. */
#pragma once

#include "lab/report/report.h"

typedef struct rf_cell {
  char text[2048];
} rf_cell;

/* Text from a user's file must not act as Markdown, or as a command to the terminal. */
rf_cell rf_inert_text(const char *text, rf_style style);

/* A row's value as people read it; empty if it has none. */
rf_cell rf_show_cell(const json_t *row, const rf_column *column, rf_style style);

/* A spreadsheet would run text that starts like a formula; a leading apostrophe keeps it text. */
void rf_print_csv_text(const char *text, FILE *file);

/* One table, in any style but JSON. */
void rf_print_rows(const rf_column *columns, const json_t *rows, rf_style style, FILE *file);
