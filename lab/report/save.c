#define _XOPEN_SOURCE 700 /* For realpath. */

#include "lab/report/save.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A new file beside its destination, which it replaces in one step. */
typedef struct draft {
  char destination[PATH_MAX], path[PATH_MAX + 32];
  FILE *file;
} draft;

static rafter_status cannot_write(const char *path) {
  return RF_FAIL(RAFTER_FILE_ERROR, "cannot write %s: %s", path, strerror(errno));
}

static bool is_standard_output(const char *path) {
  return !path || strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0;
}

/* A pipe or a device is written in place, since it cannot be replaced. */
static bool is_stream(const char *path) {
  struct stat found;
  return stat(path, &found) == 0 && !S_ISREG(found.st_mode) && !S_ISDIR(found.st_mode);
}

static rafter_status open_draft(const char *path, draft *d) {
  struct stat old;
  const bool exists = stat(path, &old) == 0;
  if (exists && S_ISDIR(old.st_mode))
    return RF_FAIL(RAFTER_FILE_ERROR, "cannot write %s: it is a folder; name a file in it", path);
  if (exists ? access(path, W_OK) != 0 : errno != ENOENT || !path[0]) return cannot_write(path);
  if (!realpath(path, d->destination)) snprintf(d->destination, sizeof d->destination, "%s", path);
  snprintf(d->path, sizeof d->path, "%s.%ld.part", d->destination, (long)getpid());
  d->file = fopen(d->path, "wx");
  if (!d->file) return cannot_write(path);
  if (exists) fchmod(fileno(d->file), old.st_mode & 0777);
  return RAFTER_OK;
}

rafter_status rf_check_destination(const char *path) {
  if (is_standard_output(path) || is_stream(path)) return RAFTER_OK;
  draft d;
  RF_TRY(open_draft(path, &d));
  fclose(d.file);
  remove(d.path);
  return RAFTER_OK;
}

static bool write_and_flush(rf_writer *write, const void *contents, FILE *file) {
  write(contents, file);
  return fflush(file) == 0 && !ferror(file);
}

static bool write_and_close(rf_writer *write, const void *contents, FILE *file) {
  const bool written = write_and_flush(write, contents, file);
  return fclose(file) == 0 && written;
}

rafter_status rf_save_file(rf_writer *write, const void *contents, const char *path) {
  if (is_standard_output(path))
    return write_and_flush(write, contents, stdout) ? RAFTER_OK : cannot_write("standard output");
  if (is_stream(path)) {
    FILE *file = fopen(path, "w");
    return file && write_and_close(write, contents, file) ? RAFTER_OK : cannot_write(path);
  }
  draft d;
  RF_TRY(open_draft(path, &d));
  if (write_and_close(write, contents, d.file) && rename(d.path, d.destination) == 0)
    return RAFTER_OK;
  const rafter_status status = cannot_write(path);
  remove(d.path);
  return status;
}

typedef struct styled_report {
  const rf_report *report;
  rf_style style;
} styled_report;

static void write_report(const void *contents, FILE *file) {
  const styled_report *styled = contents;
  rf_print_report(styled->report, styled->style, file);
}

rafter_status rf_save_report(const rf_report *report, rf_style style, const char *path) {
  return rf_save_file(write_report, &(styled_report){report, style}, path);
}

rafter_status rf_make_folders(const char *path) {
  char partial[PATH_MAX];
  for (size_t length = 1; length <= strlen(path); length++) {
    if (path[length] != '/' && path[length] != '\0') continue;
    snprintf(partial, sizeof partial, "%.*s", (int)length, path);
    if (mkdir(partial, 0777) != 0 && errno != EEXIST)
      return RF_FAIL(RAFTER_FILE_ERROR, "cannot make the folder %s: %s", partial, strerror(errno));
  }
  return RAFTER_OK;
}
