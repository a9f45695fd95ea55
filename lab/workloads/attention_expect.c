/* What an attention call should give, and the comparison with what it gave. */
#include "core/tensor.h"
#include "formats/codec.h"
#include "lab/data/memory.h"
#include "lab/data/sample.h"
#include "lab/workloads/attention.h"
#include "lab/workloads/attention_plain.h"

enum {
  MULTIPLY_ADDS = 1 << 26, /* What the sampled rows may cost the reference. */
  MOST_ROWS = 2048,
  MOST_FETCHED_ROWS = 128, /* Of an output that is too large to copy whole. */
  MOST_MIRRORED_BYTES = 4 << 20,
  MOST_GROUPS = 64,
  ROWS_PER_GROUP = 8, /* Enough to repay the fetching of a group's keys. */
};

typedef struct expected_row {
  int sequence, query, head;
  rf_attention_row exact;
  double plain_error; /* The row's largest. */
  double lse_bound;
} expected_row;

struct rf_attention_expected {
  rf_attention_problem problem; /* With its lengths, pages, sinks and descales on the host. */
  expected_row *rows;
  int row_count;
  double plain_error; /* The largest of all rows. */
  void *out_mirror;   /* Room for all of out, or NULL if that is large. */
  void *lse_mirror;
};

/* The queries that share one sequence's KV head, as a dense problem on the host. */
typedef struct head_group {
  int sequence, kv_head;
  rf_attention_problem problem;
  double longest_key;
  float *scores;
} head_group;

static rafter_status move_to_host(const rf_rig *rig, const rafter_tensor *tensor, void *pointer) {
  const void *data = NULL;
  memcpy((void *)&data, pointer, sizeof data);
  if (!data) return RAFTER_OK;
  rafter_tensor copy;
  RF_TRY(rf_arena_copy(rig->host, "options", tensor, &copy));
  memcpy(pointer, (const void *)&copy.data, sizeof copy.data);
  return RAFTER_OK;
}

rafter_status rf_attention_read_on_host(const rf_rig *rig, const rafter_attention_args *args,
                                        rf_attention_problem *problem) {
  RF_TRY(rf_attention_read_args(rig->context, args, true, problem));
  RF_TRY(move_to_host(rig, &args->cu_seqlens_q, &problem->cu_seqlens_q));
  RF_TRY(move_to_host(rig, &args->cu_seqlens_k, &problem->cu_seqlens_k));
  RF_TRY(move_to_host(rig, &args->kv_lens, &problem->kv_lens));
  RF_TRY(move_to_host(rig, &args->page_table, &problem->page_table));
  RF_TRY(move_to_host(rig, &args->sinks, &problem->sinks));
  RF_TRY(move_to_host(rig, &args->q_descale, &problem->q_descale.values));
  RF_TRY(move_to_host(rig, &args->k_descale, &problem->k_descale.values));
  return move_to_host(rig, &args->v_descale, &problem->v_descale.values);
}

rafter_tensor rf_slice_sequence(const rafter_tensor *tensor, int sequence, int start, int length) {
  const rafter_tensor tokens = rf_slice(tensor, tensor->rank - 3, start, length);
  return tensor->rank == 4 ? rf_slice(&tokens, 0, sequence, 1) : tokens;
}

/* A group's rows of k or v, in their order and in FP32. */
static rafter_status fetch_keys(const rf_rig *rig, const rf_attention_problem *problem,
                                const rafter_tensor *tensor, const head_group *group,
                                rf_head_tensor *keys) {
  const rf_sequence sequence = rf_sequence_at(problem, group->sequence);
  const int64_t dim = rf_size(tensor, 1);
  *keys = (rf_head_tensor){.dtype = RAFTER_F32, .token_stride = dim};
  if (sequence.k_len == 0) return RAFTER_OK;
  const rafter_tensor head = rf_slice(tensor, tensor->rank - 2, group->kv_head, 1);
  rafter_tensor copy;
  if (problem->page_table) {
    const int count = (int)rf_ceil_div(sequence.k_len, problem->page_size);
    int64_t *pages = NULL;
    RF_TRY(rf_arena_take(rig->host, "pages", count * sizeof *pages, &pages));
    for (int slot = 0; slot < count; slot++)
      pages[slot] = rf_page_at(problem, group->sequence, slot);
    RF_TRY(rf_fetch_indices(rig->host, &head, 0, pages, count, &copy));
  } else {
    const rafter_tensor own =
        rf_slice_sequence(&head, group->sequence, sequence.k_start, sequence.k_len);
    RF_TRY(rf_fetch(rig->host, &own, &copy));
  }
  const int64_t count = sequence.k_len * dim;
  RF_TRY(rf_arena_take(rig->host, "keys", (size_t)count * sizeof(float), &keys->data));
  for (int64_t i = 0; i < count; i++)
    ((float *)keys->data)[i] = (float)rf_load_double(copy.data, i, (rafter_dtype)copy.dtype);
  return RAFTER_OK;
}

