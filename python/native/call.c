#include "call.h"

#include <math.h>
#include <string.h>

#include "pytorch.h"

#define MAX_GPUS 64
#define FINGERPRINT_MULTIPLIER UINT64_C(0x9E3779B97F4A7C15) /* 2^64 over the golden ratio. */

static const struct {
  rafter_dtype dtype;
  DLDataType dlpack;
  const char *name;
} dtypes[] = {
    {RAFTER_BF16, {kDLBfloat, 16, 1}, "bfloat16"},
    {RAFTER_F16, {kDLFloat, 16, 1}, "float16"},
    {RAFTER_F32, {kDLFloat, 32, 1}, "float32"},
    {RAFTER_U8, {kDLUInt, 8, 1}, "uint8"},
    {RAFTER_U8, {kDLFloat4_e2m1fn, 4, 2}, "float4_e2m1fn_x2"},
    {RAFTER_F8_E4M3, {kDLFloat8_e4m3fn, 8, 1}, "float8_e4m3fn"},
    {RAFTER_F8_E5M2, {kDLFloat8_e5m2, 8, 1}, "float8_e5m2"},
    {RAFTER_F8_E8M0, {kDLFloat8_e8m0fnu, 8, 1}, "float8_e8m0fnu"},
    {RAFTER_F64, {kDLFloat, 64, 1}, "float64"},
    {RAFTER_I8, {kDLInt, 8, 1}, "int8"},
    {RAFTER_I16, {kDLInt, 16, 1}, "int16"},
    {RAFTER_I32, {kDLInt, 32, 1}, "int32"},
    {RAFTER_I64, {kDLInt, 64, 1}, "int64"},
    {RAFTER_U16, {kDLUInt, 16, 1}, "uint16"},
    {RAFTER_U32, {kDLUInt, 32, 1}, "uint32"},
    {RAFTER_U64, {kDLUInt, 64, 1}, "uint64"},
    {RAFTER_BOOL, {kDLBool, 8, 1}, "bool"},
};
#define DTYPE_COUNT ((int)(sizeof dtypes / sizeof dtypes[0]))

/* These live as long as the process, and the GIL guards them. */
static PyObject *exchange_attribute;
static rafter_context *host_context;
static rafter_context *gpu_contexts[MAX_GPUS];

bool rf_calls_init(void) {
  exchange_attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  return exchange_attribute != NULL;
}

/* rafter._arrays has what depends on the framework. It imports this module, so it is found late. */
static PyObject *call_arrays(const char *function, PyObject *arguments) {
  static PyObject *module;
  if (!module && arguments) module = PyImport_ImportModule("rafter._arrays");
  PyObject *callable = module && arguments ? PyObject_GetAttrString(module, function) : NULL;
  PyObject *result = callable ? PyObject_CallObject(callable, arguments) : NULL;
  Py_XDECREF(callable);
  Py_XDECREF(arguments);
  return result;
}

bool rf_succeeded(rafter_status status) {
  PyObject *type = PyExc_RuntimeError;
  switch (status) {
  case RAFTER_OK: return true;
  case RAFTER_INVALID_ARGUMENT: type = PyExc_ValueError; break;
  case RAFTER_UNSUPPORTED_ARGUMENT: type = PyExc_NotImplementedError; break;
  case RAFTER_OUT_OF_MEMORY: type = PyExc_MemoryError; break;
  case RAFTER_FILE_ERROR: type = PyExc_OSError; break;
  default: break;
  }
  /* Unlike PyErr_SetString, this survives a message that quotes bytes which are not UTF-8. */
  PyErr_Format(type, "%s", rafter_last_error());
  return false;
}

const char *rf_python_dtype(int dtype) {
  for (int i = 0; i < DTYPE_COUNT; i++)
    if ((int)dtypes[i].dtype == dtype) return dtypes[i].name;
  return "uint8";
}

/* Takes over a new reference, or NULL after a failure, until the call ends. */
static bool hold(rf_call *call, PyObject *object) {
  if (!object) return false;
  if (!call->held) call->held = PyList_New(0);
  const bool held = call->held && PyList_Append(call->held, object) == 0;
  Py_DECREF(object);
  return held;
}

/* DLPack's table of C functions for this type of array, or NULL if it has none that we can use. */
static const DLPackExchangeAPI *exchange_table(PyObject *object) {
  static PyObject *last_type; /* Nearly every array of a program has the same one. */
  static const DLPackExchangeAPI *last_table;
  PyObject *type = (PyObject *)Py_TYPE(object);
  if (type == last_type) return last_table;
  PyObject *capsule = PyObject_GetAttr(type, exchange_attribute);
  const DLPackExchangeAPI *table =
      capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule);
  if (!table) PyErr_Clear();
  const bool usable = table && table->header.version.major == DLPACK_MAJOR_VERSION &&
                      table->dltensor_from_py_object_no_sync;
  if (!usable) return NULL;
  PyObject *forgotten = last_type;
  last_type = Py_NewRef(type);
  last_table = table;
  Py_XDECREF(forgotten);
  return table;
}

