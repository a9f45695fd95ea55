/* What `rafter bench` needs to know of an operator. A case is a record of the operator's fields. */
#pragma once

#include "core/kernels.h"
#include "lab/bench/measure.h"
#include "lab/input/fields.h"
#include "lab/input/presets.h"
#include "lab/report/report.h"

/* A peer's members in a row of results. */
typedef struct rf_peer {
  const char *name;
  const char *time_key, *speedup_key;
} rf_peer;

typedef struct rf_benchmark {
  rf_operator op;
  const rf_field *fields;
  const rf_preset *presets; /* The first is the default. */
  const rf_column *columns; /* What `describe` writes. */
  rf_peer peers[RF_MAX_PEERS];
  /* Checks a case, writes its settings to `row`, and gives an estimate of its arithmetic. */
  rafter_status (*describe)(const json_t *record, json_t *row, double *flops);
  /* Makes a preset's case small enough for the cpu back end. */
  void (*shrink)(json_t *record);
  /* Gets a reset rig and a zeroed measurement. */
  rafter_status (*measure)(const rf_bench *bench, const json_t *record,
                           rf_measurement *measurement);
} rf_benchmark;

extern const rf_benchmark rf_gemm_benchmark, rf_attention_benchmark, rf_moe_benchmark;
extern const rf_benchmark rf_attention_backward_benchmark, rf_moe_backward_benchmark;

/* Adds a formatted word to the row's "options", which lists the settings that are not defaults. */
void rf_add_option(json_t *row, bool applies, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
