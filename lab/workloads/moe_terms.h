/* What a layer's gradients must be for sampled tokens. Each is a sum of outer products, which are
 * kept as their factors, so that any element of even the largest can be worked out. */
#pragma once

#include "lab/data/product.h"
#include "lab/workloads/moe_backward.h"

/* A gradient is seen as [matrices, rows, columns]. A vector has one row, and so has each token's
 * gradient and each expert's bias. */
typedef struct rf_term {
  struct rf_term *next;
  int64_t matrix;
  const rf_twin *of_rows, *of_columns; /* The first is NULL for a single row. */
} rf_term;

struct rf_moe_gradients_expected {
  int64_t count;
  int64_t *tokens;
  rafter_tensor d_out; /* The call's, with zeros for the other tokens. */
  rf_term *terms[RF_MOE_GRADIENTS];
};
