/* A library's attention: tasks of a tile of queries each, which step through their keys. */
#include <math.h>
#include <stdio.h>

#include "lab/predict/attention_families.h"

enum { LATENCY, MEMORY, BURST, SUSTAINED, PREFILL, DECODE, ROW_RATE, SPLIT, IDLE, COLD };

const rf_constant rf_vendor_attention_constants[] = {
    {"latency_us", 8, 0.5, 30, "The launches, and the scheduling before the first task"},
    {"memory_share", 0.88, 0.4, 1, "Of the peak bandwidth, in reading the cache"},
    {"burst_loop_share", 0.85, 0.4, 1, "Of the main loop's ideal rate, in a short kernel"},
    {"sustained_share", 0.9, 0.3, 1, "Of that, at the power limit in a long one"},
    {"prefill_task_us", 2, 0.05, 20, "The start and end of a tile of queries"},
    {"decode_task_us", 2, 0.05, 20, "The same in decoding"},
    {"row_bytes_per_clock", 30, 4, 128,
     "What an SM moves between tasks: queries, results, first keys"},
    {"split_us", 2, 0.1, 20, "The merge of split keys"},
    {"idle_memory_share", 0.5, 0.01, 1, "Of the time between tasks, in which no keys are fetched"},
    {"cold_wait_share", 0.4, 0.01, 1, "Of the keys' time from memory, which stalls a busy SM"},
    {0},
};

/* The published timings replay one set of operands. */
enum { OPERAND_SETS = 1, WIDEST_FULL_TILE_DIMS = 256 };

/* Libraries split the keys until this share of the SMs has a task. */
#define FILLED_SHARE 0.9

typedef struct grid {
  bool decodes;
  int tile_q, tile_k;
  double tasks, live_rows;       /* The second is of a task, without its padding. */
  double mean_steps, most_steps; /* Of a task, before any split. */
} grid;

static int rows_of_tile(const rf_target *target, bool decodes, double rows) {
  if (target->architecture == RF_MMA_SYNC) return 128;
  if (target->architecture == RF_WGMMA) return rows <= 64 ? 64 : 128;
  if (!decodes) return 256; /* Two tiles, so that one's softmax covers the other's products. */
  int tile = 8;             /* The heads are the instruction's N side. */
  while (tile < rows && tile < 128) tile *= 2;
  return tile;
}

static grid lay_out(const rf_target *target, const rf_attention_work *work) {
  const rf_attention_shape *s = work->shape;
  const double queries = (double)s->q_len;
  grid g = {.decodes = s->q_len <= 8 && s->kv_len > s->q_len};
  /* A tile takes the query heads of one KV head together, except in Blackwell's prefill. */
  const double packed = g.decodes || target->architecture != RF_TCGEN05 ? work->group : 1;
  g.tile_q = rows_of_tile(target, g.decodes, queries * packed);
  const bool little_room = target->architecture == RF_MMA_SYNC ||
                           work->qk_dim + work->v_dim > 1.5 * WIDEST_FULL_TILE_DIMS;
  g.tile_k = little_room ? 64 : 128;
  const double tiles = ceil(queries * packed / g.tile_q);
  g.tasks = (double)s->batch * (double)s->heads / packed * tiles;
  g.live_rows = queries * packed / tiles;
  /* A tile reads whatever any of its queries sees, and whole steps at each edge of the mask. */
  const double span = fmin(queries, g.tile_q / packed);
  const double edges = (s->causal ? 1 : 0) + (work->most_keys < (double)s->kv_len ? 1 : 0);
  const double edge_keys = s->q_len == 1 ? 0 : edges * fmax(span, g.tile_k) / 2;
  g.most_steps = ceil(fmin(work->most_keys + 2 * edge_keys, (double)s->kv_len) / g.tile_k);
  g.mean_steps = fmin(fmax((work->mean_keys + edge_keys) / g.tile_k, 1), g.most_steps);
  if (g.decodes) g.mean_steps = g.most_steps;
  return g;
}

/* With mma.sync, a warp's softmax and products take turns. Hopper's warpgroups overlap them but
 * contend for registers, and on Blackwell the sums are in TMEM. */
static double step_cycles(const rf_target *target, double tensor, double exponentials) {
  switch (target->architecture) {
  case RF_MMA_SYNC: return tensor + exponentials;
  case RF_WGMMA: return sqrt(tensor * tensor + exponentials * exponentials);
  default: return rf_overlapped(tensor, exponentials);
  }
}

