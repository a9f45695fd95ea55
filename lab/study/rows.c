/* Choosing and making the rows that sections show. */
#include <string.h>

#include "lab/study/sections.h"

json_t *rf_keep(const rf_study *study, json_t *value) {
  json_array_append_new(study->kept, value);
  return value;
}

/* "a=1 b=2" as an object of strings. */
static json_t *parse_pairs(const rf_study *study, const char *pairs) {
  json_t *object = rf_keep(study, json_object());
  const json_t *words = rf_keep(study, rf_split(pairs, ' '));
  for (size_t i = 0; i < json_array_size(words); i++) {
    const char *word = json_string_value(json_array_get(words, i));
    const char *equals = strchr(word, '=');
    if (equals)
      json_object_setn_new(object, word, (size_t)(equals - word), json_string(equals + 1));
  }
  return object;
}

static bool matches(const json_t *value, const char *patterns) {
  if (json_is_boolean(value)) return rf_name_matches(patterns, json_is_true(value) ? "1" : "0");
  char number[32];
  snprintf(number, sizeof number, "%.15g", json_number_value(value));
  if (json_is_number(value)) return rf_name_matches(patterns, number);
  return json_is_string(value) && rf_name_matches(patterns, json_string_value(value));
}

static json_t *find_most(const rf_study *study, const json_t *rows, const char *key) {
  json_t *most = rf_keep(study, json_object());
  for (size_t i = 0; i < json_array_size(rows); i++) {
    const json_t *row = json_array_get(rows, i);
    if (rf_get_number(row, key) > rf_get_number(most, rf_get_text(row, "gpu")))
      rf_set_number(most, rf_get_text(row, "gpu"), rf_get_number(row, key));
  }
  return most;
}

static json_t *filter(const rf_study *study, const json_t *rows, const char *key,
                      const char *patterns) {
  const json_t *most = strcmp(patterns, "most") == 0 ? find_most(study, rows, key) : NULL;
  json_t *chosen = rf_keep(study, json_array());
  for (size_t i = 0; i < json_array_size(rows); i++) {
    json_t *row = json_array_get(rows, i);
    if (most ? rf_get_number(row, key) == rf_get_number(most, rf_get_text(row, "gpu"))
             : matches(json_object_get(row, key), patterns))
      json_array_append(chosen, row);
  }
  return chosen;
}

json_t *rf_where(const rf_study *study, const json_t *rows, const char *conditions) {
  json_t *chosen = rf_keep(study, json_array());
  json_array_extend(chosen, (json_t *)rows);
  json_t *pairs = parse_pairs(study, conditions);
  const char *key = NULL;
  json_t *patterns = NULL;
  json_object_foreach(pairs, key, patterns) {
    chosen = filter(study, chosen, key, json_string_value(patterns));
  }
  return chosen;
}

json_t *rf_probed(const rf_study *study, const char *probe, const char *conditions) {
  return rf_where(study, json_object_get(study->probes, probe), conditions);
}

json_t *rf_rows_with(const rf_study *study, const json_t *rows, const char *key, const char *text) {
  json_t *chosen = rf_keep(study, json_array());
  for (size_t i = 0; text && i < json_array_size(rows); i++) {
    const char *own = rf_get_text(json_array_get(rows, i), key);
    if (own && strcmp(own, text) == 0) json_array_append(chosen, json_array_get(rows, i));
  }
  return chosen;
}

void rf_add_series(json_t *series, const json_t *rows, const char *key, const char *name) {
  for (size_t i = 0; i < json_array_size(rows); i++) {
    json_t *row = json_copy(json_array_get(rows, i));
    json_object_set(row, "value", json_object_get(row, key));
    if (name) rf_set_text(row, "series", "%s", name);
    json_array_append_new(series, row);
  }
}

json_t *rf_study_cases(const rf_study *study, const rf_analysis *analysis, const rf_selection *gpus,
                       const char *options) {
  rf_report report = rf_report_start(analysis->name);
  if (rf_analyse(analysis, gpus, parse_pairs(study, options), &report) != RAFTER_OK)
    json_array_clear(report.results);
  return rf_keep(study, report.document);
}

json_t *rf_predicted(const rf_study *study, const rf_analysis *analysis, const char *options) {
  return json_object_get(rf_study_cases(study, analysis, study->gpus, options), "results");
}

json_t *rf_predicted_on(const rf_study *study, const rf_analysis *analysis, const char *gpu,
                        const char *options) {
  rf_selection one = {0};
  one.count = rf_find_platform(study->platforms, gpu, one.platforms) == RAFTER_OK;
  return json_object_get(rf_study_cases(study, analysis, &one, options), "results");
}

const json_t *rf_largest(const json_t *rows, const char *key) {
  const json_t *largest = NULL;
  for (size_t i = 0; i < json_array_size(rows); i++) {
    const json_t *row = json_array_get(rows, i);
    if (json_is_number(json_object_get(row, key)) &&
        (!largest || rf_get_number(row, key) > rf_get_number(largest, key)))
      largest = row;
  }
  return largest;
}

void rf_add_finding(const rf_study *study, unsigned provenance, json_t *value, json_t *meaning) {
  json_t *row = json_pack("{so so}", "value", value, "meaning", meaning);
  rf_set_origin(row, provenance);
  json_array_append_new(study->headlines, row);
}
