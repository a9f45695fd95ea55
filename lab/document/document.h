/* A document of headings, text, tables and plots, in which every figure says where it is from.
 *
 * Text is plain, but that `backticks` mark code. Nothing else in it can act as markup. */
#pragma once

#include "lab/input/fields.h"
#include "lab/report/report.h"

/* A bit each, since a table may mix them. */
typedef enum rf_provenance {
  RF_MEASURED_HERE = 1,
  RF_RECORDED = 2,
  RF_PUBLISHED = 4,
  RF_PREDICTED = 8,
} rf_provenance;

extern const rf_choice rf_provenances[];

typedef enum rf_block_kind {
  RF_SECTION,
  RF_SUBSECTION,
  RF_PARAGRAPH,
  RF_ITEM,
  RF_HEADLINES, /* Its rows have a "value" and a "meaning". */
  RF_TABLE_BLOCK,
  RF_PLOT_BLOCK,
} rf_block_kind;

typedef struct rf_axis {
  const char *key, *title;
  int log_base; /* 2, 10, or zero for a linear axis. */
  rf_notation notation;
  bool is_bytes;
} rf_axis;

typedef enum rf_plot_kind {
  RF_LINES,   /* Predicted and published rows are joined, and measured ones are dots. */
  RF_SCATTER, /* Dots, and the line on which both axes agree. */
  RF_BARS,    /* `y` names a row's group, and `x` is its length. */
} rf_plot_kind;

/* A dot names its row's "shape" under the pointer. A row with "is_dot" is one in any case. */
typedef struct rf_plot {
  rf_plot_kind kind;
  rf_axis x, y;
  const char *series; /* The key whose text gives a row its colour; NULL for "gpu". */
} rf_plot;

typedef struct rf_block {
  rf_block_kind kind;
  const char *id; /* An anchor, and the name of a table's or a plot's files. */
  json_t *text;
  unsigned provenance; /* Of its rows that have no "origin" of their own. */
  json_t *rows;        /* A table or plot without any is left out. */
  const rf_column *columns;
  rf_column *own_columns; /* The same, if they were made for it. */
  bool is_folded;         /* It is long, and opens on a click. */
  rf_plot plot;
} rf_block;

enum { RF_MOST_BLOCKS = 2048 };

typedef struct rf_document {
  json_t *title, *subtitle;
  json_t *palette; /* The number of each GPU's colour, by its name. */
  int count;
  rf_block blocks[RF_MOST_BLOCKS];
} rf_document;

void rf_document_clear(rf_document *document);

/* Takes the text, and shares the block's rows, or makes some. Returns them. */
json_t *rf_add_block(rf_document *document, rf_block block, json_t *text);

#define rf_section(document, anchor, title)                                                        \
  rf_add_block(document, (rf_block){RF_SECTION, .id = (anchor)}, json_string(title))
#define rf_subsection(document, anchor, title)                                                     \
  rf_add_block(document, (rf_block){RF_SUBSECTION, .id = (anchor)}, json_string(title))
#define rf_paragraph(document, origin, ...)                                                        \
  rf_add_block(document, (rf_block){RF_PARAGRAPH, .provenance = (origin)},                         \
               rf_json_text(__VA_ARGS__))
#define rf_item(document, origin, ...)                                                             \
  rf_add_block(document, (rf_block){RF_ITEM, .provenance = (origin)}, rf_json_text(__VA_ARGS__))

/* `rows` may be NULL. Each returns the block's rows, which may still be added to. */
json_t *rf_add_table(rf_document *document, const char *id, unsigned provenance,
                     const rf_column *columns, json_t *rows, const char *caption);
json_t *rf_add_folded_table(rf_document *document, const char *id, unsigned provenance,
                            const rf_column *columns, json_t *rows, const char *caption);
json_t *rf_add_plot(rf_document *document, const char *id, unsigned provenance, rf_plot plot,
                    json_t *rows, const char *caption);

/* For a table whose columns are found at run time: it gets `count` empty ones, which the caller
 * fills. NULL without memory, and then there is no table. */
rf_column *rf_add_open_table(rf_document *document, const char *id, unsigned provenance, int count,
                             json_t *rows, const char *caption);

/* A row's own provenance; zero for none. */
void rf_set_origin(json_t *row, unsigned provenance);
unsigned rf_origin_of(const json_t *row);

/* As in "recorded, predicted". */
rf_name_list rf_provenance_text(unsigned provenance);

unsigned rf_row_provenance(const rf_block *block, const json_t *row);
unsigned rf_block_provenance(const rf_block *block);

static inline bool rf_is_exhibit(const rf_block *block) { return block->kind >= RF_HEADLINES; }

static inline bool rf_is_shown(const rf_block *block) {
  return !rf_is_exhibit(block) || json_array_size(block->rows);
}

/* Calls `print` for each run of a text, saying whether it is code. */
typedef void rf_run_printer(const char *run, bool is_code, FILE *file);
void rf_print_runs(const char *text, rf_run_printer *print, FILE *file);
