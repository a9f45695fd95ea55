#include "parallel.h"

#include "functions.h"

#define CAPSULE_NAME "rafter.parallel"

int rf_to_parallel(PyObject *capsule, void *parallel) {
  rafter_parallel *held = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
  *(rafter_parallel **)parallel = held;
  return held != NULL;
}

bool rf_run_parallel_experts(rf_call *call, rafter_parallel *parallel, rafter_experts_args *args) {
  bool ok =
      rf_succeeded(rafter_parallel_experts_workspace_size(parallel, args, &args->workspace_size)) &&
      rf_call_workspace(call, args->workspace_size, &args->workspace);
  if (ok) RF_RUN(ok, rafter_parallel_experts(parallel, args, call->stream));
  return ok;
}

bool rf_run_parallel_moe(rf_call *call, rafter_parallel *parallel, rafter_moe_args *args) {
  bool ok =
      rf_succeeded(rafter_parallel_moe_workspace_size(parallel, args, &args->workspace_size)) &&
      rf_call_workspace(call, args->workspace_size, &args->workspace);
  if (ok) RF_RUN(ok, rafter_parallel_moe(parallel, args, call->stream));
  return ok;
}

static int to_config(PyObject *fields, void *result) {
  rafter_parallel_config *c = result;
  *c = (rafter_parallel_config){RAFTER_ARGS(rafter_parallel_config)};
  return PyArg_ParseTuple(fields, "iiiiiiiii", &c->rank, &c->ranks, &c->experts, &c->top_k,
                          &c->hidden, &c->max_tokens, &c->chunks, &c->reserved_sms, &c->timeout_ms);
}

PyObject *rf_py_parallel_layout(PyObject *module, PyObject *arguments) {
  (void)module;
  rafter_parallel_config c;
  size_t size = 0;
  if (!PyArg_ParseTuple(arguments, "O&", to_config, &c) ||
      !rf_succeeded(rafter_parallel_buffer_size(&c, &size)))
    return NULL;
  return Py_BuildValue("iiK", rafter_parallel_first_expert(c.experts, c.ranks, c.rank),
                       rafter_parallel_first_expert(c.experts, c.ranks, c.rank + 1),
                       (unsigned long long)size);
}

static bool read_addresses(PyObject *list, int ranks, void **addresses) {
  if (PyList_Size(list) != ranks || ranks > RAFTER_MAX_RANKS) {
    PyErr_Format(PyExc_ValueError, "buffers has %zd entries; it must have one for each of %d ranks",
                 PyList_Size(list), ranks);
    return false;
  }
  for (int rank = 0; rank < ranks; rank++)
    addresses[rank] = PyLong_AsVoidPtr(PyList_GetItem(list, rank));
  return !PyErr_Occurred();
}

/* The capsule's context is what owns the communicator or the buffers, and so outlives the handle.
 */
static void destroy(PyObject *capsule) {
  rafter_parallel *parallel = PyCapsule_GetPointer(capsule, CAPSULE_NAME);
  PyThreadState *thread = PyEval_SaveThread();
  rafter_parallel_destroy(parallel);
  PyEval_RestoreThread(thread);
  Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

PyObject *rf_py_parallel_create(PyObject *module, PyObject *arguments) {
  (void)module;
  rafter_parallel_config config;
  int gpu = 0;
  PyObject *transport = NULL, *owner = NULL;
  Py_ssize_t buffer_size = 0;
  if (!PyArg_ParseTuple(arguments, "O&iOnO", to_config, &config, &gpu, &transport, &buffer_size,
                        &owner))
    return NULL;
  void *buffers[RAFTER_MAX_RANKS];
  if (PyList_Check(transport)) {
    if (!read_addresses(transport, config.ranks, buffers)) return NULL;
    config.buffers = buffers;
    config.buffer_size = (size_t)buffer_size;
  } else {
    config.communicator = PyLong_AsVoidPtr(transport);
    if (PyErr_Occurred()) return NULL;
  }

  const rafter_device device = {gpu < 0 ? RAFTER_DEVICE_CPU : RAFTER_DEVICE_CUDA,
                                gpu < 0 ? 0 : gpu};
  rafter_context *context = NULL;
  rafter_parallel *parallel = NULL;
  bool ok = rf_succeeded(rafter_context_create(device, &context));
  if (ok) RF_RUN(ok, rafter_parallel_create(context, &config, &parallel));
  rafter_context_destroy(context);
  PyObject *capsule = ok ? PyCapsule_New(parallel, CAPSULE_NAME, destroy) : NULL;
  if (capsule)
    PyCapsule_SetContext(capsule, Py_NewRef(owner));
  else
    rafter_parallel_destroy(parallel);
  return capsule;
}

PyObject *rf_py_parallel_check(PyObject *module, PyObject *arguments) {
  (void)module;
  rafter_parallel *parallel = NULL;
  const bool ok = PyArg_ParseTuple(arguments, "O&", rf_to_parallel, &parallel) &&
                  rf_succeeded(rafter_parallel_status(parallel));
  return ok ? Py_NewRef(Py_None) : NULL;
}
