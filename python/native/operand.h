/* An operand that may be quantised, as Python passes it: an array, or a QuantizedTensor's
 * (codes, scales, global_scale, format, scale_layout) with the last two as the C enumerators. */
#ifndef RAFTER_PYTHON_OPERAND_H
#define RAFTER_PYTHON_OPERAND_H

#include "call.h"

typedef struct rf_operand {
  PyObject *anchor;  /* Borrowed: the array itself, or its codes. */
  rf_strided values; /* Dense values, or codes counted one by one. */
  rf_strided block_scales;
  rf_strided global_scale;
  float global_scale_number;
  rafter_quantization quantization; /* Its format is RAFTER_FORMAT_NONE for a dense operand. */
} rf_operand;

/* Reads a plain array as it lies. */
bool rf_read_tensor(rf_call *call, const char *name, PyObject *object, rafter_tensor *tensor);

/* `read` is one of call.h's readers. Whichever it is, codes and scales are never copied. */
bool rf_read_operand(rf_call *call, const char *name, PyObject *object, rf_reader read,
                     rf_operand *operand);

/* Views the operand as rf_fold does. False, with no exception, if its strides or scales forbid it.
 * `tensor` points into `operand`. */
bool rf_view_operand(rf_operand *operand, int stack_rank, rafter_tensor *tensor);

/* Views the operand as the stack of matrices that its last two dimensions make. */
bool rf_view_matrices(const char *name, rf_operand *operand, rafter_tensor *tensor);

/* Views a scale or a bias, [G] or [stack..., G], as [G] or [L, G]. */
bool rf_view_vectors(const char *name, const rf_strided *vectors, const rf_strided *matrices,
                     rafter_tensor *tensor);

/* Raises the error for an array whose leading dimensions cannot be folded. */
bool rf_refuse_strides(const char *name);

#endif
