#include "model/gemm_blackwell.h"

#include <math.h>

#include "model/machine.h"

/* Assumed, in the range of Hopper's: what one SM can receive in a clock, and what L2 can send to
 * each when all of them ask. */
#define SM_BYTES_PER_CLOCK 64.0
#define L2_BYTES_PER_SM_CLOCK 40.0

#define LOAD_US 0.7  /* From asking for a stage until it is there. */
#define SETUP_US 0.8 /* Barriers, tensor memory and tensor maps. */
#define PATCH_US 0.3 /* Reading 64 columns of sums, and storing them. */
#define JOIN_US 1.2  /* The three trips to L2 in which the halves of K meet. */

/* Groups of SMs differ in size, so clusters of more than two leave some idle. */
#define LARGE_CLUSTER_SHARE 0.89

enum { SM_TOKENS = 128, PATCH_COLUMNS = 64, SM120_FP4_FLOPS_PER_CLOCK = 4096 };

int64_t rf_blackwell_gemm_blocks(const rf_blackwell_gemm_work *work) {
  const rf_blackwell_tile *tile = &work->tile;
  return work->parts * work->splits * rf_round_up(rf_ceil_div(work->tokens, SM_TOKENS), tile->sms) *
         rf_round_up(rf_ceil_div(work->n, tile->n), work->cluster_n);
}

int rf_blackwell_resident_blocks(const rf_gpu *gpu, int cluster) {
  const int fitting = gpu->sm_count / cluster;
  if (gpu->resident_clusters[1])
    return cluster * (int)rf_min(gpu->resident_clusters[cluster], fitting);
  return cluster * (cluster > 2 ? (int)lround(fitting * LARGE_CLUSTER_SHARE) : fitting);
}

static double tensor_cycles(const rf_gpu *gpu, const rf_blackwell_tile *tile) {
  if (gpu->capability >= 120)
    return 2.0 * SM_TOKENS * tile->n * tile->k / SM120_FP4_FLOPS_PER_CLOCK;
  const double instructions = tile->k * tile->bits / 256.0;
  return instructions * rf_tcgen05_cycles(SM_TOKENS * tile->sms, tile->n, tile->sms, true);
}

/* Of one step of K in one SM, while `busy` SMs work. Rows past the last token are not read. */
static double step_cycles(const rf_gpu *gpu, const rf_blackwell_gemm_work *work, double busy) {
  const rf_blackwell_tile *tile = &work->tile;
  const double row_bytes = tile->k * tile->bits / 8.0;
  const double scale_bytes = tile->bits == 4 ? tile->k / 16.0 : 0;
  const double tokens =
      (double)rf_min(work->tokens, SM_TOKENS) * row_bytes + SM_TOKENS * scale_bytes;
  const double weights = tile->n * row_bytes / tile->sms;
  const double weight_scales = (double)rf_round_up(tile->n, 128) * scale_bytes;
  const double received = (tokens + weights + weight_scales) / SM_BYTES_PER_CLOCK;
  const double sent = (tokens / work->cluster_n + weights + weight_scales / tile->sms) * busy /
                      (gpu->sm_count * L2_BYTES_PER_SM_CLOCK);
  return rf_overlapped(tensor_cycles(gpu, tile), rf_overlapped(received, sent));
}

static double memory_bytes(const rf_blackwell_gemm_work *work) {
  const double tokens = (double)work->tokens, n = (double)work->n;
  const double element_bytes = work->tile.bits == 4 ? 9 / 16.0 : work->tile.bits / 8.0;
  return (double)work->parts *
         ((tokens + n) * (double)work->k * element_bytes + tokens * n * work->output_bytes);
}

double rf_blackwell_gemm_us(const rf_gpu *gpu, const rf_blackwell_gemm_work *work) {
  const rf_blackwell_tile *tile = &work->tile;
  const int64_t blocks = rf_blackwell_gemm_blocks(work);
  const int resident = rf_blackwell_resident_blocks(gpu, tile->sms * work->cluster_n);
  const double waves = (double)rf_ceil_div(blocks, resident);
  const double steps = (double)rf_ceil_div(work->k, (int64_t)tile->k * work->splits);
  const double step_us =
      fmax(1e6 * step_cycles(gpu, work, (double)blocks / waves) / rf_loaded_clock_hz(gpu),
           LOAD_US / tile->stages);
  /* On sm_100 a tile is stored while the next one is multiplied. */
  const double store_us = PATCH_US * tile->n / PATCH_COLUMNS;
  const double tile_us =
      gpu->capability >= 120 ? steps * step_us + store_us : fmax(steps * step_us, store_us);
  const double stream_us = rf_overlapped((waves - 1) * tile_us + steps * step_us,
                                         memory_bytes(work) / rf_memory_bytes_per_us(gpu));
  const double passes_us =
      work->passes * (RF_LAUNCH_US + LOAD_US) + work->pass_bytes / rf_memory_bytes_per_us(gpu);
  return RF_LAUNCH_US + SETUP_US + LOAD_US + stream_us + store_us +
         (work->splits > 1) * JOIN_US * tile->n / PATCH_COLUMNS + passes_us;
}
