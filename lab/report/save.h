/* Writing a report to a file, whole or not at all. */
#pragma once

#include "lab/report/report.h"

/* Finds out, before any work is done, whether rf_save_report could write `path`. */
rafter_status rf_check_destination(const char *path);

/* A file that is already there keeps its contents unless the new ones are complete. NULL and "-"
 * are standard output. */
rafter_status rf_save_report(const rf_report *report, rf_style style, const char *path);

/* The same for any contents. A failure to write is found on the stream afterwards. */
typedef void rf_writer(const void *contents, FILE *file);
rafter_status rf_save_file(rf_writer *write, const void *contents, const char *path);

/* Makes a folder and those above it, unless they are there. */
rafter_status rf_make_folders(const char *path);
