/* A library's GEMM: the best of the tiles that the architecture's instruction allows. */
#include <math.h>
#include <stdio.h>

#include "lab/predict/gemm_families.h"

enum { LATENCY, MEMORY, BURST, SUSTAINED, FEED, STORE, SPLIT, OVERLAP, QUANTIZE, QUANTIZE_MEMORY };

const rf_constant rf_vendor_gemm_constants[] = {
    {"latency_us", 3, 0.5, 20, "The launch, and the filling and draining of the pipeline"},
    {"memory_share", 0.85, 0.4, 1, "Of the peak bandwidth, in reading tiles"},
    {"burst_tensor_share", 0.9, 0.4, 1, "Of the rated tensor rate, in a short kernel"},
    {"sustained_share", 0.85, 0.3, 1, "Of that, at the power limit in a long one"},
    {"feed_bytes_per_clock", 60, 16, 128, "What an SM takes in from L2"},
    {"store_bytes_per_clock", 25, 4, 128, "The results that an SM writes between main loops"},
    {"split_us", 2.5, 0.2, 20, "The further pass that adds up the parts of a split K"},
    {"overlap_power", 3, 1, 16, "SM and memory times add as this norm: 1 in turn, more at once"},
    {"quantize_us", 3, 0.5, 20, "The launch of the pass that makes activations FP4"},
    {"quantize_memory_share", 0.6, 0.2, 1, "Of the peak bandwidth, in that pass"},
    {0},
};

/* The published timings take turns on this many copies of their operands. */
enum { OPERAND_SETS = 6 };
enum { MOST_SPLITS = 16, WIDEST_SPLIT_TILE = 128, TRIED_WAVE_COUNTS = 2 };

/* Two instructions an element, most of them at half rate. */
#define WIDENED_PER_CLOCK 50.0

/* Tiles of one height on the instruction's M side. A list of them ends with no rows. */
typedef struct tile_kind {
  int rows, sms;
  int narrowest, widest; /* The widest fills the registers or TMEM with its sums. */
} tile_kind;

static const tile_kind mma_sync_tiles[] = {
    {64, 1, 16, 128}, {128, 1, 64, 256}, {256, 1, 128, 128}, {0}};
static const tile_kind wgmma_tiles[] = {{64, 1, 8, 256},  {128, 1, 8, 256}, {192, 1, 8, 208},
                                        {256, 1, 8, 160}, {320, 1, 8, 128}, {0}};
static const tile_kind tcgen05_tiles[] = {
    {64, 1, 8, 256}, {128, 1, 8, 256}, {128, 2, 16, 256}, {256, 2, 16, 256}, {0}};
/* Block scales are laid out for 128 rows on each SM. */
static const tile_kind block_scaled_tiles[] = {{128, 1, 64, 128}, {256, 2, 128, 256}, {0}};
static const tile_kind swapped_block_scaled_tiles[] = {{128, 1, 8, 128}, {256, 2, 16, 256}, {0}};

typedef struct search {
  const rf_target *target;
  const rf_gemm_shape *shape;
  const double *constants;
  rf_precision product;
  double clock_share;
  bool powers_of_two; /* Otherwise a width is any multiple of the narrowest. */
  /* The tile that keeps the SMs busy for the fewest cycles, for each doubling of K's parts. */
  struct {
    rf_gemm_tile tile;
    double cycles;
  } best[5];
} search;

static double sm_cycles(const search *s, const rf_gemm_tile *tile) {
  const rf_tile_cost cost = rf_cost_of_tile(s->target, s->shape, s->product, tile);
  double multiplying = cost.mma.cycles / s->clock_share;
  if (rf_precision_bytes(s->shape->weights) < rf_precision_bytes(s->product)) {
    const double weights = cost.outputs / tile->m * (double)s->shape->k / tile->k_splits;
    multiplying = rf_overlapped(multiplying, weights / WIDENED_PER_CLOCK);
  }
  const double loading = cost.loaded_bytes / s->constants[FEED];
  /* Without TMA, the warps that multiply also copy. */
  const double loop = s->target->architecture == RF_MMA_SYNC
                          ? rf_overlapped(multiplying, loading)
                          : rf_closely_overlapped(multiplying, loading);
  return loop + 2 * cost.outputs / s->constants[STORE];
}

static void try_tile(search *s, const tile_kind *kind, bool swap_ab, int width, int doublings) {
  const rf_gemm_tile tile = {.m = swap_ab ? width : kind->rows,
                             .n = swap_ab ? kind->rows : width,
                             .k_splits = 1 << doublings,
                             .sms = kind->sms,
                             .swap_ab = swap_ab};
  const double cycles = sm_cycles(s, &tile);
  if (s->best[doublings].tile.m && cycles >= s->best[doublings].cycles) return;
  s->best[doublings].tile = tile;
  s->best[doublings].cycles = cycles;
}

/* The narrowest width that cuts the columns into at most `pieces`; zero if none does. */
static int width_for(const search *s, const tile_kind *kind, double columns, double pieces) {
  if (pieces * kind->widest < columns) return 0;
  int width = kind->narrowest;
  if (!s->powers_of_two) return width * (int)ceil(columns / pieces / width);
  while (width * pieces < columns) width *= 2;
  return width;
}

