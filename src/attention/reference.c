/* Attention in double precision, a row at a time: the cpu back end, and the oracle for the rest. */
#include <float.h>
#include <math.h>

#include "attention/mask.h"
#include "attention/rows.h"

/* A softmax that takes one logit at a time, so that memory does not grow with the keys. */
typedef struct running_softmax {
  double peak;  /* The largest logit so far. */
  double total; /* Of the weights, each exp(logit - peak). */
} running_softmax;

/* Returns the logit's weight, having brought the row so far to the same peak. */
static double add_logit(running_softmax *softmax, double logit, double *row, int dim) {
  if (logit > softmax->peak) {
    const double rescale = exp(softmax->peak - logit);
    for (int d = 0; d < dim; d++) row[d] *= rescale;
    softmax->total *= rescale;
    softmax->peak = logit;
  }
  const double weight = exp(logit - softmax->peak);
  softmax->total += weight;
  return weight;
}

void rf_attention_reference_row(const rf_attention_problem *problem, int sequence_index, int query,
                                int head, rf_attention_row *row) {
  const rf_sequence sequence = rf_sequence_at(problem, sequence_index);
  const int kv_head = head / (problem->heads / problem->kv_heads);
  const double scale = (double)problem->scale *
                       rf_descale_at(&problem->q_descale, sequence_index, kv_head) *
                       rf_descale_at(&problem->k_descale, sequence_index, kv_head);
  double q[RF_MAX_HEAD_DIM] = {0};
  double key_or_value[RF_MAX_HEAD_DIM] = {0};
  rf_load_row(&problem->q, sequence_index, sequence.q_start + query, head, problem->qk_dim, 1, q);

  *row = (rf_attention_row){0};
  running_softmax softmax = {-DBL_MAX, 0};
  const rf_head_tensor *k = &problem->k;
  const rf_head_tensor *v = &problem->v;
  const rf_key_range keys = rf_visible_keys(problem, &sequence, query);
  for (int key = keys.begin; key < keys.end; key++) {
    const rf_key_place place = rf_place_of_key(problem, sequence_index, &sequence, key);
    rf_load_row(k, place.outer, place.token, kv_head, problem->qk_dim, 1, key_or_value);
    double logit = scale * rf_dot_rows(q, key_or_value, problem->qk_dim);
    if (problem->softcap > 0) logit = problem->softcap * tanh(logit / problem->softcap);
    const double weight = add_logit(&softmax, logit, row->out, problem->v_dim);
    rf_load_row(v, place.outer, place.token, kv_head, problem->v_dim, 1, key_or_value);
    for (int d = 0; d < problem->v_dim; d++) row->out[d] += weight * key_or_value[d];
  }
  if (problem->sinks)
    add_logit(&softmax, rf_load_double(problem->sinks, head, problem->sinks_dtype), row->out,
              problem->v_dim);

  row->lse = softmax.peak + log(softmax.total);
  if (softmax.total == 0) return;
  const double v_descale = rf_descale_at(&problem->v_descale, sequence_index, kv_head);
  for (int d = 0; d < problem->v_dim; d++) row->out[d] = row->out[d] / softmax.total * v_descale;
}

static void store_row(const rf_attention_problem *problem, int sequence_index, int token, int head,
                      const rf_attention_row *row) {
  const rf_head_tensor *lse = &problem->lse;
  rf_store_row(&problem->out, sequence_index, token, head, problem->v_dim, row->out);
  if (lse->data)
    rf_store_double(lse->data, rf_row_offset(lse, sequence_index, token, head), lse->dtype,
                    row->lse);
}

void rf_attention_reference(const rf_attention_problem *problem) {
  for (int index = 0; index < problem->batch; index++) {
    const rf_sequence sequence = rf_sequence_at(problem, index);
    for (int head = 0; head < problem->heads; head++)
      for (int query = 0; query < sequence.q_len; query++) {
        rf_attention_row row;
        rf_attention_reference_row(problem, index, query, head, &row);
        store_row(problem, index, sequence.q_start + query, head, &row);
      }
  }
}
