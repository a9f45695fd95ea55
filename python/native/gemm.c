#include "functions.h"
#include "operand.h"
#include "workspace.h"

#define SCALES_ALIGNMENT 256

/* One weight serves every row of x: the fewer batches their strides allow, the fewer times it is
 * read. */
static bool view_rows(rf_operand *x, rf_operand *out, rafter_gemm_args *args) {
  for (int stack_rank = 0; stack_rank <= rf_stack_rank(&x->values); stack_rank++)
    if (rf_view_operand(x, stack_rank, &args->a) && rf_view_operand(out, stack_rank, &args->out))
      return true;
  return false;
}

static bool view_activations(rf_operand *x, const rf_operand *w, rf_operand *out,
                             rafter_gemm_args *args) {
  const int stack_rank = rf_stack_rank(&w->values);
  if (stack_rank == 0 || args->group_ends.dtype) return view_rows(x, out, args);
  return rf_view_operand(x, rf_stack_rank(&x->values), &args->a) &&
         rf_view_operand(out, stack_rank, &args->out);
}

static bool view_or_copy_activations(rf_call *call, rf_operand *x, const rf_operand *w,
                                     rf_operand *out, rafter_gemm_args *args) {
  if (view_activations(x, w, out, args)) return true;
  if (x->quantization.format != RAFTER_FORMAT_NONE) return rf_refuse_strides("x or out");
  return rf_read_copy(call, "x", x->anchor, &x->values) &&
         (view_activations(x, w, out, args) || rf_refuse_strides("out"));
}

static bool read_either_layout(rf_call *call, const char *name, PyObject *object,
                               rf_strided *array) {
  return rf_read_input(call, name, object, array) &&
         (rf_has_unit_stride(array, true) || rf_read_copy(call, name, object, array));
}

/* Only the plain product of 16-bit operands takes a transposed x. */
static rf_reader activations_reader(const rf_operand *w, const rafter_gemm_args *args) {
  const bool dense = rafter_dtype_bits(w->values.dtype) == 16;
  return dense && !args->group_ends.dtype ? read_either_layout : rf_read_rows;
}

/* Replaces a dense x with its FP8 codes and a scale for each row, which last for this call. */
static bool quantize_rows(rf_call *call, rf_operand *x, int32_t backend) {
  rafter_quantize_args args = {RAFTER_ARGS(rafter_quantize_args), .backend = backend,
                               .compute_global_scale = 1};
  if (!rf_view_operand(x, rf_stack_rank(&x->values), &args.input) &&
      !(rf_read_copy(call, "x", x->anchor, &x->values) && rf_view_matrices("x", x, &args.input)))
    return false;

  const int rank = x->values.rank;
  const size_t count = (size_t)rf_strided_count(&x->values, 0, rank);
  const size_t rows = (size_t)rf_strided_count(&x->values, 0, rank - 1);
  const size_t codes_bytes = (count + SCALES_ALIGNMENT - 1) / SCALES_ALIGNMENT * SCALES_ALIGNMENT;
  void *memory = NULL;
  if (!rf_call_workspace(call, codes_bytes + rows * sizeof(float), &memory)) return false;
  x->global_scale = rf_contiguous((char *)memory + codes_bytes, RAFTER_F32, &x->values, rank - 1);
  x->values = rf_contiguous(memory, RAFTER_F8_E4M3, &x->values, rank);
  x->block_scales = (rf_strided){0};
  x->quantization.format = RAFTER_FP8;
  x->quantization.scale_layout = RAFTER_SCALES_ROW_MAJOR;
  bool ok = rf_view_matrices("x", x, &args.out);
  if (ok) RF_RUN(ok, rafter_quantize(call->context, &args, call->stream));
  return ok;
}

