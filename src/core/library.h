/* Libraries that are used if they are there, and not linked. */
#pragma once

#include "core/status.h"

/* A function's name, and the address of the pointer that receives it. */
typedef struct rf_symbol {
  const char *name;
  void *pointer;
} rf_symbol;

/* Loads a library for the rest of the process, and finds all of the symbols in it. */
rafter_status rf_load_library(const char *path, const rf_symbol *symbols, int count);
