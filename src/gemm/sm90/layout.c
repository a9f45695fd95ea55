#include "gemm/sm90/layout.h"

#include "gemm/groups.h"

static int64_t most_tiles(const rf_gemm_problem *problem, int height, int rows) {
  const int64_t token_tiles = problem->groups.grouped
                                  ? rf_most_group_tiles(problem->m, problem->batch, height)
                                  : problem->batch * rf_ceil_div(problem->m, height);
  const int64_t row_tiles = rf_ceil_div(problem->n, rows);
  return token_tiles > INT32_MAX / row_tiles ? INT64_MAX : token_tiles * row_tiles;
}

bool rf_shell_plan_grid(const rf_gpu *gpu, const rf_gemm_problem *problem, rf_shell_tile tile,
                        rf_gemm_plan *plan) {
  *plan = (rf_gemm_plan){
      .backend = RAFTER_BACKEND_SM90,
      .tile_m = tile.tokens,
      .tile_n = tile.rows,
      .k_splits = tile.splits,
      .swap_ab = !tile.unswapped,
      .cluster = tile.paired ? 2 : tile.splits,
      .launches = 1,
  };
  const int64_t tiles = most_tiles(problem, tile.tokens << rf_shell_shares_weights(problem, plan),
                                   tile.rows << rf_shell_shares_tokens(problem, plan));
  const int64_t resident = gpu->resident_clusters[plan->cluster];
  /* A split pays only while SMs would stand idle without it. */
  if (resident == 0 || tiles > (tile.splits > 1 ? 2 * resident : INT32_MAX / 2)) return false;
  plan->threads = rf_shell_threads(rf_shell_consumers(plan));
  plan->blocks = plan->cluster * (tile.splits > 1 ? tiles : rf_min(tiles, resident));
  return true;
}

/* The places, of 64 weight rows each, that a consumer needs to stage all of its outputs. */
static int whole_tile_places(const rf_gemm_plan *plan) {
  if (plan->swap_ab) return (int)rf_round_up(plan->tile_m, RF_SHELL_BOX_TOKENS);
  const int64_t pieces =
      rf_ceil_div(plan->tile_m, (int64_t)RF_SHELL_MOST_CONSUMERS * RF_SHELL_CONSUMER_ROWS);
  return (int)(pieces * rf_round_up(plan->tile_n, RF_SHELL_CONSUMER_ROWS));
}

rf_shell_layout rf_shell_layout_of(const rf_gemm_problem *problem, const rf_gemm_plan *plan,
                                   int stage_bytes) {
  const int consumers = rf_shell_consumers(plan);
  const int pieces = consumers * plan->tile_m / RF_SHELL_TOKEN_UNIT;
  const int64_t partial_bytes =
      plan->k_splits > 1 ? rf_round_up(pieces, plan->k_splits) * RF_SHELL_PARTIAL_BYTES : 0;
  const int row_bytes = problem->out.dtype == RAFTER_F32 ? 0 : rf_gemm_is_gated(problem) ? 1 : 2;
  const int token_bytes = consumers * RF_SHELL_CONSUMER_ROWS * row_bytes;
  rf_shell_layout layout = {
      .stage_bytes = stage_bytes,
      .staging =
          RF_SHELL_HEADER_BYTES + (int)rf_max((int64_t)plan->stages * stage_bytes, partial_bytes),
      .staging_tokens = whole_tile_places(plan),
  };
  if (layout.staging + layout.staging_tokens * token_bytes > plan->shared_bytes)
    layout.staging_tokens = (int)rf_min(layout.staging_tokens, RF_SHELL_ROUND_TOKENS);
  if (!plan->swap_ab && layout.staging + layout.staging_tokens * token_bytes > plan->shared_bytes)
    layout.staging_tokens = RF_SHELL_ROUND_TOKENS / 2; /* A unit for each warp. */
  layout.bytes = layout.staging + layout.staging_tokens * token_bytes;
  return layout;
}
