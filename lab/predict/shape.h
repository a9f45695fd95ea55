/* One call of an operator, as options or a row of a shapes file describe it.
 *
 * The names are those of `rafter bench`, so that its results can be read as they are. */
#pragma once

#include "lab/predict/attention.h"
#include "lab/predict/gemm.h"
#include "lab/predict/moe.h"

typedef struct rf_shape {
  rf_model op;
  union {
    rf_gemm_shape gemm;
    rf_attention_shape attention;
    rf_moe_shape moe;
  };
} rf_shape;

extern const rf_field rf_gemm_shape_fields[], rf_attention_shape_fields[], rf_moe_shape_fields[];

/* A shapes file's columns, for rf_stream_csv: those three lists by rf_model, and then gpu, op,
 * name, time_us and time_ms. */
extern const rf_field *const rf_shape_columns[];

rafter_status rf_read_gemm_shape(const json_t *record, rf_gemm_shape *shape);
rafter_status rf_read_attention_shape(const json_t *record, rf_attention_shape *shape);
rafter_status rf_read_moe_shape(const json_t *record, rf_moe_shape *shape);

/* The operator is that of "op", or else the one whose sizes the record has. */
rafter_status rf_read_shape(const json_t *record, rf_shape *shape);

/* NaN if the record has no time. */
rafter_status rf_read_time_us(const json_t *record, double *us);

rafter_status rf_read_precision(const json_t *record, const char *name, rf_precision *precision);

rafter_status rf_predict_shape(const rf_target *target, const rf_shape *shape,
                               rf_prediction *prediction);

/* As in "16x4096x7168". */
rf_text rf_describe_sizes(const rf_shape *shape);

/* As in "bf16", or "bf16/nvfp4" where the weights or the cache differ from the activations. */
rf_text rf_describe_precisions(const rf_shape *shape);
