#include "lab/explain/analysis.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CASES = 10000 };

#define MOST_BYTES 1e15

const rf_column rf_resource_columns[] = {
    RF_CASE_COLUMNS,
    {"tensor_us", "tensor µs", RF_FIGURES},
    {"softmax_us", "softmax µs", RF_FIGURES},
    {"memory_us", "memory µs", RF_FIGURES},
    {"l2_us", "L2 µs", RF_FIGURES},
    {"shared_us", "shared µs", RF_FIGURES},
    {"tmem_us", "TMEM µs", RF_FIGURES},
    {"latency_us", "latency µs", RF_FIGURES},
    {0},
};

static rafter_status vary(const rf_field *fields, const json_t *options, json_t *records) {
  for (; fields && fields->name; fields++) {
    json_t *value = json_object_get(options, fields->name);
    if (value && fields->value && strcmp(fields->value, "PATH") == 0)
      json_object_set(json_array_get(records, 0), fields->name, value);
    else if (value)
      RF_TRY(rf_vary_records(records, fields->name, json_string_value(value)));
  }
  return RAFTER_OK;
}

static rafter_status add_cases(const rf_analysis *analysis, const rf_selection *gpus,
                               const json_t *records, rf_report *report) {
  const size_t cases = json_array_size(records) * (size_t)gpus->count;
  if (cases > MOST_CASES)
    return RF_INVALID("the lists give %zu cases, and the limit is %d; --shapes takes any number",
                      cases, MOST_CASES);
  rafter_status failure = RAFTER_OK;
  for (size_t i = 0; i < json_array_size(records); i++)
    for (int g = 0; g < gpus->count; g++) {
      const rf_platform *platform = gpus->platforms[g];
      const rafter_status status = analysis->add(platform, json_array_get(records, i), report);
      if (status == RAFTER_OK) continue;
      if (status != RAFTER_UNSUPPORTED_ARGUMENT && status != RAFTER_UNSUPPORTED_HARDWARE)
        return status;
      failure = RF_UNSUPPORTED("%s: %s", platform->name, rafter_last_error());
      rf_note_once(report, rf_json_text("Left out on %s.", rafter_last_error()));
    }
  return json_array_size(report->results) ? RAFTER_OK : failure;
}

rafter_status rf_analyse(const rf_analysis *analysis, const rf_selection *gpus,
                         const json_t *options, rf_report *report) {
  json_t *records = json_pack("[{}]");
  rafter_status status = vary(analysis->fields, options, records);
  if (status == RAFTER_OK) status = vary(analysis->more_fields, options, records);
  if (status == RAFTER_OK) status = add_cases(analysis, gpus, records, report);
  json_decref(records);
  return status;
}

rf_all_columns rf_merge_views(const rf_appendix *tables, const char *key) {
  rf_all_columns all = {0};
  for (; tables->key; tables++)
    for (const rf_column *column = tables->columns; !strcmp(tables->key, key) && column->key;
         column++) {
      int at = 0;
      while (all.list[at].key && strcmp(all.list[at].key, column->key) != 0) at++;
      if (at + 1 < RF_COUNT(all.list)) all.list[at] = *column;
    }
  return all;
}

json_t *rf_add_case(json_t *rows, const rf_platform *platform, const char *shape,
                    const char *precision) {
  json_t *row = rf_add_row(rows);
  rf_set_text(row, "gpu", "%s", platform->name);
  rf_set_text(row, "shape", "%s", shape);
  if (precision) rf_set_text(row, "precision", "%s", precision);
  return row;
}

json_t *rf_add_shape(json_t *rows, const rf_platform *platform, const rf_shape *shape) {
  return rf_add_case(rows, platform, rf_describe_sizes(shape).text,
                     rf_describe_precisions(shape).text);
}

