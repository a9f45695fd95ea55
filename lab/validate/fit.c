#include "lab/validate/fit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "lab/validate/least_error.h"

/* Later rows are passed over: so many settle ten constants. */
enum {
  MOST_ROWS = 20000,
  FEWEST_ROWS = 12,
  SETS = RF_FAMILIES * RF_ARCHITECTURES * RF_FITTED_MODELS
};

const rf_column rf_constant_columns[] = {
    {.key = "version"},
    {"architecture", "architecture", RF_PLAIN},
    {"op", "op", RF_PLAIN},
    {"family", "kernels", RF_PLAIN},
    {"name", "constant", RF_PLAIN},
    {"value", "value", RF_FACT},
    {"meaning", "meaning", RF_PLAIN},
    {"fitted_on", "fitted on", RF_PLAIN},
    {0},
};

/* The rows of one architecture, operator and family. */
typedef struct set {
  rf_sampler *sampler;
  rf_family family;
  rf_architecture architecture;
  rf_model model;
  size_t count;
  rf_sample *samples;
} set;

static int index_of(rf_family family, rf_architecture architecture, rf_model model) {
  return ((int)family * RF_ARCHITECTURES + (int)architecture) * RF_FITTED_MODELS + (int)model;
}

static rafter_status keep_sample(const rf_sample *sample, const json_t *record, void *context) {
  (void)record;
  const rf_model model = rf_sample_model(sample);
  if (model == RF_FITTED_MODELS || sample->unseen || sample->is_one_plan || isnan(sample->measured))
    return RAFTER_OK;
  rf_prediction prediction;
  RF_TRY(rf_predict_sample(sample, &prediction));
  set *s = (set *)context + index_of(sample->target->family, sample->target->architecture, model);
  if (!s->samples) s->samples = calloc(MOST_ROWS, sizeof *s->samples);
  if (!s->samples) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the rows");
  if (s->count < MOST_ROWS) s->samples[s->count++] = *sample;
  return RAFTER_OK;
}

static void use_values(const set *s, const double *values) {
  for (int i = 0; i < RF_MAX_SHEETS; i++) {
    rf_target *target = s->sampler->targets[s->family][i];
    if (target && target->architecture == s->architecture)
      memcpy(target->constants[s->model].values, values, RF_MOST_CONSTANTS * sizeof *values);
  }
}

static rafter_status evaluate(void *context, const double *values, double *errors) {
  const set *s = context;
  use_values(s, values);
  for (size_t i = 0; i < s->count; i++) {
    rf_prediction prediction;
    RF_TRY(rf_predict_sample(&s->samples[i], &prediction));
    errors[i] = prediction.us / s->samples[i].measured - 1;
  }
  return RAFTER_OK;
}

static rf_name_list list_gpus(const set *s) {
  rf_name_list names = {""};
  for (int sheet = 0; sheet < RF_MAX_SHEETS; sheet++) {
    const rf_target *target = s->sampler->targets[s->family][sheet];
    size_t i = 0;
    while (target && i < s->count && s->samples[i].target != target) i++;
    if (target && i < s->count) rf_list_name(&names, target->sheet->name);
  }
  return names;
}

static void add_constant(const set *s, const rf_constant *constant, double value,
                         const char *fitted_on, json_t *rows) {
  json_t *row = rf_add_row(rows);
  rf_set_integer(row, "version", RF_CONSTANTS_VERSION);
  rf_set_text(row, "architecture", "%s", rf_choice_name(rf_architectures, (int)s->architecture));
  rf_set_text(row, "op", "%s", rf_choice_name(rf_fitted_models, (int)s->model));
  rf_set_text(row, "family", "%s", rf_choice_name(rf_families, (int)s->family));
  rf_set_text(row, "name", "%s", constant->name);
  rf_set_number(row, "value", value);
  rf_set_text(row, "meaning", "%s", constant->meaning);
  rf_set_text(row, "fitted_on", "%s", fitted_on);
}

static double four_figures(double value) {
  const double unit = pow(10, floor(log10(value)) - 3);
  return round(value / unit) * unit;
}

