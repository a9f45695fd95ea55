#include "lab/predict/all_to_all.h"

#include <inttypes.h>
#include <math.h>

enum { MOST_CHUNKS_TRIED = 16, MOST_TOKENS = (1 << 30) - 1, ACTIVATION_BYTES = 2 };

rf_moe_shape rf_share_of_experts(const rf_moe_shape *layer, int64_t tokens, int64_t gpus) {
  rf_moe_shape share = *layer;
  share.experts = rf_ceil_div(layer->experts, gpus);
  const double picks = (double)(layer->top_k * share.experts) / (double)layer->experts;
  share.top_k = rf_max(1, (int64_t)picks);
  share.tokens = rf_min(MOST_TOKENS, (int64_t)ceil((double)tokens * picks / (double)share.top_k));
  return share;
}

/* A token goes to a GPU once, however many of its experts are there. */
static double chance_to_visit(const rf_moe_shape *layer, int64_t gpus) {
  const int64_t elsewhere = layer->experts - rf_ceil_div(layer->experts, gpus);
  double misses = 1;
  for (int64_t pick = 0; pick < layer->top_k; pick++)
    misses *= (double)rf_max(0, elsewhere - pick) / (double)(layer->experts - pick);
  return 1 - misses;
}

/* Sets all but the overlap, for `tokens` on each GPU. */
static rafter_status predict_pass(const rf_target *target, const rf_fabric *fabric,
                                  const rf_moe_shape *layer, int64_t gpus, int64_t tokens,
                                  rf_all_to_all *pass) {
  const int64_t near = rf_min(gpus, fabric->domain);
  const double from_each =
      (double)(tokens * layer->hidden * ACTIVATION_BYTES) * chance_to_visit(layer, gpus);
  pass->link_bytes = from_each * (double)(near - 1);
  pass->network_bytes = from_each * (double)(gpus - near);
  pass->exchange_us = rf_exchange_us(fabric, pass->link_bytes, pass->network_bytes);

  rf_moe_shape share = rf_share_of_experts(layer, tokens * gpus, gpus);
  share.shared = 0;
  rf_prediction routed;
  RF_TRY(rf_predict_moe(target, &share, &routed));
  pass->experts_us = routed.us;
  if (layer->shared) {
    /* The shared expert sees only the GPU's own tokens. */
    rf_moe_shape own = *layer;
    own.tokens = tokens;
    rf_moe_explanation whole;
    RF_TRY(rf_explain_moe(target, &own, &whole));
    pass->experts_us += whole.shared_us;
  }
  pass->serial_us = 2 * pass->exchange_us + pass->experts_us;
  return RAFTER_OK;
}

rafter_status rf_predict_all_to_all(const rf_target *target, const rf_fabric *fabric,
                                    const rf_moe_shape *layer, int64_t gpus, int64_t chunks,
                                    rf_all_to_all *result) {
  if (gpus > layer->experts)
    return RF_INVALID("%" PRId64 " GPUs cannot share %" PRId64 " experts; take at most as many",
                      gpus, layer->experts);
  RF_TRY(rf_check_fabric(fabric, gpus));
  RF_TRY(predict_pass(target, fabric, layer, gpus, layer->tokens, result));
  result->overlapped_us = INFINITY;
  for (int64_t tried = chunks ? chunks : 2; tried <= (chunks ? chunks : MOST_CHUNKS_TRIED);
       tried *= 2) {
    const int64_t count = rf_min(tried, layer->tokens);
    rf_all_to_all chunk;
    RF_TRY(predict_pass(target, fabric, layer, gpus, rf_ceil_div(layer->tokens, count), &chunk));
    /* Either the links are never idle, or the SMs wait only for the first and the last exchange. */
    const double us = fmax((double)count * 2 * chunk.exchange_us,
                           (double)count * chunk.experts_us + 2 * chunk.exchange_us);
    if (us >= result->overlapped_us) continue;
    result->overlapped_us = us;
    result->chunks = count;
  }
  return RAFTER_OK;
}