static double filling_splits(const rf_target *target, const grid *g) {
  const double room = target->gpu.sm_count / g->tasks;
  if (target->architecture != RF_TCGEN05) return ceil(FILLED_SHARE * room);
  return g->decodes ? fmax(floor(room), 1) : 1;
}

static void price(const rf_target *target, const rf_attention_work *work, const grid *g,
                  double step_us, double splits, rf_attention_choice *choice) {
  const double *c = target->constants[RF_ATTENTION_MODEL].values;
  const double clocks_per_us = target->rated_clock_hz * 1e-6;
  const double longest = ceil(g->most_steps / splits),
               mean = longest * g->mean_steps / g->most_steps;
  const double waves = g->tasks * splits / target->gpu.sm_count;
  /* Uneven tasks go to whichever SM is free, and the last one runs on alone. */
  const bool even = g->mean_steps == g->most_steps;
  const double turns = even ? ceil(waves) : fmax(waves + (waves > 1 ? 0.5 : 0), 1);
  choice->steps =
      fmax(even ? turns * mean : waves * mean + (waves > 0.5 ? longest / 2 : 0), longest);
  const double loop_us = choice->steps * step_us;
  /* A prefill task also waits for its first keys, unless another head of its group fetched them. */
  const double first_keys = g->decodes ? 0 : fmin(g->tile_k, work->most_keys) / work->group;
  const double moved_bytes = g->live_rows * work->row_bytes + first_keys * work->key_bytes;
  const double between_us =
      turns * (c[g->decodes ? DECODE : PREFILL] + moved_bytes / c[ROW_RATE] / clocks_per_us);
  const double idle_us = c[IDLE] * between_us;
  const double streaming_us =
      idle_us + rf_overlapped(loop_us + between_us - idle_us, choice->memory_us);
  const double computing_us =
      loop_us + between_us + c[COLD] * choice->memory_us * work->cache_bytes / work->bytes;
  const double partial_bytes = g->tasks * splits * g->live_rows * 8 * work->v_dim;
  const double merge_us =
      splits > 1 ? c[SPLIT] + partial_bytes / target->l2_bytes_per_clock / clocks_per_us : 0;
  choice->latency_us = c[LATENCY] + between_us + merge_us;
  choice->us = c[LATENCY] + fmax(streaming_us, computing_us) + merge_us;
}

void rf_choose_vendor_attention(const rf_target *target, const rf_attention_work *work, bool named,
                                rf_attention_choice *choice) {
  const double *c = target->constants[RF_ATTENTION_MODEL].values;
  const grid g = lay_out(target, work);
  const double clocks_per_us = target->rated_clock_hz * 1e-6, scores = (double)g.tile_q * g.tile_k;
  const double tensor =
      2 * scores * (work->qk_dim + work->v_dim) / target->tensor_flops_per_clock[work->product];
  const double busy_us = g.tasks * g.mean_steps * tensor / target->gpu.sm_count / clocks_per_us;
  *choice = (rf_attention_choice){
      .memory_us = work->bytes * rf_missed_share(target, work->bytes, OPERAND_SETS) /
                   (target->gpu.memory_bytes_per_second * c[MEMORY]) * 1e6,
      .clocks_per_us = clocks_per_us * rf_clock_share(c[BURST], c[SUSTAINED], busy_us),
      .tile_q = g.tile_q,
      .tile_k = g.tile_k};
  const double step_us =
      fmax(step_cycles(target, tensor, scores / target->exp_per_clock) / choice->clocks_per_us,
           g.tile_k * work->key_bytes / RF_ATTENTION_FEED_BYTES_PER_CLOCK / clocks_per_us);
  double splits = ceil(g.most_steps / ceil(g.most_steps / filling_splits(target, &g)));
  rf_attention_choice split = *choice;
  price(target, work, &g, step_us, 1, choice);
  price(target, work, &g, step_us, splits, &split);
  if (split.us < choice->us)
    *choice = split;
  else
    splits = 1;
  if (named)
    snprintf(choice->plan, sizeof choice->plan, "%s-q%dk%d-s%.0f", g.decodes ? "decode" : "prefill",
             g.tile_q, g.tile_k, splits);
}
