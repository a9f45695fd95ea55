/* One call from Python: reads its arrays through DLPack, finds its stream and workspace, and keeps
 * what it borrowed alive until it ends. A function that returns false has set a Python exception.
 */
#ifndef RAFTER_PYTHON_CALL_H
#define RAFTER_PYTHON_CALL_H

#include <Python.h>

#include <dlpack/dlpack.h>
#include <stdbool.h>

#include "rafter/rafter.h"
#include "strided.h"

typedef struct rf_call {
  const rafter_context *context;
  rafter_stream stream;
  rafter_device device;
  PyObject *anchor; /* Borrowed: the array whose framework gives the stream and the workspace. */
  PyObject *held;   /* A list of the capsules and copies in use, or NULL. */
  void *taken[2];   /* From rf_take_gpu_memory. */
  int taken_count;
  uint64_t fingerprint; /* A hash of the shapes, dtypes and devices of the arrays read. */
} rf_call;

/* Once, when the module is imported. */
bool rf_calls_init(void);

/* Raises the exception that fits a failed status, with the library's message. */
bool rf_succeeded(rafter_status status);

/* The name that PyTorch and NumPy give a dtype. Packed FP4 codes count as bytes. */
const char *rf_python_dtype(int dtype);

typedef bool (*rf_reader)(rf_call *call, const char *name, PyObject *object, rf_strided *array);

/* None is an absent array. */
bool rf_read_input(rf_call *call, const char *name, PyObject *object, rf_strided *array);
bool rf_read_output(rf_call *call, const char *name, PyObject *object, rf_strided *array);

/* Reads an array through DLPack's table of C functions. False, with no exception, if it cannot. */
bool rf_peek(PyObject *object, rf_strided *array);

/* Reads a contiguous copy of `object`. */
bool rf_read_copy(rf_call *call, const char *name, PyObject *object, rf_strided *array);

/* Reads activations in place if the operators take their rows as they lie, or else a copy. */
bool rf_read_rows(rf_call *call, const char *name, PyObject *object, rf_strided *array);

/* Reads an array, or a Python number into `*number`, which `array` then points to. */
bool rf_read_factor(rf_call *call, const char *name, PyObject *object, float *number,
                    rf_strided *array);

bool rf_read_backend(PyObject *name, int32_t *backend);
bool rf_to_tensor(const char *name, const rf_strided *array, rafter_tensor *tensor);

/* Takes the context of `device`, and the stream on which `anchor`'s framework works there. */
bool rf_call_bind(rf_call *call, PyObject *anchor, rafter_device device);

/* Borrows memory from the framework's allocator, which knows about streams and graph capture. */
bool rf_call_workspace(rf_call *call, size_t size, void **workspace);

/* Releases everything. Returns NULL on failure, and otherwise None. */
PyObject *rf_call_end(rf_call *call, bool succeeded);

#endif
