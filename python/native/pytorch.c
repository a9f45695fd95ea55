#include "pytorch.h"

#include <dlfcn.h>

#include "functions.h"

rf_pytorch rf_torch;

/* Without a module, the name itself. */
static PyObject *find(const char *module_name, const char *name) {
  if (!module_name) return PyUnicode_InternFromString(name);
  PyObject *module = PyImport_ImportModule(module_name);
  PyObject *object = module ? PyObject_GetAttrString(module, name) : NULL;
  Py_XDECREF(module);
  return object;
}

/* From PyTorch's stable C interface, if the program has loaded its CUDA library. */
static void find_gpu_allocator(void) {
  void *library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return;
  *(void **)&rf_torch.allocate = dlsym(library, "aoti_torch_cuda_caching_allocator_raw_alloc");
  *(void **)&rf_torch.release = dlsym(library, "aoti_torch_cuda_caching_allocator_raw_delete");
}

bool rf_find_pytorch(void) {
  if (rf_torch.tensor) return true;
  const struct {
    PyObject **slot;
    const char *module, *name;
    bool optional;
  } objects[] = {
      {&rf_torch.names.requires_grad, NULL, "requires_grad", false},
      {&rf_torch.names.is_meta, NULL, "is_meta", false},
      {&rf_torch.names.dtype, NULL, "dtype", false},
      {&rf_torch.names.operand, NULL, "_operand", false},
      {&rf_torch.names.dispatch, NULL, "__torch_dispatch__", false},
      {&rf_torch.names.dual_level, NULL, "_current_level", false},
      {&rf_torch.names.row_major, NULL, "row_major", false},
      {&rf_torch.names.shape, NULL, "_shape", false},
      {&rf_torch.names.format, NULL, "_format", false},
      {&rf_torch.names.scale_layout, NULL, "_scale_layout", false},
      {&rf_torch.names.input_scale, NULL, "_input_scale", false},
      {&rf_torch.quantized, "rafter._quantized", "QuantizedTensor", false},
      {&rf_torch.parameter, "torch.nn", "Parameter", false},
      {&rf_torch.float32, "torch", "float32", false},
      {&rf_torch.bfloat16, "torch", "bfloat16", false},
      {&rf_torch.int64, "torch", "int64", false},
      {&rf_torch.uint8, "torch", "uint8", false},
      {&rf_torch.e4m3, "torch", "float8_e4m3fn", false},
      {&rf_torch.e8m0, "torch", "float8_e8m0fnu", true},
      {&rf_torch.plain_dispatch, "torch._C", "_disabled_torch_dispatch_impl", false},
      {&rf_torch.forward_ad, "torch.autograd", "forward_ad", false},
      {&rf_torch.is_grad_enabled, "torch", "is_grad_enabled", false},
      {&rf_torch.count_dispatch_modes, "torch._C", "_len_torch_dispatch_stack", false},
      {&rf_torch.are_transforms_active, "torch._C", "_are_functorch_transforms_active", false},
      /* What the code that torch.compile writes allocates with. */
      {&rf_torch.empty_on_cpu, "torch._C._dynamo.guards", "_empty_strided_cpu", true},
      {&rf_torch.empty_on_gpu, "torch._C._dynamo.guards", "_empty_strided_cuda", true},
      {&rf_torch.current_gpu, "torch._C", "_cuda_getDevice", true},
      {&rf_torch.tensor, "torch", "Tensor", false}, /* Last, since it stands for all. */
  };
  for (size_t i = 0; i < sizeof objects / sizeof objects[0]; i++) {
    *objects[i].slot = find(objects[i].module, objects[i].name);
    if (!*objects[i].slot && !objects[i].optional) return false;
    PyErr_Clear();
  }
  find_gpu_allocator();
  return true;
}

bool rf_read_plain_tensor(PyObject *object, rf_strided *array) {
  return rf_is_plain_tensor(object) && rf_peek(object, array);
}

/* The GPU's allocators take no device: they use the current one. */
static bool is_current_gpu(rafter_device device) {
  if (device.type != RAFTER_DEVICE_CUDA || !rf_torch.current_gpu) return false;
  PyObject *current = PyObject_CallNoArgs(rf_torch.current_gpu);
  const bool same = current && PyLong_AsLong(current) == device.index;
  Py_XDECREF(current);
  PyErr_Clear();
  return same;
}

static PyObject *allocator_for(rafter_device device) {
  if (device.type == RAFTER_DEVICE_CPU) return rf_torch.empty_on_cpu;
  return is_current_gpu(device) ? rf_torch.empty_on_gpu : NULL;
}

void *rf_take_gpu_memory(const rf_call *call, size_t size) {
  void *address = NULL;
  const bool possible = rf_is_plain_tensor(call->anchor) && rf_torch.allocate && rf_torch.release &&
                        is_current_gpu(call->device);
  return possible && rf_torch.allocate(size, &address) == 0 ? address : NULL;
}

PyObject *rf_tuple_of(const int64_t *values, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *item = PyLong_FromLongLong(values[i]);
    if (!item || PyTuple_SetItem(tuple, i, item) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

PyObject *rf_new_tensor(const rf_strided *layout, PyObject *dtype) {
  int64_t steps[RF_STRIDED_MAX_RANK + 1] = {0};
  int64_t count = 1;
  for (int d = layout->rank - 1; d >= 0; d--) {
    steps[d] = count;
    if (layout->shape[d] < 1 || __builtin_mul_overflow(count, layout->shape[d], &count))
      return NULL;
  }
  PyObject *allocate = allocator_for(layout->device);
  PyObject *shape = allocate ? rf_tuple_of(layout->shape, layout->rank) : NULL;
  PyObject *strides = shape ? rf_tuple_of(steps, layout->rank) : NULL;
  PyObject *tensor =
      strides ? PyObject_CallFunctionObjArgs(allocate, shape, strides, dtype, NULL) : NULL;
  Py_XDECREF(shape);
  Py_XDECREF(strides);
  /* torch.empty then fails again, with the exception that programs expect, such as for memory. */
  if (!tensor) PyErr_Clear();
  return tensor;
}

PyObject *rf_py_empty(PyObject *module, PyObject *arguments) {
  (void)module;
  PyObject *like = NULL;
  PyObject *shape = NULL;
  PyObject *dtype = NULL;
  if (!PyArg_UnpackTuple(arguments, "empty", 3, 3, &like, &shape, &dtype) || !rf_find_pytorch())
    return NULL;
  const Py_ssize_t rank = PyTuple_Check(shape) ? PyTuple_Size(shape) : -1;
  rf_strided layout;
  if (rank < 0 || rank > RF_STRIDED_MAX_RANK || !rf_read_plain_tensor(like, &layout))
    Py_RETURN_NONE;
  layout.rank = (int32_t)rank;
  for (int d = 0; d < layout.rank; d++) {
    PyObject *size = PyTuple_GetItem(shape, d);
    layout.shape[d] = PyLong_CheckExact(size) ? PyLong_AsLongLong(size) : -1;
  }
  PyObject *tensor = rf_new_tensor(&layout, dtype);
  PyErr_Clear();
  return tensor ? tensor : Py_NewRef(Py_None);
}
