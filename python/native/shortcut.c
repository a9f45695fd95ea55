/* Binds a shortcut to its Python function's signature, which stays the only list of defaults. */
#include "shortcut.h"

#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "functions.h"
#include "pytorch.h"

#define MOST_POSITIONAL 8

static const struct {
  const char *name;
  rf_shortcut *take;
} shortcuts[] = {
    {"linear", rf_linear_shortcut},
    {"attention", rf_attention_shortcut},
    {"route", rf_route_shortcut},
    {"experts", rf_experts_shortcut},
    {"moe", rf_moe_shortcut},
    {"quantize", rf_quantize_shortcut},
    {"dequantize", rf_dequantize_shortcut},
};

static const struct {
  const char *name;
  size_t offset;
} parameters[] = {
#define ENTRY(name) {#name, offsetof(rf_arguments, name)},
    RF_PARAMETERS(ENTRY)
#undef ENTRY
};

typedef struct binding {
  rf_shortcut *take;
  PyObject *signature;   /* Keeps the defaults alive. */
  PyObject *offsets;     /* From a parameter's name to its place in rf_arguments. */
  rf_arguments defaults; /* NULL for a parameter that has none. */
  size_t positional[MOST_POSITIONAL];
  Py_ssize_t positional_count;
} binding;

static PyObject **field(rf_arguments *arguments, size_t offset) {
  return (PyObject **)((char *)arguments + offset);
}

static bool match(const binding *bound, PyObject *positional, PyObject *keywords,
                  rf_arguments *given) {
  const Py_ssize_t count = PyTuple_Size(positional);
  if (count > bound->positional_count) return false;
  *given = bound->defaults;
  for (Py_ssize_t i = 0; i < count; i++)
    *field(given, bound->positional[i]) = PyTuple_GetItem(positional, i);
  PyObject *name = NULL;
  PyObject *value = NULL;
  for (Py_ssize_t place = 0; PyDict_Next(keywords, &place, &name, &value);) {
    PyObject *known = PyDict_GetItem(bound->offsets, name);
    if (!known) return false;
    const size_t offset = PyLong_AsSize_t(known);
    for (Py_ssize_t i = 0; i < count; i++)
      if (bound->positional[i] == offset) return false;
    *field(given, offset) = value;
  }
  for (Py_ssize_t i = count; i < bound->positional_count; i++)
    if (!*field(given, bound->positional[i])) return false;
  return true;
}

/* Takes (args, kwargs). Gives the result, or None for a call that it declines. */
static PyObject *call(PyObject *capsule, PyObject *const *arguments, Py_ssize_t count) {
  const binding *bound = PyCapsule_GetPointer(capsule, NULL);
  if (count != 2) return PyErr_Format(PyExc_TypeError, "a shortcut takes args and kwargs");
  PyObject *positional = arguments[0];
  PyObject *keywords = arguments[1];
  if (!rf_find_pytorch()) return NULL;
  if (rf_is_observed(positional, keywords)) Py_RETURN_NONE;
  rf_arguments given;
  rf_made made = {0};
  PyObject *result = match(bound, positional, keywords, &given) ? bound->take(&given, &made) : NULL;
  Py_XINCREF(result);
  while (made.count > 0) Py_DECREF(made.objects[--made.count]);
  if (result) return result;
  /* These say that the call was refused, and Python has better words for it. */
  PyObject *const refusals[] = {PyExc_ValueError, PyExc_TypeError, PyExc_NotImplementedError};
  for (size_t i = 0; i < sizeof refusals / sizeof refusals[0]; i++)
    if (PyErr_Occurred() && PyErr_ExceptionMatches(refusals[i])) PyErr_Clear();
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void release(PyObject *capsule) {
  binding *bound = PyCapsule_GetPointer(capsule, NULL);
  Py_XDECREF(bound->signature);
  Py_XDECREF(bound->offsets);
  free(bound);
}

static bool bind(binding *bound, PyObject *positional_names, PyObject *defaults) {
  for (size_t i = 0; i < sizeof parameters / sizeof parameters[0]; i++) {
    PyObject *name = PyUnicode_InternFromString(parameters[i].name);
    PyObject *offset = name ? PyLong_FromSize_t(parameters[i].offset) : NULL;
    PyObject *value = offset ? PyDict_GetItem(defaults, name) : NULL;
    Py_ssize_t position = bound->positional_count - 1;
    while (position >= 0 && PyTuple_GetItem(positional_names, position) != name) position--;
    if (position >= 0) bound->positional[position] = parameters[i].offset;
    const bool taken = value || position >= 0;
    *field(&bound->defaults, parameters[i].offset) = taken ? value : Py_None;
    const bool failed = !offset || (taken && PyDict_SetItem(bound->offsets, name, offset) != 0);
    Py_XDECREF(name);
    Py_XDECREF(offset);
    if (failed) return false;
  }
  return true;
}

PyObject *rf_py_shortcut(PyObject *module, PyObject *arguments) {
  (void)module;
  static PyMethodDef method = {"shortcut", (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL};
  const char *name = NULL;
  PyObject *positional_names = NULL;
  PyObject *defaults = NULL;
  if (!PyArg_ParseTuple(arguments, "sO!O!", &name, &PyTuple_Type, &positional_names, &PyDict_Type,
                        &defaults))
    return NULL;
  rf_shortcut *take = NULL;
  for (size_t i = 0; i < sizeof shortcuts / sizeof shortcuts[0]; i++)
    if (strcmp(name, shortcuts[i].name) == 0) take = shortcuts[i].take;
  if (!take || PyTuple_Size(positional_names) > MOST_POSITIONAL) Py_RETURN_NONE;

  binding *bound = calloc(1, sizeof *bound);
  PyObject *capsule = bound ? PyCapsule_New(bound, NULL, release) : NULL;
  if (!capsule) {
    free(bound);
    return PyErr_NoMemory();
  }
  bound->take = take;
  bound->signature = Py_NewRef(arguments);
  bound->offsets = PyDict_New();
  bound->positional_count = PyTuple_Size(positional_names);
  const bool ready = bound->offsets && bind(bound, positional_names, defaults);
  PyObject *function = ready ? PyCFunction_New(&method, capsule) : NULL;
  Py_DECREF(capsule);
  return function;
}
