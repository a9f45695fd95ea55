/* What a backward call should give, and the comparison with what it gave.
 *
 * A gradient is a sum over pairs of a query and a key, each rounded to 16 bits before a tensor core
 * takes it. Those errors are independent, so the bound is a few times the root of their squares. */
#include <math.h>
#include <string.h>

#include "attention/args.h"
#include "attention/backward/reference.h"
#include "attention/rows.h"
#include "core/tensor.h"
#include "lab/data/memory.h"
#include "lab/data/sample.h"
#include "lab/workloads/attention_backward.h"

enum {
  MULTIPLY_ADDS = 1 << 24, /* What the sampled queries may cost, and the sampled keys too. */
  MOST_GROUPS = 6,
  MOST_PICKS = 96, /* Of a group's queries, and of its keys. */
  MOST_MIRRORED_BYTES = 4 << 20,
};

typedef enum gradient { DQ, DK, DV, GRADIENTS } gradient;
static const char *const gradient_names[] = {"dq", "dk", "dv"};

typedef struct expected_row {
  gradient of;
  int sequence, position, head;
  double sum[RF_MAX_HEAD_DIM];
  double squared_error[RF_MAX_HEAD_DIM];
} expected_row;

struct rf_backward_expected {
  rf_backward_problem problem; /* With its lengths and sinks on the host. */
  expected_row *rows;
  int row_count;
  double *d_sinks, *d_sink_bounds; /* For the heads of the last KV head. */
  uint16_t *mirrors[GRADIENTS];    /* Room for all of a gradient, or NULL if that is large. */
};

/* The queries that share one sequence's KV head, as a dense problem on the host. */
typedef struct head_group {
  int sequence, kv_head;
  rf_backward_problem problem;
} head_group;

static rafter_status fetch_rows(const rf_rig *rig, const rafter_tensor *tensor, int sequence,
                                rf_key_range tokens, rf_key_range heads, rf_head_tensor *rows) {
  rafter_tensor part = rf_slice_sequence(tensor, sequence, tokens.begin, tokens.end - tokens.begin);
  part = rf_slice(&part, part.rank - 2, heads.begin, heads.end - heads.begin);
  rafter_tensor copy;
  RF_TRY(rf_fetch(rig->host, &part, &copy));
  *rows = rf_head_tensor_of(&copy);
  return RAFTER_OK;
}

static rafter_status fetch_row_values(const rf_rig *rig, const rafter_tensor *tensor, int sequence,
                                      rf_key_range tokens, rf_key_range heads,
                                      rf_head_tensor *values) {
  if (!rf_present(tensor)) return RAFTER_OK;
  rafter_tensor part = rf_slice(tensor, tensor->rank - 1, tokens.begin, tokens.end - tokens.begin);
  part = rf_slice(&part, part.rank - 2, heads.begin, heads.end - heads.begin);
  if (part.rank == 3) part = rf_slice(&part, 0, sequence, 1);
  rafter_tensor copy;
  RF_TRY(rf_fetch(rig->host, &part, &copy));
  *values = rf_row_values_of(&copy);
  return RAFTER_OK;
}

static rafter_status fetch_group(const rf_rig *rig, const rf_backward_call *call,
                                 const rf_backward_problem *whole, head_group *group) {
  const int index = group->sequence;
  const rf_sequence sequence = rf_sequence_at(&whole->forward, index);
  const int size = whole->forward.heads / whole->forward.kv_heads;
  const rf_key_range queries = {sequence.q_start, sequence.q_start + sequence.q_len};
  const rf_key_range keys = {sequence.k_start, sequence.k_start + sequence.k_len};
  const rf_key_range heads = {group->kv_head * size, (group->kv_head + 1) * size};
  const rf_key_range kv_head = {group->kv_head, group->kv_head + 1};
  group->problem = *whole;
  group->problem.given_d_out_column_stride = 1;
  rf_attention_problem *part = &group->problem.forward;
  part->batch = part->kv_heads = 1;
  part->heads = size;
  part->q_capacity = sequence.q_len;
  part->k_capacity = sequence.k_len;
  part->cu_seqlens_q = part->cu_seqlens_k = part->kv_lens = NULL;
  RF_TRY(fetch_rows(rig, &call->forward.q, index, queries, heads, &part->q));
  RF_TRY(fetch_rows(rig, &call->forward.out, index, queries, heads, &part->out));
  RF_TRY(fetch_rows(rig, &call->args.d_out, index, queries, heads, &group->problem.given_d_out));
  RF_TRY(fetch_rows(rig, &call->forward.k, index, keys, kv_head, &part->k));
  RF_TRY(fetch_rows(rig, &call->forward.v, index, keys, kv_head, &part->v));
  RF_TRY(fetch_row_values(rig, &call->forward.lse, index, queries, heads, &part->lse));
  return fetch_row_values(rig, &call->args.d_lse, index, queries, heads, &group->problem.d_lse);
}

