/* Rows of a GEMM's matrices on the host, as exact values in double. */
#pragma once

#include "gemm/problem.h"

/* One row of the weights, of any format and layout, with their own scales. */
void rf_decode_weight_row(const rf_gemm_problem *weights, int64_t batch, int64_t row,
                          double *values);

/* Rounds one row into a matrix of either layout. */
void rf_encode_row(const rf_dense_matrix *matrix, int64_t batch, int64_t row, int64_t count,
                   const double *values);
