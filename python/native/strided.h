/* Arrays with more dimensions than the operators take, and the views that fold them to fit. */
#ifndef RAFTER_PYTHON_STRIDED_H
#define RAFTER_PYTHON_STRIDED_H

#include <stdbool.h>

#include "rafter/core.h"

#define RF_STRIDED_MAX_RANK 12

typedef struct rf_strided {
  void *data;
  int32_t dtype; /* RAFTER_DTYPE_NONE if absent. */
  int32_t rank;
  rafter_device device;
  /* One spare dimension: folding a vector adds one. */
  int64_t shape[RF_STRIDED_MAX_RANK + 1];
  int64_t strides[RF_STRIDED_MAX_RANK + 1];
} rf_strided;

/* The product of the sizes of dimensions first to end - 1. */
int64_t rf_strided_count(const rf_strided *array, int first, int end);

/* A contiguous array on the device of `like`, with its first `rank` dimensions. */
rf_strided rf_contiguous(void *data, rafter_dtype dtype, const rf_strided *like, int rank);

/* How many dimensions stand before the last two. */
static inline int rf_stack_rank(const rf_strided *array) {
  return array->rank > 2 ? array->rank - 2 : 0;
}

/* Makes one dimension of first to end - 1; of none, one of size 1. False if that needs a copy. */
bool rf_merge(rf_strided *array, int first, int end);

/* Views [stack..., rows..., K] as [L, rows, K], or as [rows, K] if `stack_rank` is 0. */
bool rf_fold(rf_strided *array, int stack_rank);

/* True if one of the last two strides is 1, or if `transposable` is false the last; and none is
 * negative. */
bool rf_has_unit_stride(const rf_strided *array, bool transposable);

/* True if the last stride is 1, none is negative, and on a GPU rows start on multiples of 16. */
bool rf_rows_are_usable(const rf_strided *array);

#endif
