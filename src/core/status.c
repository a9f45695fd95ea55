#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* No struct will grow this far, so a larger size was never initialised. */
enum { LARGEST_STRUCT = 1 << 16, MESSAGE_CAPACITY = 1024 };

static _Thread_local char last_error[MESSAGE_CAPACITY];

#define STRINGIFY(x) #x
#define VERSION_TEXT(major, minor, patch) STRINGIFY(major) "." STRINGIFY(minor) "." STRINGIFY(patch)

const char *rafter_version(void) {
  return VERSION_TEXT(RAFTER_VERSION_MAJOR, RAFTER_VERSION_MINOR, RAFTER_VERSION_PATCH);
}

const char *rafter_last_error(void) { return last_error; }

const char *rafter_status_name(rafter_status status) {
  switch (status) {
  case RAFTER_OK: return "ok";
  case RAFTER_INVALID_ARGUMENT: return "invalid argument";
  case RAFTER_UNSUPPORTED_ARGUMENT: return "unsupported argument";
  case RAFTER_UNSUPPORTED_HARDWARE: return "unsupported hardware";
  case RAFTER_CUDA_ERROR: return "CUDA error";
  case RAFTER_OUT_OF_MEMORY: return "out of memory";
  case RAFTER_FILE_ERROR: return "file error";
  case RAFTER_PEER_ERROR: return "peer error";
  }
  return "unknown";
}

void rf_set_error(const char *format, ...) {
  char message[MESSAGE_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  memcpy(last_error, message, strlen(message) + 1);
}

rafter_status rf_read_struct(const char *name, const void *given, size_t oldest_size, void *copy,
                             size_t size) {
  if (!given) return RF_INVALID("%s is NULL", name);
  size_t given_size = 0;
  memcpy(&given_size, given, sizeof given_size);
  if (given_size < oldest_size || given_size > LARGEST_STRUCT || given_size % sizeof(size_t))
    return RF_INVALID("%s.struct_size is %zu; initialise it with RAFTER_ARGS, which gives %zu",
                      name, given_size, size);
  for (size_t i = size; i < given_size; i++)
    if (((const unsigned char *)given)[i])
      return RF_UNSUPPORTED("%s sets a field at byte %zu, but Rafter %s knows only the first %zu; "
                            "leave it zero or use a newer library",
                            name, i, rafter_version(), size);
  memcpy(copy, given, given_size < size ? given_size : size);
  if (given_size < size) memset((char *)copy + given_size, 0, size - given_size);
  return RAFTER_OK;
}
