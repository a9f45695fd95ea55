#include "lab/document/document.h"

#include <stdlib.h>
#include <string.h>

const rf_choice rf_provenances[] = {{"measured here", RF_MEASURED_HERE},
                                    {"recorded", RF_RECORDED},
                                    {"published", RF_PUBLISHED},
                                    {"predicted", RF_PREDICTED},
                                    {0}};

static void clear_block(rf_block *block) {
  json_decref(block->text);
  json_decref(block->rows);
  free(block->own_columns);
}

void rf_document_clear(rf_document *document) {
  for (int i = 0; i < document->count; i++) clear_block(&document->blocks[i]);
  json_decref(document->title);
  json_decref(document->subtitle);
  json_decref(document->palette);
}

json_t *rf_add_block(rf_document *document, rf_block block, json_t *text) {
  /* No selection of GPUs comes near the limit; at it, the last block gives way. */
  if (document->count == RF_MOST_BLOCKS) clear_block(&document->blocks[--document->count]);
  block.text = text;
  block.rows = block.rows ? json_incref(block.rows) : json_array();
  document->blocks[document->count++] = block;
  return block.rows;
}

json_t *rf_add_table(rf_document *document, const char *id, unsigned provenance,
                     const rf_column *columns, json_t *rows, const char *caption) {
  const rf_block table = {RF_TABLE_BLOCK, id, NULL, provenance, rows, .columns = columns};
  return rf_add_block(document, table, rf_json_text("%s", caption));
}

json_t *rf_add_folded_table(rf_document *document, const char *id, unsigned provenance,
                            const rf_column *columns, json_t *rows, const char *caption) {
  rows = rf_add_table(document, id, provenance, columns, rows, caption);
  document->blocks[document->count - 1].is_folded = true;
  return rows;
}

rf_column *rf_add_open_table(rf_document *document, const char *id, unsigned provenance, int count,
                             json_t *rows, const char *caption) {
  rf_column *columns = calloc((size_t)count + 1, sizeof *columns);
  if (!columns) return NULL;
  rf_add_table(document, id, provenance, columns, rows, caption);
  return document->blocks[document->count - 1].own_columns = columns;
}

json_t *rf_add_plot(rf_document *document, const char *id, unsigned provenance, rf_plot plot,
                    json_t *rows, const char *caption) {
  if (!plot.series) plot.series = "gpu";
  const rf_block block = {RF_PLOT_BLOCK, id, NULL, provenance, rows, .plot = plot};
  return rf_add_block(document, block, rf_json_text("%s", caption));
}

rf_name_list rf_provenance_text(unsigned provenance) {
  rf_name_list names = {""};
  for (const rf_choice *choice = rf_provenances; choice->name; choice++)
    if (provenance & (unsigned)choice->value) rf_list_name(&names, choice->name);
  return names;
}

void rf_set_origin(json_t *row, unsigned provenance) {
  rf_set_text(row, "origin", "%s", rf_provenance_text(provenance).text);
}

unsigned rf_origin_of(const json_t *row) {
  const char *origin = rf_get_text(row, "origin");
  if (!origin) return 0;
  unsigned provenance = 0;
  for (const rf_choice *choice = rf_provenances; choice->name; choice++)
    if (strstr(origin, choice->name)) provenance |= (unsigned)choice->value;
  return provenance;
}

unsigned rf_row_provenance(const rf_block *block, const json_t *row) {
  return rf_origin_of(row) ? rf_origin_of(row) : block->provenance;
}

unsigned rf_block_provenance(const rf_block *block) {
  unsigned provenance = rf_is_exhibit(block) ? 0 : block->provenance;
  for (size_t i = 0; i < json_array_size(block->rows); i++)
    provenance |= rf_row_provenance(block, json_array_get(block->rows, i));
  return provenance;
}

void rf_print_runs(const char *text, rf_run_printer *print, FILE *file) {
  for (bool is_code = false; *text; is_code = !is_code) {
    const char *tick = strchr(text, '`');
    if (tick && !is_code && !strchr(tick + 1, '`')) tick = NULL;
    const size_t length = tick ? (size_t)(tick - text) : strlen(text);
    char run[4096];
    snprintf(run, sizeof run, "%.*s", (int)length, text);
    if (length) print(run, is_code, file);
    text += length + (tick != NULL);
  }
}
