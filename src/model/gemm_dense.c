#include "model/gemm_dense.h"

#include <math.h>

#include "model/machine.h"

/* From the end of one kernel to the next one's first product, and from its last to its own end. */
#define SHARED_SM_LATENCY_US 1.9
#define WHOLE_SM_LATENCY_US 2.7
#define CLUSTER_LATENCY_US 0.3 /* For each doubling of the blocks that split K. */

/* What an SM takes in from L2, alone and in step with another; what L2 gives each SM while all of
 * them read; and what an SM sends to another. */
#define READ_BYTES_PER_CLOCK 62.0
#define PAIRED_READ_BYTES_PER_CLOCK 55.0
#define L2_BYTES_PER_SM_CLOCK 40.0
#define PEER_BYTES_PER_CLOCK 8.0
/* Two blocks start together, and meet before their first load. */
#define PAIR_LATENCY_US 0.3

/* From a stage's release until it is full again, with memory busy. */
#define REFILL_CYCLES 1700.0
/* A loading warp's time for a step: for TMA alone, and if it gathers too. */
#define LOADER_CYCLES 200.0
#define GATHERING_LOADER_CYCLES 450.0

/* Beyond its products, a consumer's time for an FP8 step. Swapped, that is a wait and each token's
 * sums, part of which overlap the next step; unswapped, a wait and each row's for 64 tokens. */
#define PROMOTION_CYCLES 120.0
#define PROMOTION_TOKEN_CYCLES 0.4
#define SCALED_PROMOTION_TOKEN_CYCLES 3.0
#define UNSWAPPED_STEP_CYCLES 100.0
#define UNSWAPPED_PROMOTION_CYCLES 40.0
#define PROMOTION_ROW_CYCLES 1.5
#define SCALED_PROMOTION_ROW_CYCLES 2.6

#define EPILOGUE_CYCLES 600.0
#define EPILOGUE_SUMS_PER_CLOCK 16.0

/* At the power limit, reading a step's bytes from L2 slows its products even while the two overlap.
 */
#define FEED_SHARE 0.15

/* Tiles that share weights drift apart, and L2 then misses some of them. */
#define SHARED_WEIGHTS_TRAFFIC 1.15

enum { STEP_BYTES = 128 };

static double tensor_cycles(const rf_gpu *gpu, const rf_dense_gemm_work *work, double width) {
  if (!work->swapped) {
    const double piece = 4 * rf_wgmma_cycles(gpu, work->tile_n, false), pieces = width / 64;
    if (!work->promotes) return pieces * piece;
    const double per_row = work->block_scaled ? SCALED_PROMOTION_ROW_CYCLES : PROMOTION_ROW_CYCLES;
    const double promoted = piece + UNSWAPPED_PROMOTION_CYCLES + work->tile_n * per_row;
    return fmax(pieces * piece, UNSWAPPED_STEP_CYCLES + ceil(pieces / 2) * promoted);
  }
  const double own = 4 * rf_wgmma_cycles(gpu, (int)width, false), consumers = work->tile_n / 64.0;
  if (!work->promotes) return consumers * own;
  const double per_token =
      work->block_scaled ? SCALED_PROMOTION_TOKEN_CYCLES * sqrt(consumers) : PROMOTION_TOKEN_CYCLES;
  return rf_overlapped(consumers * own, own + PROMOTION_CYCLES * consumers + width * per_token);
}

/* Of a step. Each block of a pair reads half of what the two share. */
static double l2_bytes(const rf_dense_gemm_work *work, double width) {
  const double shared = !work->paired ? 0 : work->shares_weights ? work->tile_n : width;
  return (work->tile_n + width - shared / 2) * STEP_BYTES;
}

/* `busy_share` of the SMs have a tile. */
static double step_cycles(const rf_gpu *gpu, const rf_dense_gemm_work *work, double width,
                          int blocks_on_sm, double busy_share) {
  const double tensor = tensor_cycles(gpu, work, width);
  const double of_l2 = l2_bytes(work, width) * busy_share / L2_BYTES_PER_SM_CLOCK;
  const double intake = work->paired ? PAIRED_READ_BYTES_PER_CLOCK : READ_BYTES_PER_CLOCK;
  const double feed = fmax((work->tile_n + width) * STEP_BYTES / intake, of_l2);
  const double refill = REFILL_CYCLES / (work->stages - 1) / blocks_on_sm;
  const double loader = (work->gathers ? GATHERING_LOADER_CYCLES : LOADER_CYCLES) / blocks_on_sm;
  return rf_overlapped(fmax(tensor + FEED_SHARE * of_l2, feed), fmax(refill, loader));
}

