#include "lab/predict/chain.h"

#include <math.h>

#include "lab/predict/gemm_families.h"

/* Of an SM's 256 KiB of registers, what addresses, operands and the loading warps leave. */
#define REGISTER_SUM_BYTES (192.0 * 1024)

static const int tile_heights[] = {64, 128, 256};
static const int inner_widths[] = {64, 128, 256};

/* A block holds tile_m x tile_n sums of the result. It makes tile_inner columns of the intermediate
 * at a time, and multiplies them from where they lie. */
typedef struct fused_tile {
  int m, inner, n;
} fused_tile;

typedef struct chain {
  const rf_target *target;
  const rf_chain_shape *shape;
  rf_gemm_choice first; /* It gives the machine's rates and fixed costs. */
  double flops, bytes, home_bytes;
} chain;

static void add_products(const chain *c, int m, int n, double depth, bool a_in_shared,
                         rf_mma *sum) {
  const rf_mma one = rf_price_mma(c->target, c->first.product, m, n, 1, a_in_shared);
  const double count = ceil(depth / rf_mma_depth(c->first.product));
  sum->cycles += count * one.cycles;
  sum->compute_cycles += count * one.compute_cycles;
  sum->feed_cycles += count * one.feed_cycles;
}

static rf_prediction price_fused(const chain *c, const fused_tile *t) {
  const rf_chain_shape *s = c->shape;
  const rf_target *target = c->target;
  const double blocks = ceil((double)s->m / t->m) * ceil((double)s->n / t->n);
  const double rounds = ceil(blocks / target->gpu.sm_count) * ceil((double)s->inner / t->inner);
  rf_mma mma = {0};
  add_products(c, t->m, t->inner, (double)s->k, true, &mma);
  add_products(c, t->m, t->n, t->inner, false, &mma);
  const double loaded = (double)(t->m + t->inner) * (double)s->k + (double)t->inner * t->n;
  const double round_us = rounds / c->first.clocks_per_us;
  /* Threads turn the intermediate's FP32 sums into the second product's operand. */
  const double converted = 6.0 * t->m * t->inner;

  rf_prediction p = {.flops = c->flops, .bytes = c->bytes};
  double *alone = p.resource_us;
  alone[RF_BY_LATENCY] = c->first.launch_us;
  alone[RF_BY_TENSOR] = round_us * mma.compute_cycles;
  alone[RF_BY_SHARED] = round_us * mma.feed_cycles;
  alone[RF_BY_MEMORY] = c->bytes / c->first.memory_bytes_per_us;
  alone[RF_BY_L2] = rounds * loaded * rf_precision_bytes(s->precision) /
                    c->first.feed_bytes_per_clock / target->rated_clock_hz * 1e6;
  if (target->tmem_bytes > 0)
    alone[RF_BY_TMEM] = round_us * converted / target->tmem_bytes_per_clock;
  const double sm_us =
      fmax(rf_overlapped(round_us * mma.cycles, alone[RF_BY_TMEM]), alone[RF_BY_L2]);
  p.us = alone[RF_BY_LATENCY] + rf_overlapped(sm_us, alone[RF_BY_MEMORY]);
  rf_finish_prediction(target, c->first.product, &p);
  return p;
}

/* TMEM has 128 lanes, and a lower tile wastes the rest of them. */
static int widest_result(const chain *c, int m, int inner) {
  const double rows = c->target->tmem_bytes > 0 ? fmax(m, 128) : m;
  const double columns = fmin(c->home_bytes / 4 / rows, 512) - inner;
  return (int)(columns / 8) * 8;
}

static void choose_fused(const chain *c, rf_chain_explanation *e) {
  e->fused.us = INFINITY;
  for (int i = 0; i < RF_COUNT(tile_heights) * RF_COUNT(inner_widths); i++) {
    fused_tile t = {tile_heights[i / RF_COUNT(inner_widths)],
                    inner_widths[i % RF_COUNT(inner_widths)], 0};
    const int widest = widest_result(c, t.m, t.inner);
    if (widest <= 0) continue;
    const int64_t passes = rf_ceil_div(c->shape->n, widest);
    t.n = (int)rf_round_up(rf_ceil_div(c->shape->n, passes), 8);
    const rf_prediction fused = price_fused(c, &t);
    if (fused.us >= e->fused.us) continue;
    e->fused = fused;
    e->tile_m = t.m;
    e->tile_inner = t.inner;
    e->tile_n = t.n;
    e->passes = (int)passes;
  }
}

rafter_status rf_explain_chain(const rf_target *target, const rf_chain_shape *shape,
                               rf_chain_explanation *explanation) {
  const rf_precision precision = shape->precision;
  const rf_gemm_shape products[] = {{shape->m, shape->inner, shape->k, 1, precision, precision},
                                    {shape->m, shape->n, shape->inner, 1, precision, precision}};
  rf_chain_explanation *e = explanation;
  *e = (rf_chain_explanation){.intermediate_bytes = (double)shape->m * (double)shape->inner *
                                                    (2 + rf_precision_bytes(precision)),
                              .home = target->tmem_bytes > 0 ? "tmem" : "registers",
                              .home_bytes =
                                  target->tmem_bytes > 0 ? target->tmem_bytes : REGISTER_SUM_BYTES};
  chain c = {.target = target, .shape = shape, .home_bytes = e->home_bytes};
  for (int i = RF_COUNT(products) - 1; i >= 0; i--) {
    RF_TRY(rf_choose_gemm(&(rf_gemm_request){.target = target, .shape = products[i]}, &c.first));
    rf_add_gemm(target, &products[i], &c.first, &e->separate);
  }
  rf_finish_prediction(target, c.first.product, &e->separate);
  c.flops = e->separate.flops;
  c.bytes = e->separate.bytes - e->intermediate_bytes;
  choose_fused(&c, e);
  e->gain = e->separate.us / e->fused.us;
  return RAFTER_OK;
}
