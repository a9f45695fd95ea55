/* Each part of a model as a call of one of the operators' models. */
#include <math.h>
#include <stdio.h>

#include "lab/llm/serving.h"
#include "lab/predict/all_to_all.h"
#include "lab/predict/shape.h"
#include "lab/predict/stream.h"

enum { ACTIVATION_BYTES = 2 };

typedef struct pass {
  const rf_target *target;
  const rf_fabric *fabric;
  const rf_llm *llm;
  const rf_serving *serving;
  rf_phase phase;
  int64_t sequences, tokens; /* Of one copy of the model. */
  rf_part_cost cost;
  double longest_us; /* The longest piece of the cost gives it its limit and shape. */
} pass;

static int64_t tokens_of(const rf_serving *serving, rf_phase phase) {
  return rf_own_batch(serving) * (phase == RF_PREFILL ? serving->context : 1);
}

static bool add_piece(pass *p, double us, const char *limit) {
  p->cost.us += us;
  if (us <= p->longest_us) return false;
  p->longest_us = us;
  p->cost.limit = limit;
  return true;
}

static rafter_status add_call(pass *p, rf_shape shape) {
  rf_prediction prediction;
  RF_TRY(rf_predict_shape(p->target, &shape, &prediction));
  if (add_piece(p, prediction.us, rf_choice_name(rf_resources, (int)prediction.limit)))
    p->cost.shape = rf_describe_sizes(&shape);
  return RAFTER_OK;
}

static rafter_status add_product(pass *p, rf_weight_format format, rf_gemm_shape gemm) {
  const bool is_native = p->target->tensor_flops_per_clock[format.precision] > 0;
  gemm.weights = format.precision;
  gemm.activations = is_native && !format.keeps_activations ? gemm.weights : p->llm->activations;
  return add_call(p, (rf_shape){RF_GEMM_MODEL, .gemm = gemm});
}

static rafter_status price_linear(pass *p, const rf_part *own) {
  const int64_t m = own->is_head ? p->sequences : p->tokens;
  if (!own->is_absorbed || p->phase == RF_PREFILL)
    return add_product(p, own->format, (rf_gemm_shape){m, own->n, own->k, .batch = 1});
  RF_TRY(
      add_product(p, own->format, (rf_gemm_shape){m, own->k, own->head_dim, .batch = own->heads}));
  return add_product(p, own->format, (rf_gemm_shape){m, own->v_dim, own->k, .batch = own->heads});
}

static rafter_status add_scores(pass *p, rf_attention_shape a, int64_t sequences, int64_t length) {
  if (!sequences || !length) return RAFTER_OK;
  a.batch = sequences;
  a.kv_len = length;
  a.q_len = p->phase == RF_PREFILL ? length : 1;
  if (a.window >= length) a.window = 0;
  return add_call(p, (rf_shape){RF_ATTENTION_MODEL, .attention = a});
}

static rafter_status price_attention(pass *p, const rf_part *own) {
  const int64_t context = p->serving->context;
  const int64_t chunk = own->chunk ? rf_min(own->chunk, context) : context;
  rf_attention_shape a = {.heads = own->heads,
                          .kv_heads = own->kv_heads,
                          .head_dim = own->head_dim,
                          .v_dim = own->v_dim,
                          .window = own->window,
                          .causal = true,
                          .queries = p->llm->activations,
                          .cache = p->llm->activations};
  if (p->phase == RF_PREFILL) {
    RF_TRY(add_scores(p, a, p->sequences * (context / chunk), chunk));
    return add_scores(p, a, p->sequences, context % chunk);
  }
  if (p->serving->cache == RF_FP8) a.cache = RF_FP8;
  if (own->latent) {
    a.latent = true;
    a.kv_heads = 1;
    a.head_dim = own->latent + own->rope;
    a.v_dim = own->latent;
  }
  return add_scores(p, a, p->sequences, chunk);
}

static rafter_status price_experts(pass *p, const rf_part *own) {
  const rf_serving *s = p->serving;
  const rf_moe_shape layer = {.tokens = rf_ceil_div(p->tokens, s->tensor),
                              .experts = own->experts,
                              .top_k = own->top_k,
                              .hidden = own->k,
                              .intermediate = own->n,
                              .ungated = own->ungated,
                              .weights = own->format.precision};
  const rf_moe_shape share = rf_share_of_experts(&layer, p->tokens * rf_copies(s), s->expert);
  RF_TRY(add_call(p, (rf_shape){RF_MOE_MODEL, .moe = share}));
  if (rf_copies(s) == 1) return RAFTER_OK;
  rf_all_to_all exchange;
  RF_TRY(rf_predict_all_to_all(p->target, p->fabric, &layer, s->expert, 1, &exchange));
  add_piece(p, 2 * exchange.exchange_us, "all-to-all");
  return RAFTER_OK;
}

static rafter_status price(pass *p, const rf_part *own) {
  if (own->why_unpriced) return RF_UNSUPPORTED("%s", own->why_unpriced);
  if (own->format.name[0] && !own->format.is_known)
    return RF_UNSUPPORTED("there is no model of %s products; --dtype prices another format",
                          own->format.name);
  const double bytes = (double)p->tokens * (double)own->n * ACTIVATION_BYTES;
  switch (own->kind) {
  case RF_LINEAR_PART: return price_linear(p, own);
  case RF_ATTENTION_PART: return price_attention(p, own);
  case RF_EXPERTS_PART: return price_experts(p, own);
  case RF_SUM_PART:
    add_piece(p, rf_all_reduce_us(p->fabric, p->serving->tensor, bytes), "link");
    return RAFTER_OK;
  default: break;
  }
  const rf_prediction stream = rf_predict_stream(
      p->target, &(rf_stream_shape){.read_bytes = bytes / 2, .written_bytes = bytes / 2});
  add_piece(p, stream.us, rf_choice_name(rf_resources, (int)stream.limit));
  return RAFTER_OK;
}

rf_part_cost rf_price_part(const rf_target *target, const rf_fabric *fabric, const rf_llm *llm,
                           const rf_serving *serving, const rf_part *part, rf_phase phase) {
  pass p = {target,
            fabric,
            llm,
            serving,
            phase,
            rf_own_batch(serving),
            .tokens = tokens_of(serving, phase)};
  const rf_part own = rf_own_share(part, serving);
  if (price(&p, &own) == RAFTER_OK) return p.cost;
  rf_part_cost unpriced = {.us = NAN};
  snprintf(unpriced.why_unpriced, sizeof unpriced.why_unpriced, "%s", rafter_last_error());
  return unpriced;
}

double rf_handover_us(const rf_fabric *fabric, const rf_llm *llm, const rf_serving *serving,
                      rf_phase phase) {
  const double bytes = (double)(tokens_of(serving, phase) * llm->hidden * ACTIVATION_BYTES) /
                       (double)serving->tensor;
  const int64_t gpus = rf_stage_gpus(serving);
  double us = 0;
  for (int64_t stage = 1; stage < serving->pipeline; stage++) {
    const bool stays = (stage - 1) * gpus / fabric->domain == stage * gpus / fabric->domain;
    us += rf_exchange_us(fabric, stays ? bytes : 0, stays ? 0 : bytes);
  }
  return us;
}
