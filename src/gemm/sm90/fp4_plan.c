/* The candidates of the Hopper GEMMs with FP4 weights. */
#include "gemm/sm90/fp4_layout.h"
#include "model/gemm_sm90.h"

#define VARIANT_ROW(...) {__VA_ARGS__},

static const struct {
  int tokens, rows;
} stream_variants[] = {RF_STREAM_VARIANTS(VARIANT_ROW)};

static const struct {
  int tokens, consumers;
} lean_variants[] = {RF_LEAN_VARIANTS(VARIANT_ROW)};

static const int k_splits[] = {1, 2, 3, 4, 6, 8};

enum {
  MOST_STREAM_STAGES = 8,
  MOST_GRID_ROWS = 65535,
  RESERVED_SHARED_BYTES = 1024, /* What the driver keeps for each block. */
  TILE_HEIGHTS = 8,
  LEAST_K_FOR_TAILS = 16 * RF_FP4_STEP_K, /* Below it, passing sums on costs more than it saves. */
  /* Small partial sums get room of their own, so that a block need not wait to send them. */
  OWN_PARTIALS_BYTES = 36 * 1024,
};

/* The fewer the tokens, the sooner a step is done, and the more must be on their way. */
static int weight_stages(int tokens) {
  return tokens <= 32 ? 6 : tokens <= 64 ? 4 : tokens <= 160 ? 3 : 2;
}

rf_fp4_rings rf_fp4_rings_of(const rf_gemm_plan *plan) {
  enum { MOST_TOKEN_STAGES = 6, FEWEST_TOKEN_STAGES = 4, TOKEN_RING_BYTES = 100 * 1024 };
  const int bytes = RF_FP4_SLABS_PER_STAGE(plan->tile_m) * plan->tile_m * RF_FP4_ROW_BYTES;
  const int stages =
      (int)rf_max(rf_min(TOKEN_RING_BYTES / bytes, MOST_TOKEN_STAGES), FEWEST_TOKEN_STAGES);
  const int64_t share = rf_round_up(rf_ceil_div((int64_t)stages * bytes, plan->stages), 1024);
  const int weights =
      plan->tile_n / RF_SHELL_CONSUMER_ROWS * RF_FP4_WEIGHT_STAGE_BYTES(RF_SHELL_CONSUMER_ROWS, 1);
  return (rf_fp4_rings){stages, bytes, plan->stages * weights, weights + (int)share};
}

rf_lean_layout rf_lean_layout_of(const rf_gemm_plan *plan) {
  rf_lean_layout layout = {.weight_stages = plan->stages,
                           .activation_stages = plan->tile_m == 128 ? 6 : 4};
  layout.activations =
      RF_FP4_BARRIER_BYTES + plan->stages * RF_FP4_WEIGHT_STAGE_BYTES(plan->tile_n, 1);
  layout.bytes = layout.activations + layout.activation_stages *
                                          RF_FP4_SLABS_PER_STAGE(plan->tile_m) * plan->tile_m *
                                          RF_FP4_ROW_BYTES;
  if (plan->k_splits == 1) return layout;
  const int groups = plan->tile_n / 16 * (plan->tile_m / 8);
  const int partial_bytes = (int)rf_round_up(groups, plan->k_splits) * RF_LEAN_PARTIAL_BYTES;
  layout.partials_reuse_stages = partial_bytes > OWN_PARTIALS_BYTES;
  layout.partials = layout.partials_reuse_stages ? RF_FP4_BARRIER_BYTES : layout.bytes;
  layout.bytes = (int)rf_max(layout.bytes, layout.partials + partial_bytes);
  return layout;
}

/* Without groups, each matrix of activations is packed in whole tiles. */
size_t rf_fp4_packed_bytes(const rf_gemm_problem *problem, int tile_tokens) {
  const int64_t rows =
      problem->groups.grouped ? problem->m : problem->batch * rf_round_up(problem->m, tile_tokens);
  return (size_t)(rows * rf_fp4_packed_pitch(problem) * 2);
}

static size_t tail_bytes(int64_t outputs) {
  return (size_t)(RF_LEAN_TAIL_FLAGS + outputs) * sizeof(float);
}

size_t rf_gemm_sm90_workspace_bytes(const rf_gemm_problem *problem) {
  int tokens = RF_SHELL_TOKEN_UNIT;
  while (tokens < problem->m && tokens < RF_SHELL_WIDE_TOKENS) tokens *= 2;
  const size_t packed = rf_fp4_packed_bytes(problem, tokens);
  if (problem->groups.grouped || problem->k < LEAST_K_FOR_TAILS) return packed;
  const int rows = RF_SHELL_MOST_CONSUMERS * RF_SHELL_CONSUMER_ROWS;
  const int64_t outputs =
      problem->batch * rf_round_up(problem->m, tokens) * rf_round_up(problem->n, rows);
  return packed + tail_bytes(rf_min(outputs, (int64_t)RF_LEAN_MOST_TAILS * tokens * rows));
}

