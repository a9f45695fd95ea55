/* What a prediction is for: a GPU of the facts table, and whose kernels run on it.
 *
 *   rf_target b200;
 *   rf_prediction prediction;
 *   RF_TRY(rf_find_target(facts, "B200", RF_VENDOR_KERNELS, &b200));
 *   RF_TRY(rf_predict_gemm(&b200, &(rf_gemm_shape){.m = 16, .n = 4096, .k = 7168}, &prediction));
 */
#pragma once

#include "lab/facts/facts.h"
#include "lab/predict/constants.h"
#include "model/machine.h"

/* Of an operand. */
typedef enum rf_precision { RF_BF16, RF_FP16, RF_FP8, RF_NVFP4, RF_MXFP4 } rf_precision;

extern const rf_choice rf_precisions[];

static inline bool rf_is_fp4(rf_precision precision) { return precision >= RF_NVFP4; }

/* Of an element, with its share of a block scale. */
static inline double rf_precision_bytes(rf_precision precision) {
  static const double bytes[] = {2, 2, 1, 0.5 + 1.0 / 16, 0.5 + 1.0 / 32};
  return bytes[precision];
}

typedef struct rf_target {
  const rf_sheet *sheet; /* Of one GPU, even if a system was named. */
  rf_family family;
  rf_architecture architecture;
  rf_gpu gpu;            /* As the planners see it. */
  double rated_clock_hz; /* That of the peaks. */
  /* Dense FLOPs of an SM in a clock, by rf_precision; zero where there is no such instruction. */
  double tensor_flops_per_clock[RF_MXFP4 + 1];
  double exp_per_clock;        /* Of an SM. */
  double l2_bytes_per_clock;   /* Of the whole GPU. */
  double tmem_bytes;           /* Of an SM; zero before Blackwell and on sm_120. */
  double tmem_bytes_per_clock; /* That an SM's threads read from it. */
  double memory_share;         /* Of the peak, in a long read. */
  rf_constants constants[RF_FITTED_MODELS];
  rf_name_list assumed; /* The metrics that the facts lack, and the model had to assume. */
} rf_target;

/* Refuses a sheet that lacks what cannot be assumed, and names the missing facts. */
rafter_status rf_make_target(const rf_sheet *sheet, rf_family family, rf_target *target);

/* Takes a name of the table, or a device's, such as "NVIDIA H100 80GB HBM3". */
rafter_status rf_find_target(const rf_facts *facts, const char *name, rf_family family,
                             rf_target *target);

/* Puts rows of rf_read_constants in the place of the built-in ones. */
rafter_status rf_use_constants(const json_t *rows, rf_target *target);

/* The precision in which the tensor cores multiply two operands: the wider one's, or 16 bits where
 * the GPU has no instruction for that, as for FP4 on Hopper. */
rf_precision rf_product_precision(const rf_target *target, rf_precision a, rf_precision b);

/* FLOPs in a microsecond for the whole GPU, at its rated clock. */
double rf_peak_flops_per_us(const rf_target *target, rf_precision product);

/* Bytes in a microsecond of a long read from device memory. */
double rf_stream_bytes_per_us(const rf_target *target);

/* Of shared memory, on every GPU. */
enum { RF_SHARED_BYTES_PER_CLOCK = 128 };

/* One pipelined tensor-core instruction, 32 bytes deep, on each of the SMs that share it. */
typedef struct rf_mma {
  double cycles;
  double compute_cycles, feed_cycles; /* The arithmetic alone, and shared memory alone. */
} rf_mma;

/* A that is not in shared memory is in registers, or in TMEM on sm_100. Any M and N are priced, as
 * the instructions that it takes to cover them. */
rf_mma rf_price_mma(const rf_target *target, rf_precision product, int m, int n, int sms,
                    bool a_in_shared);

static inline double rf_mma_cycles(const rf_target *target, rf_precision product, int m, int n,
                                   int sms, bool a_in_shared) {
  return rf_price_mma(target, product, m, n, sms, a_in_shared).cycles;
}

/* The elements along K of one such instruction. */
static inline int rf_mma_depth(rf_precision product) {
  return rf_is_fp4(product) ? 64 : product == RF_FP8 ? 32 : 16;
}
