/* A document in each of its forms. */
#pragma once

#include "lab/document/document.h"

/* As text of an HTML or XML element, or as the value of an attribute. */
void rf_print_escaped(const char *text, FILE *file);

/* A plot that stands alone also has its caption and its provenance. */
void rf_print_svg(const rf_document *document, const rf_block *plot, bool stands_alone, FILE *file);

/* One page that needs no other file, and has no script. */
void rf_print_html(const rf_document *document, FILE *file);

/* `style` is RF_MARKDOWN or RF_TABLE. With `has_plots`, it shows those of rf_save_document. */
void rf_print_prose(const rf_document *document, rf_style style, bool has_plots, FILE *file);

/* A table's or a plot's rows, each with its origin. */
void rf_print_block_csv(const rf_block *block, FILE *file);

/* The rows of all of them, as JSON, or as CSV with a line for each value. */
void rf_print_figures(const rf_document *document, rf_style style, FILE *file);

/* Refuses to write a file, and says why. */
typedef rafter_status rf_path_guard(const char *path, const void *context);

/* Writes report.html, report.md, plots/NAME.svg and tables/NAME.csv. Each file is whole or as it
 * was before, and none is written if the guard refuses one. */
rafter_status rf_save_document(const rf_document *document, const char *folder,
                               rf_path_guard *guard, const void *context);
