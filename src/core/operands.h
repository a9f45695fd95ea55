/* The checks that concern a call's tensors together: where they lie, and whether they overlap. */
#pragma once

#include "core/tensor.h"

RF_BEGIN_C

typedef enum rf_operand_role {
  RF_OUTPUT,
  RF_INPUT,
  RF_INPUT_ON_ANY_DEVICE,
} rf_operand_role;

typedef struct rf_operand {
  const char *name;
  const rafter_tensor *tensor; /* It has passed rf_check_tensor, or is absent. */
  rf_operand_role role;
} rf_operand;

/* The caller's workspace, as a tensor for the check below. */
rafter_tensor rf_workspace_tensor(void *data, size_t size, rafter_device device);

/* Every operand is on the workspace's device, and no output overlaps itself. With `need_data`, no
 * pointer is missing, and no output or workspace overlaps anything else. Outputs come first. */
rafter_status rf_check_operands(const rf_operand *operands, int count,
                                const rafter_tensor *workspace, bool need_data);

RF_END_C