static double norm(const rf_head_tensor *tensor, int token, int head, int dim) {
  const int64_t at = rf_row_offset(tensor, 0, token, head);
  double squares = 0;
  for (int d = 0; d < dim; d++) {
    const double value = rf_load_double(tensor->data, at + d, tensor->dtype);
    squares += value * value;
  }
  return sqrt(squares);
}

static rf_descale descale_of(const rf_descale *descale, const head_group *group) {
  return (rf_descale){.constant = rf_descale_at(descale, group->sequence, group->kv_head)};
}

static rafter_status fetch_group(const rf_rig *rig, const rafter_attention_args *args,
                                 const rf_attention_problem *whole, head_group *group) {
  const rf_sequence sequence = rf_sequence_at(whole, group->sequence);
  const int heads = whole->heads / whole->kv_heads;
  const int64_t first_head = (int64_t)group->kv_head * heads;
  rf_attention_problem *part = &group->problem;
  *part = *whole;
  part->batch = part->kv_heads = 1;
  part->heads = heads;
  part->q_capacity = sequence.q_len;
  part->k_capacity = sequence.k_len;
  part->cu_seqlens_q = part->cu_seqlens_k = part->kv_lens = part->page_table = NULL;
  if (whole->sinks)
    part->sinks =
        (const char *)whole->sinks + first_head * rafter_dtype_bits(whole->sinks_dtype) / 8;
  part->q_descale = descale_of(&whole->q_descale, group);
  part->k_descale = descale_of(&whole->k_descale, group);
  part->v_descale = descale_of(&whole->v_descale, group);

  rafter_tensor q = rf_slice_sequence(&args->q, group->sequence, sequence.q_start, sequence.q_len);
  q = rf_slice(&q, q.rank - 2, first_head, heads);
  rafter_tensor copy;
  RF_TRY(rf_fetch(rig->host, &q, &copy));
  part->q = (rf_head_tensor){copy.data, whole->q.dtype, 0, rf_stride(&copy, 3), whole->qk_dim};
  RF_TRY(fetch_keys(rig, whole, &args->k, group, &part->k));
  RF_TRY(fetch_keys(rig, whole, &args->v, group, &part->v));
  for (int key = 0; key < sequence.k_len && whole->lse.data; key++)
    group->longest_key = fmax(group->longest_key, norm(&part->k, key, 0, part->qk_dim));
  return rf_arena_take(rig->host, "scores", sequence.k_len * sizeof(float), &group->scores);
}

/* The LSE is kept in FP32, so its error is the scores': that of a GEMM, which is a share of
 * sum |q * k|, and that of the hardware's tanh. */
static double lse_bound(const head_group *group, int query, int head) {
  const rf_attention_problem *part = &group->problem;
  const float scale = part->scale * part->q_descale.constant * part->k_descale.constant;
  const double reach =
      fabsf(scale) * norm(&part->q, query, head, part->qk_dim) * group->longest_key;
  const double share = part->q.dtype == RAFTER_F8_E4M3 ? 0x1p-11 : 0x1p-18;
  return 1e-4 + share * reach + 0x1p-11 * fmin(part->softcap, reach);
}

static void expect_row(const head_group *group, int query, int head, expected_row *row) {
  const rf_attention_problem *part = &group->problem;
  *row = (expected_row){.sequence = group->sequence,
                        .query = query,
                        .head = group->kv_head * part->heads + head,
                        .lse_bound = lse_bound(group, query, head)};
  rf_attention_reference_row(part, 0, query, head, &row->exact);
  double plain[RF_MAX_HEAD_DIM];
  rf_plain_attention_row(part, query, head, group->scores, plain);
  for (int d = 0; d < part->v_dim; d++)
    row->plain_error = fmax(row->plain_error, fabs(plain[d] - row->exact.out[d]));
}

