/* A document's figures for programs: as CSV and JSON, and as a folder of files. */
#include <limits.h>
#include <string.h>

#include "lab/document/render.h"
#include "lab/report/print.h"
#include "lab/report/save.h"

typedef struct keys {
  int count;
  rf_column list[66];
} keys;

static void add_key(keys *k, const char *key) {
  for (int i = 0; i < k->count; i++)
    if (strcmp(k->list[i].key, key) == 0) return;
  if (k->count + 1 < RF_COUNT(k->list)) k->list[k->count++].key = key;
}

static keys keys_of(const rf_block *block) {
  keys k = {0};
  if (block->kind == RF_PLOT_BLOCK) {
    add_key(&k, block->plot.series);
    if (rf_get_text(json_array_get(block->rows, 0), "shape")) add_key(&k, "shape");
    add_key(&k, block->plot.x.key);
    add_key(&k, block->plot.y.key);
  }
  for (const rf_column *column = block->columns; column && column->key; column++)
    add_key(&k, column->key);
  add_key(&k, "origin");
  return k;
}

/* A copy of the rows with only those keys, and with an origin in each. */
static json_t *rows_of(const rf_block *block, const keys *k) {
  json_t *rows = json_array();
  for (size_t i = 0; i < json_array_size(block->rows); i++) {
    const json_t *original = json_array_get(block->rows, i);
    json_t *row = rf_add_row(rows);
    for (int j = 0; j < k->count; j++)
      json_object_set(row, k->list[j].key, json_object_get(original, k->list[j].key));
    rf_set_origin(row, rf_row_provenance(block, original));
  }
  return rows;
}

void rf_print_block_csv(const rf_block *block, FILE *file) {
  const keys k = keys_of(block);
  json_t *rows = rows_of(block, &k);
  rf_print_rows(k.list, rows, RF_CSV, file);
  json_decref(rows);
}

static void add_values(json_t *values, const char *id, json_t *rows) {
  for (size_t i = 0; i < json_array_size(rows); i++) {
    json_t *row = json_array_get(rows, i);
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(row, key, value) {
      if (json_is_null(value) || strcmp(key, "origin") == 0) continue;
      json_array_append_new(values, json_pack("{ss sI ss sO sO}", "table", id, "row",
                                              (json_int_t)i + 1, "column", key, "value", value,
                                              "origin", json_object_get(row, "origin")));
    }
  }
}

void rf_print_figures(const rf_document *document, rf_style style, FILE *file) {
  static const rf_column value_columns[] = {{.key = "table"}, {.key = "row"},    {.key = "column"},
                                            {.key = "value"}, {.key = "origin"}, {0}};
  rf_report report = rf_report_start("report");
  report.result_columns[0] = value_columns;
  json_object_set(report.document, "title", document->title);
  const char *section = NULL;
  for (const rf_block *block = document->blocks; block < document->blocks + document->count;
       block++) {
    if (block->kind == RF_SECTION) section = block->id;
    if (!rf_is_exhibit(block) || !rf_is_shown(block)) continue;
    const keys k = keys_of(block);
    json_t *rows = rows_of(block, &k);
    if (style == RF_CSV)
      add_values(report.results, block->id, rows);
    else
      json_array_append_new(report.results,
                            json_pack("{ss ss? sO sO}", "table", block->id, "section", section,
                                      "caption", block->text, "rows", rows));
    json_decref(rows);
  }
  rf_print_report(&report, style, file);
  json_decref(report.document);
}

typedef struct saving {
  const rf_document *document;
  const rf_block *block;
  const char *folder;
  rf_path_guard *guard; /* While it is set, files are only checked. */
  const void *context;
} saving;

static void write_html(const void *s, FILE *file) {
  rf_print_html(((const saving *)s)->document, file);
}

static void write_markdown(const void *s, FILE *file) {
  rf_print_prose(((const saving *)s)->document, RF_MARKDOWN, true, file);
}

static void write_csv(const void *s, FILE *file) {
  rf_print_block_csv(((const saving *)s)->block, file);
}

static void write_svg(const void *contents, FILE *file) {
  const saving *s = contents;
  rf_print_svg(s->document, s->block, true, file);
}

static rafter_status save(const saving *s, rf_writer *write, const char *within, const char *name,
                          const char *extension) {
  char path[PATH_MAX + 200];
  snprintf(path, sizeof path, "%s%s", s->folder, within);
  RF_TRY(rf_make_folders(path));
  snprintf(path, sizeof path, "%s%s/%s.%s", s->folder, within, name, extension);
  if (!s->guard) return rf_save_file(write, s, path);
  RF_TRY(s->guard(path, s->context));
  return rf_check_destination(path);
}

static rafter_status save_all(saving s) {
  const rf_document *document = s.document;
  for (s.block = document->blocks; s.block < document->blocks + document->count; s.block++) {
    if (!rf_is_exhibit(s.block) || !rf_is_shown(s.block)) continue;
    RF_TRY(save(&s, write_csv, "/tables", s.block->id, "csv"));
    if (s.block->kind == RF_PLOT_BLOCK) RF_TRY(save(&s, write_svg, "/plots", s.block->id, "svg"));
  }
  RF_TRY(save(&s, write_markdown, "", "report", "md"));
  return save(&s, write_html, "", "report", "html");
}

rafter_status rf_save_document(const rf_document *document, const char *folder,
                               rf_path_guard *guard, const void *context) {
  RF_TRY(save_all((saving){document, NULL, folder, guard, context}));
  return save_all((saving){document, .folder = folder});
}
