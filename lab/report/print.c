#include "lab/report/print.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

enum { MOST_COLUMNS = 64 };

typedef struct layout {
  int count;
  struct placed_column {
    const rf_column *column;
    int width;
    bool numeric;
  } columns[MOST_COLUMNS];
} layout;

rf_cell rf_inert_text(const char *text, rf_style style) {
  rf_cell c = {""};
  size_t length = 0;
  for (const char *at = text; *at && length + 3 < sizeof c.text; at++) {
    const bool within_word =
        at > text && isalnum((unsigned char)at[-1]) && isalnum((unsigned char)at[1]);
    if (style == RF_MARKDOWN && (strchr("\\`*[]<>|&~$", *at) || (*at == '_' && !within_word)))
      c.text[length++] = '\\';
    c.text[length++] = iscntrl((unsigned char)*at) ? ' ' : *at;
  }
  return c;
}

void rf_print_text(const char *text, FILE *file) {
  fputs(rf_inert_text(text, RF_TABLE).text, file);
}

static rf_cell show_number(double value, rf_notation notation) {
  rf_cell c;
  const double size = fabs(value);
  switch (notation) {
  case RF_RATIO: snprintf(c.text, sizeof c.text, "%.2fx", value); break;
  case RF_PERCENT:
    snprintf(c.text, sizeof c.text, "%.*f%%", size < 0.1 ? 1 : 0, size < 5e-4 ? 0 : 100 * value);
    break;
  case RF_SCIENTIFIC: snprintf(c.text, sizeof c.text, value == 0 ? "%.0f" : "%.1e", value); break;
  case RF_FACT:
    snprintf(c.text, sizeof c.text, size < 1 ? "%.2g" : "%.12g",
             size < 1 ? value : round(100 * value) / 100);
    break;
  default:
    snprintf(c.text, sizeof c.text,
             size < 1      ? "%.2g"
             : size < 10   ? "%.2f"
             : size < 1000 ? "%.1f"
                           : "%.0f",
             value);
  }
  return c;
}

static bool is_unknown(const json_t *value, const rf_column *column) {
  return column->notation == RF_FACT && json_is_null(value);
}

rf_cell rf_show_cell(const json_t *row, const rf_column *column, rf_style style) {
  const json_t *value = json_object_get(row, column->key);
  if (is_unknown(value, column)) return (rf_cell){"unknown"};
  if (json_is_string(value)) return rf_inert_text(json_string_value(value), style);
  if (json_is_real(value)) return show_number(json_real_value(value), column->notation);
  rf_cell c = {""};
  if (json_is_integer(value)) snprintf(c.text, sizeof c.text, "%lld", json_integer_value(value));
  if (json_is_true(value)) snprintf(c.text, sizeof c.text, "yes");
  return c;
}

static int width_of(const char *text) {
  int width = 0;
  for (; *text; text++) width += (*text & 0xC0) != 0x80;
  return width;
}

static void add_columns(layout *table, const rf_column *columns, const json_t *rows,
                        rf_style style) {
  for (const rf_column *column = columns; column && column->key && table->count < MOST_COLUMNS;
       column++) {
    struct placed_column placed = {.column = column};
    for (size_t i = 0; column->title && i < json_array_size(rows); i++) {
      const json_t *row = json_array_get(rows, i);
      placed.width = (int)rf_max(placed.width, width_of(rf_show_cell(row, column, style).text));
      placed.numeric |= json_is_number(json_object_get(row, column->key));
    }
    if (style != RF_CSV && placed.width == 0) continue;
    if (column->title)
      placed.width =
          (int)rf_max(placed.width, rf_max(width_of(column->title), style == RF_MARKDOWN ? 3 : 1));
    table->columns[table->count++] = placed;
  }
}

/* Prints the titles if `row` is NULL. Padding is held back, so that no line ends in spaces. */
static void print_line(const layout *table, const json_t *row, rf_style style, FILE *file) {
  int owed = 0;
  for (int i = 0; i < table->count; i++) {
    const struct placed_column *placed = &table->columns[i];
    const rf_cell c = row ? rf_show_cell(row, placed->column, style)
                          : rf_inert_text(placed->column->title, style);
    const int padding = placed->width - width_of(c.text);
    if (style == RF_MARKDOWN) {
      fprintf(file, "%*s| ", owed, "");
      owed = 0;
    }
    if (placed->numeric) owed += padding;
    if (c.text[0]) {
      fprintf(file, "%*s%s", owed, "", c.text);
      owed = 0;
    }
    owed += (placed->numeric ? 0 : padding) + (style == RF_MARKDOWN ? 1 : 2);
  }
  if (style == RF_MARKDOWN) fprintf(file, "%*s|", owed, "");
  fputc('\n', file);
}