/* A query or a key, with the lengths of its two rows: FP32 sums err by a share of their product. */
typedef struct sized_query {
  rf_query_terms terms;
  double q_norm, d_out_norm;
} sized_query;

typedef struct sized_key {
  rf_key_terms terms;
  double k_norm, v_norm;
} sized_key;

static double norm(const double *row, int dim) { return sqrt(rf_dot_rows(row, row, dim)); }

static void load_query(const rf_backward_problem *part, int position, int head,
                       sized_query *query) {
  rf_load_query_terms(part, 0, position, head, &query->terms);
  query->q_norm = norm(query->terms.q, part->forward.qk_dim);
  query->d_out_norm = norm(query->terms.d_out, part->forward.v_dim);
}

static void load_key(const rf_backward_problem *part, int position, sized_key *key) {
  rf_load_key_terms(part, 0, position, 0, &key->terms);
  key->k_norm = norm(key->terms.k, part->forward.qk_dim);
  key->v_norm = norm(key->terms.v, part->forward.v_dim);
}

typedef struct inexact {
  double value, error;
} inexact;

typedef struct inexact_pair {
  inexact weight, d_product;
} inexact_pair;

static inexact_pair pair_of(const rf_attention_problem *part, const sized_query *query,
                            const sized_key *key) {
  const double fp32_share = 0x1p-21;
  const double tanh_share = part->softcap > 0 ? 0x1p-10 : 0;
  const bool is_fp16 = part->q.dtype == RAFTER_F16;
  const double least = is_fp16 ? 0x1p-25 : 0x1p-126;
  const double scale = fabsf(part->scale);
  const rf_pair_terms pair = rf_pair_terms_of(part, &query->terms, &key->terms);
  const double share = (is_fp16 ? 0x1p-11 : 0x1p-8) + tanh_share * fabs(pair.logit) +
                       fp32_share * (scale * query->q_norm * key->k_norm + fabs(query->terms.lse));
  const double d_logit_error =
      pair.weight * fp32_share * query->d_out_norm * key->v_norm + tanh_share * fabs(pair.d_logit);
  return (inexact_pair){
      {pair.weight, share * pair.weight + least},
      {pair.d_product, share * fabs(pair.d_product) + scale * d_logit_error + least}};
}

static void add_term(expected_row *row, inexact factor, const double *operand, int dim) {
  for (int d = 0; d < dim; d++) {
    const double error = factor.error * operand[d];
    row->sum[d] += factor.value * operand[d];
    row->squared_error[d] += error * error;
  }
}

static expected_row *add_row(rf_backward_expected *expected, gradient of, const head_group *group,
                             int position, int head) {
  expected_row *row = &expected->rows[expected->row_count++];
  *row = (expected_row){.of = of, .sequence = group->sequence, .position = position, .head = head};
  return row;
}

static bool sees(const rf_attention_problem *part, int query, int key) {
  const rf_sequence sequence = rf_sequence_at(part, 0);
  const rf_key_range keys = rf_visible_keys(part, &sequence, query);
  return key >= keys.begin && key < keys.end;
}

static int64_t pick(const rf_attention_problem *part, int64_t rows, int64_t partners,
                    int64_t budget, uint64_t seed, int64_t picks[MOST_PICKS]) {
  const int64_t affordable = budget / ((partners + 1) * (part->qk_dim + part->v_dim));
  return rf_sample_indices(rows, rf_min(rf_max(affordable, 3), MOST_PICKS), seed, picks);
}

