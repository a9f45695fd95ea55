/* Finds the constants with which a model's mean absolute error is least. */
#pragma once

#include "lab/predict/constants.h"

typedef struct rf_error_problem {
  const rf_constant *constants;
  size_t rows;
  /* Writes each row's signed relative error with these values of the constants. */
  rafter_status (*evaluate)(void *context, const double *values, double *errors);
  void *context;
} rf_error_problem;

/* Starts from the assumed values, and stays within each constant's bounds. `matters` tells the
 * constants that some row depends on; the others keep their assumed values. */
rafter_status rf_find_least_error(const rf_error_problem *problem, double values[RF_MOST_CONSTANTS],
                                  bool matters[RF_MOST_CONSTANTS]);
