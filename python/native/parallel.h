/* The handle of expert parallelism, as Python holds it. */
#ifndef RAFTER_PYTHON_PARALLEL_H
#define RAFTER_PYTHON_PARALLEL_H

#include "call.h"

/* A converter for PyArg_ParseTuple's "O&", into a rafter_parallel *. */
int rf_to_parallel(PyObject *capsule, void *parallel);

/* Each finds the workspace, and runs the layer across the handle's ranks. */
bool rf_run_parallel_experts(rf_call *call, rafter_parallel *parallel, rafter_experts_args *args);
bool rf_run_parallel_moe(rf_call *call, rafter_parallel *parallel, rafter_moe_args *args);

#endif