static void expect_queries(const head_group *group, int64_t budget, uint64_t seed,
                           sized_query *queries, rf_backward_expected *expected) {
  const rf_attention_problem *part = &group->problem.forward;
  int64_t picks[MOST_PICKS];
  const int64_t count =
      pick(part, (int64_t)part->q_capacity * part->heads, part->k_capacity, budget, seed, picks);
  expected_row *rows = expected->rows + expected->row_count;
  for (int64_t i = 0; i < count; i++) {
    const int position = (int)(picks[i] / part->heads);
    const int head = (int)(picks[i] % part->heads);
    load_query(&group->problem, position, head, &queries[i]);
    add_row(expected, DQ, group, position, group->kv_head * part->heads + head);
  }
  for (int position = 0; position < part->k_capacity; position++) {
    sized_key key;
    load_key(&group->problem, position, &key);
    for (int64_t i = 0; i < count; i++)
      if (sees(part, rows[i].position, position))
        add_term(&rows[i], pair_of(part, &queries[i], &key).d_product, key.terms.k, part->qk_dim);
  }
}

static void expect_keys(const head_group *group, int64_t budget, uint64_t seed, sized_key *keys,
                        rf_backward_expected *expected) {
  const rf_attention_problem *part = &group->problem.forward;
  const int64_t query_rows = (int64_t)part->q_capacity * part->heads;
  int64_t picks[MOST_PICKS];
  const int64_t count = pick(part, part->k_capacity, query_rows, budget, seed, picks);
  expected_row *rows = expected->rows + expected->row_count;
  for (int64_t i = 0; i < count; i++) {
    load_key(&group->problem, (int)picks[i], &keys[i]);
    add_row(expected, DK, group, (int)picks[i], group->kv_head);
    add_row(expected, DV, group, (int)picks[i], group->kv_head);
  }
  for (int64_t row = 0; row < query_rows; row++) {
    const int position = (int)(row / part->heads);
    sized_query query;
    load_query(&group->problem, position, (int)(row % part->heads), &query);
    for (int64_t i = 0; i < count; i++) {
      if (!sees(part, position, (int)picks[i])) continue;
      const inexact_pair pair = pair_of(part, &query, &keys[i]);
      add_term(&rows[2 * i], pair.d_product, query.terms.q, part->qk_dim);
      add_term(&rows[2 * i + 1], pair.weight, query.terms.d_out, part->v_dim);
    }
  }
}

static rafter_status expect_rows(const rf_rig *rig, const rf_backward_call *call,
                                 rf_backward_expected *expected) {
  const rf_attention_problem *forward = &expected->problem.forward;
  int64_t picks[MOST_GROUPS];
  const bool is_long = (int64_t)forward->max_seqlen_q * forward->max_seqlen_k > MULTIPLY_ADDS / 4;
  const int64_t groups = rf_sample_indices((int64_t)forward->batch * forward->kv_heads,
                                           is_long ? 2 : MOST_GROUPS, rig->seed, picks);
  sized_query *queries = NULL;
  sized_key *keys = NULL;
  RF_TRY(rf_arena_take(rig->host, "queries", MOST_PICKS * sizeof *queries, &queries));
  RF_TRY(rf_arena_take(rig->host, "keys", MOST_PICKS * sizeof *keys, &keys));
  RF_TRY(rf_arena_take(rig->host, "rows",
                       (size_t)groups * GRADIENTS * MOST_PICKS * sizeof(expected_row),
                       &expected->rows));
  for (int64_t i = 0; i < groups; i++) {
    head_group group = {.sequence = (int)(picks[i] / forward->kv_heads),
                        .kv_head = (int)(picks[i] % forward->kv_heads)};
    RF_TRY(fetch_group(rig, call, &expected->problem, &group));
    expect_queries(&group, MULTIPLY_ADDS / groups, rig->seed + i, queries, expected);
    expect_keys(&group, MULTIPLY_ADDS / groups, rig->seed + i, keys, expected);
  }
  return RAFTER_OK;
}

