#include "lab/input/json_file.h"

#include <stdlib.h>
#include <string.h>

#include "lab/input/text_file.h"

static char *end_of_string(char *quote) {
  char *at = quote + 1;
  while (*at && *at != '"' && *at != '\n') at += *at == '\\' && at[1] ? 2 : 1;
  return *at == '"' ? at : at - 1;
}

/* Spaces keep the columns in the parser's messages right. */
static void replace_non_finite(char *at) {
  const size_t length = !strncmp(at, "NaN", 3) ? 3 : !strncmp(at, "Infinity", 8) ? 8 : 0;
  if (!length) return;
  memset(at, ' ', length);
  *at = '0';
}

/* Also checks the limits, since a tree takes up to a hundred times its text's size. */
static rafter_status prepare(const char *source, char *text) {
  if (strlen(text) > RF_LARGEST_JSON_FILE)
    return RF_FAIL(RAFTER_FILE_ERROR, "%s is larger than %d MiB, which is the limit", source,
                   RF_LARGEST_JSON_FILE >> 20);
  int depth = 0;
  int values = 0;
  int line = 1;
  for (char *at = text; *at; at++) {
    line += *at == '\n';
    depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
    values += *at == ',' || *at == '{' || *at == '[';
    if (depth > RF_DEEPEST_JSON || values > RF_MOST_JSON_VALUES)
      return RF_FAIL(RAFTER_FILE_ERROR, "%s, line %d: the limit is %d values, nested %d deep",
                     source, line, RF_MOST_JSON_VALUES, RF_DEEPEST_JSON);
    if (*at == '"')
      at = end_of_string(at);
    else
      replace_non_finite(at);
  }
  return RAFTER_OK;
}

static rafter_status parse(const char *source, char *text, json_t **object) {
  RF_TRY(prepare(source, text));
  json_error_t error;
  *object = json_loads(text, JSON_REJECT_DUPLICATES | JSON_DECODE_INT_AS_REAL, &error);
  if (!*object)
    return RF_FAIL(RAFTER_FILE_ERROR, "%s, line %d, column %d: bad JSON: %s", source, error.line,
                   error.column, error.text);
  if (json_is_object(*object)) return RAFTER_OK;
  json_decref(*object);
  *object = NULL;
  return RF_FAIL(RAFTER_FILE_ERROR, "%s holds a list; it must hold an object", source);
}

rafter_status rf_read_json_file(const char *path, json_t **object) {
  char *text = NULL;
  *object = NULL;
  RF_TRY(rf_read_text_file(path, &text));
  const rafter_status status = parse(rf_source_name(path), text, object);
  free(text);
  return status;
}