static void print_markdown_rule(const layout *table, FILE *file) {
  for (int i = 0; i < table->count; i++) {
    fputc('|', file);
    for (int x = 0; x <= table->columns[i].width; x++) fputc('-', file);
    fputc(table->columns[i].numeric ? ':' : '-', file);
  }
  fputs("|\n", file);
}

static void print_table(const layout *table, const json_t *rows, rf_style style, FILE *file) {
  if (table->count == 0) return;
  fputc('\n', file);
  print_line(table, NULL, style, file);
  if (style == RF_MARKDOWN) print_markdown_rule(table, file);
  for (size_t i = 0; i < json_array_size(rows); i++)
    print_line(table, json_array_get(rows, i), style, file);
}

void rf_print_csv_text(const char *text, FILE *file) {
  const char *first = text;
  while (*first == ' ' || (*first && iscntrl((unsigned char)*first))) first++;
  const bool quoted = strpbrk(text, ",;\"") != NULL;
  if (quoted) putc_unlocked('"', file);
  if (*first && strchr("=+-@", *first)) putc_unlocked('\'', file);
  for (const char *at = text; *at; at++) {
    if (*at == '"') putc_unlocked('"', file);
    putc_unlocked(iscntrl((unsigned char)*at) ? ' ' : *at, file);
  }
  if (quoted) putc_unlocked('"', file);
}

static void print_csv_value(const json_t *row, const rf_column *column, FILE *file) {
  const json_t *value = json_object_get(row, column->key);
  if (is_unknown(value, column)) fputs("unknown", file);
  if (json_is_string(value)) rf_print_csv_text(json_string_value(value), file);
  if (json_is_integer(value)) fprintf(file, "%lld", json_integer_value(value));
  if (json_is_real(value)) fprintf(file, "%.7g", json_real_value(value));
  if (json_is_boolean(value)) fputc(json_is_true(value) ? '1' : '0', file);
}

static void print_csv(const layout *table, const json_t *rows, FILE *file) {
  for (int i = 0; i < table->count; i++) {
    rf_print_csv_text(table->columns[i].column->key, file);
    fputc(i + 1 < table->count ? ',' : '\n', file);
  }
  for (size_t r = 0; r < json_array_size(rows); r++)
    for (int i = 0; i < table->count; i++) {
      print_csv_value(json_array_get(rows, r), table->columns[i].column, file);
      fputc(i + 1 < table->count ? ',' : '\n', file);
    }
}

void rf_print_rows(const rf_column *columns, const json_t *rows, rf_style style, FILE *file) {
  layout table = {0};
  add_columns(&table, columns, rows, style);
  if (style == RF_CSV)
    print_csv(&table, rows, file);
  else
    print_table(&table, rows, style, file);
}

static void print_page(const rf_report *report, const layout *results, rf_style style, FILE *file) {
  const bool markdown = style == RF_MARKDOWN;
  const char *title = rf_get_text(report->document, "title");
  if (title) fprintf(file, "%s%s\n", markdown ? "## " : "", rf_inert_text(title, style).text);
  print_table(results, report->results, style, file);
  rf_print_rows(report->summary_columns, report->summary, style, file);
  for (const rf_appendix *appendix = report->appendices; appendix && appendix->key; appendix++)
    rf_print_rows(appendix->columns, json_object_get(report->document, appendix->key), style, file);
  for (size_t i = 0; i < json_array_size(report->notes); i++)
    fprintf(file, "%s%s%s\n", i ? "" : "\n", markdown ? "- " : "",
            rf_inert_text(json_string_value(json_array_get(report->notes, i)), style).text);
}

void rf_print_report(const rf_report *report, rf_style style, FILE *file) {
  if (style == RF_JSON) {
    const int digits = report->json_digits ? report->json_digits : 7;
    json_dumpf(report->document, file, JSON_INDENT(1) | JSON_REAL_PRECISION(digits));
    fputc('\n', file);
    return;
  }
  layout results = {0};
  for (int i = 0; i < RF_COUNT(report->result_columns); i++)
    add_columns(&results, report->result_columns[i], report->results, style);
  if (style == RF_CSV)
    print_csv(&results, report->results, file);
  else
    print_page(report, &results, style, file);
}