static rafter_status fit_set(set *s, json_t *rows) {
  const rf_error_problem problem = {rf_constants_of(s->model, s->family), s->count, evaluate, s};
  const rf_name_list gpus = list_gpus(s);
  double values[RF_MOST_CONSTANTS];
  bool matters[RF_MOST_CONSTANTS];
  RF_TRY(rf_find_least_error(&problem, values, matters));
  for (int i = 0; problem.constants[i].name; i++) {
    values[i] = four_figures(values[i]);
    if (matters[i]) add_constant(s, &problem.constants[i], values[i], gpus.text, rows);
  }
  use_values(s, values);
  return RAFTER_OK;
}

static bool is_about(const json_t *row, const char *key, const char *name) {
  return rf_same_name(rf_get_text(row, key), name);
}

/* The last of the sampler's rows on each constant. */
static rafter_status keep_set(const set *s, json_t *rows) {
  for (const rf_constant *c = rf_constants_of(s->model, s->family); c->name; c++) {
    const json_t *last = NULL;
    for (size_t i = 0; i < json_array_size(s->sampler->constants); i++) {
      const json_t *row = json_array_get(s->sampler->constants, i);
      if (is_about(row, "name", c->name) &&
          is_about(row, "architecture", rf_choice_name(rf_architectures, (int)s->architecture)) &&
          is_about(row, "op", rf_choice_name(rf_fitted_models, (int)s->model)) &&
          is_about(row, "family", rf_choice_name(rf_families, (int)s->family)))
        last = row;
    }
    if (!last) continue;
    const char *fitted_on = rf_get_text(last, "fitted_on");
    double value = 0;
    RF_TRY(rf_read_number(last, "value", c->low, c->high, &value));
    add_constant(s, c, value, fitted_on ? fitted_on : "", rows);
  }
  return RAFTER_OK;
}

static rafter_status fit_sets(set *sets, rf_report *report) {
  int fitted = 0;
  for (set *s = sets; s < sets + SETS; s++) {
    const bool fits = s->count >= FEWEST_ROWS && rf_constants_of(s->model, s->family)->name;
    RF_TRY(fits ? fit_set(s, report->results) : keep_set(s, report->results));
    fitted += fits;
    if (s->count == 0) continue;
    rf_add_note(report, "%s %s on %s: %s %zu rows.", rf_choice_name(rf_families, (int)s->family),
                rf_choice_name(rf_fitted_models, (int)s->model), list_gpus(s).text,
                fits                      ? "fitted on"
                : s->count >= FEWEST_ROWS ? "no constants of its own to fit on"
                                          : "left as it was, with only",
                s->count);
  }
  if (fitted) return RAFTER_OK;
  return RF_INVALID("there is nothing to fit: a model with constants needs about %d timed rows of "
                    "one architecture, of which half are kept unseen",
                    2 * FEWEST_ROWS);
}

static rafter_status read_and_fit(rf_sampler *sampler, const json_t *paths, set *sets,
                                  rf_report *report) {
  for (size_t i = 0; i < json_array_size(paths); i++)
    RF_TRY(
        rf_stream_samples(sampler, json_string_value(json_array_get(paths, i)), keep_sample, sets));
  if (json_array_size(paths) == 0)
    RF_TRY(rf_visit_built_in_samples(sampler, RF_BUILT_IN_TIMINGS "," RF_BUILT_IN_DECOMPRESSION,
                                     keep_sample, sets));
  return fit_sets(sets, report);
}

rafter_status rf_fit(rf_sampler *sampler, const json_t *paths, rf_report *report) {
  set sets[SETS];
  for (rf_family family = 0; family < RF_FAMILIES; family++)
    for (rf_architecture architecture = 0; architecture < RF_ARCHITECTURES; architecture++)
      for (rf_model model = 0; model < RF_FITTED_MODELS; model++)
        sets[index_of(family, architecture, model)] =
            (set){sampler, family, architecture, model, 0, NULL};
  const rafter_status status = read_and_fit(sampler, paths, sets, report);
  for (int i = 0; i < SETS; i++) free(sets[i].samples);
  return status;
}