static rf_sm90_gemm_work work_of(const rf_gemm_problem *problem, const rf_gemm_plan *plan) {
  const bool grouped = problem->groups.grouped;
  const int64_t parts = grouped ? rf_max(problem->groups.likely_groups, 1) : problem->batch;
  return (rf_sm90_gemm_work){.parts = parts,
                             .tokens = (double)problem->m / (double)(grouped ? parts : 1),
                             .uneven = grouped && parts > 1,
                             .n = problem->n,
                             .k = problem->k,
                             .tile_m = plan->tile_m,
                             .tile_n = plan->tile_n,
                             .least_width =
                                 grouped ? RF_FP4_LEAST_WIDTH(plan->tile_m) : plan->tile_m,
                             .splits = plan->k_splits,
                             .blocks = plan->blocks,
                             .weight_bytes = 0.5 + 1.0 / rf_block_size(problem->b.format),
                             .activation_bytes = rf_gemm_is_w4a4(problem) ? 0.5625 : 2,
                             .output_bytes = rafter_dtype_bits(problem->out.dtype) /
                                             (rf_gemm_is_gated(problem) ? 16.0 : 8.0)};
}

/* What the two kernels that follow a pass over the activations have in common. */
static bool plan_packed(const rf_gpu *gpu, const rf_gemm_problem *problem, int tokens,
                        int consumers, int splits, rf_gemm_plan *plan) {
  const rf_shell_tile tile = {
      .tokens = tokens, .rows = consumers * RF_SHELL_CONSUMER_ROWS, .splits = splits};
  if (rf_fp4_packed_pitch(problem) / RF_FP4_STEP_K < splits ||
      !rf_shell_plan_grid(gpu, problem, tile, plan))
    return false;
  plan->pack_activations = true;
  plan->launches = 2;
  plan->workspace_bytes = rf_fp4_packed_bytes(problem, tokens);
  plan->stages = weight_stages(tokens);
  const rf_sm90_gemm_work work = work_of(problem, plan);
  plan->predicted_us = rf_sm90_tiled_gemm_us(gpu, &work);
  return true;
}

static bool plan_grouped(const rf_gpu *gpu, const rf_gemm_problem *problem, int tokens,
                         int consumers, int splits, rf_gemm_plan *plan) {
  if (!plan_packed(gpu, problem, tokens, consumers, splits, plan)) return false;
  plan->shared_bytes = gpu->block_shared_bytes; /* The limit that the layout keeps to. */
  plan->shared_bytes =
      rf_shell_layout_of(problem, plan, rf_fp4_rings_of(plan).bytes_per_weight_stage).bytes;
  return plan->shared_bytes <= gpu->block_shared_bytes;
}

static int grouped_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                              rf_gemm_plan *plans) {
  if (rf_gemm_is_gated(problem) && problem->n % 16 != 0) return 0;
  const int64_t groups = rf_max(problem->groups.likely_groups, 1);
  int count = 0;
  /* A tile is no candidate if the next lower one holds every token, or if it takes many of its
   * kind. */
  for (int lower = 0, tokens = RF_SHELL_TOKEN_UNIT;
       tokens <= RF_SHELL_WIDE_TOKENS && lower < problem->m;
       lower = tokens, tokens = RF_FP4_WIDTH_AFTER(tokens)) {
    if (tokens < 128 && problem->m / groups > 4 * (int64_t)tokens) continue;
    for (int consumers = 1; consumers <= RF_SHELL_MOST_CONSUMERS; consumers++) {
      for (int i = 0; i < RF_COUNT(k_splits); i++)
        count += plan_grouped(gpu, problem, tokens, consumers, k_splits[i], &plans[count]);
    }
  }
  return count;
}

static bool can_stream(const rf_gemm_problem *problem) {
  return !rf_gemm_is_w4a4(problem) && problem->batch <= MOST_GRID_ROWS;
}

