/* The decode kernel's plans. A plan's variant is the number of KV heads in a block. */
#include "attention/decode/layout.h"
#include "attention/mask.h"
#include "model/decode_cost.h"

enum {
  PORTABLE_SHARED_BYTES = 99 * 1024,
  RESERVED_SHARED_BYTES = 1024, /* The driver's, for each block. */
  MIN_WARPS = 2,
  MAX_WARP_ROWS = 16,
  MAX_BLOCK_ROWS = RF_DECODE_MAX_WARPS * MAX_WARP_ROWS,
  MAX_SPLITS = 1024,     /* More than any GPU has SMs; a larger request gets this many. */
  MAX_INDEX = 1 << 28,   /* Of rows, blocks and costs, so that a few of them add up in 32 bits. */
  EARLY_BYTES = 7 << 20, /* What memory delivers while the blocks find their work. */
  FIXED_KEY_TILES = 8,   /* As long to read as a row tile takes to start and finish. */
};

static int group_of(const rf_attention_problem *problem) {
  return problem->heads / problem->kv_heads;
}

static int element_bytes(const rf_attention_problem *problem) {
  return problem->k.dtype == RAFTER_F8_E4M3 ? 1 : 2;
}

static int head_key_bytes(const rf_attention_problem *problem) {
  return (problem->qk_dim + problem->v_dim) * element_bytes(problem);
}

static int64_t most_rows(const rf_attention_problem *problem, int decode_queries) {
  return rf_min(decode_queries, problem->q_capacity) * group_of(problem);
}

static int64_t token_count(const rf_attention_problem *problem) {
  return (int64_t)problem->q_capacity * (problem->cu_seqlens_q ? 1 : problem->batch);
}

/* The most row tiles that any lengths can give. */
static int64_t most_tiles(const rf_attention_problem *problem, int decode_queries, int tile_rows) {
  const int64_t rows = most_rows(problem, decode_queries);
  const int64_t all_longest = problem->batch * rf_ceil_div(rows, tile_rows);
  if (!problem->cu_seqlens_q) return all_longest;
  return rf_min(all_longest, token_count(problem) * group_of(problem) / tile_rows + problem->batch);
}

static int log2_of(int value) { return rf_divisor_of(value).shift; }

static int slots_per_block(const rf_attention_kernel *kernel, int parts) {
  if (kernel->splits == 0) return parts > 1 ? 2 : 0;
  return kernel->splits > 1;
}

/* Only where every sequence's first keys are sure to be read, and their place is cheap to find. */
static int early_keys(const rf_attention_problem *problem) {
  const rf_sequence sequence = rf_hinted_sequence(problem);
  if (problem->cu_seqlens_k || rf_visible_keys(problem, &sequence, 0).begin > 0) return 0;
  const int64_t key_bytes = (int64_t)problem->kv_heads * head_key_bytes(problem);
  return (int)rf_min(EARLY_BYTES / key_bytes / problem->batch, sequence.k_len);
}

rf_decode_layout rf_decode_lay_out(const rf_attention_problem *problem, int decode_queries,
                                   const rf_attention_kernel *kernel) {
  const int heads = kernel->variant, columns = problem->kv_heads / heads;
  const int parts = (int)(kernel->blocks / columns);
  const int64_t rows = most_rows(problem, decode_queries);
  const int fixed_keys = FIXED_KEY_TILES * kernel->tile_k / heads;
  const int64_t most_cost =
      most_tiles(problem, decode_queries, kernel->tile_q) * (problem->k_capacity + fixed_keys);
  return (rf_decode_layout){
      .max_queries = (int)rf_min(decode_queries, problem->q_capacity),
      .group = rf_divisor_of(group_of(problem)),
      .page_size = rf_divisor_of(problem->page_table ? problem->page_size : 1),
      .log2_block_heads = log2_of(heads),
      .log2_head_warps = log2_of(kernel->threads / 32 / heads),
      .log2_tile_rows = log2_of(kernel->tile_q),
      .log2_padded_dim = log2_of(rf_decode_padded_dim(problem)),
      .batch = rf_divisor_of(problem->batch),
      .early_keys = early_keys(problem),
      .columns = rf_divisor_of(columns),
      .parts = rf_divisor_of(parts),
      .balanced = kernel->splits == 0,
      .splits = rf_divisor_of((int)rf_max(kernel->splits, 1)),
      .sequence_tiles = rf_divisor_of((int)rf_ceil_div(rows, kernel->tile_q)),
      .fixed_keys = fixed_keys,
      .log2_cost_unit = log2_of((int)rf_min(rf_ceil_div(most_cost, MAX_INDEX), INT32_MAX)),
      .slots = parts * slots_per_block(kernel, parts),
      .slot_lines = heads * (int)rf_min(kernel->tile_q, rows),
  };
}

