/* Levenberg and Marquardt's method on the constants' logarithms. Each row is weighted by the
 * inverse of its error, which turns least squares into least absolute errors. */
#include "lab/validate/least_error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { N = RF_MOST_CONSTANTS, MOST_ROUNDS = 60, MOST_DAMPINGS = 8 };

/* Wide enough to step over the ledges that whole tiles and waves put into a prediction. */
#define PROBE_STEP 0.02
#define LONGEST_STEP 0.5
#define LEAST_WEIGHTED_ERROR 0.01
#define LEAST_GAIN 1e-6

typedef struct descent {
  const rf_error_problem *problem;
  int count;
  double *values, mean, damping;
  double *errors, *trial, *slopes; /* For each row; the last for each constant too. */
} descent;

static rafter_status mean_error(const descent *d, const double *values, double *errors,
                                double *mean) {
  RF_TRY(d->problem->evaluate(d->problem->context, values, errors));
  *mean = 0;
  for (size_t row = 0; row < d->problem->rows; row++)
    *mean += fabs(errors[row]) / (double)d->problem->rows;
  return RAFTER_OK;
}

static rafter_status find_slopes(const descent *d, bool *matters) {
  const size_t rows = d->problem->rows;
  for (int i = 0; i < d->count; i++) {
    double values[N], *slopes = d->slopes + (size_t)i * rows;
    memcpy(values, d->values, sizeof values);
    values[i] *= exp(PROBE_STEP);
    RF_TRY(d->problem->evaluate(d->problem->context, values, slopes));
    for (size_t row = 0; row < rows; row++) {
      slopes[row] = (slopes[row] - d->errors[row]) / PROBE_STEP;
      matters[i] |= slopes[row] != 0;
    }
  }
  return RAFTER_OK;
}

/* The normal equations, with their right side in the last column. A constant that pushes against
 * its bound is held there. */
static void set_up(const descent *d, double system[N][N + 1]) {
  const size_t rows = d->problem->rows;
  memset(system, 0, sizeof(double[N][N + 1]));
  for (size_t row = 0; row < rows; row++) {
    const double weight = 1 / fmax(fabs(d->errors[row]), LEAST_WEIGHTED_ERROR) / (double)rows;
    for (int i = 0; i < d->count; i++) {
      const double slope = weight * d->slopes[(size_t)i * rows + row];
      for (int j = 0; j < d->count; j++) system[i][j] += slope * d->slopes[(size_t)j * rows + row];
      system[i][N] -= slope * d->errors[row];
    }
  }
  for (int i = 0; i < d->count; i++) {
    const rf_constant *c = &d->problem->constants[i];
    if (d->values[i] == (system[i][N] > 0 ? c->high : c->low)) system[i][i] = 1e12;
  }
}

/* The damped matrix is positive definite, so elimination needs no pivots. */
static void take_step(const descent *d, double normal[N][N + 1], double *values) {
  double system[N][N + 1];
  memcpy(system, normal, sizeof system);
  for (int i = 0; i < d->count; i++) system[i][i] += d->damping;
  for (int i = 0; i < d->count; i++)
    for (int other = 0; other < d->count; other++) {
      const double factor = other == i ? 0 : system[other][i] / system[i][i];
      for (int j = 0; j <= N; j++) system[other][j] -= factor * system[i][j];
    }
  for (int i = 0; i < d->count; i++) {
    const rf_constant *c = &d->problem->constants[i];
    const double step = fmin(fmax(system[i][N] / system[i][i], -LONGEST_STEP), LONGEST_STEP);
    values[i] = fmin(fmax(d->values[i] * exp(step), c->low), c->high);
  }
}

static rafter_status improve(descent *d, bool *improved) {
  double normal[N][N + 1];
  set_up(d, normal);
  *improved = false;
  for (int attempt = 0; attempt < MOST_DAMPINGS && !*improved; attempt++) {
    double values[N] = {0}, mean = 0;
    take_step(d, normal, values);
    RF_TRY(mean_error(d, values, d->trial, &mean));
    *improved = mean < d->mean - LEAST_GAIN;
    d->damping *= *improved ? 0.2 : 5;
    if (!*improved) continue;
    d->mean = mean;
    memcpy(d->values, values, sizeof values);
    memcpy(d->errors, d->trial, d->problem->rows * sizeof *d->errors);
  }
  return RAFTER_OK;
}

static rafter_status descend(descent *d, bool *matters) {
  RF_TRY(mean_error(d, d->values, d->errors, &d->mean));
  bool improved = true;
  for (int round = 0; round < MOST_ROUNDS && improved; round++) {
    RF_TRY(find_slopes(d, matters));
    RF_TRY(improve(d, &improved));
  }
  return RAFTER_OK;
}

rafter_status rf_find_least_error(const rf_error_problem *problem, double values[RF_MOST_CONSTANTS],
                                  bool matters[RF_MOST_CONSTANTS]) {
  double *memory = calloc(problem->rows * (N + 2), sizeof *memory);
  if (!memory)
    return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory to fit %zu rows", problem->rows);
  descent d = {.problem = problem,
               .values = values,
               .damping = 0.1,
               .errors = memory,
               .trial = memory + problem->rows,
               .slopes = memory + 2 * problem->rows};
  memset(values, 0, N * sizeof *values);
  memset(matters, 0, N * sizeof *matters);
  for (; d.count < N && problem->constants[d.count].name; d.count++)
    values[d.count] = problem->constants[d.count].assumed;
  const rafter_status status = descend(&d, matters);
  free(memory);
  return status;
}
