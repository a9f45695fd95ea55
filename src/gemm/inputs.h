/* The part of checking a GEMM's arguments that its backward pass shares. */
#pragma once

#include "gemm/problem.h"

#define RF_OLDEST_GEMM_ARGS_SIZE (offsetof(rafter_gemm_args, reserved) + sizeof(int32_t))

/* A tensor's last two or three dimensions, with its rows contiguous. */
rf_dense_matrix rf_dense_matrix_of(const rafter_tensor *tensor);
rafter_status rf_check_dense_memory(const char *name, const rafter_tensor *tensor,
                                    int row_alignment, bool need_data);

/* Copies the struct called `name` to `call`, and reads its operands, groups and scale. Without
 * `need_a`, it takes only the sizes of `a`. */
rafter_status rf_gemm_read_inputs(const char *name, const rafter_gemm_args *args, bool need_data,
                                  bool need_a, rafter_gemm_args *call, rf_gemm_problem *problem);

/* `written` shares no byte with an input of the checked call. */
rafter_status rf_gemm_check_inputs_disjoint(const char *name, const rafter_tensor *written,
                                            const rafter_gemm_args *args);