static rafter_status expect_sinks(const rf_rig *rig, const rf_backward_call *call,
                                  rf_backward_expected *expected) {
  const rf_attention_problem *forward = &expected->problem.forward;
  const int heads = forward->heads / forward->kv_heads;
  const size_t size = 2 * sizeof(double) * heads;
  RF_TRY(rf_arena_take(rig->host, "d_sinks", size, &expected->d_sinks));
  memset(expected->d_sinks, 0, size);
  expected->d_sink_bounds = expected->d_sinks + heads;
  for (int index = 0; index < forward->batch; index++) {
    head_group group = {.sequence = index, .kv_head = forward->kv_heads - 1};
    RF_TRY(fetch_group(rig, call, &expected->problem, &group));
    for (int head = 0; head < heads; head++)
      for (int position = 0; position < group.problem.forward.q_capacity; position++) {
        sized_query query;
        load_query(&group.problem, position, head, &query);
        const int sink = forward->heads - heads + head;
        expected->d_sinks[head] += rf_sink_term(forward, &query.terms, sink);
        query.terms.delta = fabs(query.terms.delta) + query.d_out_norm;
        expected->d_sink_bounds[head] -= 1e-5 * rf_sink_term(forward, &query.terms, sink);
      }
  }
  return RAFTER_OK;
}

static const rafter_tensor *tensor_of(const rf_backward_call *call, gradient of) {
  return of == DQ ? &call->args.dq : of == DK ? &call->args.dk : &call->args.dv;
}

rafter_status rf_backward_expect(const rf_rig *rig, const rf_backward_call *call,
                                 rf_backward_expected **expected) {
  rf_backward_expected *made = NULL;
  RF_TRY(rf_arena_take(rig->host, "expected", sizeof *made, &made));
  *made = (rf_backward_expected){0};
  *expected = made;
  RF_TRY(rf_backward_read_args(rig->context, &call->args, true, &made->problem));
  RF_TRY(rf_attention_read_on_host(rig, &call->forward, &made->problem.forward));
  for (gradient of = DQ; of < GRADIENTS; of++) {
    const size_t bytes = (size_t)rf_span_bytes(tensor_of(call, of));
    if (bytes <= MOST_MIRRORED_BYTES)
      RF_TRY(rf_arena_take(rig->host, gradient_names[of], bytes, &made->mirrors[of]));
  }
  if (made->problem.d_sinks) RF_TRY(expect_sinks(rig, call, made));
  return expect_rows(rig, call, made);
}

static rafter_status compare_row(const rf_backward_expected *expected, const expected_row *row,
                                 const rafter_tensor *tensor, rf_comparison *comparison) {
  const rf_sequence sequence = rf_sequence_at(&expected->problem.forward, row->sequence);
  const int token = (row->of == DQ ? sequence.q_start : sequence.k_start) + row->position;
  const rf_head_tensor rows = rf_head_tensor_of(tensor);
  const uint16_t *mirror = expected->mirrors[row->of];
  const int dim = (int)rf_size(tensor, 1);
  uint16_t got[RF_MAX_HEAD_DIM];
  RF_TRY(rf_copy(rf_host, got, mirror ? rf_host : tensor->device,
                 (mirror ? mirror : (const uint16_t *)rows.data) +
                     rf_row_offset(&rows, row->sequence, token, row->head),
                 dim * sizeof *got));
  for (int d = 0; d < dim; d++) {
    const double spread = sqrt(row->squared_error[d]);
    const double bound = spread > 0 ? 4 * spread + 2 * rf_ulp(rows.dtype, row->sum[d]) : 0;
    rf_compare(comparison, rf_load_double(got, d, rows.dtype), row->sum[d], bound,
               "%s at sequence %d, head %d, row %d, column %d", gradient_names[row->of],
               row->sequence, row->head, row->position, d);
  }
  return RAFTER_OK;
}

/* Counts the elements of a token whose magnitude, as bits, is above `most`, and poisons them all.
 */