/* An optional last argument, True, has x quantised to FP8 by row first. It must not be empty. */
PyObject *rf_py_gemm(PyObject *module, PyObject *arguments) {
  (void)module;
  struct {
    PyObject *x, *w, *out, *scale, *bias, *group_ends, *backend, *quantizes_x;
  } given = {.quantizes_x = Py_False};
  if (!PyArg_UnpackTuple(arguments, "gemm", 7, 8, &given.x, &given.w, &given.out, &given.scale,
                         &given.bias, &given.group_ends, &given.backend, &given.quantizes_x))
    return NULL;

  rf_call call = {0};
  rf_operand x;
  rf_operand w;
  rf_operand out;
  rf_strided scale;
  rf_strided bias;
  rf_strided group_ends;
  float scale_number = 0;
  rafter_gemm_args args = {RAFTER_ARGS(rafter_gemm_args)};
  const bool ok =
      rf_read_backend(given.backend, &args.backend) &&
      rf_read_input(&call, "group_ends", given.group_ends, &group_ends) &&
      rf_to_tensor("group_ends", &group_ends, &args.group_ends) &&
      rf_read_operand(&call, "w", given.w, rf_read_input, &w) &&
      rf_read_operand(&call, "x", given.x, activations_reader(&w, &args), &x) &&
      rf_read_operand(&call, "out", given.out, rf_read_output, &out) &&
      rf_read_factor(&call, "scale", given.scale, &scale_number, &scale) &&
      rf_read_input(&call, "bias", given.bias, &bias) && rf_view_matrices("w", &w, &args.b) &&
      rf_call_bind(&call, x.anchor, x.values.device) &&
      (given.quantizes_x != Py_True || quantize_rows(&call, &x, args.backend)) &&
      view_or_copy_activations(&call, &x, &w, &out, &args) &&
      rf_view_vectors("scale", &scale, &w.values, &args.scale) &&
      rf_view_vectors("bias", &bias, &w.values, &args.bias) && rf_run_gemm(&call, &args);
  return rf_call_end(&call, ok);
}

PyObject *rf_py_gemm_backward(PyObject *module, PyObject *arguments) {
  (void)module;
  struct {
    PyObject *x, *w, *scale, *group_ends, *d_out, *d_x, *d_w, *d_bias, *backend;
  } given;
  if (!PyArg_UnpackTuple(arguments, "gemm_backward", 9, 9, &given.x, &given.w, &given.scale,
                         &given.group_ends, &given.d_out, &given.d_x, &given.d_w, &given.d_bias,
                         &given.backend))
    return NULL;

  rf_call call = {0};
  rf_operand w;
  rf_strided x;
  rf_strided scale;
  float scale_number = 0;
  rafter_gemm_args forward = {RAFTER_ARGS(rafter_gemm_args)};
  rafter_gemm_backward_args args = {RAFTER_ARGS(rafter_gemm_backward_args), .forward = &forward};
  bool ok = rf_read_backend(given.backend, &args.backend) &&
            rf_read_tensor(&call, "group_ends", given.group_ends, &forward.group_ends) &&
            rf_read_operand(&call, "w", given.w, rf_read_input, &w) &&
            (given.d_w == Py_None ? rf_read_input
                                  : activations_reader(&w, &forward))(&call, "x", given.x, &x) &&
            rf_to_tensor("x", &x, &forward.a) && rf_view_matrices("w", &w, &forward.b) &&
            rf_read_factor(&call, "scale", given.scale, &scale_number, &scale) &&
            rf_view_vectors("scale", &scale, &w.values, &forward.scale) &&
            rf_read_tensor(&call, "d_out", given.d_out, &args.d_out) &&
            rf_read_tensor(&call, "d_x", given.d_x, &args.d_a) &&
            rf_read_tensor(&call, "d_w", given.d_w, &args.d_b) &&
            rf_read_tensor(&call, "d_bias", given.d_bias, &args.d_bias) &&
            rf_call_bind(&call, given.d_out, args.d_out.device) &&
            rf_succeeded(
                rafter_gemm_backward_workspace_size(call.context, &args, &args.workspace_size)) &&
            rf_call_workspace(&call, args.workspace_size, &args.workspace);
  if (ok) RF_RUN(ok, rafter_gemm_backward(call.context, &args, call.stream));
  return rf_call_end(&call, ok);
}
