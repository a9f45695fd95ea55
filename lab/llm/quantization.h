/* The format in which a checkpoint stores each of its matrices. */
#pragma once

#include <regex.h>

#include "lab/llm/config.h"
#include "lab/predict/target.h"

typedef struct rf_weight_format {
  char name[24];
  double bytes;  /* Of a weight, with its share of the scales. */
  bool is_known; /* To the cost model, as `precision`. Integers are not. */
  rf_precision precision;
  bool keeps_activations; /* They stay at 16 bits even where the GPU has narrower products. */
} rf_weight_format;

rf_weight_format rf_format_of(rf_precision precision);

/* What a matrix is for, which decides whether a quantiser takes it without being told to. */
typedef enum rf_matrix_role { RF_IN_A_LAYER, RF_OF_AN_EXPERT, RF_LEFT_ALONE } rf_matrix_role;

enum { RF_MOST_FORMATS = 16, RF_MOST_PATTERNS = 1024 };

typedef struct rf_llm_formats {
  const char *source; /* The file that describes it; NULL if nothing is quantised. */
  bool has_fp8_cache, experts_only;
  int format_count, usual;                   /* Indices, here and below, are of `formats`. */
  rf_weight_format formats[RF_MOST_FORMATS]; /* The first is that of what is not quantised. */
  json_t *by_name;
  int pattern_count;
  struct rf_module_pattern {
    char glob[256]; /* Empty for a regular expression. */
    regex_t expression;
    int format;
  } patterns[RF_MOST_PATTERNS];
} rf_llm_formats;

/* Reads the config's quantization_config, or else the file `beside` it if that is not NULL. A
 * `forced` precision replaces both. Free it whatever the status. */
rafter_status rf_read_llm_formats(rf_config *config, const char *beside, const rf_precision *forced,
                                  rf_llm_formats **quantization);
void rf_llm_formats_free(rf_llm_formats *quantization);

/* `module` is "lm_head", or starts as in "layers.7.self_attn". */
rf_weight_format rf_module_format(const rf_llm_formats *q, const char *module, rf_matrix_role role);