void rf_set_prediction(json_t *row, const rf_prediction *prediction) {
  rf_set_number(row, "predicted_us", prediction->us);
  rf_set_text(row, "limit", "%s", rf_choice_name(rf_resources, (int)prediction->limit));
  if (prediction->flops > 0) rf_set_number(row, "tflops", prediction->flops / prediction->us / 1e6);
  rf_set_number(row, "gb_per_s", prediction->bytes / prediction->us / 1e3);
  rf_set_number(row, "roofline_us", prediction->roofline_us);
  rf_set_number(row, "roofline_share", prediction->roofline_us / prediction->us);
  rf_set_number(row, "flops", prediction->flops);
  rf_set_number(row, "bytes", prediction->bytes);
  for (int resource = 0; resource < RF_RESOURCES; resource++) {
    char key[32];
    snprintf(key, sizeof key, "%s_us", rf_choice_name(rf_resources, resource));
    if (prediction->resource_us[resource] > 0)
      rf_set_number(row, key, prediction->resource_us[resource]);
  }
}

void rf_advise(json_t *row, const char *format, ...) {
  char sentence[400];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(sentence, sizeof sentence, format, arguments);
  va_end(arguments);
  const char *before = rf_get_text(row, "advice");
  rf_set_text(row, "advice", "%s%s%s", before ? before : "", before ? " " : "", sentence);
}

void rf_note_once(rf_report *report, json_t *text) {
  enum { MOST_NOTES = 100 };
  bool is_new = json_array_size(report->notes) < MOST_NOTES;
  for (size_t i = 0; i < json_array_size(report->notes); i++)
    is_new &= !json_equal(json_array_get(report->notes, i), text);
  if (is_new) json_array_append(report->notes, text);
  json_decref(text);
}

void rf_note_assumptions(rf_report *report, const rf_platform *platform, rf_model model) {
  const rf_target *target = &platform->target;
  if (target->assumed.text[0])
    rf_note_once(report, rf_json_text("%s: the facts lack %s, which the model assumes.",
                                      platform->name, target->assumed.text));
  if (model != RF_MODELS && !target->constants[model].fitted)
    rf_note_once(
        report, rf_json_text("%s: no timings of %s %s kernels were fitted for its architecture, so "
                             "the error is unknown.",
                             platform->name, rf_choice_name(rf_families, (int)target->family),
                             rf_choice_name(rf_models, (int)model)));
}

void rf_note_fabric(rf_report *report, const rf_platform *platform, const rf_fabric *fabric,
                    int64_t gpus) {
  json_t *links = rf_describe_fabric(fabric, gpus);
  rf_note_once(report, rf_json_text("%s: %s.", platform->name, json_string_value(links)));
  json_decref(links);
}

rf_text rf_bytes_text(double bytes) {
  static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  int unit = 0;
  for (; bytes >= 1024 && unit + 1 < RF_COUNT(units); unit++) bytes /= 1024;
  rf_text text;
  snprintf(text.text, sizeof text.text, "%.4g %s", bytes, units[unit]);
  return text;
}

rafter_status rf_read_bytes(const json_t *record, const char *name, double *bytes) {
  static const rf_unit units[] = {{"", 1},         {"b", 1},       {"kb", 1e3},     {"mb", 1e6},
                                  {"gb", 1e9},     {"tb", 1e12},   {"kib", 0x1p10}, {"mib", 0x1p20},
                                  {"gib", 0x1p30}, {"tib", 0x1p40}};
  const char *text = rf_get_text(record, name);
  if (!text) return RAFTER_OK;
  char *unit = NULL;
  const double number = strtod(text, &unit);
  for (int i = 0; i < RF_COUNT(units); i++) {
    const double value = number * units[i].scale;
    if (!rf_same_name(unit, units[i].name) || !(value >= 1 && value <= MOST_BYTES)) continue;
    *bytes = round(value);
    return RAFTER_OK;
  }
  return rf_refuse_field(record, name, "from 1 to %g bytes, as in 4096, 64KiB or 1.5GB",
                         MOST_BYTES);
}
