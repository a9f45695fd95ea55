#include <math.h>
#include <stdio.h>

#include "lab/predict/attention_families.h"

/* The keys that queries see in all, up to the one whose diagonal is at key `diagonal`. */
static double keys_up_to(double diagonal, double window) {
  const double rising = fmin(fmax(diagonal, 0), window);
  return rising * (rising + 1) / 2 + fmax(diagonal - window, 0) * window;
}

static rf_attention_work count_work(const rf_target *target, const rf_attention_shape *s) {
  const double queries = (double)s->q_len, keys = (double)s->kv_len;
  rf_attention_work w = {.shape = s,
                         .product = rf_product_precision(target, s->queries, s->cache),
                         .qk_dim = (double)s->head_dim,
                         .v_dim = (double)(s->v_dim ? s->v_dim : s->head_dim),
                         .group = (double)s->heads / (double)s->kv_heads,
                         .most_keys = s->window ? fmin((double)s->window, keys) : keys};
  w.mean_keys = w.most_keys;
  if (s->causal)
    w.mean_keys = fmin(
        (keys_up_to(keys, w.most_keys) - keys_up_to(keys - queries, w.most_keys)) / queries, keys);
  w.key_bytes = (w.qk_dim + (s->latent ? 0 : w.v_dim)) * rf_precision_bytes(s->cache);
  w.row_bytes = w.qk_dim * rf_precision_bytes(s->queries) + 2 * w.v_dim;
  const double rows = (double)s->batch * (double)s->heads * queries;
  w.cache_bytes =
      (double)s->batch * (double)s->kv_heads * fmin(w.most_keys + queries - 1, keys) * w.key_bytes;
  w.flops = 2 * rows * w.mean_keys * (w.qk_dim + w.v_dim);
  w.bytes = w.cache_bytes + rows * w.row_bytes;
  return w;
}

static void count_resources(const rf_target *target, const rf_attention_work *work,
                            const rf_attention_choice *choice, double *alone_us) {
  const double step_us = choice->steps / choice->clocks_per_us;
  const double scores = (double)choice->tile_q * choice->tile_k;
  const double operand_bytes = rf_precision_bytes(work->product) * (work->qk_dim + work->v_dim);
  const double readers = ceil(choice->tile_q / (target->architecture == RF_TCGEN05 ? 128.0 : 64));
  alone_us[RF_BY_LATENCY] = choice->latency_us;
  alone_us[RF_BY_MEMORY] = choice->memory_us;
  alone_us[RF_BY_TENSOR] = step_us * 2 * scores * (work->qk_dim + work->v_dim) /
                           target->tensor_flops_per_clock[work->product];
  alone_us[RF_BY_SOFTMAX] = step_us * scores / target->exp_per_clock;
  alone_us[RF_BY_SHARED] =
      step_us * readers * choice->tile_k * operand_bytes / RF_SHARED_BYTES_PER_CLOCK;
  alone_us[RF_BY_L2] = choice->steps * choice->tile_k * work->key_bytes /
                       RF_ATTENTION_FEED_BYTES_PER_CLOCK / target->rated_clock_hz * 1e6;
  if (target->tmem_bytes > 0)
    alone_us[RF_BY_TMEM] = step_us * 4 * scores / target->tmem_bytes_per_clock;
  for (int i = 0; i < RF_RESOURCES; i++) alone_us[i] = fmin(alone_us[i], choice->us);
}

static rafter_status predict(const rf_target *target, const rf_attention_work *work, bool named,
                             rf_attention_choice *choice, rf_prediction *prediction) {
  if (target->family == RF_RAFTER_KERNELS)
    RF_TRY(rf_choose_rafter_attention(target, work, named, choice));
  else
    rf_choose_vendor_attention(target, work, named, choice);
  *prediction = (rf_prediction){.us = choice->us, .flops = work->flops, .bytes = work->bytes};
  count_resources(target, work, choice, prediction->resource_us);
  rf_finish_prediction(target, work->product, prediction);
  return RAFTER_OK;
}

rafter_status rf_predict_attention(const rf_target *target, const rf_attention_shape *shape,
                                   rf_prediction *prediction) {
  const rf_attention_work work = count_work(target, shape);
  rf_attention_choice choice;
  return predict(target, &work, false, &choice, prediction);
}

rafter_status rf_explain_attention(const rf_target *target, const rf_attention_shape *shape,
                                   rf_attention_explanation *explanation) {
  const rf_attention_work work = count_work(target, shape);
  rf_attention_choice choice;
  RF_TRY(predict(target, &work, true, &choice, &explanation->prediction));
  snprintf(explanation->plan, sizeof explanation->plan, "%s", choice.plan);
  rf_design_attention(target, &work, explanation);
  return RAFTER_OK;
}
