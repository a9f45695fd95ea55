#include <math.h>
#include <stdio.h>

#include "lab/predict/gemm_families.h"

enum { WIDEST_INSTRUCTION = 256 };

static double ceil_div(double a, double b) { return ceil(a / b); }

rf_tile_cost rf_cost_of_tile(const rf_target *target, const rf_gemm_shape *shape,
                             rf_precision product, const rf_gemm_tile *tile) {
  const double tiles = (double)shape->batch * ceil_div((double)shape->m, tile->m) *
                       ceil_div((double)shape->n, tile->n);
  rf_tile_cost cost = {.blocks = tiles * tile->k_splits * tile->sms};
  cost.waves = ceil_div(cost.blocks, target->gpu.sm_count);
  const double depth = cost.waves * 64 * ceil_div((double)shape->k, 64.0 * tile->k_splits);
  /* Weights that are widened on the way reach the instruction through registers. */
  const bool a_in_shared =
      !tile->swap_ab || rf_precision_bytes(shape->weights) == rf_precision_bytes(product);
  const rf_mma one = rf_price_mma(target, product, tile->swap_ab ? tile->n : tile->m,
                                  tile->swap_ab ? tile->m : tile->n, tile->sms, a_in_shared);
  const double steps = depth / rf_mma_depth(product);
  cost.mma = (rf_mma){steps * one.cycles, steps * one.compute_cycles, steps * one.feed_cycles};
  cost.loaded_bytes = depth / tile->sms *
                      (tile->m * rf_precision_bytes(shape->activations) +
                       tile->n * rf_precision_bytes(shape->weights));
  cost.outputs = cost.waves * tile->m * tile->n / tile->sms;
  return cost;
}

void rf_add_gemm(const rf_target *target, const rf_gemm_shape *shape, const rf_gemm_choice *choice,
                 rf_prediction *prediction) {
  const rf_tile_cost cost = rf_cost_of_tile(target, shape, choice->product, &choice->tile);
  const double rated_clocks_per_us = target->rated_clock_hz * 1e-6;
  const double alone_us[RF_RESOURCES] = {
      [RF_BY_LATENCY] = choice->latency_us,
      [RF_BY_TENSOR] = cost.mma.compute_cycles / choice->clocks_per_us,
      [RF_BY_MEMORY] = choice->memory_us,
      [RF_BY_L2] = cost.loaded_bytes / choice->feed_bytes_per_clock / rated_clocks_per_us,
      [RF_BY_SHARED] = cost.mma.feed_cycles / choice->clocks_per_us,
      [RF_BY_TMEM] = target->tmem_bytes > 0
                         ? 4 * cost.outputs / target->tmem_bytes_per_clock / choice->clocks_per_us
                         : 0,
  };
  prediction->us += choice->us;
  prediction->flops += rf_gemm_flops(shape);
  prediction->bytes += rf_gemm_bytes(shape);
  /* A kernel may skip some of a tile's padding, which this count has. */
  for (int i = 0; i < RF_RESOURCES; i++)
    prediction->resource_us[i] += fmin(alone_us[i], choice->us);
}

rafter_status rf_choose_gemm(const rf_gemm_request *request, rf_gemm_choice *choice) {
  if (request->target->family == RF_RAFTER_KERNELS) return rf_choose_rafter_gemm(request, choice);
  rf_choose_vendor_gemm(request, choice);
  return RAFTER_OK;
}

static rf_gemm_request request_for(const rf_target *target, const rf_gemm_shape *shape) {
  rf_gemm_request request = {.target = target, .shape = *shape};
  request.shape.batch = rf_max(shape->batch, 1);
  return request;
}

static rafter_status predict(const rf_gemm_request *request, rf_gemm_choice *choice,
                             rf_prediction *prediction) {
  RF_TRY(rf_choose_gemm(request, choice));
  *prediction = (rf_prediction){0};
  rf_add_gemm(request->target, &request->shape, choice, prediction);
  rf_finish_prediction(request->target, choice->product, prediction);
  return RAFTER_OK;
}

