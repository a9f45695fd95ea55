/* Records: named values as people type them, from options, rows of a file or presets.
 *
 * A record is a JSON object of strings. Its member "where", if any, says where it came from. */
#pragma once

#include "core/tensor.h"
#include "lab/json.h"

/* A record's member that is "." or ",", if its file shows which of them marks decimals. */
#define RF_DECIMAL_MARK "decimal mark"

/* A column of a file, or an option. A list of them ends with a NULL name. */
typedef struct rf_field {
  const char *name;  /* In lower case, with underscores. */
  const char *value; /* What help calls its value; NULL for a flag. */
  const char *help;  /* NULL for a column that is not an option. */
  bool required;
} rf_field;

/* A list of them ends with a NULL name. Several names may share a value; messages list the first.
 */
typedef struct rf_choice {
  const char *name;
  int value;
} rf_choice;

/* Names for a message, with commas between them. It starts empty. */
typedef struct rf_name_list {
  char text[320];
} rf_name_list;

void rf_list_name(rf_name_list *list, const char *name);

/* A field's name as an option is typed: "head_dim" gives "--head-dim". */
rf_text rf_option_name(const char *name);

/* Whether two names are equal but for case, spaces and punctuation. */
bool rf_same_name(const char *a, const char *b);

/* Whether a name matches one of a list of shell patterns, separated by commas. */
bool rf_name_matches(const char *patterns, const char *name);

const rf_field *rf_find_field(const rf_field *fields, const char *name);
const char *rf_choice_name(const rf_choice *choices, int value);

/* Each leaves `value` alone if the record lacks the field. */
rafter_status rf_read_integer(const json_t *record, const char *name, int64_t low, int64_t high,
                              int64_t *value);
rafter_status rf_read_number(const json_t *record, const char *name, double low, double high,
                             double *value);
rafter_status rf_read_flag(const json_t *record, const char *name, bool *value);
rafter_status rf_read_choice(const json_t *record, const char *name, const rf_choice *choices,
                             int *value);

/* As rf_read_number, but thousands may be set apart. The range decides what 1,792 is, or else
 * the file's decimal mark. */
rafter_status rf_read_measure(const json_t *record, const char *name, double low, double high,
                              double *value);

/* The point or comma in a number that can only be a decimal mark, as in 5,31; otherwise zero. */
char rf_decimal_mark_in(const char *text);

/* Fails with the field's origin, name and value, and then "it must be " and the formatted text. */
rafter_status rf_refuse_field(const json_t *record, const char *name, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Refuses a record that lacks one of the required fields. */
rafter_status rf_require_fields(const json_t *record, const rf_field *fields);

/* Splits a list at `separator`, into a new array of strings. */
json_t *rf_split(const char *list, char separator);

/* Replaces each record by one copy for each of `variants`, with that variant's members set. */
rafter_status rf_cross_records(json_t *records, const json_t *variants);

/* The same, for the values of one field in a list that is separated by commas. */
rafter_status rf_vary_records(json_t *records, const char *name, const char *list);