/* From a tile's last product until its outputs have left. */
static double finish_cycles(const rf_dense_gemm_work *work, double width) {
  const double own_sums = work->tile_n * width / work->splits;
  const double sent_bytes = 4 * own_sums * (work->splits - 1);
  return EPILOGUE_CYCLES + own_sums / EPILOGUE_SUMS_PER_CLOCK + sent_bytes / PEER_BYTES_PER_CLOCK;
}

/* The tokens that a block multiplies, of a part's `token_tiles`. */
static double mean_width(const rf_dense_gemm_work *work, double tokens, double token_tiles) {
  if (work->swapped) return 16 * ceil(tokens / token_tiles / 16);
  /* A pair's last tile may keep just one consumer of each block busy. */
  if (work->shares_weights) return 128 * ceil(tokens / 128) / token_tiles;
  return 64 * ceil(tokens / token_tiles / 64);
}

/* As if every part had `tokens`. */
static double even_us(const rf_gpu *gpu, const rf_dense_gemm_work *work, double tokens) {
  const int together = 1 + work->shares_weights;
  const double token_tiles = together * ceil(tokens / work->tile_m / together);
  const double width = mean_width(work, tokens, token_tiles);
  const double tiles =
      (double)work->parts * token_tiles * (double)rf_ceil_div(work->n, work->tile_n);
  const double resident = gpu->resident_clusters[work->splits];
  const int blocks_on_sm = work->shares_sm && work->splits > 1 && tiles > resident ? 2 : 1;
  /* Blocks that split K take one tile each, so every further wave starts afresh. */
  const double restarts = work->splits > 1 ? ceil(tiles / resident / blocks_on_sm) - 1 : 0;
  const double busy_share = fmin(tiles * work->splits / gpu->sm_count, 1);
  const double cycles_per_us = rf_loaded_clock_hz(gpu) * 1e-6;
  const double steps_us = step_cycles(gpu, work, width, blocks_on_sm, busy_share) *
                          (double)rf_ceil_div(work->steps, work->splits) / cycles_per_us;
  const double finish_us = finish_cycles(work, width) / cycles_per_us;

  const double weights = (double)work->n * (double)work->steps * STEP_BYTES *
                         (token_tiles > together ? SHARED_WEIGHTS_TRAFFIC : 1);
  const double others = (double)work->steps * STEP_BYTES + (double)work->n * work->output_bytes;
  const double memory_us =
      (double)work->parts * (weights + tokens * others) / rf_memory_bytes_per_us(gpu);

  /* A last wave that leaves SMs idle has all of the memory's rate to itself. */
  const double full_waves = floor(tiles / resident), rest = 1 - full_waves * resident / tiles;
  /* Two blocks on an SM leave no room for the next kernel. */
  const double crowding = (blocks_on_sm - 1) * (WHOLE_SM_LATENCY_US - SHARED_SM_LATENCY_US);
  /* Memory works on through every finish but the last. */
  const double full_us = full_waves * (steps_us + finish_us) - (rest > 0 ? 0 : finish_us);
  return restarts * WHOLE_SM_LATENCY_US + crowding + finish_us +
         rf_overlapped(full_us, (1 - rest) * memory_us) +
         (rest > 0 ? rf_overlapped(steps_us, rest * memory_us) : 0);
}

double rf_dense_gemm_us(const rf_gpu *gpu, const rf_dense_gemm_work *work) {
  const double latency = (work->shares_sm ? SHARED_SM_LATENCY_US : WHOLE_SM_LATENCY_US) +
                         CLUSTER_LATENCY_US * log2(work->splits) + PAIR_LATENCY_US * work->paired;
  if (!work->uneven || work->tokens <= 1)
    return latency + even_us(gpu, work, fmax(work->tokens, 1));
  /* A router gives some groups fewer tokens than the mean, and a few many more. The more groups
   * there are, the further out is the largest, which a tile should still hold. */
  const double largest_share = fmin(1 / (double)work->parts, 0.1);
  const double largest_deviations = fmax(sqrt(2 * log((double)work->parts)), 1.8);
  const struct {
    double share, deviations;
  } sizes[] = {
      {0.45, -0.7}, {0.45, 0.3}, {0.1 - largest_share, 1.8}, {largest_share, largest_deviations}};
  const double deviation = sqrt(work->tokens) + work->tokens / 8;
  double us = latency;
  for (int i = 0; i < RF_COUNT(sizes); i++)
    us += sizes[i].share *
          even_us(gpu, work, fmax(work->tokens + sizes[i].deviations * deviation, 1));
  return us;
}