static int cross_off(const rafter_tensor *mirror, int entry, int token, uint16_t most) {
  const rf_head_tensor rows = rf_head_tensor_of(mirror);
  const int dim = (int)rf_size(mirror, 1);
  int excess = 0;
  for (int head = 0; head < rf_size(mirror, 2); head++) {
    uint16_t *row = (uint16_t *)rows.data + rf_row_offset(&rows, entry, token, head);
    for (int d = 0; d < dim; d++) excess += (row[d] & 0x7FFF) > most;
    memset(row, RF_POISON, dim * sizeof *row);
  }
  return excess;
}

static rf_key_range owned_tokens(const rf_attention_problem *forward, gradient of, int index) {
  const rf_sequence s = rf_sequence_at(forward, index);
  return of == DQ ? (rf_key_range){s.q_start, s.q_start + s.q_len}
                  : (rf_key_range){s.k_start, s.k_start + s.k_len};
}

static void check_coverage(const rf_attention_problem *forward, gradient of,
                           const rafter_tensor *mirror, rf_comparison *comparison) {
  const uint16_t infinity =
      mirror->dtype == RAFTER_F16 ? rf_encode_f16(INFINITY) : rf_encode_bf16(INFINITY);
  for (int entry = 0; entry < rf_size(mirror, 4); entry++) {
    const int end_index = mirror->rank == 4 ? entry + 1 : forward->batch;
    for (int token = 0, index = entry; token < rf_size(mirror, 3); token++) {
      while (index < end_index && token >= owned_tokens(forward, of, index).end) index++;
      const bool owned = index < end_index && token >= owned_tokens(forward, of, index).begin;
      const int wrong = cross_off(mirror, entry, token, owned ? infinity : 0);
      if (wrong)
        rf_require(comparison, false, "%s at entry %d, token %d has %d elements that are %s",
                   gradient_names[of], entry, token, wrong, owned ? "NaN or unwritten" : "not 0");
    }
  }
  const int64_t size = rf_span_bytes(mirror);
  uint8_t common_bits = RF_POISON;
  for (int64_t i = 0; i < size; i++) common_bits &= ((const uint8_t *)mirror->data)[i];
  rf_require(comparison, common_bits == RF_POISON, "%s was written to outside its rows",
             gradient_names[of]);
}

static rafter_status compare_sinks(const rf_rig *rig, const rf_backward_expected *expected,
                                   const rafter_tensor *d_sinks, rf_comparison *comparison) {
  const rf_attention_problem *forward = &expected->problem.forward;
  const int heads = forward->heads / forward->kv_heads;
  const rafter_dtype dtype = (rafter_dtype)d_sinks->dtype;
  rafter_tensor got;
  RF_TRY(rf_fetch(rig->host, d_sinks, &got));
  for (int i = 0, head = forward->heads - heads; i < heads; i++, head++)
    rf_compare(comparison, rf_load_double(got.data, head, dtype), expected->d_sinks[i],
               expected->d_sink_bounds[i] + rf_ulp(dtype, expected->d_sinks[i]),
               "d_sinks at head %d", head);
  return RAFTER_OK;
}

rafter_status rf_backward_compare(const rf_rig *rig, const rf_backward_expected *expected,
                                  const rf_backward_call *call, rf_comparison *comparison) {
  RF_TRY(rf_synchronize(rig->device));
  for (gradient of = DQ; of < GRADIENTS; of++) {
    const rafter_tensor *tensor = tensor_of(call, of);
    rafter_tensor mirror = *tensor;
    mirror.data = expected->mirrors[of];
    if (mirror.data)
      RF_TRY(
          rf_copy(rf_host, mirror.data, rig->device, tensor->data, (size_t)rf_span_bytes(tensor)));
    for (int i = 0; i < expected->row_count; i++)
      if (expected->rows[i].of == of)
        RF_TRY(compare_row(expected, &expected->rows[i], tensor, comparison));
    if (mirror.data) check_coverage(&expected->problem.forward, of, &mirror, comparison);
  }
  return expected->d_sinks ? compare_sinks(rig, expected, &call->args.d_sinks, comparison)
                           : RAFTER_OK;
}
