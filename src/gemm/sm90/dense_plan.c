/* The candidates of the Hopper GEMM for FP16, BF16 and FP8 operands. */
#include "gemm/sm90/dense_limits.h"
#include "gemm/sm90/layout.h"
#include "model/gemm_dense.h"

enum {
  RESERVED_SHARED_BYTES = 1024, /* What the driver keeps for each block. */
  LONGEST_SHARED_SM_US = 300,   /* Beyond it, an early start of the next kernel gains under 1%. */
  FEWEST_STAGES = 3,            /* Block scales are copied that many steps ahead. */
  FEWEST_SPLIT_STEPS = 4,
  ROOMY_TOKENS = 160,
};

static const int tile_heights[] = {16, 32, 64, 128, 160, 192, 256};
static const int unswapped_heights[] = {64, 128, 192, 256};
static const int unswapped_widths[] = {64, 96, 112, 128, 160, 192, 224, 256};
static const int k_splits[] = {2, 3, 4, 6, 8};

static int element_bytes(const rf_gemm_problem *problem) { return rf_gemm_is_fp8(problem) ? 1 : 2; }

int64_t rf_dense_steps(const rf_gemm_problem *problem) {
  return rf_ceil_div(problem->k * element_bytes(problem), RF_DENSE_STEP_BYTES);
}

int rf_dense_stage_bytes(const rf_gemm_problem *problem, const rf_gemm_plan *plan) {
  const int scale_bytes =
      problem->b_blocks.block_rows ? RF_DENSE_WEIGHT_SCALE_BYTES + 2 * 4 * plan->tile_m : 0;
  return (plan->tile_m + plan->tile_n) * RF_DENSE_STEP_BYTES + (int)rf_round_up(scale_bytes, 1024);
}

const char *rf_dense_obstacle(const rf_gemm_problem *problem) {
  const rf_dense_matrix *a = &problem->a, *b = &problem->b_dense;
  /* Gathers count 16-byte chunks, and the stride of scales, in 32 bits. */
  if (problem->a_blocks.row_stride > UINT32_MAX)
    return "the rows of a's block scales are 2^32 or more elements apart; make them contiguous";
  const int64_t row_chunks = a->row_stride * element_bytes(problem) / 16;
  if (problem->groups.source_rows > UINT32_MAX / rf_max(row_chunks, 1))
    return "the grouped rows of a span 64 GiB or more; split the call along its rows";
  if (!rf_dense_is_aligned(a)) return "the rows of a must start on multiples of 16 bytes; pad them";
  if (!rf_dense_is_aligned(b)) return "the rows of b must start on multiples of 16 bytes; pad them";
  if (problem->groups.grouped && a->k_strided) return "with groups, a's last stride must be 1";
  if (!rf_gemm_is_gated(problem)) return NULL;
  if (b->k_strided) return "with a gated activation, b's last stride must be 1";
  if (problem->n % 16 != 0)
    return "with a gated activation, N must be a multiple of 16; pad the gates and the ups";
  return NULL;
}

static int64_t mean_tokens(const rf_gemm_problem *problem) {
  return problem->m / (problem->groups.grouped ? rf_max(problem->groups.likely_groups, 1) : 1);
}

/* They only stream their weights, which the plainest kernel does best. */
static bool has_small_groups(const rf_gemm_problem *problem) {
  return problem->groups.grouped && mean_tokens(problem) <= RF_SHELL_NARROW_TOKENS;
}

/* A tile is no candidate if the next lower one holds every token, or if it takes many of its kind.
 */
static bool height_suits(const rf_gemm_problem *problem, int index) {
  const int height = tile_heights[index];
  /* A kernel whose K is strided has fewer widths of instruction. */
  const int unit = problem->a.k_strided ? RF_DENSE_SLAB : problem->b_dense.k_strided ? 32 : 16;
  if (height % unit != 0) return false;
  if (rf_gemm_is_fp8(problem) && height > RF_DENSE_SWAPPED_FP8_TOKENS) return false;
  const int lower = index > 0 ? tile_heights[index - 1] / unit * unit : 0;
  /* A layer's light experts wait for memory, and the highest tiles leave them the fewest stages. */
  if (problem->groups.tickets && lower >= ROOMY_TOKENS && mean_tokens(problem) * 5 / 4 <= lower)
    return false;
  return problem->m > lower && (height >= 64 || mean_tokens(problem) <= 8 * (int64_t)height);
}

