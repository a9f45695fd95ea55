/* The time of CUTLASS's GEMMs on Blackwell. No constant in it has been checked against a run. */
#pragma once

#include "core/gpu.h"

RF_BEGIN_C

typedef struct rf_blackwell_tile {
  int bits; /* Of an operand; 4 has NVFP4's scales. */
  int sms;  /* That share each instruction, with 128 tokens each. */
  int n, k, stages;
} rf_blackwell_tile;

typedef struct rf_blackwell_gemm_work {
  int64_t parts;  /* Batches or groups, each with weights of its own. */
  int64_t tokens; /* Of a part. */
  int64_t n, k;
  rf_blackwell_tile tile;
  int splits;
  int cluster_n; /* Tiles side by side that load their tokens once. */
  int output_bytes;
  int passes; /* Other launches, and all that they read and write. */
  double pass_bytes;
} rf_blackwell_gemm_work;

int64_t rf_blackwell_gemm_blocks(const rf_blackwell_gemm_work *work);

/* How many blocks run at once in clusters of `cluster`; zero if the GPU cannot form those. */
int rf_blackwell_resident_blocks(const rf_gpu *gpu, int cluster);

double rf_blackwell_gemm_us(const rf_gpu *gpu, const rf_blackwell_gemm_work *work);

RF_END_C
