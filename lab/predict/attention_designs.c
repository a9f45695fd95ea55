/* The ways to build attention's main loop on an SM, and what each is limited by. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "lab/predict/attention_families.h"

/* Of an SM, and what a thread needs beside its tiles. */
enum { REGISTERS = 65536, MOST_THREAD_REGISTERS = 240, OTHER_REGISTERS = 30, GROUP_THREADS = 128 };
enum { MOST_GROUPS = 3, MOST_STAGES = 3, COMPARED_SCORES = 128 * 128 };

/* A score's scale, maximum, sum and conversion, on the SM's 128 lanes. Blackwell's take two
 * scores at a time. */
#define SOFTMAX_FLOPS 5.0
#define LANES 128.0
/* A cubic and its range reduction, in place of an exponential. */
#define POLYNOMIAL_FLOPS 6.0
/* From a copy's issue to its first bytes, as `rafter probe mem_latency` finds it for TMA. */
#define COPY_LATENCY_CYCLES 850.0
/* A warpgroup's barriers and branches in each step. */
#define STEP_CYCLES 60.0

typedef struct design {
  int groups, tile_k, stages;
  bool pipelined; /* A group multiplies the next scores during its own softmax. */
  rf_precision product;
  double key_bytes;
  int sum_bytes;
  bool q_in_shared, p_in_shared;
  double polynomial_share;
} design;

typedef struct designer {
  const rf_target *target;
  const rf_attention_work *work;
  int group_rows;
} designer;

/* The cycles of one group's step. */
typedef struct step {
  rf_mma qk, pv;
  double softmax;
} step;

static rf_mma price_product(const designer *d, const design *x, double n, double k,
                            bool a_in_shared) {
  const double pieces = ceil(n / 256);
  const int width = (int)rf_round_up((int64_t)ceil(n / pieces), 8);
  const rf_mma one = rf_price_mma(d->target, x->product, d->group_rows, width, 1, a_in_shared);
  const double count = pieces * ceil(k / rf_mma_depth(x->product));
  /* GeForce cards run FP32 sums at half rate. */
  const bool halved = d->target->tensor_flops_per_clock[RF_BF16] < 1024 && x->sum_bytes == 2;
  const double compute = count * one.compute_cycles / (halved ? 2 : 1),
               feed = count * one.feed_cycles;
  return (rf_mma){halved ? fmax(compute, feed) : count * one.cycles, compute, feed};
}

static step price_step(const designer *d, const design *x) {
  const double scores = (double)d->group_rows * x->tile_k;
  const double lanes = LANES * (d->target->architecture == RF_TCGEN05 ? 2 : 1);
  const double exponentials = scores * (1 - x->polynomial_share) / d->target->exp_per_clock;
  const double others = scores * (SOFTMAX_FLOPS + x->polynomial_share * POLYNOMIAL_FLOPS) / lanes;
  return (step){price_product(d, x, x->tile_k, d->work->qk_dim, x->q_in_shared),
                price_product(d, x, d->work->v_dim, x->tile_k, x->p_in_shared),
                fmax(exponentials, others)};
}

static bool fits(const designer *d, const design *x) {
  const double element = rf_precision_bytes(x->product), rows = (double)x->groups * d->group_rows;
  const double q_bytes = d->work->qk_dim * element, p_bytes = x->tile_k * element;
  const double shared =
      rows * (q_bytes + (x->p_in_shared ? p_bytes : 0)) + x->stages * x->tile_k * x->key_bytes;
  const double sums = x->sum_bytes * ((x->pipelined ? 2 : 1) * x->tile_k + d->work->v_dim);
  const double row_bytes = sums + (x->q_in_shared ? 0 : q_bytes);
  if (shared > d->target->gpu.block_shared_bytes) return false;
  /* P takes the place of its scores. */
  if (d->target->tmem_bytes > 0) return rows * row_bytes <= d->target->tmem_bytes;
  const double loaders = d->target->architecture == RF_WGMMA ? 0.2 : 0;
  const double budget =
      fmin(REGISTERS / (x->groups + loaders) / GROUP_THREADS, MOST_THREAD_REGISTERS);
  const double p_registers = x->pipelined || x->p_in_shared ? 0 : p_bytes;
  return d->group_rows * (row_bytes + p_registers) / 4 / GROUP_THREADS + OTHER_REGISTERS <= budget;
}

static double group_rows_in_use(const designer *d, const design *x) {
  return fmin((double)x->groups * d->group_rows, (double)d->work->shape->q_len * d->work->group);
}

