#include "lab/input/fields.h"

#include <ctype.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RECORDS = 100000, LONGEST_NUMBER = 48 };

void rf_list_name(rf_name_list *list, const char *name) {
  const size_t used = strlen(list->text);
  snprintf(list->text + used, sizeof list->text - used, "%s%s", used ? ", " : "", name);
}

rf_text rf_option_name(const char *name) {
  rf_text option;
  snprintf(option.text, sizeof option.text, "--%s", name);
  for (char *c = option.text; (c = strchr(c, '_'));) *c = '-';
  return option;
}

/* The next letter or digit in lower case, or zero at the end. A micro sign or a mu counts as u. */
static int take_letter(const char **text) {
  while (**text && (isspace((unsigned char)**text) || ispunct((unsigned char)**text))) ++*text;
  const unsigned char c = (unsigned char)**text;
  if (!c) return 0;
  const unsigned char next = (unsigned char)*++*text;
  const bool is_micro = (c == 0xC2 && next == 0xB5) || (c == 0xCE && next == 0xBC);
  if (is_micro) ++*text;
  return is_micro ? 'u' : tolower(c);
}

bool rf_same_name(const char *a, const char *b) {
  for (;;) {
    const int letter = take_letter(&a);
    if (letter != take_letter(&b)) return false;
    if (!letter) return true;
  }
}

bool rf_name_matches(const char *patterns, const char *name) {
  for (const char *next = patterns;; next++) {
    const size_t length = strcspn(next, ",");
    char pattern[512];
    snprintf(pattern, sizeof pattern, "%.*s", (int)length, next);
    if (fnmatch(pattern, name, 0) == 0) return true;
    next += length;
    if (!*next) return false;
  }
}

const rf_field *rf_find_field(const rf_field *fields, const char *name) {
  for (; fields && fields->name; fields++)
    if (rf_same_name(fields->name, name)) return fields;
  return NULL;
}

const char *rf_choice_name(const rf_choice *choices, int value) {
  while (choices->name && choices->value != value) choices++;
  return choices->name;
}

