#include "functions.h"
#include "operand.h"

typedef struct conversion {
  rf_call call;
  rf_operand input, out;
  int compute_global_scale;
} conversion;

/* Reads the arguments (x, out, backend, ...) that all three conversions start with. */
static bool read_conversion(conversion *state, PyObject *arguments, rafter_tensor *input_tensor,
                            rafter_tensor *out_tensor, int32_t *backend) {
  rf_call *call = &state->call;
  PyObject *input = NULL;
  PyObject *out = NULL;
  PyObject *backend_name = NULL;
  if (!PyArg_ParseTuple(arguments, "OOO|p", &input, &out, &backend_name,
                        &state->compute_global_scale) ||
      !rf_read_backend(backend_name, backend) ||
      !rf_read_operand(call, "x", input, rf_read_rows, &state->input) ||
      !rf_read_operand(call, "out", out, rf_read_output, &state->out))
    return false;
  rf_strided *values = &state->input.values;
  const bool needs_copy =
      !PyTuple_Check(input) && !rf_view_operand(&state->input, rf_stack_rank(values), input_tensor);
  return (!needs_copy || rf_read_copy(call, "x", input, values)) &&
         rf_view_matrices("x", &state->input, input_tensor) &&
         rf_view_matrices("out", &state->out, out_tensor) &&
         rf_call_bind(call, state->input.anchor, values->device);
}

PyObject *rf_py_quantize(PyObject *module, PyObject *arguments) {
  (void)module;
  rafter_quantize_args args = {RAFTER_ARGS(rafter_quantize_args)};
  conversion state = {0};
  bool ok = read_conversion(&state, arguments, &args.input, &args.out, &args.backend);
  args.compute_global_scale = state.compute_global_scale;
  if (ok) RF_RUN(ok, rafter_quantize(state.call.context, &args, state.call.stream));
  return rf_call_end(&state.call, ok);
}

PyObject *rf_py_dequantize(PyObject *module, PyObject *arguments) {
  (void)module;
  rafter_dequantize_args args = {RAFTER_ARGS(rafter_dequantize_args)};
  conversion state = {0};
  bool ok = read_conversion(&state, arguments, &args.input, &args.out, &args.backend);
  if (ok) RF_RUN(ok, rafter_dequantize(state.call.context, &args, state.call.stream));
  return rf_call_end(&state.call, ok);
}

PyObject *rf_py_convert_scales(PyObject *module, PyObject *arguments) {
  (void)module;
  rafter_convert_scales_args args = {RAFTER_ARGS(rafter_convert_scales_args)};
  conversion state = {0};
  rafter_tensor converted;
  bool ok = read_conversion(&state, arguments, &args.input, &converted, &args.backend);
  args.out = state.out.quantization.block_scales;
  args.out_layout = state.out.quantization.scale_layout;
  if (ok) RF_RUN(ok, rafter_convert_scales(state.call.context, &args, state.call.stream));
  return rf_call_end(&state.call, ok);
}