static void expect_group(const head_group *group, int64_t most_rows, uint64_t seed,
                         rf_attention_expected *expected) {
  const int heads = group->problem.heads;
  int64_t picks[MOST_ROWS];
  const int64_t count =
      rf_sample_indices((int64_t)group->problem.q_capacity * heads, most_rows, seed, picks);
  for (int64_t i = 0; i < count; i++) {
    expected_row *row = &expected->rows[expected->row_count++];
    expect_row(group, (int)(picks[i] / heads), (int)(picks[i] % heads), row);
    expected->plain_error = fmax(expected->plain_error, row->plain_error);
  }
}

static rafter_status sample_rows(const rf_rig *rig, const rafter_attention_args *args,
                                 rf_attention_expected *expected) {
  const rf_attention_problem *problem = &expected->problem;
  int *with_queries = NULL;
  RF_TRY(rf_arena_take(rig->host, "sequences", problem->batch * sizeof(int), &with_queries));
  int64_t sequences = 0;
  int64_t keys = 0;
  for (int i = 0; i < problem->batch; i++) {
    const rf_sequence sequence = rf_sequence_at(problem, i);
    if (sequence.q_len == 0) continue;
    with_queries[sequences++] = i;
    keys += sequence.k_len;
  }
  if (sequences == 0) return RAFTER_OK;
  const int64_t row_cost = (keys / sequences + 1) * (problem->qk_dim + problem->v_dim);
  const int rows = rf_clamp((int)(MULTIPLY_ADDS / row_cost), 2,
                            expected->out_mirror ? MOST_ROWS : MOST_FETCHED_ROWS);
  RF_TRY(rf_arena_take(rig->host, "rows", rows * sizeof(expected_row), &expected->rows));

  int64_t picks[MOST_GROUPS];
  const int64_t groups =
      rf_sample_indices(sequences * problem->kv_heads,
                        rf_clamp(rows / ROWS_PER_GROUP, 1, MOST_GROUPS), rig->seed, picks);
  for (int64_t i = 0; i < groups; i++) {
    head_group group = {.sequence = with_queries[picks[i] / problem->kv_heads],
                        .kv_head = (int)(picks[i] % problem->kv_heads)};
    RF_TRY(fetch_group(rig, args, problem, &group));
    expect_group(&group, (rows - expected->row_count) / (groups - i), rig->seed + i, expected);
  }
  return RAFTER_OK;
}

rafter_status rf_attention_expect(const rf_rig *rig, const rafter_attention_args *args,
                                  rf_attention_expected **expected) {
  rf_attention_expected *made = NULL;
  RF_TRY(rf_arena_take(rig->host, "expected", sizeof *made, &made));
  *made = (rf_attention_expected){0};
  *expected = made;
  RF_TRY(rf_attention_read_on_host(rig, args, &made->problem));
  const size_t out_bytes = (size_t)rf_span_bytes(&args->out);
  if (out_bytes <= MOST_MIRRORED_BYTES) {
    RF_TRY(rf_arena_take(rig->host, "out", out_bytes, &made->out_mirror));
    RF_TRY(rf_arena_take(rig->host, "lse", (size_t)rf_span_bytes(&args->lse), &made->lse_mirror));
  }
  return sample_rows(rig, args, made);
}

/* Twice plain PyTorch's largest error, which a small sample may put below the output's own
 * rounding. The first rows of a causal mask set that bound, and it is loose for the rows that
 * average many keys, so a 16-bit row is also held to a multiple of its own plain error. */
static double out_bound(const rf_attention_expected *expected, const expected_row *row) {
  const rf_attention_problem *problem = &expected->problem;
  double largest = 0;
  for (int d = 0; d < problem->v_dim; d++) largest = fmax(largest, fabs(row->exact.out[d]));
  if (row->exact.lse == -INFINITY) return 0;
  const double ulp = rf_ulp(problem->out.dtype, largest);
  const double bound = fmax(2 * expected->plain_error, ulp);
  if (problem->q.dtype == RAFTER_F8_E4M3) return bound;
  return fmin(bound, 8 * row->plain_error + 2 * ulp);
}

