/* The built-in facts, for every test of the models. */
#pragma once

#include "lab/predict/shape.h"
#include "support/test.h"

extern rf_facts *test_facts;

/* A group's set-up and tear-down. */
int load_facts(void **state);
int free_facts(void **state);

rf_target vendor_target(const char *gpu);
rf_target rafter_target(const char *gpu);

/* Fails unless `value` is within `share` of `expected`. */
#define assert_near(value, expected, share)                                                        \
  check_near((value), (expected), (share), #value, __FILE__, __LINE__)

void check_near(double value, double expected, double share, const char *text, const char *file,
                int line);