/* For a number of waves, the narrowest tile that fits in them is the fastest. */
static void try_kind(search *s, const tile_kind *kind, bool swap_ab) {
  const double rows = (double)(swap_ab ? s->shape->n : s->shape->m);
  const double columns = (double)(swap_ab ? s->shape->m : s->shape->n);
  const double column_blocks = (double)s->shape->batch * ceil(rows / kind->rows) * kind->sms;
  const double wave_columns = s->target->gpu.sm_count / column_blocks;
  const double fewest_pieces = ceil(columns / kind->widest);
  const double fewest_waves = ceil(fewest_pieces / wave_columns);
  for (int i = 0, previous = 0; i < TRIED_WAVE_COUNTS; i++) {
    const double pieces = fmax(floor((fewest_waves + i) * wave_columns), fewest_pieces + i);
    const int width = width_for(s, kind, columns, pieces);
    if (width != previous) try_tile(s, kind, swap_ab, width, 0);
    previous = width;
  }
  if (rf_is_fp4(s->product)) return; /* The libraries do not split a block-scaled product. */
  for (int doublings = 1; 1 << doublings <= MOST_SPLITS; doublings++) {
    const int width = width_for(s, kind, columns, floor(wave_columns / (1 << doublings)));
    if (width == 0 || width > WIDEST_SPLIT_TILE) break;
    try_tile(s, kind, swap_ab, width, doublings);
  }
}

static const tile_kind *tile_kinds(const search *s, bool swap_ab) {
  switch (s->target->architecture) {
  case RF_MMA_SYNC: return mma_sync_tiles;
  case RF_WGMMA: return wgmma_tiles;
  default:
    if (!rf_is_fp4(s->product)) return tcgen05_tiles;
    return swap_ab ? swapped_block_scaled_tiles : block_scaled_tiles;
  }
}

static void try_all(search *s, rf_operand_order order) {
  /* cuBLAS puts the weights on the instruction's M side, and the FP4 libraries the tokens. */
  const bool swap_ab = order == RF_USUAL_ORDER ? !rf_is_fp4(s->product) : order == RF_SWAPPED;
  for (const tile_kind *kind = tile_kinds(s, swap_ab); kind->rows; kind++)
    try_kind(s, kind, swap_ab);
}

static void add_quantizing(const search *s, rf_gemm_choice *choice) {
  /* For FP4 tensor cores, the scales are written for whole tiles of rows. */
  const int unit = rf_is_fp4(s->product) ? 128 : 1;
  const double rows = (double)s->shape->batch * (double)rf_round_up(s->shape->m, unit);
  const double bytes = rows * (double)s->shape->k * (2 + rf_precision_bytes(s->shape->activations));
  const double pass_us =
      bytes / (s->target->gpu.memory_bytes_per_second * s->constants[QUANTIZE_MEMORY]) * 1e6;
  choice->latency_us += s->constants[QUANTIZE];
  choice->memory_us += pass_us;
  choice->us += s->constants[QUANTIZE] + pass_us;
}

void rf_choose_vendor_gemm(const rf_gemm_request *request, rf_gemm_choice *choice) {
  const rf_target *target = request->target;
  const rf_gemm_shape *shape = &request->shape;
  const double *c = target->constants[RF_GEMM_MODEL].values;
  search s = {.target = target, .shape = shape, .constants = c};
  s.product = rf_product_precision(target, shape->activations, shape->weights);
  s.powers_of_two = target->architecture == RF_MMA_SYNC || rf_is_fp4(s.product);
  s.clock_share = rf_clock_share(c[BURST], c[SUSTAINED],
                                 rf_gemm_flops(shape) / rf_peak_flops_per_us(target, s.product));
  try_all(&s, request->grouped ? RF_SWAPPED : request->order);

  const double clocks_per_us = target->rated_clock_hz * 1e-6, bytes = rf_gemm_bytes(shape);
  const double bytes_per_us = target->gpu.memory_bytes_per_second * c[MEMORY] * 1e-6;
  *choice = (rf_gemm_choice){.product = s.product,
                             .us = INFINITY,
                             .memory_us = bytes * rf_missed_share(target, bytes, OPERAND_SETS) /
                                          bytes_per_us,
                             .memory_bytes_per_us = bytes_per_us,
                             .launch_us = c[LATENCY],
                             .clocks_per_us = clocks_per_us * s.clock_share,
                             .feed_bytes_per_clock = c[FEED]};
  const double missed_us = choice->memory_us * rf_missed_share(target, bytes, OPERAND_SETS);
  const double memory_power = pow(missed_us, c[OVERLAP]);
  const double sum_bytes = 4.0 * (double)shape->batch * (double)shape->m * (double)shape->n;
  for (int i = 0; i < RF_COUNT(s.best) && s.best[i].tile.m; i++) {
    const double sums_us = sum_bytes * (1 << i) / target->l2_bytes_per_clock / clocks_per_us;
    const double latency_us = c[LATENCY] + (i ? c[SPLIT] + sums_us : 0);
    const double sm_us = s.best[i].cycles / clocks_per_us;
    if (latency_us + fmax(sm_us, missed_us) >= choice->us) continue;
    const double us = latency_us + pow(pow(sm_us, c[OVERLAP]) + memory_power, 1 / c[OVERLAP]);
    if (us >= choice->us) continue;
    choice->us = us;
    choice->latency_us = latency_us;
    choice->tile = s.best[i].tile;
  }
  if (rf_is_fp4(shape->activations) && !request->grouped) add_quantizing(&s, choice);
  if (request->named)
    snprintf(choice->plan, sizeof choice->plan, "m%dn%d-k%d%s%s", choice->tile.m, choice->tile.n,
             choice->tile.k_splits, choice->tile.swap_ab ? "-swap" : "",
             choice->tile.sms > 1 ? "-2sm" : "");
}
