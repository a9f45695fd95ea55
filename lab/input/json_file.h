/* Reading a JSON file as Python writes it, and as an editor may have saved it since. */
#pragma once

#include "core/status.h"
#include "lab/json.h"

enum { RF_LARGEST_JSON_FILE = 8 << 20, RF_DEEPEST_JSON = 64, RF_MOST_JSON_VALUES = 1 << 19 };

/* The file must hold an object. A bare NaN or Infinity becomes zero. */
rafter_status rf_read_json_file(const char *path, json_t **object);
