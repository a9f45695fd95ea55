/* A document as Markdown, or as text for a terminal. */
#include "lab/document/render.h"
#include "lab/report/print.h"

static void print_plain_run(const char *run, bool is_code, FILE *file) {
  fprintf(file, is_code ? "`%s`" : "%s", rf_inert_text(run, RF_TABLE).text);
}

static void print_markdown_run(const char *run, bool is_code, FILE *file) {
  if (is_code)
    print_plain_run(run, true, file);
  else
    fputs(rf_inert_text(run, RF_MARKDOWN).text, file);
}

static void print_line(const char *start, const char *text, unsigned provenance, rf_style style,
                       FILE *file) {
  const bool is_markdown = style == RF_MARKDOWN;
  fputs(start, file);
  rf_print_runs(text, is_markdown ? print_markdown_run : print_plain_run, file);
  if (provenance)
    fprintf(file, is_markdown ? " *(%s)*" : " (%s)", rf_provenance_text(provenance).text);
  fputc('\n', file);
}

static void print_headlines(const rf_block *block, rf_style style, FILE *file) {
  fputc('\n', file);
  for (size_t i = 0; i < json_array_size(block->rows); i++) {
    const json_t *row = json_array_get(block->rows, i);
    fprintf(file, style == RF_MARKDOWN ? "- **%s** " : "- %s ",
            rf_inert_text(rf_get_text(row, "value"), style).text);
    print_line("", rf_get_text(row, "meaning"), rf_row_provenance(block, row), style, file);
  }
}

void rf_print_prose(const rf_document *document, rf_style style, bool has_plots, FILE *file) {
  int counts[RF_PLOT_BLOCK + 1] = {0};
  rf_block_kind latest = RF_SECTION;
  print_line("# ", json_string_value(document->title), 0, style, file);
  print_line("\n", json_string_value(document->subtitle), 0, style, file);
  for (const rf_block *block = document->blocks; block < document->blocks + document->count;
       block++) {
    if (!rf_is_shown(block) || (block->kind == RF_PLOT_BLOCK && !has_plots)) continue;
    const int number = ++counts[block->kind];
    char start[200] = "\n";
    switch (block->kind) {
    case RF_SECTION: snprintf(start, sizeof start, "\n## %d. ", number); break;
    case RF_SUBSECTION: snprintf(start, sizeof start, "\n### "); break;
    case RF_ITEM: snprintf(start, sizeof start, latest == RF_ITEM ? "- " : "\n- "); break;
    case RF_TABLE_BLOCK: snprintf(start, sizeof start, "\nTable %d. ", number); break;
    case RF_PLOT_BLOCK:
      snprintf(start, sizeof start, "\n![Figure %d](plots/%s.svg)\n\nFigure %d. ", number,
               block->id, number);
      break;
    default: break;
    }
    latest = block->kind;
    if (block->kind == RF_HEADLINES)
      print_headlines(block, style, file);
    else
      print_line(start, json_string_value(block->text), rf_block_provenance(block), style, file);
    if (block->kind == RF_TABLE_BLOCK) rf_print_rows(block->columns, block->rows, style, file);
  }
}
