#include "lab/explain/shape_rows.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "lab/report/print.h"

typedef enum content {
  TEXT,
  WORD,
  SIZE,
  FLAG,
  TIME_US,
  TIME_MS,
  GPU,
  PREDICTED_US,
  LIMIT,
  LIMIT_US,
  DISTANCE,
  VS_PREDICTED,
  REFUSAL,
  CONTENTS
} content;

static const char *const names[CONTENTS] = {[TIME_US] = "time_us",
                                            [TIME_MS] = "time_ms",
                                            [GPU] = "gpu",
                                            [PREDICTED_US] = "predicted_us",
                                            [LIMIT] = "limit",
                                            [LIMIT_US] = "limit_us",
                                            [DISTANCE] = "distance",
                                            [VS_PREDICTED] = "vs_predicted",
                                            [REFUSAL] = "not_predicted"};

typedef struct rf_written_column {
  const char *name;
  content content;
  int cell; /* Of the file's row. */
} column;

/* `text` is NULL for none. */
typedef struct value {
  const char *text;
  bool is_number;
  char room[40];
} value;

static content content_of(const rf_field *field, const char *heading) {
  for (content c = TIME_US; c < CONTENTS; c++)
    if (rf_same_name(heading, names[c])) return c;
  if (!field || strcmp(field->name, "name") == 0) return TEXT;
  if (strcmp(field->name, "op") == 0) return WORD;
  return !field->value ? FLAG : strcmp(field->value, "SIZE") == 0 ? SIZE : WORD;
}

/* An earlier prediction's columns give way to the new ones. */
static rafter_status plan_columns(rf_row_writer *w, const rf_csv_row *row, FILE *csv) {
  w->columns = calloc((size_t)row->count + CONTENTS, sizeof *w->columns);
  if (!w->columns) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the columns");
  bool has[CONTENTS] = {false};
  for (int i = 0; i < row->count; i++) {
    const rf_field *field = row->fields[i];
    const content c = content_of(field, row->headings[i]);
    if (c >= PREDICTED_US || !row->headings[i][0]) continue;
    w->columns[w->count++] = (column){field ? field->name : row->headings[i], c, i};
    has[c] = true;
  }
  if (!has[GPU]) w->columns[w->count++] = (column){names[GPU], GPU, 0};
  w->given = w->count;
  for (content c = PREDICTED_US; c < CONTENTS; c++)
    if (has[TIME_US] || has[TIME_MS] || (c != DISTANCE && c != VS_PREDICTED))
      w->columns[w->count++] = (column){names[c], c, 0};
  for (int i = 0; csv && i < w->count; i++) {
    rf_print_csv_text(w->columns[i].name, csv);
    putc_unlocked(i + 1 < w->count ? ',' : '\n', csv);
  }
  return RAFTER_OK;
}

/* Rounds to so many digits, or to a whole number. printf would take a fifth of a row's time. */
static void set_number(value *v, double number, int digits) {
  if (!isfinite(number)) return;
  v->text = v->room;
  v->is_number = true;
  if (number < 1e-6 || number > 1e15) {
    snprintf(v->room, sizeof v->room, "%.*g", digits, number);
    return;
  }
  int decimals = (int)fmax(0, digits - 1 - floor(log10(number)));
  double scale = 1;
  for (int i = 0; i < decimals; i++) scale *= 10;
  int64_t rest = llround(number * scale);
  for (; decimals && rest % 10 == 0; decimals--) rest /= 10;
  char *at = v->room + sizeof v->room - 1;
  for (int place = 0; rest || place <= decimals; place++, rest /= 10) {
    if (place && place == decimals) *--at = '.';
    *--at = (char)('0' + rest % 10);
  }
  v->text = at;
}

static bool is_plain_integer(const char *text) {
  const size_t digits = strspn(text, "0123456789");
  return digits && !text[digits] && (text[0] != '0' || digits == 1);
}

