/* How a tensor map addresses q, k, v or a tensor of their shape; sm90_rows.cuh builds it. */
#pragma once

#include "attention/problem.h"

RF_BEGIN_C

typedef struct rf_rows_extent {
  int dim, tokens, heads, batch; /* The last counts sequences or pages. */
} rf_rows_extent;

/* `tensor` is the problem's own q, k, v or out. */
rf_rows_extent rf_rows_extent_of(const rf_attention_problem *problem, const rf_head_tensor *tensor);

/* A map reaches every head of every sequence along one dimension, whose stride divides both. */
typedef struct rf_rows_planes {
  int64_t stride, per_head, per_batch, count;
} rf_rows_planes;

rf_rows_planes rf_rows_planes_of(const rf_head_tensor *tensor, const rf_rows_extent *extent);

#define RF_ROWS_TOKEN_BYTES_LIMIT ((int64_t)1 << 34)

bool rf_rows_can_be_mapped(const rf_head_tensor *tensor, rf_rows_extent extent);

RF_INLINE int64_t rf_common_divisor(int64_t a, int64_t b) {
  while (b != 0) {
    const int64_t remainder = a % b;
    a = b;
    b = remainder;
  }
  return a;
}

RF_END_C
