/* Whether PyTorch has to see a call. Every eager call asks, so the answer must cost next to
 * nothing.
 */
#include <stdbool.h>
#include <stddef.h>

#include "functions.h"

/* Looked up at the first call. They live as long as the process, and the GIL guards them. */
static struct {
  PyObject *tensor, *parameter, *plain_dispatch, *forward_ad;
  PyObject *is_grad_enabled, *count_dispatch_modes, *are_transforms_active;
} torch;

static struct {
  PyObject *requires_grad, *is_meta, *operand, *dispatch, *dual_level;
} names;

/* What the arguments of one call have shown so far. */
typedef struct findings {
  bool recording;   /* Autograd is on. */
  bool seen_tensor; /* The first array has been passed. */
  bool observed;
} findings;

static bool look_up(void) {
  const struct {
    PyObject **slot;
    const char *module, *name;
  } objects[] = {
      {&names.requires_grad, NULL, "requires_grad"},
      {&names.is_meta, NULL, "is_meta"},
      {&names.operand, NULL, "_operand"},
      {&names.dispatch, NULL, "__torch_dispatch__"},
      {&names.dual_level, NULL, "_current_level"},
      {&torch.parameter, "torch.nn", "Parameter"},
      {&torch.plain_dispatch, "torch._C", "_disabled_torch_dispatch_impl"},
      {&torch.forward_ad, "torch.autograd", "forward_ad"},
      {&torch.is_grad_enabled, "torch", "is_grad_enabled"},
      {&torch.count_dispatch_modes, "torch._C", "_len_torch_dispatch_stack"},
      {&torch.are_transforms_active, "torch._C", "_are_functorch_transforms_active"},
      {&torch.tensor, "torch", "Tensor"}, /* Last, since it stands for all. */
  };
  for (size_t i = 0; i < sizeof objects / sizeof objects[0]; i++) {
    PyObject *module = objects[i].module ? PyImport_ImportModule(objects[i].module) : NULL;
    if (objects[i].module && !module) return false;
    *objects[i].slot = module ? PyObject_GetAttrString(module, objects[i].name)
                              : PyUnicode_InternFromString(objects[i].name);
    Py_XDECREF(module);
    if (!*objects[i].slot) return false;
  }
  return true;
}

/* Releases `result`. A failure counts as true: the path through PyTorch is right for any call. */
static bool is_true(PyObject *result) {
  const int truth = result ? PyObject_IsTrue(result) : -1;
  Py_XDECREF(result);
  if (truth < 0) PyErr_Clear();
  return truth != 0;
}

static bool is_tensor(PyObject *object) {
  return PyType_IsSubtype(Py_TYPE(object), (PyTypeObject *)torch.tensor);
}

/* Fake, functional and distributed tensors, whose memory is not what they claim. */
static bool dispatches_itself(PyObject *tensor) {
  PyObject *type = (PyObject *)Py_TYPE(tensor);
  if (type == torch.tensor || type == torch.parameter) return false;
  PyObject *dispatch = PyObject_GetAttr(type, names.dispatch);
  const bool own = dispatch != torch.plain_dispatch;
  if (!dispatch) PyErr_Clear();
  Py_XDECREF(dispatch);
  return own;
}

static bool in_forward_mode(void) {
  PyObject *level = PyObject_GetAttr(torch.forward_ad, names.dual_level);
  const bool inside = !level || PyLong_AsLong(level) >= 0;
  if (!level) PyErr_Clear();
  Py_XDECREF(level);
  return inside;
}

/* Looks at a tensor, or those in a tuple or in a QuantizedTensor. */
/* NOLINTNEXTLINE(misc-no-recursion): no deeper than the caller's tuples. */
static void inspect(PyObject *object, PyTypeObject *quantized, findings *found) {
  if (found->observed) return;
  if (is_tensor(object)) {
    found->observed = dispatches_itself(object) ||
                      (!found->seen_tensor && is_true(PyObject_GetAttr(object, names.is_meta))) ||
                      (found->recording && is_true(PyObject_GetAttr(object, names.requires_grad)));
    found->seen_tensor = true;
  } else if (PyTuple_CheckExact(object)) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(object); i < count; i++)
      inspect(PyTuple_GetItem(object, i), quantized, found);
  } else if (PyType_IsSubtype(Py_TYPE(object), quantized)) {
    PyObject *parts = PyObject_GetAttr(object, names.operand);
    if (parts) inspect(parts, quantized, found);
    if (!parts) PyErr_Clear();
    Py_XDECREF(parts);
  }
}

PyObject *rf_py_is_observed(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *positional = NULL;
  PyObject *keywords = NULL;
  PyTypeObject *quantized = NULL;
  if (!PyArg_UnpackTuple(arguments, "is_observed", 3, 3, &positional, &keywords, &quantized) ||
      (!torch.tensor && !look_up()))
    return NULL;

  findings found = {.recording = is_true(PyObject_CallNoArgs(torch.is_grad_enabled))};
  inspect(positional, quantized, &found);
  PyObject *value = NULL;
  for (Py_ssize_t place = 0; PyDict_Next(keywords, &place, NULL, &value);)
    inspect(value, quantized, &found);
  return PyBool_FromLong(
      found.observed ||
      (found.seen_tensor &&
       (is_true(PyObject_CallNoArgs(torch.count_dispatch_modes)) ||
        is_true(PyObject_CallNoArgs(torch.are_transforms_active)) || in_forward_mode())));
}