/* `dtype_name` overrides the tensor's own dtype, unless it is NULL. */
static rafter_dtype dtype_of(const DLTensor *tensor, const char *dtype_name) {
  for (int i = 0; i < DTYPE_COUNT; i++)
    if (dtype_name ? strcmp(dtype_name, dtypes[i].name) == 0
                   : memcmp(&tensor->dtype, &dtypes[i].dlpack, sizeof(DLDataType)) == 0)
      return dtypes[i].dtype;
  return RAFTER_DTYPE_NONE;
}

/* False, with no exception, for a dtype, device or rank that no operator takes. */
static bool describe(const DLTensor *tensor, const char *dtype_name, rf_strided *array) {
  const DLDeviceType place = tensor->device.device_type;
  const bool on_gpu = place == kDLCUDA || place == kDLCUDAManaged;
  if (!on_gpu && place != kDLCPU && place != kDLCUDAHost) return false;
  if (tensor->ndim > RF_STRIDED_MAX_RANK) return false;
  array->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
  array->dtype = dtype_of(tensor, dtype_name);
  array->rank = tensor->ndim;
  array->device = on_gpu ? (rafter_device){RAFTER_DEVICE_CUDA, tensor->device.device_id}
                         : (rafter_device){RAFTER_DEVICE_CPU, 0};
  int64_t contiguous_stride = 1;
  for (int d = tensor->ndim - 1; d >= 0; d--) {
    array->shape[d] = tensor->shape[d];
    array->strides[d] = tensor->strides ? tensor->strides[d] : contiguous_stride;
    contiguous_stride *= tensor->shape[d];
  }
  return array->dtype != RAFTER_DTYPE_NONE;
}

/* The capsule is never marked as used, so releasing it runs the producer's deleter. */
static const DLTensor *open_capsule(PyObject *capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor_versioned")) {
    const DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    return &managed->dl_tensor;
  }
  const DLManagedTensor *managed = PyCapsule_GetPointer(capsule, "dltensor");
  return managed ? &managed->dl_tensor : NULL;
}

static bool read_capsule(rf_call *call, const char *name, PyObject *object, bool writable,
                         rf_strided *array) {
  PyObject *exported = call_arrays("export", Py_BuildValue("(sOi)", name, object, writable));
  PyObject *capsule = NULL;
  const char *dtype_name = NULL;
  if (!hold(call, exported) || !PyArg_ParseTuple(exported, "Os", &capsule, &dtype_name))
    return false;
  const DLTensor *tensor = open_capsule(capsule);
  if (!tensor) return false;
  if (describe(tensor, dtype_name, array)) return true;
  PyErr_Format(PyExc_ValueError,
               "%s has dtype %s, %d dimensions and DLPack device type %d; Rafter takes real "
               "numbers in at most %d dimensions, on the CPU or a CUDA device",
               name, dtype_name, tensor->ndim, (int)tensor->device.device_type,
               RF_STRIDED_MAX_RANK);
  return false;
}

bool rf_peek(PyObject *object, rf_strided *array) {
  const DLPackExchangeAPI *table = exchange_table(object);
  DLTensor tensor;
  if (!table) return false;
  if (table->dltensor_from_py_object_no_sync(object, &tensor) == 0)
    return describe(&tensor, NULL, array);
  PyErr_Clear();
  return false;
}

static void add_to_fingerprint(rf_call *call, int64_t value) {
  call->fingerprint = (call->fingerprint + (uint64_t)value) * FINGERPRINT_MULTIPLIER;
}

static bool read_array(rf_call *call, const char *name, PyObject *object, bool writable,
                       rf_strided *array) {
  if (object == Py_None) {
    /* Nothing reads sizes or strides beyond the rank, and clearing them is slow. */
    array->data = NULL;
    array->dtype = RAFTER_DTYPE_NONE;
    array->rank = 0;
    array->device = (rafter_device){0};
    return true;
  }
  /* Where the table fails, the slower way explains why. */
  if (!rf_peek(object, array) && !read_capsule(call, name, object, writable, array)) return false;
  add_to_fingerprint(call, 2 * array->dtype + (array->device.type == RAFTER_DEVICE_CUDA));
  for (int d = 0; d < array->rank; d++) add_to_fingerprint(call, array->shape[d]);
  return true;
}

bool rf_read_input(rf_call *call, const char *name, PyObject *object, rf_strided *array) {
  return read_array(call, name, object, false, array);
}

bool rf_read_output(rf_call *call, const char *name, PyObject *object, rf_strided *array) {
  return read_array(call, name, object, true, array);
}

