/* The time of a mixture-of-experts layer on one GPU, router included, and why. */
#pragma once

#include "lab/predict/prediction.h"

/* Tokens pick their experts at random, and activations have 16 bits. */
typedef struct rf_moe_shape {
  int64_t tokens, experts, top_k, hidden, intermediate;
  int64_t shared; /* A shared expert's intermediate size; zero for none. */
  bool ungated;   /* An expert has two matrices, not three. */
  rf_precision weights;
} rf_moe_shape;

/* How the experts' uneven numbers of rows reach the tensor cores. */
typedef enum rf_moe_layout {
  RF_MOE_PADDED,       /* A batched product, with every expert padded to the fullest. */
  RF_MOE_PACKED,       /* A grouped product, whose tiles suit the experts' rows. */
  RF_MOE_BLOCK_SPARSE, /* Each expert's rows rounded up to blocks of 128. */
  RF_MOE_LAYOUTS,
} rf_moe_layout;

extern const rf_choice rf_moe_layouts[];

typedef struct rf_moe_explanation {
  rf_prediction prediction; /* The family's own, which is packed. */
  double experts_touched;
  double mean_rows, most_rows; /* Of a touched expert, and of the fullest. */
  double routing_us, gate_up_us, down_us, shared_us, combine_us; /* They add up to the time. */
  struct {
    double rows; /* That are multiplied, padding included. */
    double us;   /* Of the whole layer; NaN if the family's GEMM cannot take the layout. */
  } layouts[RF_MOE_LAYOUTS];
} rf_moe_explanation;

/* Fails if the family has no kernel for the layer on this GPU, and says why. */
rafter_status rf_predict_moe(const rf_target *target, const rf_moe_shape *shape,
                             rf_prediction *prediction);

rafter_status rf_explain_moe(const rf_target *target, const rf_moe_shape *shape,
                             rf_moe_explanation *explanation);
