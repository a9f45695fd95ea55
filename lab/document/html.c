#include <string.h>

#include "lab/built_in.h"
#include "lab/document/render.h"
#include "lab/report/print.h"

/* A longer cell is prose, and wraps. */
enum { LONGEST_LABEL = 44, MOST_COLUMNS = 64 };

typedef struct page {
  const rf_document *document;
  FILE *file;
  int sections, tables, plots;
} page;

static void print_run(const char *run, bool is_code, FILE *file) {
  if (is_code) fputs("<code>", file);
  rf_print_escaped(run, file);
  if (is_code) fputs("</code>", file);
}

static void print_marks(unsigned provenance, FILE *file) {
  for (const rf_choice *choice = rf_provenances; choice->name; choice++)
    if (provenance & (unsigned)choice->value)
      fprintf(file, " <span class=\"mark %.*s\">%s</span>", (int)strcspn(choice->name, " "),
              choice->name, choice->name);
}

static void print_text(const rf_block *block, FILE *file) {
  rf_print_runs(json_string_value(block->text), print_run, file);
  print_marks(rf_block_provenance(block), file);
}

typedef struct shown_column {
  const rf_column *column;
  const char *style;
} shown_column;

/* NULL for a column that no row has a value in. */
static const char *style_of(const rf_block *table, const rf_column *column) {
  size_t longest = 0;
  bool is_number = false;
  for (size_t i = 0; column->title && i < json_array_size(table->rows); i++) {
    const json_t *row = json_array_get(table->rows, i);
    longest =
        (size_t)rf_max((int64_t)longest, (int64_t)strlen(rf_show_cell(row, column, RF_TABLE).text));
    is_number |= json_is_number(json_object_get(row, column->key));
  }
  if (!longest) return NULL;
  if (is_number || column->notation != RF_PLAIN) return " class=\"number\"";
  return longest > LONGEST_LABEL ? " class=\"prose\"" : "";
}

static void print_cell(const rf_block *table, const json_t *row, shown_column shown, FILE *file) {
  const rf_cell cell = rf_show_cell(row, shown.column, RF_TABLE);
  fprintf(file, "<td%s>", shown.style);
  if (strcmp(shown.column->key, "origin") == 0)
    print_marks(rf_row_provenance(table, row), file);
  else if (strcmp(cell.text, "unknown") == 0)
    fputs("<i>unknown</i>", file);
  else
    rf_print_runs(cell.text, print_run, file);
  fputs("</td>", file);
}

static void print_grid(const rf_block *table, FILE *file) {
  shown_column shown[MOST_COLUMNS];
  int count = 0;
  for (const rf_column *column = table->columns; column->key && count < MOST_COLUMNS; column++) {
    shown[count] = (shown_column){column, style_of(table, column)};
    count += shown[count].style != NULL;
  }
  fputs("<div class=\"scroll\" tabindex=\"0\"><table>\n<thead><tr>", file);
  for (int i = 0; i < count; i++) {
    fprintf(file, "<th%s>", shown[i].style);
    rf_print_escaped(shown[i].column->title, file);
    fputs("</th>", file);
  }
  fputs("</tr></thead>\n<tbody>\n", file);
  for (size_t r = 0; r < json_array_size(table->rows); r++) {
    fputs("<tr>", file);
    for (int i = 0; i < count; i++)
      print_cell(table, json_array_get(table->rows, r), shown[i], file);
    fputs("</tr>\n", file);
  }
  fputs("</tbody></table></div>\n", file);
}

static void print_table(page *p, const rf_block *table) {
  const char *outer = table->is_folded ? "details" : "figure";
  const char *caption = table->is_folded ? "summary" : "figcaption";
  fprintf(p->file, "<%s class=\"table\" id=\"table-%s\"><%s><b>Table %d.</b> ", outer, table->id,
          caption, ++p->tables);
  print_text(table, p->file);
  fprintf(p->file, "</%s>\n", caption);
  print_grid(table, p->file);
  fprintf(p->file, "</%s>\n", outer);
}