bool rf_read_copy(rf_call *call, const char *name, PyObject *object, rf_strided *array) {
  PyObject *copy = call_arrays("contiguous_copy", Py_BuildValue("(sO)", name, object));
  return hold(call, copy) && rf_read_input(call, name, copy, array);
}

bool rf_read_rows(rf_call *call, const char *name, PyObject *object, rf_strided *array) {
  return rf_read_input(call, name, object, array) &&
         (rf_rows_are_usable(array) || rf_read_copy(call, name, object, array));
}

bool rf_read_factor(rf_call *call, const char *name, PyObject *object, float *number,
                    rf_strided *array) {
  if (!PyFloat_Check(object) && !PyLong_Check(object))
    return rf_read_input(call, name, object, array);
  const double value = PyFloat_AsDouble(object);
  if (value == -1.0 && PyErr_Occurred()) return false;
  *number = (float)value;
  *array = (rf_strided){.data = number, .dtype = RAFTER_F32};
  if (isfinite(*number)) return true;
  PyErr_Format(PyExc_ValueError, "%s is %R; it must be finite in float32", name, object);
  return false;
}

bool rf_read_backend(PyObject *name, int32_t *backend) {
  rafter_backend chosen = RAFTER_BACKEND_AUTO;
  if (name != Py_None) {
    if (!PyUnicode_Check(name)) {
      PyErr_Format(PyExc_TypeError, "backend is %R; it must be a name such as 'sm90'", name);
      return false;
    }
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!text || !rf_succeeded(rafter_backend_from_name(text, &chosen))) return false;
  }
  *backend = chosen;
  return true;
}

bool rf_to_tensor(const char *name, const rf_strided *array, rafter_tensor *tensor) {
  if (array->rank > RAFTER_MAX_RANK) {
    PyErr_Format(PyExc_ValueError, "%s has %d dimensions; it can have at most %d", name,
                 array->rank, RAFTER_MAX_RANK);
    return false;
  }
  /* Field by field, since clearing the whole struct first takes longer than filling it. */
  tensor->data = array->data;
  tensor->dtype = array->dtype;
  tensor->rank = array->rank;
  tensor->device = array->device;
  tensor->quantization = NULL;
  for (int d = 0; d < RAFTER_MAX_RANK; d++) {
    tensor->shape[d] = d < array->rank ? array->shape[d] : 0;
    tensor->strides[d] = d < array->rank ? array->strides[d] : 0;
  }
  return true;
}

static bool find_stream(rf_call *call) {
  const DLPackExchangeAPI *table = exchange_table(call->anchor);
  if (table) return table->current_work_stream(kDLCUDA, call->device.index, &call->stream) == 0;
  PyObject *handle = call_arrays("current_stream", Py_BuildValue("(i)", call->device.index));
  if (!hold(call, handle)) return false;
  call->stream = PyLong_AsVoidPtr(handle);
  return !PyErr_Occurred();
}

bool rf_call_bind(rf_call *call, PyObject *anchor, rafter_device device) {
  const bool on_gpu = device.type == RAFTER_DEVICE_CUDA;
  if (device.index < 0 || device.index >= MAX_GPUS) {
    PyErr_Format(PyExc_NotImplementedError, "the tensors are on cuda:%d; the last usable is %d",
                 device.index, MAX_GPUS - 1);
    return false;
  }
  rafter_context **context = on_gpu ? &gpu_contexts[device.index] : &host_context;
  if (!*context && !rf_succeeded(rafter_context_create(device, context))) return false;
  call->context = *context;
  call->device = device;
  call->anchor = anchor;
  return !on_gpu || find_stream(call);
}

bool rf_call_workspace(rf_call *call, size_t size, void **workspace) {
  if (size == 0) return true;
  const bool has_room = call->taken_count < (int)(sizeof call->taken / sizeof call->taken[0]);
  *workspace = has_room ? rf_take_gpu_memory(call, size) : NULL;
  if (*workspace) {
    call->taken[call->taken_count++] = *workspace;
    return true;
  }
  /* Also after a failure, so that the caller gets the framework's own out-of-memory error. */
  PyObject *bytes =
      call_arrays("empty", Py_BuildValue("(O(L)s)", call->anchor, (long long)size, "uint8"));
  rf_strided array;
  if (!hold(call, bytes) || !rf_read_output(call, "workspace", bytes, &array)) return false;
  *workspace = array.data;
  return true;
}

PyObject *rf_call_end(rf_call *call, bool succeeded) {
  /* The kernels may still be queued, but the allocator reuses memory in the stream's order. */
  while (call->taken_count > 0) (void)rf_torch.release(call->taken[--call->taken_count]);
  Py_XDECREF(call->held);
  return succeeded ? Py_NewRef(Py_None) : NULL;
}
