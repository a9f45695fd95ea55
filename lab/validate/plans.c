#include "lab/validate/plans.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* So that a file of any length is read in bounded memory. */
enum { MOST_ROWS = 10000 };

/* clang-format off */
#define CASE_COLUMNS {"gpu", "gpu", RF_PLAIN}, {"shape", "shape", RF_PLAIN}, {"precision", "precision", RF_PLAIN}
/* clang-format on */

const rf_column rf_pick_columns[] = {
    CASE_COLUMNS,
    {"plans", "plans", RF_PLAIN},
    {"picked", "pick", RF_PLAIN},
    {"picked_us", "pick µs", RF_FIGURES},
    {"best", "best", RF_PLAIN},
    {"best_us", "best µs", RF_FIGURES},
    {"loss", "loss", RF_PERCENT},
    {0},
};

const rf_column rf_swap_columns[] = {
    CASE_COLUMNS,
    {"swapped_us", "SwapAB on µs", RF_FIGURES},
    {"unswapped_us", "off µs", RF_FIGURES},
    {"measured_gain", "measured gain", RF_RATIO},
    {"predicted_gain", "predicted gain", RF_RATIO},
    {0},
};

const rf_column rf_tile_columns[] = {
    CASE_COLUMNS,
    {"tile", "plan", RF_PLAIN},
    {"tile_m", "tokens", RF_PLAIN},
    {"measured_us", "measured µs", RF_FIGURES},
    {"predicted_us", "predicted µs", RF_FIGURES},
    {0},
};

typedef struct rf_timed_plan timed_plan;

json_t *rf_add_shape_row(const rf_sample *sample, json_t *rows) {
  json_t *row = rf_add_row(rows);
  rf_set_text(row, "gpu", "%s", sample->target->sheet->name);
  rf_set_text(row, "op", "%s", rf_choice_name(rf_models, (int)sample->shape.op));
  rf_set_text(row, "shape", "%s", rf_describe_sizes(&sample->shape).text);
  rf_set_text(row, "precision", "%s", rf_describe_precisions(&sample->shape).text);
  return row;
}

static json_t *add_row(const rf_plan_sweep *sweep, const char *table) {
  return rf_add_shape_row(&sweep->sample, json_object_get(sweep->tables, table));
}

static void add_pick(const rf_plan_sweep *sweep) {
  const timed_plan *best = sweep->plans, *picked = NULL;
  for (const timed_plan *plan = sweep->plans; plan < sweep->plans + sweep->count; plan++) {
    if (plan->us < best->us) best = plan;
    if (plan->picked) picked = plan;
  }
  if (!picked) return;
  json_t *row = add_row(sweep, "picks");
  rf_set_integer(row, "plans", sweep->count);
  rf_set_text(row, "picked", "%s", picked->name);
  rf_set_number(row, "picked_us", picked->us);
  rf_set_text(row, "best", "%s", best->name);
  rf_set_number(row, "best_us", best->us);
  rf_set_number(row, "loss", picked->us / best->us - 1);
}

/* NaN if the plan was not timed. */
static double measured_us(const rf_plan_sweep *sweep, const rf_gemm_plan *plan, char name[64]) {
  rf_gemm_plan_name(plan, name, 64);
  for (int i = 0; i < sweep->count; i++)
    if (strcmp(sweep->plans[i].name, name) == 0) return sweep->plans[i].us;
  return NAN;
}

static void add_swap(const rf_plan_sweep *sweep, const rf_gemm_plan *plans, int count) {
  double measured[2] = {NAN, NAN}, predicted[2] = {NAN, NAN};
  for (const rf_gemm_plan *plan = plans; plan < plans + count; plan++) {
    char name[64];
    const double us = measured_us(sweep, plan, name);
    if (isnan(us)) continue;
    measured[plan->swap_ab] = fmin(measured[plan->swap_ab], us);
    predicted[plan->swap_ab] = fmin(predicted[plan->swap_ab], plan->predicted_us);
  }
  if (isnan(measured[0] + measured[1])) return;
  json_t *row = add_row(sweep, "swaps");
  rf_set_number(row, "swapped_us", measured[1]);
  rf_set_number(row, "unswapped_us", measured[0]);
  rf_set_number(row, "measured_gain", measured[0] / measured[1]);
  rf_set_number(row, "predicted_gain", predicted[0] / predicted[1]);
}

/* For each number of tokens in a tile, the plan that is predicted to be fastest. */
static void add_tiles(const rf_plan_sweep *sweep, const rf_gemm_plan *plans, int count) {
  enum { TALLEST_TILE = 512 };
  for (int tokens = 8; tokens <= TALLEST_TILE; tokens += 8) {
    const rf_gemm_plan *best = NULL;
    char name[64];
    for (const rf_gemm_plan *plan = plans; plan < plans + count; plan++)
      if (plan->tile_m == tokens && !isnan(measured_us(sweep, plan, name)) &&
          (!best || plan->predicted_us < best->predicted_us))
        best = plan;
    if (!best) continue;
    json_t *row = add_row(sweep, "tiles");
    rf_set_number(row, "measured_us", measured_us(sweep, best, name));
    rf_set_text(row, "tile", "%s", name);
    rf_set_integer(row, "tile_m", tokens);
    rf_set_number(row, "predicted_us", best->predicted_us);
  }
}

rafter_status rf_finish_plan_sweep(rf_plan_sweep *sweep) {
  if (sweep->count > 0 && json_array_size(json_object_get(sweep->tables, "picks")) < MOST_ROWS) {
    rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
    int count = 0;
    RF_TRY(rf_list_rafter_gemms(sweep->sample.target, &sweep->sample.shape.gemm, plans, &count));
    add_pick(sweep);
    add_swap(sweep, plans, count);
    if (strcmp(sweep->group, "gemm-tiles") == 0) add_tiles(sweep, plans, count);
  }
  sweep->count = 0;
  return RAFTER_OK;
}

static bool is_same_case(const rf_plan_sweep *sweep, const rf_sample *sample, const char *name) {
  const rf_gemm_shape *a = &sweep->sample.shape.gemm, *b = &sample->shape.gemm;
  for (int i = 0; i < sweep->count; i++)
    if (strcmp(sweep->plans[i].name, name) == 0) return false;
  return sweep->count < RF_GEMM_MAX_PLANS && sweep->sample.target == sample->target &&
         a->m == b->m && a->n == b->n && a->k == b->k && a->batch == b->batch &&
         a->activations == b->activations && a->weights == b->weights;
}

rafter_status rf_add_timed_plan(rf_plan_sweep *sweep, const rf_sample *sample,
                                const json_t *record) {
  const char *name = rf_get_text(record, "kernel"), *group = rf_get_text(record, "group");
  if (!name || sample->shape.op != RF_GEMM_MODEL || sample->target->family != RF_RAFTER_KERNELS)
    return RAFTER_OK;
  if (!is_same_case(sweep, sample, name)) RF_TRY(rf_finish_plan_sweep(sweep));
  sweep->sample = *sample;
  snprintf(sweep->group, sizeof sweep->group, "%s", group ? group : "");
  timed_plan *plan = &sweep->plans[sweep->count++];
  *plan = (timed_plan){.us = sample->measured};
  snprintf(plan->name, sizeof plan->name, "%s", name);
  return rf_read_flag(record, "picked", &plan->picked);
}
