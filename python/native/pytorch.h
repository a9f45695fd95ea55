/* What the extension asks of PyTorch itself, beyond DLPack, to keep an eager call short. */
#ifndef RAFTER_PYTHON_PYTORCH_H
#define RAFTER_PYTHON_PYTORCH_H

#include "call.h"

/* These live as long as the process, and the GIL guards them. */
typedef struct rf_pytorch {
  PyObject *tensor, *parameter, *quantized; /* Types; the last is QuantizedTensor. */
  PyObject *float32, *bfloat16, *int64, *uint8, *e4m3, *e8m0;
  PyObject *plain_dispatch, *forward_ad;
  PyObject *is_grad_enabled, *count_dispatch_modes, *are_transforms_active;
  /* These are NULL if this PyTorch lacks them. */
  PyObject *empty_on_cpu, *empty_on_gpu, *current_gpu;
  int32_t (*allocate)(uint64_t size, void **address); /* On the current GPU and stream. */
  int32_t (*release)(void *address);
  struct {
    PyObject *requires_grad, *is_meta, *dtype, *operand, *dispatch, *dual_level, *row_major;
    PyObject *shape, *format, *scale_layout, *input_scale; /* With `operand`, a QuantizedTensor. */
  } names;
} rf_pytorch;

extern rf_pytorch rf_torch;

/* Fills rf_torch, the first time. The program must have imported PyTorch. */
bool rf_find_pytorch(void);

static inline bool rf_is_plain_tensor(PyObject *object) {
  const PyObject *type = (PyObject *)Py_TYPE(object);
  return type == rf_torch.tensor || type == rf_torch.parameter;
}

/* Whether PyTorch has to see a call with this tuple and this dict of arguments. */
bool rf_is_observed(PyObject *positional, PyObject *keywords);

/* False, with no exception, for all but a plain tensor with memory of its own. */
bool rf_read_plain_tensor(PyObject *object, rf_strided *array);

PyObject *rf_tuple_of(const int64_t *values, int count);

/* A new contiguous tensor with the shape and device of `layout`, at half the cost of torch.empty.
 * NULL with no exception means that torch.empty is needed after all. */
PyObject *rf_new_tensor(const rf_strided *layout, PyObject *dtype);

/* GPU memory from PyTorch's allocator, with no tensor around it, for rf_torch.release. NULL, with
 * no exception, unless `call` is on a plain tensor of the current GPU and there is room. */
void *rf_take_gpu_memory(const rf_call *call, size_t size);

#endif
