/* Named lists of cases. */
#pragma once

#include "lab/data/random.h"
#include "lab/input/fields.h"

/* A list of them ends with a NULL name. */
typedef struct rf_preset {
  const char *name, *summary;
  const char *csv;
  /* If set, each listed case is followed by two neighbours: copies with "near" set, of which the
   * first gets other sizes and the second one option. `turn` counts the listed cases. */
  void (*vary_sizes)(json_t *record, rf_random *random);
  void (*vary_option)(json_t *record, int turn);
  bool is_published; /* It prints Markdown, and keeps its JSON in a file. */
} rf_preset;

extern const rf_preset rf_gemm_presets[], rf_attention_presets[], rf_moe_presets[];
extern const rf_preset rf_attention_backward_presets[], rf_moe_backward_presets[];

/* Reads the name of one of `presets`. */
rafter_status rf_find_preset(const rf_preset *presets, const char *name, const rf_preset **found);

/* Appends a preset's cases. */
rafter_status rf_add_preset(const rf_preset *preset, const rf_field *fields, uint64_t seed,
                            json_t *records);

/* A size in a preset's record; zero if it is absent. */
int64_t rf_preset_size(const json_t *record, const char *name);
void rf_set_preset_size(json_t *record, const char *name, int64_t size);

/* Draws a multiple of `step` between three quarters and five quarters of a size. */
void rf_jitter_size(json_t *record, const char *name, int64_t step, rf_random *random);

/* Divides a size, if it is there, and rounds it up to a multiple of `step`. */
void rf_shrink_size(json_t *record, const char *name, int64_t divisor, int64_t step);
