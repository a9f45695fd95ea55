/* Whether PyTorch has to see a call. Every eager call asks, so the answer must cost next to
 * nothing.
 */
#include <stdbool.h>
#include <stddef.h>

#include "functions.h"
#include "pytorch.h"

/* What the arguments of one call have shown so far. */
typedef struct findings {
  bool tracked;     /* A tensor requires a gradient, which matters only if autograd is on. */
  bool seen_tensor; /* The first array has been passed. */
  bool observed;
} findings;

/* Releases `result`. A failure counts as true: the path through PyTorch is right for any call. */
static bool is_true(PyObject *result) {
  const int truth = result ? PyObject_IsTrue(result) : -1;
  Py_XDECREF(result);
  if (truth < 0) PyErr_Clear();
  return truth != 0;
}

static bool is_tensor(PyObject *object) {
  return rf_is_plain_tensor(object) ||
         PyType_IsSubtype(Py_TYPE(object), (PyTypeObject *)rf_torch.tensor);
}

/* Fake, functional and distributed tensors, whose memory is not what they claim. */
static bool dispatches_itself(PyObject *tensor) {
  if (rf_is_plain_tensor(tensor)) return false;
  PyObject *dispatch = PyObject_GetAttr((PyObject *)Py_TYPE(tensor), rf_torch.names.dispatch);
  const bool own = dispatch != rf_torch.plain_dispatch;
  if (!dispatch) PyErr_Clear();
  Py_XDECREF(dispatch);
  return own;
}

static bool in_forward_mode(void) {
  PyObject *level = PyObject_GetAttr(rf_torch.forward_ad, rf_torch.names.dual_level);
  const bool inside = !level || PyLong_AsLong(level) >= 0;
  if (!level) PyErr_Clear();
  Py_XDECREF(level);
  return inside;
}

/* Looks at a tensor, or those in a tuple or in a QuantizedTensor. */
/* NOLINTNEXTLINE(misc-no-recursion): no deeper than the caller's tuples. */
static void inspect(PyObject *object, findings *found) {
  if (found->observed || object == Py_None || PyLong_CheckExact(object) || PyBool_Check(object))
    return;
  if (PyTuple_CheckExact(object)) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(object); i < count; i++)
      inspect(PyTuple_GetItem(object, i), found);
  } else if (is_tensor(object)) {
    found->observed =
        dispatches_itself(object) ||
        (!found->seen_tensor && is_true(PyObject_GetAttr(object, rf_torch.names.is_meta)));
    found->tracked =
        found->tracked || is_true(PyObject_GetAttr(object, rf_torch.names.requires_grad));
    found->seen_tensor = true;
  } else if (PyType_IsSubtype(Py_TYPE(object), (PyTypeObject *)rf_torch.quantized)) {
    PyObject *parts = PyObject_GetAttr(object, rf_torch.names.operand);
    if (parts) inspect(parts, found);
    if (!parts) PyErr_Clear();
    Py_XDECREF(parts);
  }
}

bool rf_is_observed(PyObject *positional, PyObject *keywords) {
  findings found = {0};
  inspect(positional, &found);
  PyObject *value = NULL;
  for (Py_ssize_t place = 0; PyDict_Next(keywords, &place, NULL, &value);) inspect(value, &found);
  return found.observed ||
         (found.tracked && is_true(PyObject_CallNoArgs(rf_torch.is_grad_enabled))) ||
         (found.seen_tensor &&
          (is_true(PyObject_CallNoArgs(rf_torch.count_dispatch_modes)) ||
           is_true(PyObject_CallNoArgs(rf_torch.are_transforms_active)) || in_forward_mode()));
}

PyObject *rf_py_is_observed(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *positional = NULL;
  PyObject *keywords = NULL;
  if (!PyArg_UnpackTuple(arguments, "is_observed", 2, 2, &positional, &keywords) ||
      !rf_find_pytorch())
    return NULL;
  return PyBool_FromLong(rf_is_observed(positional, keywords));
}
