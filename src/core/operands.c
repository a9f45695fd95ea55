#include "core/operands.h"

rafter_tensor rf_workspace_tensor(void *data, size_t size, rafter_device device) {
  /* Callers state sizes as large as SIZE_MAX to mean "enough". */
  return (rafter_tensor){.data = data,
                         .dtype = RAFTER_U8,
                         .rank = 1,
                         .device = device,
                         .shape = {size < INT32_MAX ? (int64_t)size : INT32_MAX},
                         .strides = {1}};
}

rafter_status rf_check_operands(const rf_operand *operands, int count,
                                const rafter_tensor *workspace, bool need_data) {
  for (int i = 0; i < count; i++) {
    const char *name = operands[i].name;
    const rafter_tensor *tensor = operands[i].tensor;
    if (!rf_present(tensor)) continue;
    if (operands[i].role != RF_INPUT_ON_ANY_DEVICE)
      RF_TRY(rf_check_device(name, tensor, workspace->device));
    if (operands[i].role == RF_OUTPUT) RF_TRY(rf_check_writable(name, tensor));
    if (!need_data) continue;
    RF_TRY(rf_check_data(name, tensor));
    for (int j = 0; j < i && operands[j].role == RF_OUTPUT; j++)
      if (rf_present(operands[j].tensor))
        RF_TRY(rf_check_disjoint(operands[j].name, operands[j].tensor, name, tensor));
    if (workspace->data) RF_TRY(rf_check_disjoint("workspace", workspace, name, tensor));
  }
  return RAFTER_OK;
}
