/* Finding the libraries that the lab uses if they are there. */
#pragma once

#include "core/library.h"

/* One of NVIDIA's libraries, whose file ends with a major version. */
typedef struct rf_library {
  const char *title, *stem; /* As in "cuBLASLt" and "libcublasLt". */
  const char *variable;     /* In the environment, for the user's own path. */
  rafter_status (*load)(const char *path, void *state);
  void *state;
} rf_library;

/* Loads the user's path, or else the first that works from the loader's path, a toolkit, or
 * NVIDIA's packages in a Python environment on $PATH. */
rafter_status rf_find_library(const rf_library *library);
