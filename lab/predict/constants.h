/* The fitted constants: what each one means, and their values in data/constants.csv. */
#pragma once

#include "lab/input/fields.h"

typedef enum rf_family { RF_VENDOR_KERNELS, RF_RAFTER_KERNELS, RF_FAMILIES } rf_family;

/* By the tensor cores' instruction. Ada and sm_120 have Ampere's. */
typedef enum rf_architecture {
  RF_MMA_SYNC,
  RF_WGMMA,
  RF_TCGEN05,
  RF_ARCHITECTURES
} rf_architecture;

typedef enum rf_model {
  RF_GEMM_MODEL,
  RF_ATTENTION_MODEL,
  RF_MOE_MODEL,
  RF_DECOMPRESSION_MODEL,
  RF_FITTED_MODELS,
} rf_model;

/* Those of Rafter's operators, which come first. */
#define RF_MODELS RF_DECOMPRESSION_MODEL

extern const rf_choice rf_families[], rf_architectures[], rf_models[], rf_fitted_models[];

enum { RF_MOST_CONSTANTS = 10 };

/* Those of one architecture, operator and family. */
typedef struct rf_constants {
  double values[RF_MOST_CONSTANTS];
  bool fitted; /* Otherwise there were no measurements, and they are assumed. */
} rf_constants;

/* A model's list has them in the order of its values, and ends with a NULL name. */
typedef struct rf_constant {
  const char *name;
  double assumed;   /* Without a fit, and at the start of one. */
  double low, high; /* Both above zero. Beyond them, it would not mean what it says. */
  const char *meaning;
} rf_constant;

const rf_constant *rf_constants_of(rf_model model, rf_family family);

/* Each model's own. */
extern const rf_constant rf_vendor_gemm_constants[], rf_vendor_attention_constants[],
    rf_rafter_gemm_constants[], rf_rafter_attention_constants[], rf_rafter_moe_constants[],
    rf_decompression_constants[];

/* Rises when a constant is removed or changes its meaning. */
enum { RF_CONSTANTS_VERSION = 1 };

/* Appends the rows of a file of `rafter fit`, or with a NULL path those that come with Rafter. A
 * row has version, architecture, op, family, name and value, and may have meaning and fitted_on. */
rafter_status rf_read_constants(const char *path, json_t *rows);

/* Replaces those of `constants`, by rf_model, that the rows have. A later row wins. */
rafter_status rf_apply_constants(const json_t *rows, rf_architecture architecture, rf_family family,
                                 rf_constants constants[RF_FITTED_MODELS]);

void rf_assume_constants(rf_model model, rf_family family, rf_constants *constants);