static bool plan_stream(const rf_gpu *gpu, const rf_gemm_problem *problem, int variant,
                        rf_gemm_plan *plan) {
  const int tokens = stream_variants[variant].tokens, rows = stream_variants[variant].rows;
  if (!can_stream(problem) || problem->m > tokens || problem->m <= tokens - 8) return false;
  /* Whole rounds of the SMs. With one block on each, the next kernel's also land one to an SM. */
  const int64_t rounds = rf_ceil_div(problem->batch * rf_ceil_div(problem->n, rows), gpu->sm_count);
  const int64_t blocks = rf_min(rounds * gpu->sm_count / problem->batch, problem->n);
  const int stage_bytes = RF_FP4_WEIGHT_STAGE_BYTES(rows, RF_STREAM_STEPS);
  const int fixed_bytes =
      RF_FP4_BARRIER_BYTES + RF_STREAM_WARPS * RF_STREAM_SLABS * tokens * RF_FP4_ROW_BYTES;
  /* Half an SM, so that the next kernel can start beside this one. */
  const int budget = gpu->sm_shared_bytes / 2 - RESERVED_SHARED_BYTES;
  const int stages = (int)rf_min((budget - fixed_bytes) / stage_bytes, MOST_STREAM_STAGES);
  *plan = (rf_gemm_plan){
      .backend = RAFTER_BACKEND_SM90,
      .variant = variant,
      .tile_m = tokens,
      .tile_n = rows,
      .k_splits = 1,
      .swap_ab = tokens == 8,
      .stages = stages,
      .threads = 32 * (RF_STREAM_WARPS + 1),
      .shared_bytes = fixed_bytes + stages * stage_bytes,
      .cluster = 1,
      .blocks = blocks * problem->batch,
      .launches = 1,
  };
  const rf_sm90_gemm_work work = work_of(problem, plan);
  plan->predicted_us = rf_sm90_stream_gemm_us(gpu, &work);
  return stages >= 2;
}

/* A tile is no candidate if half of it would do, or if M would take many of its kind. */
static bool lean_tile_suits(int tokens, int64_t m) {
  return (tokens == RF_SHELL_TOKEN_UNIT || m > tokens / 2) &&
         (tokens >= 128 || m <= 3 * (int64_t)tokens);
}

static bool plan_lean(const rf_gpu *gpu, const rf_gemm_problem *problem, int variant, int splits,
                      rf_gemm_plan *plan) {
  const int tokens = lean_variants[variant].tokens, consumers = lean_variants[variant].consumers;
  if (!lean_tile_suits(tokens, problem->m) ||
      !plan_packed(gpu, problem, tokens, consumers, splits, plan))
    return false;
  plan->threads = RF_LEAN_THREADS(tokens, consumers);
  /* More than half an SM: blocks that start early would otherwise pair up on the idle ones. */
  plan->shared_bytes = (int)rf_max(rf_lean_layout_of(plan).bytes, gpu->sm_shared_bytes / 2);
  return plan->shared_bytes <= gpu->block_shared_bytes;
}

/* The same plan with the SMs that it leaves idle as spare blocks, and the best length of tail. */
static bool plan_tails(const rf_gpu *gpu, const rf_gemm_problem *problem, const rf_gemm_plan *whole,
                       rf_gemm_plan *plan) {
  const int64_t tiles = problem->batch * rf_ceil_div(problem->m, whole->tile_m) *
                        rf_ceil_div(problem->n, whole->tile_n);
  const int64_t spare = rf_min((gpu->resident_clusters[whole->cluster] - tiles) * whole->cluster,
                               tiles / whole->cluster * whole->cluster);
  if (problem->k < LEAST_K_FOR_TAILS || spare <= 0 || tiles > RF_LEAN_MOST_TAILS ||
      whole->k_splits > 2)
    return false;
  *plan = *whole;
  plan->blocks += spare;
  plan->workspace_bytes += tail_bytes(tiles * whole->tile_m * whole->tile_n);
  rf_sm90_gemm_work work = work_of(problem, plan);
  work.spare_blocks = spare;
  work.tail_steps = plan->tail_steps = rf_sm90_best_tail_steps(gpu, &work);
  plan->predicted_us = rf_sm90_tiled_gemm_us(gpu, &work);
  return work.tail_steps > 0;
}

int rf_gemm_sm90_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                            rf_gemm_plan *plans) {
  _Static_assert(TILE_HEIGHTS * RF_SHELL_MOST_CONSUMERS * RF_COUNT(k_splits) <= RF_GEMM_MAX_PLANS &&
                     RF_COUNT(stream_variants) + 2 * RF_COUNT(lean_variants) * RF_COUNT(k_splits) <=
                         RF_GEMM_MAX_PLANS,
                 "every tile and split must fit the list");
  if (problem->groups.grouped) return grouped_candidates(gpu, problem, plans);
  int count = 0;
  for (int variant = 0; variant < RF_COUNT(stream_variants); variant++)
    count += plan_stream(gpu, problem, variant, &plans[count]);
  for (int variant = 0; variant < RF_COUNT(lean_variants); variant++)
    for (int i = 0; i < RF_COUNT(k_splits); i++) {
      if (!plan_lean(gpu, problem, variant, k_splits[i], &plans[count])) continue;
      count += 1 + plan_tails(gpu, problem, &plans[count], &plans[count + 1]);
    }
  return count;
}