static size_t workspace_for(const rf_attention_problem *problem, int64_t slots, int64_t rows) {
  return (size_t)slots * sizeof(rf_slot_note) +
         (size_t)rows * (size_t)(problem->v_dim + RF_DECODE_ROW_TAIL) * sizeof(float);
}

size_t rf_decode_workspace_bytes(const rf_gpu *gpu, const rf_attention_problem *problem) {
  if (problem->splits == 1) return 0;
  const int64_t sequence_rows = (int64_t)problem->q_capacity * problem->heads;
  if (problem->splits == 0) {
    const int sm_blocks = RF_DECODE_MAX_WARPS / MIN_WARPS;
    const int64_t slots = 2 * (int64_t)gpu->sm_count;
    return workspace_for(problem, slots * sm_blocks,
                         slots * rf_min(MAX_BLOCK_ROWS, sm_blocks * sequence_rows));
  }
  /* Each split has a copy of every row, and of the padding in each sequence's last row tile. */
  const int64_t padding = rf_min(sequence_rows, (int64_t)MAX_BLOCK_ROWS * problem->kv_heads);
  const int64_t rows = rf_min(problem->splits, MAX_SPLITS) *
                       (token_count(problem) * problem->heads + problem->batch * padding);
  return workspace_for(problem, rows, rows);
}

/* The sequences that the planner expects: as many as the queries allow, of the hinted length. */
static rf_decode_work expect_work(const rf_attention_problem *problem, int decode_queries) {
  rf_sequence sequence = rf_hinted_sequence(problem);
  const int64_t tokens = token_count(problem);
  /* In a mixed batch, most short sequences have one query. */
  const int64_t queries =
      decode_queries < problem->q_capacity ? 1 : rf_ceil_div(tokens, problem->batch);
  if (problem->cu_seqlens_k)
    sequence.k_len = (int)rf_min(sequence.k_len, rf_ceil_div(problem->k_capacity, problem->batch));
  sequence.diagonal = problem->top_left ? 0 : sequence.k_len - (int)queries;
  /* Where queries outnumber keys, a causal mask leaves the middle one none. */
  const rf_key_range middle = rf_visible_keys(problem, &sequence, (int)queries / 2);
  const rf_key_range last = rf_visible_keys(problem, &sequence, (int)queries - 1);
  return (rf_decode_work){
      .sequences = problem->batch,
      .kv_heads = problem->kv_heads,
      .rows = (double)queries * group_of(problem),
      .keys = (int)rf_max(middle.end - middle.begin, (last.end - last.begin) / 2),
      .key_bytes = head_key_bytes(problem),
      .padded_dim = rf_decode_padded_dim(problem),

      .e4m3 = element_bytes(problem) == 1,
      .lengths_vary = problem->batch > 1 &&
                      (problem->kv_lens || problem->cu_seqlens_q || problem->cu_seqlens_k),
  };
}

static int padded_row_bytes(const rf_decode_work *work) {
  return work->padded_dim * (work->e4m3 ? 1 : 2);
}

static int warp_bytes_of(const rf_decode_work *work, const rf_decode_grid *grid) {
  return RF_DECODE_STAGES * 2 * grid->tile_keys * padded_row_bytes(work);
}

