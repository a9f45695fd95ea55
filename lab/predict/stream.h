/* The time of an operator that passes over its arrays once. */
#pragma once

#include "lab/predict/prediction.h"

typedef enum rf_stream_kind {
  RF_STREAM_COPY,  /* a = b */
  RF_STREAM_TRIAD, /* a = b + s * c, in FP32 */
  RF_STREAM_READ,
  RF_STREAM_WRITE,
} rf_stream_kind;

extern const rf_choice rf_stream_kinds[];

typedef struct rf_stream_shape {
  double read_bytes, written_bytes, flops;
  bool cached; /* The arrays were just used, and are still in L2 if they fit. */
} rf_stream_shape;

rf_stream_shape rf_stream_shape_of(rf_stream_kind kind, double array_bytes);

/* Of one kernel, launch included. */
rf_prediction rf_predict_stream(const rf_target *target, const rf_stream_shape *shape);
