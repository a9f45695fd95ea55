/* Every CUTLASS configuration that is compiled, as both the planner and the kernels see it. */
#pragma once

#include "core/base.h"

#ifdef __cplusplus
#define RF_CUTLASS_CONSTANT constexpr
#else
#define RF_CUTLASS_CONSTANT const
#endif

typedef struct rf_cutlass_config {
  int capability; /* Of the family's first chip. */
  int bits;       /* Of an operand: NVFP4, E4M3, or either 16-bit type. */
  bool grouped;
  int sms; /* That share each instruction. Each holds RF_CUTLASS_ROWS tokens. */
  int n, k;
  int stages;
} rf_cutlass_config;

typedef enum rf_cutlass_variant {
  RF_SM100_NVFP4_128X64,
  RF_SM100_NVFP4_128X128,
  RF_SM100_NVFP4_256X128,
  RF_SM100_NVFP4_256X256,
  RF_SM100_HALF_128X64,
  RF_SM100_HALF_256X256,
  RF_SM100_E4M3_128X64,
  RF_SM100_E4M3_256X256,
  RF_SM100_GROUPED_HALF_128X128,
  RF_SM100_GROUPED_HALF_128X256,
  RF_SM100_GROUPED_E4M3_128X256,
  RF_SM120_NVFP4_128X128,
  RF_CUTLASS_VARIANTS,
} rf_cutlass_variant;

/* In the order above. Each has as many stages as its chip's shared memory holds. */
static RF_CUTLASS_CONSTANT rf_cutlass_config rf_cutlass_configs[RF_CUTLASS_VARIANTS] = {
    {100, 4, false, 1, 64, 256, 8},  {100, 4, false, 1, 128, 256, 6},
    {100, 4, false, 2, 128, 256, 8}, {100, 4, false, 2, 256, 256, 5},
    {100, 16, false, 1, 64, 64, 9},  {100, 16, false, 2, 256, 64, 7},
    {100, 8, false, 1, 64, 128, 9},  {100, 8, false, 2, 256, 128, 7},
    {100, 16, true, 1, 128, 64, 6},  {100, 16, true, 1, 256, 64, 4},
    {100, 8, true, 1, 256, 128, 4},  {120, 4, false, 1, 128, 128, 5},
};

enum { RF_CUTLASS_ROWS = 128 };

/* Of one SM. The two of a pair halve the weights, but each needs all of their scales, which come in
 * tiles of 128 rows. */
#define RF_CUTLASS_STAGE_BYTES(config)                                                             \
  ((RF_CUTLASS_ROWS + (config).n / (config).sms) * (config).k * (config).bits / 8 +                \
   ((config).bits == 4) * (RF_CUTLASS_ROWS + ((config).n + 127) / 128 * 128) * (config).k / 16)

/* Barriers and tensor maps come before the stages. */
#define RF_CUTLASS_SHARED_BYTES(config)                                                            \
  (((config).grouped ? 4096 : 2048) + (config).stages * RF_CUTLASS_STAGE_BYTES(config))
