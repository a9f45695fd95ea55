/* The parts of reading a forward call that the backward pass and the lab use too. */
#pragma once

#include "attention/problem.h"

RF_BEGIN_C

enum { RF_GPU_ROW_ALIGNMENT = 16 };

/* Copies a caller's struct of any version into today's. */
rafter_status rf_attention_copy_args(const char *name, const rafter_attention_args *args,
                                     rafter_attention_args *copy);

/* Of a tensor shaped like q, and of one shaped like lse. */
rf_head_tensor rf_head_tensor_of(const rafter_tensor *tensor);
rf_head_tensor rf_row_values_of(const rafter_tensor *tensor);

RF_END_C
