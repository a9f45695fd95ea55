/* A GPU or a system by name: what one GPU can do, and how it is joined to others. */
#pragma once

#include "lab/predict/fabric.h"
#include "lab/predict/target.h"

typedef struct rf_platform {
  const char *name; /* As the facts spell it. */
  rf_target target;
  rf_fabric fabric;
} rf_platform;

/* Those that have been asked for, each made once. */
typedef struct rf_platforms {
  rf_facts *facts;
  rf_family family;
  json_t *constants; /* The rows of a user's fit, which replace the built-in ones. */
  json_t *index_by_spelling;
  int count;
  rf_platform made[RF_MAX_SHEETS];
} rf_platforms;

/* `facts_path` is a user's file, or NULL. Free them whatever the status. */
rafter_status rf_platforms_load(const char *facts_path, rf_family family, rf_platforms **platforms);
void rf_platforms_free(rf_platforms *platforms);

/* Takes the names that rf_find_target takes. */
rafter_status rf_find_platform(rf_platforms *platforms, const char *name,
                               const rf_platform **platform);

typedef struct rf_selection {
  int count;
  const rf_platform *platforms[RF_MAX_SHEETS];
} rf_selection;

/* Adds those of a list of names with commas between them, each once. */
rafter_status rf_select_platforms(rf_platforms *platforms, const char *list,
                                  rf_selection *selection);

/* The name that this machine's first GPU gives itself; empty without one. */
rf_text rf_local_gpu_name(void);
