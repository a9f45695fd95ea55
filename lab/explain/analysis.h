/* Predictions as the rows of a report, with advice: what `rafter predict` prints, and what the case
 * studies of `rafter report` are made of. */
#pragma once

#include "lab/predict/platform.h"
#include "lab/predict/shape.h"
#include "lab/report/report.h"

typedef struct rf_analysis {
  const char *name, *about, *examples;
  const rf_field *fields, *more_fields; /* The latter may be NULL. */
  const char *usual_sizes;              /* A JSON record, for a case that gives none. */
  /* Those with the key "results" are views of the same rows. The others are details of a case. */
  const rf_appendix *tables;
  /* Appends one row to the results, whose "advice" says what to change. */
  rafter_status (*add)(const rf_platform *platform, const json_t *record, rf_report *report);
} rf_analysis;

extern const rf_analysis rf_gemm_analysis, rf_attention_analysis, rf_moe_analysis,
    rf_stream_analysis, rf_chain_analysis, rf_decompression_analysis, rf_model_analysis;

/* Adds a case for each combination of the options' lists, on each GPU. One that a GPU cannot run
 * becomes a note, unless none can be run. */
rafter_status rf_analyse(const rf_analysis *analysis, const rf_selection *gpus,
                         const json_t *options, rf_report *report);

/* The columns of all views of the results, each once, for a CSV file. */
typedef struct rf_all_columns {
  rf_column list[64];
} rf_all_columns;

rf_all_columns rf_merge_views(const rf_appendix *tables, const char *key);

/* What the analyses share. */

/* clang-format off */
#define RF_CASE_COLUMNS {"gpu", "GPU", RF_PLAIN}, {"shape", "shape", RF_PLAIN}, \
                        {"precision", "precision", RF_PLAIN}
#define RF_TIME_COLUMNS {"predicted_us", "time µs", RF_FIGURES}, {"limit", "limit", RF_PLAIN}, \
                        {"tflops", "TFLOP/s", RF_FIGURES}, {"gb_per_s", "GB/s", RF_FIGURES}, \
                        {.key = "roofline_us"}, {"roofline_share", "of roofline", RF_PERCENT}, \
                        {.key = "flops"}, {.key = "bytes"}, {.key = "advice"}
/* clang-format on */

/* The time that each resource alone would take. */
extern const rf_column rf_resource_columns[];

json_t *rf_add_case(json_t *rows, const rf_platform *platform, const char *shape,
                    const char *precision);

json_t *rf_add_shape(json_t *rows, const rf_platform *platform, const rf_shape *shape);

void rf_set_prediction(json_t *row, const rf_prediction *prediction);

/* Appends a sentence to the row's "advice". */
void rf_advise(json_t *row, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Takes the text, and adds it to the notes unless it is there. */
void rf_note_once(rf_report *report, json_t *text);

/* Says which of a GPU's figures and constants are assumed. `model` may be RF_MODELS, for none. */
void rf_note_assumptions(rf_report *report, const rf_platform *platform, rf_model model);

void rf_note_fabric(rf_report *report, const rf_platform *platform, const rf_fabric *fabric,
                    int64_t gpus);

/* As in "64 KiB" or "1.5 GiB". */
rf_text rf_bytes_text(double bytes);

/* A number of bytes, with or without a unit such as MB or GiB. */
rafter_status rf_read_bytes(const json_t *record, const char *name, double *bytes);
