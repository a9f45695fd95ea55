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

typedef enum rf_model { RF_GEMM_MODEL, RF_ATTENTION_MODEL, RF_MOE_MODEL, RF_MODELS } rf_model;

extern const rf_choice rf_families[], rf_architectures[], rf_models[];

enum { RF_MOST_CONSTANTS = 10 };

/* Those of one architecture, operator and family. */
typedef struct rf_constants {
  double values[RF_MOST_CONSTANTS];
  bool fitted; /* Otherwise there were no measurements, and they are assumed. */
} rf_constants;
