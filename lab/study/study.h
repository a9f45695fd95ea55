/* The report: facts, measurements and predictions for some GPUs, written up as one document. */
#pragma once

#include "lab/document/document.h"
#include "lab/explain/analysis.h"

/* A user's own files. Any may be NULL. */
typedef struct rf_study_files {
  const char *probes;    /* A folder of `rafter probe`. */
  const json_t *benches; /* The paths of JSON files of `rafter bench`. */
  const char *shapes, *model;
} rf_study_files;

/* Sets `name` to the GPU that a folder of probes is of. */
rafter_status rf_read_probed_gpu(const char *folder, rf_text *name);

/* Fills a zeroed document. Clear it whatever the status. */
rafter_status rf_write_study(rf_platforms *platforms, const rf_selection *gpus,
                             const rf_study_files *files, rf_document *document);
