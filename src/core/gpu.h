/* A GPU as the planners and the cost model see it. Tests describe GPUs that are not there. */
#pragma once

#include "core/status.h"

RF_BEGIN_C

enum { RF_MAX_CLUSTER = 8 };

typedef struct rf_gpu {
  char name[64];
  int capability; /* 10 * major + minor: 80 is A100, 90 is Hopper. */
  int sm_count;
  int block_shared_bytes; /* The most shared memory that one block may ask for. */
  int sm_shared_bytes;
  int64_t l2_bytes;
  double clock_hz;                /* The SMs' highest clock. */
  double memory_bytes_per_second; /* Peak, from the memory's clock and width. */
  /* [size]: how many clusters of `size` blocks run at once, with an SM to each block. A cluster
   * stays within one group of SMs, so some sizes leave SMs idle. Zero without clusters. */
  int resident_clusters[RF_MAX_CLUSTER + 1];
  /* What the cost model knows beyond a driver's answers; NULL for what it assumes by itself. */
  const struct rf_calibration *calibration;
} rf_gpu;

/* Describes the CUDA device `index`, or says why it cannot be used. */
rafter_status rf_gpu_query(int index, rf_gpu *gpu);

/* Makes device `index` current for a launch; rf_gpu_leave restores the caller's choice. */
rafter_status rf_gpu_enter(int index, int *previous);
void rf_gpu_leave(int index, int previous);

/* Wraps each call from C into a .cu file, which a build without CUDA leaves out. */
#if RAFTER_WITH_CUDA
#define RF_WITH_CUDA(call) (call)
#else
#define RF_WITH_CUDA(call)                                                                         \
  ((void)sizeof(call), RF_FAIL(RAFTER_UNSUPPORTED_HARDWARE,                                        \
                               "this build of Rafter has no GPU code; build it where nvcc is"))
#endif

RF_END_C
