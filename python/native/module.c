/* rafter._native: the public C API, for the Python files beside it. */
#include "call.h"
#include "functions.h"

static PyMethodDef functions[] = {
    {"gemm", rf_py_gemm, METH_VARARGS, NULL},
    {"gemm_backward", rf_py_gemm_backward, METH_VARARGS, NULL},
    {"attention", rf_py_attention, METH_VARARGS, NULL},
    {"attention_backward", rf_py_attention_backward, METH_VARARGS, NULL},
    {"route", rf_py_route, METH_VARARGS, NULL},
    {"route_backward", rf_py_route_backward, METH_VARARGS, NULL},
    {"experts", rf_py_experts, METH_VARARGS, NULL},
    {"experts_backward", rf_py_experts_backward, METH_VARARGS, NULL},
    {"moe", rf_py_moe, METH_VARARGS, NULL},
    {"parallel_layout", rf_py_parallel_layout, METH_VARARGS, NULL},
    {"parallel_create", rf_py_parallel_create, METH_VARARGS, NULL},
    {"parallel_check", rf_py_parallel_check, METH_VARARGS, NULL},
    {"moe_backward", rf_py_moe_backward, METH_VARARGS, NULL},
    {"quantize", rf_py_quantize, METH_VARARGS, NULL},
    {"dequantize", rf_py_dequantize, METH_VARARGS, NULL},
    {"convert_scales", rf_py_convert_scales, METH_VARARGS, NULL},
    {"is_observed", rf_py_is_observed, METH_VARARGS, NULL},
    {"empty", rf_py_empty, METH_VARARGS, NULL},
    {"shortcut", rf_py_shortcut, METH_VARARGS, NULL},
    {"open_checkpoint", rf_py_open_checkpoint, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "rafter._native",
                                        .m_size = -1, .m_methods = functions};

PyObject *rf_py_scores, *rf_py_activations;

static bool add_names(PyObject *module) {
  rf_py_scores =
      Py_BuildValue("{sisi}", "softmax", RAFTER_SCORE_SOFTMAX, "sigmoid", RAFTER_SCORE_SIGMOID);
  rf_py_activations = Py_BuildValue("{sisisisi}", "swiglu", RAFTER_SWIGLU, "geglu", RAFTER_GEGLU,
                                    "clamped_swiglu", RAFTER_CLAMPED_SWIGLU, "relu2", RAFTER_RELU2);
  return PyModule_AddObjectRef(module, "SCORES", rf_py_scores) == 0 &&
         PyModule_AddObjectRef(module, "ACTIVATIONS", rf_py_activations) == 0;
}

static bool add_constants(PyObject *module) {
  const struct {
    const char *name;
    long value;
  } constants[] = {
      {"NVFP4", RAFTER_NVFP4},
      {"MXFP4", RAFTER_MXFP4},
      {"FP8", RAFTER_FP8},
      {"NVFP4_BLOCK", rafter_format_block(RAFTER_NVFP4)},
      {"MXFP4_BLOCK", rafter_format_block(RAFTER_MXFP4)},
      {"SCALES_ROW_MAJOR", RAFTER_SCALES_ROW_MAJOR},
      {"SCALES_TILED", RAFTER_SCALES_TILED},
      {"ATTENTION_CAUSAL", RAFTER_ATTENTION_CAUSAL},
      {"ATTENTION_WINDOW_LEFT", RAFTER_ATTENTION_WINDOW_LEFT},
      {"ATTENTION_WINDOW_RIGHT", RAFTER_ATTENTION_WINDOW_RIGHT},
      {"ATTENTION_SCALE", RAFTER_ATTENTION_SCALE},
      {"ATTENTION_TOP_LEFT", RAFTER_ATTENTION_TOP_LEFT},
      {"MOE_WEIGHT_ON_INPUT", RAFTER_MOE_WEIGHT_ON_INPUT},
  };
  for (size_t i = 0; i < sizeof constants / sizeof constants[0]; i++)
    if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) != 0) return false;
  return PyModule_AddStringConstant(module, "VERSION", rafter_version()) == 0;
}

PyMODINIT_FUNC PyInit__native(void) { /* NOLINT(bugprone-reserved-identifier): Python's name. */
  PyObject *module = rf_calls_init() ? PyModule_Create(&definition) : NULL;
  if (module && !(add_constants(module) && add_names(module))) Py_CLEAR(module);
  return module;
}