rafter_status rf_refuse_field(const json_t *record, const char *name, const char *format, ...) {
  char advice[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(advice, sizeof advice, format, arguments);
  va_end(arguments);

  const char *where = rf_get_text(record, "where");
  const char *given = rf_get_text(record, name);
  char value[96] = "missing";
  if (given) snprintf(value, sizeof value, "\"%.80s\"", given);
  if (where) return RF_INVALID("%s: %s is %s; it must be %s", where, name, value, advice);
  return RF_INVALID("%s is %s; it must be %s", rf_option_name(name).text, value, advice);
}

rafter_status rf_require_fields(const json_t *record, const rf_field *fields) {
  for (; fields->name; fields++)
    if (fields->required && !rf_get_text(record, fields->name))
      return rf_refuse_field(record, fields->name, "given%s",
                             rf_get_text(record, "where") ? " in every row" : "");
  return RAFTER_OK;
}

/* A decimal number, with a point or a comma; NaN if the text is anything else. */
static double parse_decimal(const char *text) {
  char copy[LONGEST_NUMBER];
  const size_t length = strlen(text);
  if (length == 0 || length >= sizeof copy || strspn(text, "0123456789+-.,eE") != length)
    return NAN;
  memcpy(copy, text, length + 1);
  char *comma = strchr(copy, ',');
  if (comma) *comma = '.';
  char *end = NULL;
  const double value = strtod(copy, &end);
  return *end ? NAN : value;
}

/* A number with its thousands set apart, as in 16,384 or 16.384,00; NaN if it is anything else. */
static double parse_grouped(const char *text) {
  static const char digits[] = "0123456789";
  size_t length = strspn(text, digits);
  const char separator = text[length];
  if (length < 1 || length > 3 || text[0] == '0' || !separator || !strchr(",. '_", separator))
    return NAN;
  char plain[LONGEST_NUMBER];
  if (strlen(text) >= sizeof plain || strpbrk(text, "eE")) return NAN;
  memcpy(plain, text, length);
  const char *rest = text + length;
  for (; *rest == separator; rest += 4, length += 3) {
    if (strspn(rest + 1, digits) != 3) return NAN;
    memcpy(plain + length, rest + 1, 3);
  }
  memcpy(plain + length, rest, strlen(rest) + 1);
  return parse_decimal(plain);
}

char rf_decimal_mark_in(const char *text) {
  const char *mark = strpbrk(text, ".,");
  return mark && !isnan(parse_decimal(text)) && isnan(parse_grouped(text)) ? *mark : '\0';
}

static bool is_whole(double value) { return value == floor(value); }

rafter_status rf_read_integer(const json_t *record, const char *name, int64_t low, int64_t high,
                              int64_t *value) {
  const char *text = rf_get_text(record, name);
  if (!text) return RAFTER_OK;
  const double decimal = parse_decimal(text);
  const double grouped = parse_grouped(text);
  if (is_whole(decimal) && is_whole(grouped))
    return rf_refuse_field(record, name, "written as %.0f or as %.0f, since it could be either",
                           decimal, grouped);
  const double number = is_whole(decimal) ? decimal : grouped;
  if (!is_whole(number) || number < (double)low || number > (double)high)
    return rf_refuse_field(record, name, "a whole number from %" PRId64 " to %" PRId64, low, high);
  *value = (int64_t)number;
  return RAFTER_OK;
}

rafter_status rf_read_number(const json_t *record, const char *name, double low, double high,
                             double *value) {
  const char *text = rf_get_text(record, name);
  if (!text) return RAFTER_OK;
  const double number = parse_decimal(text);
  if (!(number >= low && number <= high))
    return rf_refuse_field(record, name, "a number from %g to %g", low, high);
  *value = number;
  return RAFTER_OK;
}

rafter_status rf_read_measure(const json_t *record, const char *name, double low, double high,
                              double *value) {
  const char *text = rf_get_text(record, name);
  const double grouped = text ? parse_grouped(text) : NAN;
  if (!(grouped >= low && grouped <= high)) return rf_read_number(record, name, low, high, value);
  const double decimal = parse_decimal(text);
  const bool both_fit = decimal >= low && decimal <= high;
  const char *mark = rf_get_text(record, RF_DECIMAL_MARK);
  if (both_fit && !(mark && strstr(text, mark)))
    return rf_refuse_field(record, name, "written as %.4f or as %.0f, since it could be either",
                           decimal, grouped);
  *value = both_fit ? decimal : grouped;
  return RAFTER_OK;
}

rafter_status rf_read_flag(const json_t *record, const char *name, bool *value) {
  static const rf_choice words[] = {{"false", 0}, {"true", 1}, {"no", 0}, {"yes", 1},
                                    {"n", 0},     {"y", 1},    {0}};
  const char *text = rf_get_text(record, name);
  if (!text) return RAFTER_OK;
  const double number = parse_decimal(text);
  int flag = number == 1;
  if (number != 0 && number != 1 && rf_read_choice(record, name, words, &flag) != RAFTER_OK)
    return rf_refuse_field(record, name, "0, 1, false or true");
  *value = flag;
  return RAFTER_OK;
}

rafter_status rf_read_choice(const json_t *record, const char *name, const rf_choice *choices,
                             int *value) {
  const char *text = rf_get_text(record, name);
  if (!text) return RAFTER_OK;
  rf_name_list names = {""};
  for (const rf_choice *choice = choices; choice->name; choice++) {
    if (rf_same_name(text, choice->name)) {
      *value = choice->value;
      return RAFTER_OK;
    }
    if (rf_choice_name(choices, choice->value) == choice->name) rf_list_name(&names, choice->name);
  }
  return rf_refuse_field(record, name, "one of %s", names.text);
}

json_t *rf_split(const char *list, char separator) {
  json_t *items = json_array();
  for (const char *item = list;; item++) {
    item += strspn(item, " ");
    const size_t length = strcspn(item, (char[]){separator, '\0'});
    size_t trimmed = length;
    while (trimmed && item[trimmed - 1] == ' ') trimmed--;
    json_array_append_new(items, rf_json_text("%.*s", (int)trimmed, item));
    item += length;
    if (!*item) return items;
  }
}

rafter_status rf_cross_records(json_t *records, const json_t *variants) {
  const size_t count = json_array_size(records) * json_array_size(variants);
  if (count > MOST_RECORDS)
    return RF_INVALID("the lists give %zu cases or more; at most %d can be run", count,
                      MOST_RECORDS);
  json_t *originals = json_copy(records);
  json_array_clear(records);
  for (size_t i = 0; i < json_array_size(originals); i++)
    for (size_t j = 0; j < json_array_size(variants); j++) {
      json_t *copy = json_copy(json_array_get(originals, i));
      json_object_update(copy, json_array_get(variants, j));
      json_array_append_new(records, copy);
    }
  json_decref(originals);
  return RAFTER_OK;
}

rafter_status rf_vary_records(json_t *records, const char *name, const char *list) {
  json_t *variants = rf_split(list, ',');
  for (size_t i = 0; i < json_array_size(variants); i++)
    json_array_set_new(variants, i, json_pack("{sO}", name, json_array_get(variants, i)));
  const rafter_status status = rf_cross_records(records, variants);
  json_decref(variants);
  return status;
}