static rf_attention_design price_design(const designer *d, const design *x) {
  const rf_target *target = d->target;
  const step one = price_step(d, x);
  const double scores = (double)x->groups * d->group_rows * x->tile_k;
  const double tile_bytes = x->tile_k * x->key_bytes;
  const double p_bytes = x->p_in_shared ? scores * rf_precision_bytes(x->product) : 0;
  const double tensor = one.qk.cycles + one.pv.cycles;
  const double alone = x->pipelined ? rf_overlapped(tensor, one.softmax) : tensor + one.softmax;
  const double copy = COPY_LATENCY_CYCLES + tile_bytes / RF_ATTENTION_FEED_BYTES_PER_CLOCK;
  const double readers = (double)d->work->shape->q_len * d->work->group / group_rows_in_use(d, x);
  const double memory_bytes_per_clock =
      rf_stream_bytes_per_us(target) / target->gpu.sm_count / (target->rated_clock_hz * 1e-6);
  const double cycles[RF_RESOURCES] = {
      [RF_BY_LATENCY] = x->stages == 1 ? alone + copy : fmax(alone, copy / (x->stages - 1)),
      [RF_BY_TENSOR] = x->groups * (one.qk.compute_cycles + one.pv.compute_cycles),
      [RF_BY_MEMORY] = tile_bytes / readers / memory_bytes_per_clock,
      [RF_BY_L2] = tile_bytes / RF_ATTENTION_FEED_BYTES_PER_CLOCK,
      [RF_BY_SHARED] = x->groups * (one.qk.feed_cycles + one.pv.feed_cycles) +
                       (tile_bytes + p_bytes) / RF_SHARED_BYTES_PER_CLOCK,
      [RF_BY_TMEM] =
          target->tmem_bytes > 0 ? x->sum_bytes * scores / target->tmem_bytes_per_clock : 0,
      [RF_BY_SOFTMAX] = x->groups * one.softmax,
  };
  rf_attention_design priced = {.tile_q = x->groups * d->group_rows,
                                .tile_k = x->tile_k,
                                .warpgroups = x->groups,
                                .stages = x->stages,
                                .limit = RF_BY_TENSOR};
  double second = 0;
  for (rf_resource r = 0; r < RF_RESOURCES; r++)
    if (cycles[r] > cycles[priced.limit]) priced.limit = r;
  for (rf_resource r = 0; r < RF_RESOURCES; r++)
    if (r != priced.limit) second = fmax(second, cycles[r]);
  priced.cycles = (rf_overlapped(cycles[priced.limit], second) + STEP_CYCLES) * COMPARED_SCORES /
                  (group_rows_in_use(d, x) * x->tile_k);
  snprintf(priced.name, sizeof priced.name, "%d warpgroup%s%s, %d stage%s of %d keys", x->groups,
           x->groups > 1 ? "s in turn" : "", x->pipelined ? ", softmax under the next QK" : "",
           x->stages, x->stages > 1 ? "s" : "", x->tile_k);
  return priced;
}

typedef struct candidate {
  design design;
  rf_attention_design priced;
} candidate;

static const int key_tiles[] = {16, 32, 64, 128};

enum { MOST_CANDIDATES = RF_COUNT(key_tiles) * MOST_GROUPS * MOST_STAGES * 2 };

/* Of two that are as fast, the one that takes less of the SM is better. */
static int fastest_first(const void *a, const void *b) {
  const rf_attention_design *x = &((const candidate *)a)->priced,
                            *y = &((const candidate *)b)->priced;
  if (x->cycles != y->cycles) return x->cycles < y->cycles ? -1 : 1;
  const int pipelining =
      ((const candidate *)a)->design.pipelined - ((const candidate *)b)->design.pipelined;
  return pipelining ? pipelining : x->stages * x->tile_q - y->stages * y->tile_q;
}

/* Lists the schedules of a design that fit, the best first. If none does, as with very wide heads,
 * the smallest stands for a kernel that works through them in pieces. */
static int list_schedules(const designer *d, design x, int most_stages, candidate *list) {
  const double rows = (double)d->work->shape->q_len * d->work->group;
  const int most_groups = (int)fmin(ceil(rows / d->group_rows), MOST_GROUPS);
  const int pipelinings = d->target->architecture == RF_MMA_SYNC ? 1 : 2; /* mma.sync waits. */
  int count = 0;
  for (int i = 0; i < RF_COUNT(key_tiles) * pipelinings; i++)
    for (x.groups = 1; x.groups <= most_groups; x.groups++)
      for (x.stages = 1; x.stages <= most_stages; x.stages++) {
        x.tile_k = key_tiles[i / pipelinings];
        x.pipelined = i % pipelinings;
        if (count == 0 || fits(d, &x)) list[count++] = (candidate){x, price_design(d, &x)};
      }
  qsort(list, (size_t)count, sizeof *list, fastest_first);
  return count;
}

