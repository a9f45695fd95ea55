#include "core/library.h"

#include <dlfcn.h>
#include <string.h>

rafter_status rf_load_library(const char *path, const rf_symbol *symbols, int count) {
  void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  if (!library) return RF_FAIL(RAFTER_FILE_ERROR, "%s", dlerror());
  for (int i = 0; i < count; i++) {
    void *function = dlsym(library, symbols[i].name);
    if (!function) {
      dlclose(library);
      return RF_FAIL(RAFTER_FILE_ERROR, "%s has no %s", path, symbols[i].name);
    }
    memcpy(symbols[i].pointer, (const void *)&function, sizeof function);
  }
  return RAFTER_OK;
}
