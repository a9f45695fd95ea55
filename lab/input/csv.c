#include "lab/input/csv.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Nsight Compute's exports have thousands of columns. */
enum { MOST_COLUMNS = 8192, LONGEST_ROW = 1 << 19, MOST_TITLE_ROWS = 100, MOST_RECORDS = 100000 };
enum { LONGEST_VALUE = 1024, ROWS_SEEN_AHEAD = 1000 };

typedef struct split_row {
  int count;
  bool is_too_long, has_open_quote;
  const char *cells[MOST_COLUMNS];
  char text[LONGEST_ROW + MOST_COLUMNS];
} split_row;

typedef struct reader {
  rf_text_stream stream;
  const rf_field *const *kinds;
  char delimiter;
  const char *decimal_mark; /* NULL if the file has both. */
  int64_t line, row_line;   /* Of `next`, and of the latest row's start. */
  split_row header, row;
  const rf_field *fields[MOST_COLUMNS];
  const char *next; /* In the window, which holds a whole row from here on. */
  size_t length;
  char window[2 * LONGEST_ROW];
} reader;

static rafter_status slide_window(reader *r) {
  const size_t left = r->length - (size_t)(r->next - r->window);
  if (left > LONGEST_ROW || rf_text_ended(&r->stream)) return RAFTER_OK;
  r->next = memmove(r->window, r->next, left);
  r->length = left;
  return rf_text_fill(&r->stream, r->window, sizeof r->window, &r->length);
}

static bool is_padding(const reader *r, char c) {
  return c == ' ' || (c == '\t' && r->delimiter != '\t');
}

/* Copies up to the next delimiter, the line's end or `limit`, and returns the copy's end. */
static char *read_cell(reader *r, const char *limit, char *cell, bool *quoted) {
  char *out = cell;
  while (is_padding(r, *r->next)) r->next++;
  *quoted = *r->next == '"';
  for (r->next += *quoted; *r->next && r->next < limit; r->next++) {
    const char c = *r->next;
    if (!*quoted && (c == r->delimiter || c == '\n')) break;
    r->line += c == '\n';
    if (*quoted && c == '"') {
      *quoted = r->next[1] == '"';
      if (!*quoted) continue;
      r->next++;
    }
    if (out > cell || c != ' ') *out++ = c;
  }
  while (out > cell && (out[-1] == ' ' || out[-1] == '\t')) out--;
  *out = '\0';
  return out + 1;
}

/* A name may start with "#" too, but its row then has more cells. */
static bool starts_comment(const reader *r) {
  if (*r->next != '#') return strncmp(r->next, "```", 3) == 0;
  return r->next[1] == ' ' || !memchr(r->next, r->delimiter, strcspn(r->next, "\n"));
}

static void read_row(reader *r, split_row *row) {
  const char *limit = r->next + LONGEST_ROW;
  char *out = row->text;
  r->row_line = r->line;
  row->count = 0;
  if (starts_comment(r)) r->next += strcspn(r->next, "\n");
  for (bool more = true; more;) {
    row->cells[row->count++] = out;
    out = read_cell(r, limit, out, &row->has_open_quote);
    more = *r->next == r->delimiter;
    row->is_too_long = r->next >= limit || (more && row->count == MOST_COLUMNS);
    if (row->is_too_long) return;
    if (*r->next) r->next++;
  }
  r->line++;
}

static int count_named(const split_row *row, const char *name) {
  int count = 0;
  for (int i = 0; i < row->count; i++) count += rf_same_name(row->cells[i], name);
  return count;
}

static bool names_required_fields(const split_row *row, const rf_field *fields) {
  bool any = false;
  for (; fields->name; fields++) {
    if (fields->required && count_named(row, fields->name) == 0) return false;
    any |= fields->required;
  }
  return any;
}

static bool is_header(const reader *r, const split_row *row) {
  for (const rf_field *const *kind = r->kinds; *kind; kind++)
    if (names_required_fields(row, *kind)) return true;
  return false;
}