static void add_variant(const designer *d, const design *x, int most_stages, const char *name,
                        rf_attention_explanation *e) {
  candidate list[MOST_CANDIDATES];
  list_schedules(d, *x, most_stages, list);
  rf_attention_design *variant = &e->variants[e->variant_count++];
  *variant = list[0].priced;
  snprintf(variant->name, sizeof variant->name, "%s", name);
}

static void add_variants(const designer *d, const design *usual, rf_attention_explanation *e) {
  const bool has_tmem = d->target->tmem_bytes > 0;
  const double key_elements = usual->key_bytes / rf_precision_bytes(d->work->shape->cache);
  e->variant_count = 0;
  design x = *usual;
  x.product = usual->product == RF_FP8 ? RF_BF16 : RF_FP8;
  x.key_bytes = key_elements * rf_precision_bytes(x.product);
  if (d->target->tensor_flops_per_clock[x.product] > 0)
    add_variant(d, &x, MOST_STAGES, x.product == RF_FP8 ? "FP8 operands" : "16-bit operands", e);
  x = *usual;
  x.sum_bytes = 2;
  add_variant(d, &x, MOST_STAGES, "FP16 accumulators", e);
  x = *usual;
  x.p_in_shared = true;
  add_variant(d, &x, MOST_STAGES, "P through shared memory", e);
  x = *usual;
  x.q_in_shared = false;
  add_variant(d, &x, MOST_STAGES, has_tmem ? "Q in TMEM" : "Q in registers", e);
  add_variant(d, usual, 1, "one stage, so no copy ahead", e);
  x = *usual;
  x.polynomial_share = 0.25;
  add_variant(d, &x, MOST_STAGES, "a quarter of the exponentials by polynomial", e);
}

static void describe_stages(const designer *d, const design *x, rf_attention_stage *stages) {
  const rf_attention_work *w = d->work;
  const rf_attention_shape *s = w->shape;
  const step one = price_step(d, x);
  const double rows = (double)s->batch * (double)s->heads * (double)s->q_len;
  const double scores = rows * w->mean_keys, steps = scores / group_rows_in_use(d, x) / x->tile_k;
  const double key_share = s->latent ? 1 : w->qk_dim / (w->qk_dim + w->v_dim);
  const double loaded = steps * x->tile_k * w->key_bytes;
  const double fed = steps * x->groups * RF_SHARED_BYTES_PER_CLOCK;
  const double q_bytes = rows * w->qk_dim * rf_precision_bytes(s->queries),
               out_bytes = rows * 2 * w->v_dim;
  const double tmem = d->target->tmem_bytes > 0 ? 1 : 0,
               p_bytes = scores * rf_precision_bytes(x->product);
  stages[RF_STAGE_QK] =
      (rf_attention_stage){.name = "QK^T",
                           .flops = 2 * scores * w->qk_dim,
                           .memory_bytes = q_bytes + key_share * w->cache_bytes,
                           .l2_bytes = q_bytes + key_share * loaded,
                           .shared_bytes = q_bytes + key_share * loaded + fed * one.qk.feed_cycles,
                           .tmem_bytes = tmem * 4 * scores,
                           .cycles = x->groups * one.qk.cycles};
  stages[RF_STAGE_SOFTMAX] = (rf_attention_stage){.name = "softmax",
                                                  .flops = (SOFTMAX_FLOPS + 1) * scores,
                                                  .tmem_bytes = tmem * (4 * scores + p_bytes),
                                                  .cycles = x->groups * one.softmax};
  stages[RF_STAGE_PV] =
      (rf_attention_stage){.name = "PV",
                           .flops = 2 * scores * w->v_dim,
                           .memory_bytes = out_bytes + (1 - key_share) * w->cache_bytes,
                           .l2_bytes = out_bytes + (1 - key_share) * loaded,
                           .shared_bytes = (1 - key_share) * loaded + fed * one.pv.feed_cycles,
                           .tmem_bytes = tmem * (p_bytes + 4 * rows * w->v_dim),
                           .cycles = x->groups * one.pv.cycles};
}

void rf_design_attention(const rf_target *target, const rf_attention_work *work,
                         rf_attention_explanation *explanation) {
  const designer d = {target, work, target->architecture == RF_TCGEN05 ? 128 : 64};
  const design usual = {
      .product = work->product, .key_bytes = work->key_bytes, .sum_bytes = 4, .q_in_shared = true};
  candidate list[MOST_CANDIDATES];
  const int count = list_schedules(&d, usual, MOST_STAGES, list);
  explanation->schedule_count = (int)rf_min(count, RF_MOST_ATTENTION_DESIGNS);
  for (int i = 0; i < explanation->schedule_count; i++) explanation->schedules[i] = list[i].priced;
  describe_stages(&d, &list[0].design, explanation->stages);
  add_variants(&d, &usual, explanation);
}
