#include "attention/backward/reference.h"

#include <math.h>

#include "attention/rows.h"

static double load_row_value(const rf_head_tensor *values, int index, int token, int head) {
  return values->data ? ((const float *)values->data)[rf_row_offset(values, index, token, head)]
                      : 0;
}

void rf_load_query_terms(const rf_backward_problem *problem, int index, int token, int head,
                         rf_query_terms *query) {
  const rf_attention_problem *forward = &problem->forward;
  double out[RF_MAX_HEAD_DIM];
  rf_load_row(&forward->q, index, token, head, forward->qk_dim, 1, query->q);
  rf_load_row(&forward->out, index, token, head, forward->v_dim, 1, out);
  rf_load_row(&problem->given_d_out, index, token, head, forward->v_dim,
              problem->given_d_out_column_stride, query->d_out);
  query->lse = load_row_value(&forward->lse, index, token, head);
  query->delta = rf_dot_rows(query->d_out, out, forward->v_dim) -
                 load_row_value(&problem->d_lse, index, token, head);
}

void rf_load_key_terms(const rf_backward_problem *problem, int index, int token, int kv_head,
                       rf_key_terms *key) {
  const rf_attention_problem *forward = &problem->forward;
  rf_load_row(&forward->k, index, token, kv_head, forward->qk_dim, 1, key->k);
  rf_load_row(&forward->v, index, token, kv_head, forward->v_dim, 1, key->v);
}

/* The LSE was rounded, so a huge logit may exceed it by enough to overflow. */
static double weight_of(double logit, double lse) {
  return lse == -INFINITY ? 0 : logit > lse ? 1 : exp(logit - lse);
}

rf_pair_terms rf_pair_terms_of(const rf_attention_problem *problem, const rf_query_terms *query,
                               const rf_key_terms *key) {
  double slope = problem->scale;
  double logit = slope * rf_dot_rows(query->q, key->k, problem->qk_dim);
  if (problem->softcap > 0) {
    const double capped = tanh(logit / problem->softcap);
    logit = problem->softcap * capped;
    slope *= 1 - capped * capped;
  }
  const double weight = weight_of(logit, query->lse);
  const double d_logit =
      weight * (rf_dot_rows(query->d_out, key->v, problem->v_dim) - query->delta);
  return (rf_pair_terms){logit, weight, d_logit, d_logit * slope};
}

double rf_sink_term(const rf_attention_problem *problem, const rf_query_terms *query, int head) {
  const double sink = rf_load_double(problem->sinks, head, problem->sinks_dtype);
  return -weight_of(sink, query->lse) * query->delta;
}

static void add_multiple(double *sums, double factor, const double *row, int dim) {
  for (int d = 0; d < dim; d++) sums[d] += factor * row[d];
}

/* Returns the query's part of the sink's gradient. */
static double differentiate_query(const rf_backward_problem *problem, int index,
                                  const rf_sequence *sequence, int position, int head) {
  const rf_attention_problem *forward = &problem->forward;
  const int kv_head = head / (forward->heads / forward->kv_heads);
  rf_query_terms query;
  rf_load_query_terms(problem, index, sequence->q_start + position, head, &query);
  double dq[RF_MAX_HEAD_DIM] = {0};
  const rf_key_range keys = rf_visible_keys(forward, sequence, position);
  for (int j = keys.begin; j < keys.end; j++) {
    rf_key_terms key;
    rf_load_key_terms(problem, index, sequence->k_start + j, kv_head, &key);
    add_multiple(dq, rf_pair_terms_of(forward, &query, &key).d_product, key.k, forward->qk_dim);
  }
  rf_store_row(&problem->dq, index, sequence->q_start + position, head, forward->qk_dim, dq);
  return forward->sinks ? rf_sink_term(forward, &query, head) : 0;
}

static void differentiate_key(const rf_backward_problem *problem, int index,
                              const rf_sequence *sequence, int position, int kv_head) {
  const rf_attention_problem *forward = &problem->forward;
  const rf_attention_problem windows = rf_transposed_windows(forward);
  const rf_sequence transposed = rf_transposed_sequence(sequence);
  const rf_key_range queries = rf_visible_keys(&windows, &transposed, position);
  const int group = forward->heads / forward->kv_heads;
  rf_key_terms key;
  rf_load_key_terms(problem, index, sequence->k_start + position, kv_head, &key);
  double dk[RF_MAX_HEAD_DIM] = {0};
  double dv[RF_MAX_HEAD_DIM] = {0};
  for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
    for (int i = queries.begin; i < queries.end; i++) {
      rf_query_terms query;
      rf_load_query_terms(problem, index, sequence->q_start + i, head, &query);
      const rf_pair_terms pair = rf_pair_terms_of(forward, &query, &key);
      add_multiple(dk, pair.d_product, query.q, forward->qk_dim);
      add_multiple(dv, pair.weight, query.d_out, forward->v_dim);
    }
  rf_store_row(&problem->dk, index, sequence->k_start + position, kv_head, forward->qk_dim, dk);
  rf_store_row(&problem->dv, index, sequence->k_start + position, kv_head, forward->v_dim, dv);
}

static void clear(const rf_head_tensor *gradient, int entries, int tokens, int heads, int dim) {
  static const double zeros[RF_MAX_HEAD_DIM];
  for (int index = 0; index < entries; index++)
    for (int token = 0; token < tokens; token++)
      for (int head = 0; head < heads; head++)
        rf_store_row(gradient, index, token, head, dim, zeros);
}

void rf_backward_reference(const rf_backward_problem *problem) {
  const rf_attention_problem *forward = &problem->forward;
  const int q_entries = forward->cu_seqlens_q ? 1 : forward->batch;
  const int k_entries = forward->cu_seqlens_k ? 1 : forward->batch;
  clear(&problem->dq, q_entries, forward->q_capacity, forward->heads, forward->qk_dim);
  clear(&problem->dk, k_entries, forward->k_capacity, forward->kv_heads, forward->qk_dim);
  clear(&problem->dv, k_entries, forward->k_capacity, forward->kv_heads, forward->v_dim);

  for (int head = 0; head < forward->heads; head++) {
    double d_sink = 0;
    for (int index = 0; index < forward->batch; index++) {
      const rf_sequence sequence = rf_sequence_at(forward, index);
      for (int i = 0; i < sequence.q_len; i++)
        d_sink += differentiate_query(problem, index, &sequence, i, head);
      for (int j = 0; j < sequence.k_len && head < forward->kv_heads; j++)
        differentiate_key(problem, index, &sequence, j, head);
    }
    if (problem->d_sinks) rf_store_double(problem->d_sinks, head, problem->d_sinks_dtype, d_sink);
  }
}