/* As many stages as fit beside the staging of a whole tile, or else of a round. */
static bool fit_stages(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_gemm_plan *plan) {
  /* Half an SM, so that the next kernel can start beside this one. */
  plan->shared_bytes = plan->variant == RF_DENSE_NARROW
                           ? gpu->sm_shared_bytes / 2 - RESERVED_SHARED_BYTES
                           : gpu->block_shared_bytes;
  const int stage_bytes = rf_dense_stage_bytes(problem, plan);
  const int most_stages = (int)rf_min(plan->shared_bytes / stage_bytes, RF_SHELL_MOST_STAGES);
  for (plan->stages = most_stages; plan->stages >= FEWEST_STAGES; plan->stages--) {
    const rf_shell_layout layout = rf_shell_layout_of(problem, plan, stage_bytes);
    if (layout.bytes <= plan->shared_bytes) return true;
  }
  return false;
}

static double predict(const rf_gpu *gpu, const rf_gemm_problem *problem, const rf_gemm_plan *plan) {
  const rf_gemm_groups *groups = &problem->groups;
  const int64_t parts = groups->grouped ? rf_max(groups->likely_groups, 1) : problem->batch;
  const rf_dense_gemm_work work = {
      .parts = parts,
      .tokens = groups->grouped ? (double)problem->m / (double)parts : (double)problem->m,
      .uneven = groups->grouped && parts > 1,
      .n = problem->n,
      .steps = rf_dense_steps(problem),
      .tile_m = plan->tile_m,
      .tile_n = plan->tile_n,
      .splits = plan->k_splits,
      .stages = plan->stages,
      .swapped = plan->swap_ab,
      .paired = rf_shell_is_paired(plan),
      .shares_weights = rf_shell_shares_weights(problem, plan),
      .shares_sm = plan->variant == RF_DENSE_NARROW,
      .promotes = rf_gemm_is_fp8(problem),
      .block_scaled = problem->b_blocks.block_rows != 0,
      .gathers = groups->sources || problem->b_blocks.block_rows,
      .output_bytes = rafter_dtype_bits(problem->out.dtype) / (rf_gemm_is_gated(problem) ? 16 : 8),
  };
  return rf_dense_gemm_us(gpu, &work);
}

/* Each consumer has registers for 64 tokens by 256 rows, or in FP8 for twice 64 by 128. */
static bool unswapped_tile_suits(const rf_gemm_problem *problem, rf_shell_tile tile) {
  const bool fp8 = rf_gemm_is_fp8(problem);
  if (problem->a.k_strided || problem->b_dense.k_strided || problem->preactivations.dtype)
    return false;
  if (fp8 ? tile.rows > RF_DENSE_FP8_ROWS
          : tile.tokens > RF_SHELL_WIDE_TOKENS / 2 || tile.rows % 32 != 0)
    return false;
  if (problem->m <= tile.tokens - RF_SHELL_CONSUMER_ROWS || has_small_groups(problem)) return false;
  /* Other widths serve to fill the last wave. The host does not know its size for groups, and low
   * tiles wait for memory whether it is full or not. */
  if (problem->groups.grouped && tile.rows % RF_DENSE_FP8_ROWS != 0) return false;
  if (tile.tokens <= RF_SHELL_NARROW_TOKENS && tile.rows % RF_SHELL_CONSUMER_ROWS != 0)
    return false;
  if (!problem->b_blocks.block_rows) return true;
  /* The kernel takes one scale for all of a tile's rows, or one for its gates and one for its ups.
   */
  const bool ups_straddle_blocks =
      rf_gemm_is_gated(problem) && !problem->interleaved && problem->n % RF_FP8_BLOCK != 0;
  return tile.rows == RF_FP8_BLOCK && !ups_straddle_blocks;
}