static void print_plot(page *p, const rf_block *plot) {
  fprintf(p->file, "<figure id=\"plot-%s\">", plot->id);
  rf_print_svg(p->document, plot, false, p->file);
  fprintf(p->file, "<figcaption><b>Figure %d.</b> ", ++p->plots);
  print_text(plot, p->file);
  fputs("</figcaption></figure>\n", p->file);
}

static void print_headlines(const rf_block *block, FILE *file) {
  fputs("<div class=\"headlines\">\n", file);
  for (size_t i = 0; i < json_array_size(block->rows); i++) {
    const json_t *row = json_array_get(block->rows, i);
    fputs("<div><strong>", file);
    rf_print_escaped(rf_get_text(row, "value"), file);
    fputs("</strong>", file);
    rf_print_escaped(rf_get_text(row, "meaning"), file);
    fputs("<p>", file);
    print_marks(rf_row_provenance(block, row), file);
    fputs("</p></div>\n", file);
  }
  fputs("</div>\n", file);
}

static void print_element(const char *tag, const rf_block *block, FILE *file) {
  fprintf(file, "<%s>", tag);
  print_text(block, file);
  fprintf(file, "</%s>\n", tag);
}

static void print_block(page *p, const rf_block *block) {
  switch (block->kind) {
  case RF_SECTION:
    fprintf(p->file, "<h2 id=\"%s\"><span>%d</span> ", block->id, ++p->sections);
    print_text(block, p->file);
    fputs("</h2>\n", p->file);
    break;
  case RF_SUBSECTION:
    fprintf(p->file, "<h3 id=\"%s\">", block->id);
    print_text(block, p->file);
    fputs("</h3>\n", p->file);
    break;
  case RF_PARAGRAPH: print_element("p", block, p->file); break;
  case RF_ITEM: print_element("li", block, p->file); break;
  case RF_HEADLINES: print_headlines(block, p->file); break;
  case RF_TABLE_BLOCK: print_table(p, block); break;
  case RF_PLOT_BLOCK: print_plot(p, block); break;
  }
}

/* Neighbouring items share a list, and neighbouring plots a row. */
static void change_group(rf_block_kind from, rf_block_kind to, FILE *file) {
  if (from == to) return;
  fputs(from == RF_ITEM ? "</ul>\n" : from == RF_PLOT_BLOCK ? "</div>\n" : "", file);
  fputs(to == RF_ITEM ? "<ul>\n" : to == RF_PLOT_BLOCK ? "<div class=\"plots\">\n" : "", file);
}

static void print_head(const rf_document *document, FILE *file) {
  fputs("<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
        "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" "
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n<title>",
        file);
  rf_print_escaped(json_string_value(document->title), file);
  fprintf(file, "</title>\n<style>\n%s</style>\n</head>\n<body>\n<header><h1>",
          rf_built_in_text("data/report/page.css"));
  rf_print_escaped(json_string_value(document->title), file);
  fputs("</h1><p>", file);
  rf_print_escaped(json_string_value(document->subtitle), file);
  fputs("</p></header>\n<nav aria-label=\"Contents\"><ol>\n", file);
  for (const rf_block *block = document->blocks; block < document->blocks + document->count;
       block++) {
    if (block->kind != RF_SECTION) continue;
    fprintf(file, "<li><a href=\"#%s\">", block->id);
    print_text(block, file);
    fputs("</a></li>\n", file);
  }
  fputs("</ol></nav>\n<main>\n", file);
}

void rf_print_html(const rf_document *document, FILE *file) {
  page p = {.document = document, .file = file};
  rf_block_kind latest = RF_SECTION;
  print_head(document, file);
  for (const rf_block *block = document->blocks; block < document->blocks + document->count;
       block++) {
    if (!rf_is_shown(block)) continue;
    change_group(latest, block->kind, file);
    print_block(&p, block);
    latest = block->kind;
  }
  change_group(latest, RF_SECTION, file);
  fputs("</main>\n</body>\n</html>\n", file);
}
