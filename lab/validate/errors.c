#include "lab/validate/errors.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* What a bar grows by on a GPU that the constants were not fitted on. */
#define UNFITTED_GPU_ALLOWANCE 1.3

const rf_column rf_error_columns[] = {
    {"source", "source", RF_PLAIN},
    {"family", "kernels", RF_PLAIN},
    {"gpu", "gpu", RF_PLAIN},
    {"op", "op", RF_PLAIN},
    {"regime", "limit", RF_PLAIN},
    {"rows", "rows", RF_PLAIN},
    {"mape", "MAPE", RF_PERCENT},
    {"unseen_rows", "unseen", RF_PLAIN},
    {"error", "MAPE unseen", RF_PERCENT},
    {.key = "fitted_error"},
    {"bias", "bias", RF_PERCENT},
    {"roofline_error", "roofline's", RF_PERCENT},
    {"bar", "bar", RF_PERCENT},
    {"goal", "goal", RF_PERCENT},
    {0},
};

/* What errors are reported for, and the mean error that the project accepts and aims at. */
typedef struct subject {
  const char *op;
  double bar, goal;
} subject;

static const subject vendor_operators[RF_MODELS] = {
    {"gemm", 0.10, 0.06}, {"attention", 0.15, 0.08}, {"moe", NAN, NAN}};
static const subject rafter_operators[RF_MODELS] = {
    {"gemm", 0.08, 0.04}, {"attention", 0.08, 0.04}, {"moe", 0.08, 0.04}};
static const subject vendor_fp4_gemm = {"gemm-fp4", 0.15, 0.08};
static const subject instruction_throughput = {"tcgen05", 0.03, 0.01};
static const subject instruction_latency = {"tcgen05-latency", NAN, NAN};
static const subject decompression = {"decompress", NAN, NAN};

typedef struct sums {
  int64_t rows, unseen_rows;
  double error, unseen_error, unseen_signed_error, roofline_error;
} sums;

typedef struct rf_tally {
  const rf_target *target;
  const subject *subject;
  rf_model model;
  sums all, by_limit[RF_RESOURCES];
} rf_tally;

static const subject *subject_of(const rf_sample *sample) {
  if (sample->kind == RF_DECOMPRESSION_SAMPLE) return &decompression;
  if (sample->kind == RF_INSTRUCTION_SAMPLE)
    return sample->instruction.depth ? &instruction_throughput : &instruction_latency;
  const rf_shape *shape = &sample->shape;
  if (sample->target->family == RF_RAFTER_KERNELS) return &rafter_operators[shape->op];
  if (shape->op == RF_GEMM_MODEL && rf_is_fp4(shape->gemm.weights)) return &vendor_fp4_gemm;
  return &vendor_operators[shape->op];
}

static void add(sums *s, const rf_sample *sample, const rf_prediction *prediction) {
  const double error = prediction->us / sample->measured - 1;
  s->rows++;
  s->error += fabs(error);
  s->roofline_error += fabs(prediction->roofline_us / sample->measured - 1);
  if (!sample->unseen) return;
  s->unseen_rows++;
  s->unseen_error += fabs(error);
  s->unseen_signed_error += error;
}

rafter_status rf_tally_sample(rf_tallies *tallies, const rf_sample *sample,
                              const rf_prediction *prediction) {
  const subject *about = subject_of(sample);
  size_t i = 0;
  while (i < tallies->count &&
         (tallies->items[i].target != sample->target || tallies->items[i].subject != about))
    i++;
  if (i == tallies->count) {
    rf_tally *more = realloc(tallies->items, (i + 1) * sizeof *more);
    if (!more) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the errors");
    more[tallies->count++] =
        (rf_tally){.target = sample->target, .subject = about, .model = rf_sample_model(sample)};
    tallies->items = more;
  }
  add(&tallies->items[i].all, sample, prediction);
  if (sample->kind == RF_OPERATOR_SAMPLE)
    add(&tallies->items[i].by_limit[prediction->limit], sample, prediction);
  return RAFTER_OK;
}

static bool lists_name(const char *list, const char *name) {
  json_t *names = rf_split(list, ',');
  bool found = false;
  for (size_t i = 0; i < json_array_size(names); i++)
    found |= rf_same_gpu(json_string_value(json_array_get(names, i)), name);
  json_decref(names);
  return found;
}

static bool was_fitted_on(const rf_sampler *sampler, const rf_tally *tally) {
  if (tally->model == RF_FITTED_MODELS) return true;
  for (size_t i = 0; i < json_array_size(sampler->constants); i++) {
    const json_t *row = json_array_get(sampler->constants, i);
    const char *gpus = rf_get_text(row, "fitted_on");
    if (gpus &&
        rf_same_name(rf_get_text(row, "op"), rf_choice_name(rf_fitted_models, (int)tally->model)) &&
        rf_same_name(rf_get_text(row, "family"),
                     rf_choice_name(rf_families, (int)tally->target->family)) &&
        lists_name(gpus, tally->target->sheet->name))
      return true;
  }
  return false;
}

static json_t *add_row(const rf_tally *tally, const sums *s, const char *source, const char *regime,
                       json_t *rows) {
  const double unseen = (double)s->unseen_rows, seen = (double)(s->rows - s->unseen_rows);
  json_t *row = rf_add_row(rows);
  rf_set_text(row, "source", "%s", source);
  rf_set_text(row, "family", "%s", rf_choice_name(rf_families, (int)tally->target->family));
  rf_set_text(row, "gpu", "%s", tally->target->sheet->name);
  rf_set_text(row, "op", "%s", tally->subject->op);
  rf_set_text(row, "regime", "%s", regime);
  rf_set_integer(row, "rows", s->rows);
  rf_set_number(row, "mape", s->error / (double)s->rows);
  rf_set_integer(row, "unseen_rows", s->unseen_rows);
  rf_set_number(row, "error", unseen > 0 ? s->unseen_error / unseen : NAN);
  rf_set_number(row, "fitted_error", seen > 0 ? (s->error - s->unseen_error) / seen : NAN);
  rf_set_number(row, "bias", unseen > 0 ? s->unseen_signed_error / unseen : NAN);
  rf_set_number(row, "roofline_error", s->roofline_error / (double)s->rows);
  return row;
}

void rf_add_error_rows(const rf_tallies *tallies, const rf_sampler *sampler, const char *source,
                       bool by_limit, json_t *rows) {
  for (const rf_tally *t = tallies->items; t && t < tallies->items + tallies->count; t++) {
    const double allowance = was_fitted_on(sampler, t) ? 1 : UNFITTED_GPU_ALLOWANCE;
    json_t *row = add_row(t, &t->all, source, "all", rows);
    rf_set_number(row, "bar", allowance * t->subject->bar);
    rf_set_number(row, "goal", allowance * t->subject->goal);
    for (int limit = 0; by_limit && limit < RF_RESOURCES; limit++)
      if (t->by_limit[limit].rows)
        add_row(t, &t->by_limit[limit], source, rf_choice_name(rf_resources, limit), rows);
  }
}