/* What all of a problem's candidates share: as many warps on an SM as its shared memory holds. */
static rf_decode_grid size_blocks(const rf_gpu *gpu, const rf_attention_problem *problem,
                                  const rf_decode_work *work) {
  rf_decode_grid grid = {.hopper = problem->backend == RAFTER_BACKEND_SM90};

  /* At dim 256, the registers hold only 8 rows. */
  grid.warp_rows = work->rows <= 8 || work->padded_dim == 256 ? 8 : MAX_WARP_ROWS;
  grid.tile_keys = RF_DECODE_TILE_KEYS(padded_row_bytes(work), grid.warp_rows);
  const int warp_bytes = warp_bytes_of(work, &grid);
  const int64_t room = grid.hopper ? gpu->block_shared_bytes
                                   : rf_min(gpu->block_shared_bytes, PORTABLE_SHARED_BYTES);
  grid.warps = RF_DECODE_MAX_WARPS;
  while (grid.warps > MIN_WARPS && (int64_t)grid.warps * warp_bytes > room) grid.warps /= 2;
  const int fitting = gpu->sm_shared_bytes / (grid.warps * warp_bytes + RESERVED_SHARED_BYTES);
  grid.sm_blocks = (int)rf_min(fitting, RF_DECODE_MAX_WARPS / grid.warps);
  return grid;
}

static rf_attention_kernel describe(const rf_gpu *gpu, const rf_attention_problem *problem,
                                    int decode_queries, const rf_decode_work *work,
                                    const rf_decode_grid *grid) {
  rf_attention_kernel kernel = {.variant = grid->block_heads,
                                .tile_q = rf_decode_tile_rows(grid),
                                .tile_k = grid->tile_keys,
                                .splits = grid->splits,
                                .stages = RF_DECODE_STAGES,
                                .threads = 32 * grid->warps,
                                .shared_bytes = grid->warps * warp_bytes_of(work, grid),
                                .cluster = 1,
                                .blocks =
                                    (int64_t)grid->parts * (problem->kv_heads / grid->block_heads),
                                .predicted_us = rf_decode_us(gpu, work, grid)};
  const int64_t slots = kernel.blocks * slots_per_block(&kernel, grid->parts);
  const int64_t slot_lines =
      grid->block_heads * rf_min(kernel.tile_q, most_rows(problem, decode_queries));
  kernel.launches = slots ? 2 : 1;
  kernel.workspace_bytes = workspace_for(problem, slots, slots * slot_lines);
  return kernel;
}

/* Left to itself, the planner weighs balancing on the device against not splitting at all, and
 * against as many equal splits as fill the GPU. Packed queries hide the tiles' number from it. */
static int list_splits(const rf_attention_problem *problem, int64_t filling, int splits[3]) {
  int count = 0;
  splits[count++] = (int)rf_min(problem->splits, MAX_SPLITS);
  if (problem->splits > 0 || problem->cu_seqlens_q) return count;
  splits[count++] = 1;
  if (filling > 1) splits[count++] = (int)filling;
  return count;
}

int rf_decode_candidates(const rf_gpu *gpu, const rf_attention_problem *problem, int decode_queries,
                         rf_attention_kernel *kernels) {
  if (most_rows(problem, decode_queries) > MAX_INDEX) return 0;
  const rf_decode_work work = expect_work(problem, decode_queries);
  rf_decode_grid grid = size_blocks(gpu, problem, &work);
  if (grid.sm_blocks == 0) return 0;

  int count = 0;
  for (int heads = 1; heads <= grid.warps && problem->kv_heads % heads == 0; heads *= 2) {
    grid.block_heads = heads;
    const int columns = problem->kv_heads / heads;
    const int resident_parts = (int)rf_max(1, gpu->sm_count * grid.sm_blocks / columns);
    const int64_t tiles = most_tiles(problem, decode_queries, rf_decode_tile_rows(&grid));
    int splits[3];
    const int choices = list_splits(problem, resident_parts / tiles, splits);
    for (int i = 0; i < choices; i++) {
      if (tiles > MAX_INDEX / (columns * rf_max(splits[i], 1))) continue;
      grid.splits = splits[i];
      grid.parts = splits[i] ? (int)(splits[i] * tiles) : resident_parts;
      kernels[count++] = describe(gpu, problem, decode_queries, &work, &grid);
    }
  }
  return count;
}