/* Elements of out or lse, from the mirror if there is one. */
static rafter_status read_elements(const rafter_tensor *tensor, const void *mirror, int64_t at,
                                   int count, void *elements) {
  const int64_t size = rafter_dtype_bits((rafter_dtype)tensor->dtype) / 8;
  const char *from = mirror ? mirror : tensor->data;
  return rf_copy(rf_host, elements, mirror ? rf_host : tensor->device, from + at * size,
                 (size_t)(count * size));
}

static rafter_status compare_row(const rf_attention_expected *expected, const expected_row *row,
                                 const rafter_attention_args *args, rf_comparison *comparison) {
  const rf_attention_problem *problem = &expected->problem;
  const int token = rf_sequence_at(problem, row->sequence).q_start + row->query;
  uint16_t out[RF_MAX_HEAD_DIM];
  RF_TRY(read_elements(&args->out, expected->out_mirror,
                       rf_row_offset(&problem->out, row->sequence, token, row->head),
                       problem->v_dim, out));
  const double bound = out_bound(expected, row);
  for (int d = 0; d < problem->v_dim; d++)
    rf_compare(comparison, rf_load_double(out, d, problem->out.dtype), row->exact.out[d], bound,
               "out at sequence %d, head %d, row %d, column %d", row->sequence, row->head,
               row->query, d);
  if (!problem->lse.data) return RAFTER_OK;
  float lse = 0;
  RF_TRY(read_elements(&args->lse, expected->lse_mirror,
                       rf_row_offset(&problem->lse, row->sequence, token, row->head), 1, &lse));
  rf_compare(comparison, lse, row->exact.lse, row->lse_bound, "lse at sequence %d, head %d, row %d",
             row->sequence, row->head, row->query);
  return RAFTER_OK;
}

/* Looks for NaN in a row of the mirrors, and poisons the row. */
static void cross_off_row(const rf_attention_expected *expected, int sequence, int query, int head,
                          rf_comparison *comparison) {
  const rf_attention_problem *problem = &expected->problem;
  const int token = rf_sequence_at(problem, sequence).q_start + query;
  uint16_t *out =
      (uint16_t *)expected->out_mirror + rf_row_offset(&problem->out, sequence, token, head);
  const uint16_t infinity =
      problem->out.dtype == RAFTER_F16 ? rf_encode_f16(INFINITY) : rf_encode_bf16(INFINITY);
  int nans = 0;
  for (int d = 0; d < problem->v_dim; d++) nans += (out[d] & 0x7FFF) > infinity;
  memset(out, RF_POISON, problem->v_dim * sizeof *out);
  if (problem->lse.data) {
    const float *lse = expected->lse_mirror;
    nans += isnan(lse[rf_row_offset(&problem->lse, sequence, token, head)]) != 0;
  }
  if (nans)
    rf_require(comparison, false, "sequence %d, head %d, row %d has %d NaN or unwritten elements",
               sequence, head, query, nans);
}

static void check_coverage(const rf_attention_expected *expected, size_t out_bytes,
                           rf_comparison *comparison) {
  const rf_attention_problem *problem = &expected->problem;
  for (int sequence = 0; sequence < problem->batch; sequence++)
    for (int query = 0; query < rf_sequence_at(problem, sequence).q_len; query++)
      for (int head = 0; head < problem->heads; head++)
        cross_off_row(expected, sequence, query, head, comparison);
  const uint8_t *bytes = expected->out_mirror;
  uint8_t common_bits = RF_POISON;
  for (size_t i = 0; i < out_bytes; i++) common_bits &= bytes[i];
  rf_require(comparison, common_bits == RF_POISON, "out was written to outside its rows");
}

rafter_status rf_attention_compare(const rf_rig *rig, const rf_attention_expected *expected,
                                   const rafter_attention_args *args, rf_comparison *comparison) {
  RF_TRY(rf_synchronize(rig->device));
  const size_t out_bytes = (size_t)rf_span_bytes(&args->out);
  if (expected->out_mirror) {
    RF_TRY(rf_copy(rf_host, expected->out_mirror, rig->device, args->out.data, out_bytes));
    RF_TRY(rf_copy(rf_host, expected->lse_mirror, rig->device, args->lse.data,
                   (size_t)rf_span_bytes(&args->lse)));
  }
  for (int i = 0; i < expected->row_count; i++)
    RF_TRY(compare_row(expected, &expected->rows[i], args, comparison));
  if (expected->out_mirror) check_coverage(expected, out_bytes, comparison);
  return RAFTER_OK;
}