static rafter_status refuse_headless(const reader *r) {
  char choices[400] = "";
  for (const rf_field *const *kind = r->kinds; *kind; kind++) {
    rf_name_list names = {""};
    for (const rf_field *field = *kind; field->name; field++)
      if (field->required) rf_list_name(&names, field->name);
    const size_t used = strlen(choices);
    if (names.text[0])
      snprintf(choices + used, sizeof choices - used, "%s%s", used ? "; or " : "", names.text);
  }
  return RF_FAIL(RAFTER_FILE_ERROR,
                 "%s has no header; one of its first %d lines, with at most %d cells and %d KiB, "
                 "must name the columns %s",
                 r->stream.source, MOST_TITLE_ROWS, MOST_COLUMNS, LONGEST_ROW >> 10, choices);
}

static rafter_status find_header(reader *r) {
  r->next = r->window;
  RF_TRY(slide_window(r));
  for (const char *delimiter = ",;\t| "; *delimiter; delimiter++) {
    r->next = r->window;
    r->delimiter = *delimiter;
    for (r->line = 1; r->line <= MOST_TITLE_ROWS && *r->next;) {
      read_row(r, &r->header);
      if (r->header.is_too_long) break;
      if (is_header(r, &r->header)) return RAFTER_OK;
    }
  }
  return refuse_headless(r);
}

static rafter_status match_fields(reader *r) {
  for (int i = 0; i < r->header.count; i++) {
    const rf_field *field = NULL;
    for (const rf_field *const *kind = r->kinds; *kind && !field; kind++)
      field = rf_find_field(*kind, r->header.cells[i]);
    if (field && count_named(&r->header, field->name) > 1)
      return RF_FAIL(RAFTER_FILE_ERROR,
                     "%s, line %" PRId64 ": two columns are named %s; remove one", r->stream.source,
                     r->row_line, field->name);
    r->fields[i] = field;
  }
  return RAFTER_OK;
}

/* Looks ahead for numbers that show the mark. Failing that, a file has semicolons because it has
 * decimal commas. */
static void find_decimal_mark(reader *r) {
  const char *const start = r->next;
  const int64_t line = r->line;
  bool has_point = false;
  bool has_comma = false;
  while (*r->next && r->line < line + ROWS_SEEN_AHEAD) {
    read_row(r, &r->row);
    if (r->row.is_too_long) break;
    for (int i = 0; i < r->row.count && i < r->header.count; i++) {
      const char mark = r->fields[i] ? rf_decimal_mark_in(r->row.cells[i]) : '\0';
      has_point |= mark == '.';
      has_comma |= mark == ',';
    }
  }
  if (!has_point && !has_comma) has_comma = r->delimiter == ';';
  r->decimal_mark = !has_comma ? "." : has_point ? NULL : ",";
  r->next = start;
  r->line = line;
}

/* Also true of the rule under a Markdown table's header. */
static bool is_blank(const split_row *row) {
  for (int i = 0; i < row->count; i++)
    if (row->cells[i][strspn(row->cells[i], "-:")]) return false;
  return true;
}

/* A spreadsheet's sums would pass for one more case. */
static bool is_total(const split_row *row) {
  return rf_same_name(row->cells[0], "total") || rf_same_name(row->cells[0], "sum");
}

static bool repeats_header(const reader *r) {
  for (int i = 0; i < r->row.count; i++)
    if (i >= r->header.count || !rf_same_name(r->row.cells[i], r->header.cells[i])) return false;
  return r->row.count == r->header.count;
}

/* Leaves the row with as many cells as the header. */
static rafter_status check_row(reader *r, const char *where) {
  split_row *row = &r->row;
  if (row->has_open_quote) return RF_FAIL(RAFTER_FILE_ERROR, "%s: a quote is never closed", where);
  if (row->is_too_long)
    return RF_FAIL(RAFTER_FILE_ERROR, "%s is too long; a row may have %d cells and %d KiB", where,
                   MOST_COLUMNS, LONGEST_ROW >> 10);
  while (row->count > rf_max(r->header.count, 1) && !row->cells[row->count - 1][0]) row->count--;
  if (row->count > r->header.count)
    return RF_FAIL(RAFTER_FILE_ERROR,
                   "%s has %d cells, and the header %d; put quotes around a value that holds the "
                   "delimiter",
                   where, row->count, r->header.count);
  while (row->count < r->header.count) row->cells[row->count++] = "";
  return RAFTER_OK;
}

/* The stream gives valid UTF-8, which only a cut could spoil. */
static json_t *cell_value(const char *cell) {
  return strlen(cell) <= LONGEST_VALUE ? json_string_nocheck(cell)
                                       : rf_json_text("%.*s", LONGEST_VALUE, cell);
}

