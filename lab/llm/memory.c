/* How a model is cut, and what each GPU then holds. */
#include <inttypes.h>
#include <math.h>

#include "lab/llm/serving.h"

enum { MOST_TOKENS = (1 << 30) - 1 };

static rafter_status check_part(const rf_part *part, const rf_serving *s) {
  if (part->kind == RF_EXPERTS_PART && s->expert > part->experts)
    return RF_INVALID("--ep is %" PRId64 "; it must be at most the %" PRId64 " experts", s->expert,
                      part->experts);
  if (part->kind != RF_ATTENTION_PART) return RAFTER_OK;
  if (part->heads % s->tensor == 0 &&
      rf_max(part->kv_heads, s->tensor) % rf_min(part->kv_heads, s->tensor) == 0)
    return RAFTER_OK;
  return RF_INVALID("--tp is %" PRId64 "; it must divide the %" PRId64
                    " heads, and divide the %" PRId64 " KV heads or be a multiple of them",
                    s->tensor, part->heads, part->kv_heads);
}

rafter_status rf_check_serving(const rf_llm *llm, const rf_serving *s) {
  if (s->batch * s->context > MOST_TOKENS)
    return RF_INVALID("--batch times --context is %" PRId64 " tokens; the limit is %d",
                      s->batch * s->context, MOST_TOKENS);
  if (s->pipeline > llm->layers)
    return RF_INVALID("--pp is %" PRId64 "; it must be at most the %d layers", s->pipeline,
                      llm->layers);
  if (rf_stage_gpus(s) % rf_min(s->tensor, s->expert))
    return RF_INVALID("--tp is %" PRId64 " and --ep %" PRId64 "; one must divide the other",
                      s->tensor, s->expert);
  bool has_experts = false;
  for (const rf_part *part = llm->parts; part < llm->parts + llm->part_count; part++) {
    RF_TRY(check_part(part, s));
    has_experts |= part->kind == RF_EXPERTS_PART;
  }
  if (has_experts || s->expert == 1) return RAFTER_OK;
  return RF_INVALID("--ep is %" PRId64 ", but this model has no experts; use --tp or --pp",
                    s->expert);
}

rf_part rf_own_share(const rf_part *part, const rf_serving *s) {
  rf_part own = *part;
  if (part->cut == RF_UNCUT) return own;
  double share = 1.0 / (double)s->tensor;
  own.heads = part->heads / s->tensor;
  own.kv_heads = rf_ceil_div(part->kv_heads, s->tensor);
  if (part->kind == RF_EXPERTS_PART) {
    const int64_t cuts = rf_stage_gpus(s) / s->expert;
    own.n = rf_ceil_div(part->n, cuts);
    share = (double)rf_ceil_div(part->experts, s->expert) / (double)(part->experts * cuts);
  } else if (part->cut == RF_CUT_INPUTS) {
    own.k = rf_ceil_div(part->k, s->tensor);
  } else if (part->n) {
    own.n = rf_ceil_div(part->n - part->kv_rows, s->tensor);
    if (part->kv_rows) own.n += part->kv_rows / part->kv_heads * own.kv_heads;
    share = (double)own.n / (double)part->n;
  }
  own.bytes *= share;
  own.tied_bytes *= share;
  own.state_bytes *= share;
  return own;
}

static double bytes_of_a_sequence(const rf_part *own, const rf_serving *s) {
  if (own->kind != RF_ATTENTION_PART) return own->state_bytes;
  const int64_t reach = own->window ? own->window : own->chunk ? own->chunk : s->context;
  return (double)rf_min(reach, s->context) * rf_cached_values(own) * rf_precision_bytes(s->cache);
}

rf_footprint rf_footprint_of(const rf_llm *llm, const rf_serving *s, double memory_bytes) {
  rf_footprint fullest = {.most_sequences = INFINITY};
  for (int64_t stage = 0; stage < s->pipeline; stage++) {
    double weights = 0;
    double sequence = 0;
    for (const rf_part *part = llm->parts; part < llm->parts + llm->part_count; part++) {
      if (part->layer * s->pipeline / llm->layers != stage) continue;
      const rf_part own = rf_own_share(part, s);
      weights += own.bytes + (stage ? own.tied_bytes : 0);
      sequence += bytes_of_a_sequence(&own, s);
    }
    const double cache = sequence * (double)rf_own_batch(s);
    const double room = memory_bytes * s->memory_share - weights;
    fullest.most_sequences = fmin(fullest.most_sequences, room > 0 ? floor(room / sequence) : 0);
    if (weights + cache <= fullest.weight_bytes + fullest.cache_bytes) continue;
    fullest.weight_bytes = weights;
    fullest.cache_bytes = cache;
  }
  fullest.most_sequences *= isnan(memory_bytes) ? NAN : (double)rf_copies(s);
  return fullest;
}
