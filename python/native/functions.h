/* The module's functions. rafter/_native.pyi lists their arguments. */
#ifndef RAFTER_PYTHON_FUNCTIONS_H
#define RAFTER_PYTHON_FUNCTIONS_H

#include <Python.h>

PyObject *rf_py_gemm(PyObject *module, PyObject *arguments);
PyObject *rf_py_gemm_backward(PyObject *module, PyObject *arguments);
PyObject *rf_py_attention(PyObject *module, PyObject *arguments);
PyObject *rf_py_attention_backward(PyObject *module, PyObject *arguments);
PyObject *rf_py_route(PyObject *module, PyObject *arguments);
PyObject *rf_py_route_backward(PyObject *module, PyObject *arguments);
PyObject *rf_py_experts(PyObject *module, PyObject *arguments);
PyObject *rf_py_experts_backward(PyObject *module, PyObject *arguments);
PyObject *rf_py_moe(PyObject *module, PyObject *arguments);
PyObject *rf_py_parallel_layout(PyObject *module, PyObject *arguments);
PyObject *rf_py_parallel_create(PyObject *module, PyObject *arguments);
PyObject *rf_py_parallel_check(PyObject *module, PyObject *arguments);
PyObject *rf_py_moe_backward(PyObject *module, PyObject *arguments);
PyObject *rf_py_quantize(PyObject *module, PyObject *arguments);
PyObject *rf_py_dequantize(PyObject *module, PyObject *arguments);
PyObject *rf_py_convert_scales(PyObject *module, PyObject *arguments);
PyObject *rf_py_is_observed(PyObject *module, PyObject *arguments);
PyObject *rf_py_empty(PyObject *module, PyObject *arguments);
PyObject *rf_py_shortcut(PyObject *module, PyObject *arguments);
PyObject *rf_py_open_checkpoint(PyObject *module, PyObject *arguments);

/* Dicts from the Python names of router scores and of activations to their enumerators. */
extern PyObject *rf_py_scores, *rf_py_activations;

/* Evaluates a call into the library without the GIL, and raises if it fails. */
#define RF_RUN(succeeded, status_expression)                                                       \
  do {                                                                                             \
    PyThreadState *thread = PyEval_SaveThread();                                                   \
    const rafter_status status = (status_expression);                                              \
    PyEval_RestoreThread(thread);                                                                  \
    (succeeded) = rf_succeeded(status);                                                            \
  } while (0)

#endif
