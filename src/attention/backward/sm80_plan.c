/* The plan of the portable backward kernels, and what it costs. */
#include <math.h>

#include "attention/backward/sm80_shapes.h"
#include "model/machine.h"

static const rf_sm80_backward_tile tiles[] = RF_SM80_BACKWARD_TILES;

enum {
  SHARED_BYTES_PER_CLOCK = 128,
  SCORES_PER_CLOCK = 16, /* The rate of an SM's exponentials. */
  FRAGMENT_BYTES = 512,  /* Of a 16 x 16 operand, which a warp loads for each two products. */
};

static int shared_bytes(const rf_sm80_backward_tile *tile) {
  const int row_bytes = 2 * (tile->qk_dim + tile->v_dim);
  return RF_SM80_BACKWARD_OWN_ROWS * row_bytes +
         2 * tile->streamed_rows * (row_bytes + 2 * (int)sizeof(float));
}

static double visible_pairs(const rf_attention_problem *problem) {
  const int rows = RF_SM80_BACKWARD_OWN_ROWS;
  return rf_own_blocks(problem, false, rows) * rows *
         rf_streamed_rows_of(problem, false, rows, rows).mean;
}

static double predict_us(const rf_gpu *gpu, const rf_attention_problem *problem,
                         const rf_sm80_backward_tile *tile, int passes, int64_t blocks) {
  const double recomputed_dims = passes * tile->qk_dim + 2 * tile->v_dim;
  const double summed_dims = 2 * tile->qk_dim + tile->v_dim;
  const double fragments =
      (recomputed_dims * (1 + 16.0 / tile->streamed_rows) + summed_dims) / (16 * 16 * 16);
  const double tensor = (recomputed_dims + summed_dims) / (16 * 8 * 16) * rf_mma_sync_cycles(gpu);
  const double cycles_per_pair =
      rf_overlapped(tensor, fragments * FRAGMENT_BYTES / SHARED_BYTES_PER_CLOCK) +
      (double)passes / SCORES_PER_CLOCK;
  const double busy_sms = fmax(1, fmin((double)blocks, gpu->sm_count));
  return passes * RF_LAUNCH_US +
         visible_pairs(problem) * cycles_per_pair / busy_sms / rf_loaded_clock_hz(gpu) * 1e6;
}

int rf_backward_sm80_candidates(const rf_gpu *gpu, const rf_backward_problem *problem,
                                rf_attention_kernel *kernels) {
  const rf_attention_problem *forward = &problem->forward;
  int variant = 0;
  while (tiles[variant].qk_dim < forward->qk_dim || tiles[variant].v_dim < forward->v_dim)
    variant++;
  const rf_sm80_backward_tile *tile = &tiles[variant];
  const int64_t query_slots = rf_own_slots(forward, false, RF_SM80_BACKWARD_OWN_ROWS);
  const int64_t key_slots = rf_own_slots(forward, true, RF_SM80_BACKWARD_OWN_ROWS);
  /* Half of a grid's limit leaves room for the first pass's other blocks. */
  if (rf_max(query_slots, key_slots) > INT32_MAX / 2 / forward->heads) return 0;
  const int passes = tile->joins_dk_and_dv ? 2 : 3;
  const int64_t blocks = key_slots * forward->kv_heads;
  kernels[0] =
      (rf_attention_kernel){.launches = 1 + passes,
                            .variant = variant,
                            .tile_q = tile->streamed_rows,
                            .tile_k = RF_SM80_BACKWARD_OWN_ROWS,
                            .splits = 1,
                            .stages = 2,
                            .threads = RF_SM80_BACKWARD_THREADS,
                            .shared_bytes = shared_bytes(tile),
                            .cluster = 1,
                            .blocks = blocks,
                            .predicted_us = rf_backward_prepare_us(gpu, problem, 0) +
                                            predict_us(gpu, forward, tile, passes, blocks)};
  return 1;
}