static void set_setting(value *v, const column *c, const json_t *record, const char *cell) {
  int64_t size = 0;
  bool flag = false;
  v->text = cell;
  if (c->content == WORD) {
    if (strlen(cell) >= sizeof v->room) return;
    for (size_t i = 0; cell[i]; i++) v->room[i] = (char)tolower((unsigned char)cell[i]);
    v->text = v->room;
  } else if (is_plain_integer(cell)) {
    v->is_number = true;
  } else if (c->content == FLAG) {
    if (rf_read_flag(record, c->name, &flag) == RAFTER_OK) set_number(v, flag, 1);
  } else if (rf_read_integer(record, c->name, -1, INT32_MAX, &size) == RAFTER_OK) {
    set_number(v, (double)size, 10);
  }
}

static void find_given(value *v, const column *c, const rf_csv_row *row,
                       const rf_predicted_row *p) {
  const char *cell = row->cells[c->cell];
  switch (c->content) {
  case TEXT: v->text = cell[0] ? cell : NULL; break;
  case TIME_US: set_number(v, p->time_us, 12); break;
  case TIME_MS: set_number(v, p->time_us / 1e3, 12); break;
  case GPU: v->text = p->platform->name; break;
  default:
    if (cell[0]) set_setting(v, c, row->record, cell);
  }
}

static void find_predicted(value *v, const column *c, const rf_predicted_row *p) {
  const rf_prediction *prediction = &p->prediction;
  switch (c->content) {
  case PREDICTED_US: set_number(v, prediction->us, 6); break;
  case LIMIT:
    if (!p->refusal[0]) v->text = rf_choice_name(rf_resources, (int)prediction->limit);
    break;
  case LIMIT_US: set_number(v, rf_limit_us(prediction), 6); break;
  case DISTANCE: set_number(v, rf_distance(p), 4); break;
  case VS_PREDICTED: set_number(v, p->time_us / prediction->us, 4); break;
  default: v->text = p->refusal[0] ? p->refusal : NULL;
  }
}

/* The text is valid UTF-8. A million rows leave no time to build a tree for each. */
static void print_json_text(const char *text, FILE *file) {
  putc_unlocked('"', file);
  for (; *text; text++)
    if (*text == '"' || *text == '\\' || iscntrl((unsigned char)*text))
      fprintf(file, "\\u%04x", *text);
    else
      putc_unlocked(*text, file);
  putc_unlocked('"', file);
}

static void print_member(const char *name, const value *v, FILE *file) {
  print_json_text(name, file);
  fputs(": ", file);
  if (v->text && !v->is_number)
    print_json_text(v->text, file);
  else
    fputs(v->text ? v->text : "null", file);
}

/* It starts like a formula, but is none. */
static bool is_negative_number(const char *text) {
  return text && text[0] == '-' && text[1] && !text[1 + strspn(text + 1, "0123456789.")];
}

static void print_cell(const value *v, FILE *file) {
  if (v->is_number || is_negative_number(v->text))
    fputs(v->text, file);
  else if (v->text)
    rf_print_csv_text(v->text, file);
}

static void write_value(const column *c, const value *v, bool is_last, rf_row_files files) {
  if (files.csv) {
    print_cell(v, files.csv);
    putc_unlocked(is_last ? '\n' : ',', files.csv);
  }
  if (files.json) {
    print_member(c->name, v, files.json);
    fputs(is_last ? "}" : ", ", files.json);
  }
}

rafter_status rf_write_given(rf_row_writer *writer, const rf_csv_row *row,
                             const rf_predicted_row *predicted, rf_row_files files) {
  if (!files.csv && !files.json) return RAFTER_OK;
  if (files.json) fputs(writer->columns ? ",\n  {" : "  {", files.json);
  if (!writer->columns) RF_TRY(plan_columns(writer, row, files.csv));
  for (int i = 0; i < writer->given; i++) {
    value v = {0};
    find_given(&v, &writer->columns[i], row, predicted);
    write_value(&writer->columns[i], &v, false, files);
  }
  return RAFTER_OK;
}

void rf_write_predicted(const rf_row_writer *writer, const rf_predicted_row *predicted,
                        rf_row_files files) {
  for (int i = writer->given; i < writer->count; i++) {
    value v = {0};
    find_predicted(&v, &writer->columns[i], predicted);
    write_value(&writer->columns[i], &v, i + 1 == writer->count, files);
  }
}

void rf_close_row_writer(rf_row_writer *writer) { free(writer->columns); }
