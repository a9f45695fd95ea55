#include "operand.h"

bool rf_read_tensor(rf_call *call, const char *name, PyObject *object, rafter_tensor *tensor) {
  rf_strided array;
  return rf_read_input(call, name, object, &array) && rf_to_tensor(name, &array, tensor);
}

/* Codes may arrive as plain bytes. */
static void type_codes(rf_strided *bytes, int format) {
  if (bytes->dtype != RAFTER_U8 || bytes->rank == 0) return;
  bytes->dtype = format == RAFTER_FP8 ? RAFTER_F8_E4M3 : RAFTER_F4_E2M1;
  if (format == RAFTER_FP8) return;
  bytes->shape[bytes->rank - 1] *= 2;
  for (int d = 0; d < bytes->rank - 1; d++) bytes->strides[d] *= 2;
}

static bool read_enumerator(PyObject *object, int32_t *enumerator) {
  const long value = PyLong_AsLong(object);
  *enumerator = value >= 0 && value <= INT32_MAX ? (int32_t)value : -1; /* Operators refuse -1. */
  return value != -1 || !PyErr_Occurred();
}

bool rf_read_operand(rf_call *call, const char *name, PyObject *object, rf_reader read,
                     rf_operand *operand) {
  rafter_quantization *quantization = &operand->quantization;
  *quantization = (rafter_quantization){RAFTER_ARGS(rafter_quantization)};
  operand->anchor = object;
  if (!PyTuple_Check(object)) return read(call, name, object, &operand->values);

  if (read != rf_read_output) read = rf_read_input;
  PyObject *scales = NULL;
  PyObject *global_scale = NULL;
  PyObject *format = NULL;
  PyObject *layout = NULL;
  if (!PyArg_UnpackTuple(object, name, 5, 5, &operand->anchor, &scales, &global_scale, &format,
                         &layout) ||
      !read_enumerator(format, &quantization->format) ||
      !read_enumerator(layout, &quantization->scale_layout) ||
      !read(call, "codes", operand->anchor, &operand->values) ||
      !read(call, "scales", scales, &operand->block_scales) ||
      !rf_read_factor(call, "global_scale", global_scale, &operand->global_scale_number,
                      &operand->global_scale))
    return false;
  type_codes(&operand->values, quantization->format);
  if (PyFloat_Check(global_scale) && operand->global_scale_number == 1)
    operand->global_scale = (rf_strided){0};
  return true;
}

static void view_folded(const rf_strided *folded, rafter_tensor *tensor) {
  (void)rf_to_tensor("", folded, tensor); /* It has at most three dimensions. */
}

static bool view_scales(rf_operand *operand, int stack_rank) {
  rafter_quantization *quantization = &operand->quantization;
  rf_strided blocks = operand->block_scales;
  rf_strided global = operand->global_scale;
  const bool tiled = quantization->scale_layout == RAFTER_SCALES_TILED;
  const bool one_global_scale = rf_strided_count(&global, 0, global.rank) == 1;
  /* Such scales belong to whole matrices. The operator itself joins their rows where it can. */
  const bool by_matrix =
      tiled || !one_global_scale || (quantization->format == RAFTER_FP8 && blocks.rank > 0);
  if (by_matrix && stack_rank != rf_stack_rank(&operand->values)) return false;
  if (tiled ? !rf_merge(&blocks, 0, blocks.rank) : !rf_fold(&blocks, stack_rank)) return false;
  if (one_global_scale) global.rank = 0;
  if (global.rank > 2 && !rf_merge(&global, 0, global.rank - 1)) return false;
  view_folded(&blocks, &quantization->block_scales);
  view_folded(&global, &quantization->global_scale);
  return true;
}

bool rf_view_operand(rf_operand *operand, int stack_rank, rafter_tensor *tensor) {
  rf_strided values = operand->values;
  if (!rf_fold(&values, stack_rank)) return false;
  view_folded(&values, tensor);
  if (operand->quantization.format == RAFTER_FORMAT_NONE) return true;
  tensor->quantization = &operand->quantization;
  return view_scales(operand, stack_rank);
}

bool rf_view_matrices(const char *name, rf_operand *operand, rafter_tensor *tensor) {
  return rf_view_operand(operand, rf_stack_rank(&operand->values), tensor) ||
         rf_refuse_strides(name);
}

bool rf_view_vectors(const char *name, const rf_strided *vectors, const rf_strided *matrices,
                     rafter_tensor *tensor) {
  rf_strided folded = *vectors;
  const int stack_rank = folded.rank - 1;
  if (stack_rank > 0 && rf_strided_count(&folded, 0, stack_rank) == 1) {
    (void)rf_merge(&folded, 0, folded.rank);
  } else if (stack_rank > 0) {
    bool same_stack = stack_rank == rf_stack_rank(matrices);
    for (int d = 0; same_stack && d < stack_rank; d++)
      same_stack = folded.shape[d] == matrices->shape[d];
    if (!same_stack) {
      PyErr_Format(PyExc_ValueError,
                   "%s has %d dimensions; those before its last must be the ones that w has "
                   "before its last two",
                   name, folded.rank);
      return false;
    }
    if (!rf_merge(&folded, 0, stack_rank)) return rf_refuse_strides(name);
  }
  view_folded(&folded, tensor);
  return true;
}

bool rf_refuse_strides(const char *name) {
  PyErr_Format(PyExc_NotImplementedError,
               "%s has strides that no view as [batch, rows, columns] can express; make it "
               "contiguous",
               name);
  return false;
}
