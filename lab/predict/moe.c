#include <math.h>

#include "lab/predict/moe_families.h"
#include "lab/predict/stream.h"
#include "moe/plan.h"

enum { BLOCK_ROWS = 128, INSTRUCTION_ROWS = 8 };

const rf_choice rf_moe_layouts[] = {{"padded", RF_MOE_PADDED},
                                    {"packed", RF_MOE_PACKED},
                                    {"block-sparse", RF_MOE_BLOCK_SPARSE},
                                    {0}};

rf_precision rf_moe_input_precision(const rf_target *target, const rf_moe_shape *shape) {
  if (rf_is_fp4(shape->weights) && target->family == RF_RAFTER_KERNELS) return RF_BF16;
  return rf_product_precision(target, shape->weights, shape->weights);
}

void rf_add_moe_pass(double latency_us, double memory_us, double *part, rf_moe_explanation *layer) {
  layer->prediction.resource_us[RF_BY_LATENCY] += latency_us;
  layer->prediction.resource_us[RF_BY_MEMORY] += memory_us;
  layer->prediction.us += latency_us + memory_us;
  *part += latency_us + memory_us;
}

void rf_add_moe_product(const rf_target *target, const rf_gemm_shape *shape,
                        const rf_gemm_choice *choice, double *part, rf_moe_explanation *layer) {
  rf_add_gemm(target, shape, choice, &layer->prediction);
  *part += choice->us;
}

/* Of an expert's rows, which are binomial. */
static double deviation_of(const rf_moe_shape *s) {
  const double chance = (double)s->top_k / (double)s->experts;
  return sqrt((double)s->tokens * chance * (1 - chance));
}

static void count_rows(const rf_moe_shape *s, rf_moe_explanation *e) {
  const double slots = (double)s->tokens * (double)s->top_k, mean = slots / (double)s->experts;
  e->experts_touched = rf_likely_experts((int)s->experts, (int)s->top_k, s->tokens);
  e->mean_rows = slots / e->experts_touched;
  /* The largest of many normal values, and what a count's skew adds to it. */
  const double reach =
      sqrt(2 * log((double)s->experts)) * (1 - 0.5 / sqrt((double)s->experts)) - 0.3;
  const double excess = deviation_of(s) > 0 ? reach * deviation_of(s) + (reach * reach - 1) / 6 : 0;
  e->most_rows = fmin(fmax(mean + excess, e->mean_rows), (double)s->tokens);
}

/* The mean of a touched expert's rows, each rounded up to a multiple of `unit`. */
static double rounded_rows(const rf_moe_shape *s, const rf_moe_explanation *e, double unit) {
  static const double quantiles[] = {-1.47, -0.79, -0.37, 0, 0.37, 0.79, 1.47};
  double sum = 0;
  for (int i = 0; i < RF_COUNT(quantiles); i++)
    sum += unit *
           ceil(fmin(fmax(e->mean_rows + quantiles[i] * deviation_of(s), 1), e->most_rows) / unit -
                1e-9);
  return fmax(sum / RF_COUNT(quantiles), e->mean_rows);
}

/* Each of `experts` has `rows`; the first product, or the second. */
static rf_gemm_shape product_of(const rf_target *target, const rf_moe_shape *s, double experts,
                                double rows, int64_t width, bool is_down) {
  return (rf_gemm_shape){.m = llround(rows),
                         .n = is_down ? s->hidden : width * (s->ungated ? 1 : 2),
                         .k = is_down ? width : s->hidden,
                         .batch = llround(experts),
                         .activations = rf_moe_input_precision(target, s),
                         .weights = s->weights};
}

static void add_stream(const rf_target *target, double read, double written, double *part,
                       rf_moe_explanation *e) {
  const rf_stream_shape shape = {.read_bytes = read, .written_bytes = written, .cached = true};
  const rf_prediction p = rf_predict_stream(target, &shape);
  rf_add_moe_pass(p.resource_us[RF_BY_LATENCY], p.us - p.resource_us[RF_BY_LATENCY], part, e);
}

static void add_vendor_product(const rf_target *target, rf_gemm_shape shape, double input_rows,
                               double *part, rf_moe_explanation *e) {
  const rf_gemm_request request = {.target = target, .shape = shape, .grouped = true};
  const double inputs = input_rows * (double)shape.k;
  rf_gemm_choice choice;
  if (shape.activations > RF_FP16)
    add_stream(target, 2 * inputs, rf_precision_bytes(shape.activations) * inputs, part, e);
  rf_choose_vendor_gemm(&request, &choice);
  rf_add_moe_product(target, &shape, &choice, part, e);
}

static void add_vendor_mlp(const rf_target *target, const rf_moe_shape *s, double experts,
                           double rows, int64_t width, double *parts[2], rf_moe_explanation *e) {
  const rf_gemm_shape gate_up = product_of(target, s, experts, rows, width, false);
  const double hidden_values = experts * rows * (double)width;
  add_vendor_product(target, gate_up, (double)s->tokens, parts[0], e);
  add_stream(target, (s->ungated ? 2 : 4) * hidden_values, 2 * hidden_values, parts[0], e);
  add_vendor_product(target, product_of(target, s, experts, rows, width, true), experts * rows,
                     parts[1], e);
}

