/* Where CUTLASS's own layouts put things. Defined only in a build with Blackwell's kernels. */
#pragma once

#include "core/base.h"

RF_BEGIN_C

/* The scale of element `k` of a row, in an operand [batches, rows, depth]. */
int64_t cutlass_scale_offset(int batches, int rows, int depth, int batch, int row, int k);

/* Reads three numbers as the grouped kernel reads a group's shape. */
void cutlass_read_shape(const int32_t numbers[3], int *m, int *n, int *k);

RF_END_C
