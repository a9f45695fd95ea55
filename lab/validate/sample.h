/* One measured time, and the prediction that it is compared with. */
#pragma once

#include "lab/input/csv.h"
#include "lab/predict/decompress.h"
#include "lab/predict/shape.h"

typedef enum rf_sample_kind {
  RF_OPERATOR_SAMPLE,
  RF_DECOMPRESSION_SAMPLE, /* A row of `rafter probe decompress`. */
  RF_INSTRUCTION_SAMPLE,   /* Of SemiAnalysis's tcgen05 microbenchmarks, in cycles. */
} rf_sample_kind;

typedef struct rf_instruction {
  int m, n, sms;
  bool a_in_shared;
  int64_t depth; /* Instructions between two waits; zero for the latency of one. */
} rf_instruction;

typedef struct rf_sample {
  rf_sample_kind kind;
  rf_target *target;
  union {
    rf_shape shape;
    rf_decompression_shape decompression;
    rf_instruction instruction;
  };
  double measured; /* NaN if the row has no time. */
  /* No fit may use it. That is so for half of all sizes, by a hash of them and on every GPU. */
  bool unseen;
  bool is_one_plan; /* Of a sweep over plans, whose short runs are no operator's time. */
} rf_sample;

/* What samples are read with: the GPUs that they have named so far. */
typedef struct rf_sampler {
  const rf_facts *facts;
  json_t *constants;     /* Rows of rf_read_constants: the built-in ones, and then a user's. */
  const char *usual_gpu; /* For rows that name none; may be NULL. */
  int family;            /* RF_FAMILIES: Rafter's if a row's `kernel` is one of its plans. */
  rf_target *targets[RF_FAMILIES][RF_MAX_SHEETS]; /* By sheet; NULL until one is named. */
  json_t *sheet_by_spelling;
} rf_sampler;

/* Close it whatever the status. `constants_path` may be NULL. */
rafter_status rf_sampler_open(const rf_facts *facts, const char *constants_path,
                              rf_sampler *sampler);
void rf_sampler_close(rf_sampler *sampler);

rafter_status rf_sampler_target(rf_sampler *sampler, const char *gpu, rf_family family,
                                rf_target **target);

rafter_status rf_read_sample(rf_sampler *sampler, const json_t *record, rf_sample *sample);

typedef rafter_status rf_sample_visitor(const rf_sample *sample, const json_t *record,
                                        void *context);

/* Visits each row of a file, in memory that does not grow. */
rafter_status rf_stream_samples(rf_sampler *sampler, const char *path, rf_sample_visitor *visitor,
                                void *context);

/* Visits the rows of the built-in files whose paths match a pattern. */
rafter_status rf_visit_built_in_samples(rf_sampler *sampler, const char *pattern,
                                        rf_sample_visitor *visitor, void *context);

#define RF_BUILT_IN_TIMINGS "data/timings/*.csv"
#define RF_BUILT_IN_DECOMPRESSION "data/probes/*/decompress.csv"

/* Appends the rows of those files, with "gpu" set to a probe's folder. */
rafter_status rf_read_built_in_rows(const char *pattern, json_t *records);

/* Only `us`, in the measurement's unit, is set for a sample that is no operator's. */
rafter_status rf_predict_sample(const rf_sample *sample, rf_prediction *prediction);

/* Whose constants the prediction depends on; RF_FITTED_MODELS for none. */
rf_model rf_sample_model(const rf_sample *sample);