rafter_status rf_predict_gemm(const rf_target *target, const rf_gemm_shape *shape,
                              rf_prediction *prediction) {
  const rf_gemm_request request = request_for(target, shape);
  rf_gemm_choice choice;
  return predict(&request, &choice, prediction);
}

/* Each token adds arithmetic and a little traffic, and together they must outlast the weights'. */
static int64_t find_tipping_m(const rf_target *target, rf_gemm_shape shape, rf_precision product) {
  const double bytes_per_us = target->gpu.memory_bytes_per_second * 1e-6;
  shape.m = 0;
  const double weights_us = rf_gemm_bytes(&shape) / bytes_per_us;
  shape.m = 1;
  const double token_us = rf_gemm_flops(&shape) / rf_peak_flops_per_us(target, product) -
                          (rf_gemm_bytes(&shape) / bytes_per_us - weights_us);
  return token_us * INT32_MAX > weights_us ? (int64_t)ceil(weights_us / token_us) : 0;
}

/* For the instruction's full height on one SM, with both operands in shared memory. */
static double find_tipping_n(const rf_target *target, rf_precision product) {
  const int m = target->architecture == RF_TCGEN05 ? 128 : 64;
  for (int n = 1; n < WIDEST_INSTRUCTION; n++) {
    const rf_mma mma = rf_price_mma(target, product, m, n, 1, true);
    if (mma.compute_cycles >= mma.feed_cycles * (1 - RF_FACT_TOLERANCE / 10)) return n;
  }
  return WIDEST_INSTRUCTION;
}

/* Of all SMs together, with the widest instruction that the operand order allows. */
static double least_tensor_cycles(const rf_target *target, const rf_gemm_shape *shape,
                                  rf_precision product, bool swap_ab) {
  const int64_t rows = swap_ab ? shape->n : shape->m, columns = swap_ab ? shape->m : shape->n;
  const int tallest = target->architecture == RF_TCGEN05 && rows > 64 ? 128 : 64;
  const int height = target->architecture == RF_MMA_SYNC && rows < 64 ? (int)rows : tallest;
  const int64_t pieces = rf_ceil_div(columns, WIDEST_INSTRUCTION);
  const int width = (int)rf_round_up(rf_ceil_div(columns, pieces), 8);
  return (double)rf_ceil_div(rows, height) * (double)pieces *
         rf_mma_cycles(target, product, height, width, 1, true);
}

static double us_in_order(rf_gemm_request request, rf_operand_order order) {
  rf_gemm_choice choice;
  request.order = order;
  return rf_choose_gemm(&request, &choice) == RAFTER_OK ? choice.us : NAN;
}

rafter_status rf_explain_gemm(const rf_target *target, const rf_gemm_shape *shape,
                              rf_gemm_explanation *explanation) {
  rf_gemm_request request = request_for(target, shape);
  rf_gemm_explanation *e = explanation;
  rf_gemm_choice choice;
  request.named = true;
  RF_TRY(predict(&request, &choice, &e->prediction));
  e->product = choice.product;
  e->tile = choice.tile;
  snprintf(e->plan, sizeof e->plan, "%s", choice.plan);
  const rf_tile_cost cost = rf_cost_of_tile(target, &request.shape, choice.product, &choice.tile);
  e->waves = cost.blocks / target->gpu.sm_count;
  e->wave_efficiency = e->waves / cost.waves;
  e->tile_efficiency = (double)shape->m / (double)rf_round_up(shape->m, choice.tile.m) *
                       (double)shape->n / (double)rf_round_up(shape->n, choice.tile.n);
  e->tipping_m = find_tipping_m(target, request.shape, choice.product);
  e->tipping_instruction_n = find_tipping_n(target, choice.product);
  e->swapped_us = us_in_order(request, RF_SWAPPED);
  e->unswapped_us = us_in_order(request, RF_UNSWAPPED);
  e->swap_gain = e->unswapped_us / e->swapped_us;
  e->swap_tensor_gain = least_tensor_cycles(target, shape, choice.product, false) /
                        least_tensor_cycles(target, shape, choice.product, true);
  return RAFTER_OK;
}