static rafter_status visit_row(reader *r, json_t *record, rf_csv_visitor *visit, void *context) {
  json_object_clear(record);
  rf_set_text(record, "where", "%s, line %" PRId64, r->stream.source, r->row_line);
  RF_TRY(check_row(r, rf_get_text(record, "where")));
  if (r->decimal_mark) json_object_set_new(record, RF_DECIMAL_MARK, json_string(r->decimal_mark));
  for (int i = 0; i < r->row.count; i++)
    if (r->fields[i] && r->row.cells[i][0])
      json_object_set_new_nocheck(record, r->fields[i]->name, cell_value(r->row.cells[i]));
  const rf_csv_row row = {.record = record,
                          .line = r->row_line,
                          .count = r->row.count,
                          .headings = r->header.cells,
                          .cells = r->row.cells,
                          .fields = r->fields};
  return visit(&row, context);
}

static rafter_status visit_rows(reader *r, json_t *record, rf_csv_visitor *visit, void *context) {
  RF_TRY(find_header(r));
  RF_TRY(match_fields(r));
  find_decimal_mark(r);
  bool any = false;
  for (;;) {
    RF_TRY(slide_window(r));
    if (!*r->next) break;
    read_row(r, &r->row);
    const bool is_whole = !r->row.is_too_long && !r->row.has_open_quote;
    if (is_whole && (is_blank(&r->row) || is_total(&r->row) || repeats_header(r))) continue;
    RF_TRY(visit_row(r, record, visit, context));
    any = true;
  }
  if (any) return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR, "%s has no rows under its header", r->stream.source);
}

/* Reads `text`, or if that is NULL the file `name`. */
static rafter_status stream(const char *name, const char *text, const rf_field *const *kinds,
                            rf_csv_visitor *visit, void *context) {
  reader *r = calloc(1, sizeof *r);
  if (!r) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "no memory to read %s", name);
  r->kinds = kinds;
  json_t *record = json_object();
  rafter_status status =
      text ? rf_text_open_memory(name, text, &r->stream) : rf_text_open(name, &r->stream);
  if (status == RAFTER_OK) status = visit_rows(r, record, visit, context);
  rf_text_close(&r->stream);
  json_decref(record);
  free(r);
  return status;
}

rafter_status rf_stream_csv(const char *path, const rf_field *const *kinds, rf_csv_visitor *visit,
                            void *context) {
  return stream(path, NULL, kinds, visit, context);
}

typedef struct collection {
  const rf_field *fields;
  bool keeps_all;
  json_t *records;
} collection;

static rafter_status collect_row(const rf_csv_row *row, void *context) {
  const collection *c = context;
  if (json_array_size(c->records) >= MOST_RECORDS)
    return RF_FAIL(RAFTER_FILE_ERROR, "%s: this command takes at most %d rows; split the file",
                   rf_get_text(row->record, "where"), MOST_RECORDS);
  if (!c->keeps_all) RF_TRY(rf_require_fields(row->record, c->fields));
  json_t *record = json_copy(row->record);
  json_array_append_new(c->records, record);
  for (int i = 0; c->keeps_all && i < row->count; i++)
    if (!row->fields[i] && row->cells[i][0] && strcmp(row->headings[i], "where") != 0)
      json_object_set_new(record, row->headings[i], cell_value(row->cells[i]));
  return RAFTER_OK;
}

static rafter_status collect(const char *name, const char *text, collection c) {
  return stream(name, text, (const rf_field *[]){c.fields, NULL}, collect_row, &c);
}

rafter_status rf_read_csv(const char *path, const rf_field *fields, json_t *records) {
  return collect(path, NULL, (collection){fields, false, records});
}

rafter_status rf_parse_csv(const char *source, const char *text, const rf_field *fields,
                           json_t *records) {
  return collect(source, text, (collection){fields, false, records});
}

rafter_status rf_read_whole_csv(const char *path, const rf_field *fields, json_t *records) {
  return collect(path, NULL, (collection){fields, true, records});
}

rafter_status rf_parse_whole_csv(const char *source, const char *text, const rf_field *fields,
                                 json_t *records) {
  return collect(source, text, (collection){fields, true, records});
}
