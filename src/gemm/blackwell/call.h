/* What passes between Rafter and CUTLASS. CUTLASS only turns a call into a launch, on the host and
 * without a driver, so tests can see all that it would do. Whatever this file includes rebuilds
 * every configuration when it changes. */
#pragma once

#include "formats/fp4_matrix.h"
#include "gemm/blackwell/configs.h"

RF_BEGIN_C

/* K is contiguous, and strides count elements. */
typedef struct rf_cutlass_operand {
  const void *data;
  int64_t row_stride, batch_stride;
  const uint8_t *scales; /* Of NVFP4; tiled, and one set for each batch. */
} rf_cutlass_operand;

/* A grouped product's arrays on the device, with an entry for each group. */
typedef struct rf_cutlass_groups {
  int32_t *shapes; /* M, N and K in turn. */
  int32_t *first_rows;
  const void **a, **b;
  int64_t *a_strides, *b_strides;
  void *tensor_maps; /* CUTLASS's own: RF_GROUP_MAP_BYTES for each SM. */
} rf_cutlass_groups;

enum { RF_GROUP_MAP_BYTES = 8192 };

/* On sm_100 a warp finishes a patch of the output at a time, with a row in each lane. */
enum { RF_PATCH_ROWS = 32, RF_PATCH_COLUMNS = 64 };

/* out = sum * of_rows * of_weights * of_call + bias */
typedef struct rf_cutlass_output {
  void *data;
  rafter_dtype dtype;
  int64_t row_stride, batch_stride;
  bool aligned; /* Rows start on multiples of 16 bytes. */
  int n;
  rf_row_scale of_rows, of_weights, of_call;
  const void *bias;
  rafter_dtype bias_dtype;
  int64_t bias_stride;
  const int32_t *first_rows; /* Of each group; NULL without groups. */
  /* Where K is halved: a flag for each patch, and room for both halves' sums. Otherwise NULL. */
  unsigned long long *flags;
  float *halves;
} rf_cutlass_output;

typedef struct rf_cutlass_call {
  int batch, m, n, k;
  rafter_dtype dtype; /* Of both operands. */
  rf_cutlass_operand a, b;
  rf_cutlass_groups groups;
  rf_cutlass_output out;
  int k_splits;             /* 1 or 2. */
  int cluster_m, cluster_n; /* In blocks. */
  int sm_count;
} rf_cutlass_call;

/* The arguments of cuTensorMapEncodeTiled. */
typedef struct rf_map_request {
  int type, rank;
  void *address;
  uint64_t sizes[5], stride_bytes[4];
  uint32_t box[5], steps[5];
  int interleave, swizzle, promotion, fill;
} rf_map_request;

/* Makes the tensor maps that CUTLASS asks for. It keeps any failure in its state. */
typedef struct rf_map_encoder {
  void (*encode)(void *state, const rf_map_request *request, void *map);
  void *state;
} rf_map_encoder;

enum { RF_MOST_PARAMETER_BYTES = 4096 };

typedef struct rf_cutlass_launch {
  const void *kernel;
  unsigned grid[3];
  int threads, shared_bytes;
  int tensor_memory_columns;
  bool overlaps_previous; /* It waits for the stream's previous kernel by itself. */
  char parameters[RF_MOST_PARAMETER_BYTES] __attribute__((aligned(128)));
} rf_cutlass_launch;

/* Returns false if CUTLASS's can_implement refuses the call. */
typedef bool rf_cutlass_prepare(const rf_cutlass_call *call, rf_map_encoder encoder,
                                rf_cutlass_launch *launch);

rf_cutlass_prepare rf_sm100_nvfp4_128x64, rf_sm100_nvfp4_128x128, rf_sm100_nvfp4_256x128,
    rf_sm100_nvfp4_256x256, rf_sm100_half_128x64, rf_sm100_half_256x256, rf_sm100_e4m3_128x64,
    rf_sm100_e4m3_256x256, rf_sm100_grouped_half_128x128, rf_sm100_grouped_half_128x256,
    rf_sm100_grouped_e4m3_128x256, rf_sm120_nvfp4_128x128;

RF_END_C
