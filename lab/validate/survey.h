/* The seeded cases on which Rafter's own kernels are timed, for fitting and validating. */
#pragma once

#include "lab/bench/benchmark.h"

/* A list of them ends with a NULL name. */
typedef struct rf_survey {
  const char *name;
  const rf_benchmark *benchmark;
  bool every_plan; /* Not only the planner's pick. */
  int cases;
  /* Fills a record of the benchmark's fields, and returns whether the case is quick to time. */
  bool (*draw)(rf_random *random, int index, json_t *record);
} rf_survey;

extern const rf_survey rf_surveys[];

void rf_add_survey(const rf_survey *survey, uint64_t seed, json_t *records);
