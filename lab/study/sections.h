/* What the report's sections are written from, and with. */
#pragma once

#include "lab/study/study.h"

typedef struct rf_study {
  rf_document *document;
  rf_platforms *platforms;
  const rf_selection *gpus;
  const rf_study_files *files;
  json_t *probes;   /* Each probe's rows by its name, for all GPUs, with "gpu" and "origin". */
  json_t *benched;  /* The rows of `rafter bench`, each beside its prediction. */
  json_t *evidence; /* That of rf_gather_evidence. */
  json_t *inputs;   /* A row for each set of measurements. */
  json_t *headlines;
  json_t *kept; /* Owns what the functions below return. */
} rf_study;

rafter_status rf_read_probes(rf_study *study);
rafter_status rf_read_benches(rf_study *study);

/* In the report's order. */
void rf_write_hardware(rf_study *study);
void rf_write_rooflines(rf_study *study);
void rf_write_instructions(rf_study *study);
void rf_write_memory(rf_study *study);
rafter_status rf_write_cases(rf_study *study);
rafter_status rf_write_accuracy(rf_study *study);
void rf_write_guidelines(rf_study *study);
void rf_write_claims(rf_study *study);
void rf_write_unknowns(rf_study *study);
void rf_write_method(rf_study *study);

/* Returns the value, which lasts as long as the study. */
json_t *rf_keep(const rf_study *study, json_t *value);

#define rf_kept_text(study, ...) json_string_value(rf_keep(study, rf_json_text(__VA_ARGS__)))

/* The rows that meet each of some conditions, as in "tier=l2 access=read,tma sms=most". A value may
 * be a pattern, and "most" is the largest among the rows of the same GPU. */
json_t *rf_where(const rf_study *study, const json_t *rows, const char *conditions);

/* The same of a probe's rows. */
json_t *rf_probed(const rf_study *study, const char *probe, const char *conditions);

/* The rows whose `key` is exactly that text. */
json_t *rf_rows_with(const rf_study *study, const json_t *rows, const char *key, const char *text);

/* A copy of each row with `value` set to its `key`, and "series" to the name unless that is NULL.
 * Appends them. */
void rf_add_series(json_t *series, const json_t *rows, const char *key, const char *name);

/* Runs an analysis on options such as "m=1,16 n=4096", and returns its tables by key. What a GPU
 * cannot run has no row. */
json_t *rf_study_cases(const rf_study *study, const rf_analysis *analysis, const rf_selection *gpus,
                       const char *options);

/* The "results" of that, on the study's GPUs. */
json_t *rf_predicted(const rf_study *study, const rf_analysis *analysis, const char *options);

/* The same on one GPU, which need not be among them. */
json_t *rf_predicted_on(const rf_study *study, const rf_analysis *analysis, const char *gpu,
                        const char *options);

/* The row with the largest `key`; NULL if none has one. */
const json_t *rf_largest(const json_t *rows, const char *key);

/* For the top of the page. It takes both texts. */
void rf_add_finding(const rf_study *study, unsigned provenance, json_t *value, json_t *meaning);

/* "wgmma", "tcgen05" or "mma.sync". */
const char *rf_instruction_of(const rf_target *target);

/* clang-format off */
#define RF_GPU_COLUMN {"gpu", "GPU", RF_PLAIN}
#define RF_ORIGIN_COLUMN {"origin", "origin", RF_PLAIN}
/* clang-format on */
