#include "lab/bench/shared_library.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "lab/input/fields.h"

/* CUDA's libraries are at version 12 or 13, and nvCOMP at 5 or 6. */
static bool load_from_loader_path(const rf_library *library) {
  static const int versions[] = {13, 12, 6, 5};
  bool loaded = false;
  for (int i = 0; i < RF_COUNT(versions) && !loaded; i++) {
    char name[64];
    snprintf(name, sizeof name, "%s.so.%d", library->stem, versions[i]);
    loaded = library->load(name, library->state) == RAFTER_OK;
  }
  return loaded;
}

/* Tries each version in `folders`, a pattern relative to `root`, if that is an absolute path. */
static bool load_under(const rf_library *library, const char *root, const char *folders) {
  if (!root || root[0] != '/') return false;
  char pattern[PATH_MAX];
  snprintf(pattern, sizeof pattern, "%s/%s/%s.so.[0-9]*", root, folders, library->stem);
  glob_t found = {0};
  if (glob(pattern, 0, NULL, &found) != 0) return false;
  bool loaded = false;
  for (size_t i = found.gl_pathc; i-- > 0 && !loaded;)
    loaded = library->load(found.gl_pathv[i], library->state) == RAFTER_OK;
  globfree(&found);
  return loaded;
}

static bool load_from_toolkit(const rf_library *library, const char *root) {
  return load_under(library, root, "lib*") || load_under(library, root, "extras/*/lib64");
}

static bool load_from_python(const rf_library *library) {
  const char *path = getenv("PATH");
  json_t *entries = rf_split(path ? path : "", ':');
  bool loaded = false;
  for (size_t i = 0; i < json_array_size(entries) && !loaded; i++)
    loaded = load_under(library, json_string_value(json_array_get(entries, i)),
                        "../lib/python3*/*-packages/nvidia/*/lib*");
  json_decref(entries);
  return loaded;
}

rafter_status rf_find_library(const rf_library *library) {
  const char *given = getenv(library->variable);
  if (given && given[0]) return library->load(given, library->state);
  if (load_from_loader_path(library) || load_from_toolkit(library, getenv("CUDA_HOME")) ||
      load_from_toolkit(library, "/usr/local/cuda") || load_from_python(library))
    return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR, "%s was not found; set %s to its path", library->title,
                 library->variable);
}