static bool pair_suits(const rf_gemm_problem *problem, const rf_gemm_plan *plan) {
  if (plan->tile_m < RF_SHELL_NARROW_TOKENS || has_small_groups(problem)) return false;
  /* Threads copy block scales for each block, and a pair would wait for the slower one. */
  if (problem->b_blocks.block_rows && problem->groups.grouped) return false;
  if (!rf_shell_shares_weights(problem, plan)) return true;
  /* Weights whose K is strided come 64 rows to a box, and each block needs a box to bring. */
  return problem->m > plan->tile_m &&
         !(problem->b_dense.k_strided && plan->tile_n == RF_DENSE_SLAB);
}

static bool plan_tile(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_shell_tile tile,
                      rf_gemm_plan *plan) {
  if (tile.splits > 1 && rf_dense_steps(problem) < (int64_t)tile.splits * FEWEST_SPLIT_STEPS)
    return false;
  if (!rf_shell_plan_grid(gpu, problem, tile, plan)) return false;
  if (tile.paired && !pair_suits(problem, plan)) return false;
  const int most_narrow =
      rf_gemm_is_fp8(problem) ? RF_DENSE_NARROW_FP8_TOKENS : RF_SHELL_NARROW_TOKENS;
  const bool narrow = tile.tokens <= most_narrow && !tile.unswapped && !tile.paired &&
                      !problem->a.k_strided && !problem->b_dense.k_strided;
  plan->variant = narrow ? RF_DENSE_NARROW : RF_DENSE_WIDE;
  if (!fit_stages(gpu, problem, plan)) return false;
  plan->predicted_us = predict(gpu, problem, plan);
  /* Two blocks of half an SM may land on the same one, and leave another idle to the end. */
  if (narrow && tile.splits == 1 && plan->predicted_us > LONGEST_SHARED_SM_US)
    plan->shared_bytes += RESERVED_SHARED_BYTES;
  return true;
}

static int plan_alone_and_paired(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                 rf_shell_tile tile, rf_gemm_plan *plans) {
  tile.splits = 1;
  const int count = plan_tile(gpu, problem, tile, plans);
  tile.paired = true;
  return count + plan_tile(gpu, problem, tile, &plans[count]);
}

static int swapped_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                              rf_gemm_plan *plans) {
  int count = 0;
  for (int index = 0; index < RF_COUNT(tile_heights); index++) {
    if (!height_suits(problem, index)) continue;
    for (int consumers = 1; consumers <= RF_SHELL_MOST_CONSUMERS; consumers++) {
      rf_shell_tile tile = {.tokens = tile_heights[index],
                            .rows = consumers * RF_SHELL_CONSUMER_ROWS};
      count += plan_alone_and_paired(gpu, problem, tile, &plans[count]);
      for (int i = 0; i < RF_COUNT(k_splits); i++) {
        tile.splits = k_splits[i];
        count += plan_tile(gpu, problem, tile, &plans[count]);
      }
    }
  }
  return count;
}

static int unswapped_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                rf_gemm_plan *plans) {
  int count = 0;
  for (int i = 0; i < RF_COUNT(unswapped_heights); i++)
    for (int j = 0; j < RF_COUNT(unswapped_widths); j++) {
      const rf_shell_tile tile = {
          .tokens = unswapped_heights[i], .rows = unswapped_widths[j], .unswapped = true};
      if (unswapped_tile_suits(problem, tile))
        count += plan_alone_and_paired(gpu, problem, tile, &plans[count]);
    }
  return count;
}

int rf_gemm_sm90_dense_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                  rf_gemm_plan *plans) {
  /* 16-bit operands have all the swapped heights, and half of the unswapped ones. */
  _Static_assert(RF_COUNT(tile_heights) * RF_SHELL_MOST_CONSUMERS * (RF_COUNT(k_splits) + 2) +
                         RF_COUNT(unswapped_heights) / 2 * (RF_COUNT(unswapped_widths) - 1) * 2 <=
                     RF_GEMM_MAX_PLANS,
                 "every tile and split must fit the list");
  if (rf_dense_obstacle(problem)) return 0;
  const int count = swapped_candidates(gpu, problem, plans);
  return count + unswapped_candidates(gpu, problem, &plans[count]);
}