/* The router's product, top-k, a sort, two grouped products with an activation between, a sum. */
static void price_vendor_layer(const rf_target *target, const rf_moe_shape *s,
                               rf_moe_explanation *e) {
  const double tokens = (double)s->tokens, slots = tokens * (double)s->top_k;
  add_vendor_product(target,
                     (rf_gemm_shape){.m = s->tokens, .n = s->experts, .k = s->hidden, .batch = 1},
                     tokens, &e->routing_us, e);
  add_stream(target, 2 * tokens * (double)s->experts, 8 * slots, &e->routing_us, e);
  add_stream(target, 4 * slots, 4 * slots, &e->routing_us, e);
  /* Tiles are chosen to hold most experts' rows, not the mean. */
  const double rows = fmin(e->mean_rows + deviation_of(s), e->most_rows);
  add_vendor_mlp(target, s, e->experts_touched, rows, s->intermediate,
                 (double *[]){&e->gate_up_us, &e->down_us}, e);
  if (s->shared)
    add_vendor_mlp(target, s, 1, tokens, s->shared, (double *[]){&e->shared_us, &e->shared_us}, e);
  const double row_bytes = 2.0 * (double)s->hidden;
  add_stream(target, (slots + (s->shared ? tokens : 0)) * row_bytes, tokens * row_bytes,
             &e->combine_us, e);
}

static rafter_status price_layer(const rf_target *target, const rf_moe_shape *s,
                                 rf_moe_explanation *e) {
  *e = (rf_moe_explanation){0};
  count_rows(s, e);
  if (target->family == RF_RAFTER_KERNELS)
    RF_TRY(rf_price_rafter_moe(target, s, e));
  else
    price_vendor_layer(target, s, e);
  const double tokens = (double)s->tokens, hidden = (double)s->hidden, experts = (double)s->experts;
  const double matrices = (s->ungated ? 2 : 3) * hidden;
  const double used_width = (double)s->top_k * (double)s->intermediate + (double)s->shared;
  const double read_width = e->experts_touched * (double)s->intermediate + (double)s->shared;
  e->prediction.flops = 2 * tokens * (matrices * used_width + hidden * experts);
  e->prediction.bytes =
      matrices * read_width * rf_precision_bytes(s->weights) + 2 * hidden * (experts + 2 * tokens);
  rf_finish_prediction(target, rf_moe_input_precision(target, s), &e->prediction);
  return RAFTER_OK;
}

rafter_status rf_predict_moe(const rf_target *target, const rf_moe_shape *shape,
                             rf_prediction *prediction) {
  rf_moe_explanation explanation;
  RF_TRY(price_layer(target, shape, &explanation));
  *prediction = explanation.prediction;
  return RAFTER_OK;
}

/* NaN if the family has no such kernel. */
static double batched_us(const rf_target *target, const rf_moe_shape *s, double experts,
                         double rows) {
  double us = 0;
  for (int is_down = 0; is_down < 2; is_down++) {
    const rf_gemm_request request = {
        .target = target,
        .shape = product_of(target, s, experts, rows, s->intermediate, is_down),
        .grouped = true};
    rf_gemm_choice choice;
    us += rf_choose_gemm(&request, &choice) == RAFTER_OK ? choice.us : NAN;
  }
  return us;
}

/* A layout costs what its padding adds to the family's batched products. */
rafter_status rf_explain_moe(const rf_target *target, const rf_moe_shape *shape,
                             rf_moe_explanation *explanation) {
  rf_moe_explanation *e = explanation;
  RF_TRY(price_layer(target, shape, e));
  const double packed = rounded_rows(shape, e, INSTRUCTION_ROWS);
  const double rows[RF_MOE_LAYOUTS] = {
      [RF_MOE_PADDED] = fmax(INSTRUCTION_ROWS * ceil(e->most_rows / INSTRUCTION_ROWS), packed),
      [RF_MOE_PACKED] = packed,
      [RF_MOE_BLOCK_SPARSE] = rounded_rows(shape, e, BLOCK_ROWS)};
  const double packed_us = batched_us(target, shape, e->experts_touched, packed);
  for (rf_moe_layout layout = 0; layout < RF_MOE_LAYOUTS; layout++) {
    const double experts = layout == RF_MOE_PADDED ? (double)shape->experts : e->experts_touched;
    const double added_us =
        layout == RF_MOE_PACKED ? 0 : batched_us(target, shape, experts, rows[layout]) - packed_us;
    e->layouts[layout].rows = experts * rows[layout];
    e->layouts[layout].us = e->prediction.us + (added_us < 0 ? 0 : added_us);
  }
  return RAFTER_OK;
}
