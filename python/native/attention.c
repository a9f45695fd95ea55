#include "call.h"
#include "functions.h"
#include "workspace.h"

typedef struct tensor_field {
  const char *name;
  rf_reader read; /* NULL for a factor, which takes the next of `descales` if it is a number. */
  rafter_tensor *tensor;
} tensor_field;

/* Reads a tuple of tensors, which come in the order of the fields. */
static bool read_fields(rf_call *call, PyObject *tensors, const tensor_field *fields, size_t count,
                        float *descales) {
  for (Py_ssize_t i = 0; i < (Py_ssize_t)count; i++) {
    const char *name = fields[i].name;
    PyObject *object = PyTuple_GetItem(tensors, i);
    if (!object) return false;
    if (object == Py_None) continue;
    rf_strided array;
    const bool read = fields[i].read ? fields[i].read(call, name, object, &array)
                                     : rf_read_factor(call, name, object, descales++, &array);
    if (!read || !rf_to_tensor(name, &array, fields[i].tensor)) return false;
  }
  return true;
}

static bool read_tensors(rf_call *call, PyObject *tensors, float descales[3],
                         rafter_attention_args *args) {
  const tensor_field fields[] = {
      {"q", rf_read_rows, &args->q},
      {"k", rf_read_rows, &args->k},
      {"v", rf_read_rows, &args->v},
      {"out", rf_read_output, &args->out},
      {"lse", rf_read_output, &args->lse},
      {"sinks", rf_read_input, &args->sinks},
      {"cu_seqlens_q", rf_read_input, &args->cu_seqlens_q},
      {"cu_seqlens_k", rf_read_input, &args->cu_seqlens_k},
      {"kv_lens", rf_read_input, &args->kv_lens},
      {"page_table", rf_read_input, &args->page_table},
      {"q_descale", NULL, &args->q_descale},
      {"k_descale", NULL, &args->k_descale},
      {"v_descale", NULL, &args->v_descale},
  };
  return read_fields(call, tensors, fields, sizeof fields / sizeof fields[0], descales);
}

/* Reads the arguments of _native.attention, and binds the call to their device. */
static bool read_forward(rf_call *call, PyObject *arguments, float descales[3],
                         rafter_attention_args *args) {
  PyObject *tensors = NULL;
  PyObject *backend = NULL;
  return PyArg_ParseTuple(arguments, "O!IffiiiiiO", &PyTuple_Type, &tensors, &args->flags,
                          &args->scale, &args->softcap, &args->window_left, &args->window_right,
                          &args->max_seqlen_q, &args->max_seqlen_k, &args->splits, &backend) &&
         rf_read_backend(backend, &args->backend) && read_tensors(call, tensors, descales, args) &&
         rf_call_bind(call, PyTuple_GetItem(tensors, 0), args->q.device);
}

PyObject *rf_py_attention(PyObject *module, PyObject *arguments) {
  (void)module;
  rafter_attention_args args = {RAFTER_ARGS(rafter_attention_args)};
  rf_call call = {0};
  float descales[3];
  const bool ok = read_forward(&call, arguments, descales, &args) && rf_run_attention(&call, &args);
  return rf_call_end(&call, ok);
}

static bool read_gradients(rf_call *call, PyObject *tensors, rafter_attention_backward_args *args) {
  const tensor_field fields[] = {
      {"d_out", rf_read_input, &args->d_out}, {"d_lse", rf_read_input, &args->d_lse},
      {"dq", rf_read_output, &args->dq},      {"dk", rf_read_output, &args->dk},
      {"dv", rf_read_output, &args->dv},      {"d_sinks", rf_read_output, &args->d_sinks},
  };
  return read_fields(call, tensors, fields, sizeof fields / sizeof fields[0], NULL);
}

PyObject *rf_py_attention_backward(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *forward_arguments = NULL;
  PyObject *gradients = NULL;
  int deterministic = 0;
  if (!PyArg_ParseTuple(arguments, "O!O!p", &PyTuple_Type, &forward_arguments, &PyTuple_Type,
                        &gradients, &deterministic))
    return NULL;

  rafter_attention_args forward = {RAFTER_ARGS(rafter_attention_args)};
  rafter_attention_backward_args args = {
      RAFTER_ARGS(rafter_attention_backward_args), .forward = &forward,
      .flags = deterministic ? RAFTER_ATTENTION_BACKWARD_DETERMINISTIC : 0};
  rf_call call = {0};
  float descales[3];
  bool ok = read_forward(&call, forward_arguments, descales, &forward) &&
            read_gradients(&call, gradients, &args);
  args.backend = forward.backend;
  ok = ok &&
       rf_succeeded(
           rafter_attention_backward_workspace_size(call.context, &args, &args.workspace_size)) &&
       rf_call_workspace(&call, args.workspace_size, &args.workspace);
  if (ok) RF_RUN(ok, rafter_attention_backward(call.context, &args, call.stream));
  return rf_call_end(&call, ok);
}
