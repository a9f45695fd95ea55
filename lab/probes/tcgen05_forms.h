/* The forms of tcgen05.mma that the probes time. */
#pragma once

#include "lab/probes/blackwell.h"

RF_BEGIN_C

typedef struct rf_tcgen05_type {
  const char *dtype, *accumulator;
  rf_tcgen05_kind kind;
  int k;
  uint32_t input_code, sum_code; /* In the descriptor. */
  uint32_t ones;                 /* A word of inputs that are all 1. */
  rafter_dtype values;           /* What random inputs are made as. */
} rf_tcgen05_type;

typedef struct rf_tcgen05_form {
  const rf_tcgen05_type *type;
  int m, n, sms; /* M is that of both SMs of a pair. */
  bool a_in_tmem;
} rf_tcgen05_form;

enum { RF_MOST_TCGEN05_FORMS = 320 };

int rf_list_tcgen05_forms(rf_tcgen05_form forms[RF_MOST_TCGEN05_FORMS]);

/* For dense operands with K contiguous. */
uint32_t rf_tcgen05_descriptor(const rf_tcgen05_form *form);

/* The value of a word of sums. */
double rf_tcgen05_sum(const rf_tcgen05_type *type, uint32_t word);

RF_END_C
