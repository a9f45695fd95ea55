/* The files of data/, which the build puts into the command so that it works from anywhere. */
#pragma once

#include <string.h>

typedef struct rf_built_in_file {
  const char *path; /* From the project's root, as in "data/facts.csv". */
  const char *text;
} rf_built_in_file;

/* It ends with a NULL path. */
extern const rf_built_in_file rf_built_in_files[];

/* NULL if there is no such file. */
static inline const char *rf_built_in_text(const char *path) {
  const rf_built_in_file *file = rf_built_in_files;
  while (file->path && strcmp(file->path, path) != 0) file++;
  return file->text;
}
