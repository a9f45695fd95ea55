#include "lab/bench/attention_settings.h"

#include "lab/data/memory.h"
#include "model/machine.h"

enum { LARGEST_SIZE = RF_NO_WINDOW - 1, LARGEST_DIM = 256 };

const rf_column rf_attention_columns[] = {
    {"batch", "batch", RF_PLAIN},
    {"heads", "heads", RF_PLAIN},
    {"kv_heads", "KV", RF_PLAIN},
    {"head_dim", "dim", RF_PLAIN},
    {"q_len", "queries", RF_PLAIN},
    {"kv_len", "keys", RF_PLAIN},
    {.key = "v_dim"},
    {.key = "dtype"},
    {.key = "kv_dtype"},
    {.key = "causal"},
    {.key = "window"},
    {.key = "window_right"},
    {.key = "softcap"},
    {.key = "sinks"},
    {.key = "lse"},
    {.key = "packed"},
    {.key = "ragged"},
    {.key = "decodes"},
    {.key = "page_size"},
    {.key = "splits"},
    {.key = "deterministic"},
    {0},
};

static const rf_choice dtypes[] = {{"bf16", RAFTER_BF16},
                                   {"bfloat16", RAFTER_BF16},
                                   {"fp16", RAFTER_F16},
                                   {"float16", RAFTER_F16},
                                   {"fp8", RAFTER_F8_E4M3},
                                   {"e4m3", RAFTER_F8_E4M3},
                                   {0}};

static rafter_status read_dim(const json_t *record, const char *name, int64_t *dim) {
  RF_TRY(rf_read_integer(record, name, 8, LARGEST_DIM, dim));
  return *dim % 8 ? rf_refuse_field(record, name, "a multiple of 8") : RAFTER_OK;
}

static rafter_status read_sizes(const json_t *record, rf_attention_settings *s) {
  RF_TRY(rf_read_integer(record, "batch", 1, 1 << 20, &s->batch));
  RF_TRY(rf_read_integer(record, "heads", 1, 1 << 16, &s->heads));
  RF_TRY(rf_read_integer(record, "q_len", 1, LARGEST_SIZE / s->batch, &s->q_len));
  RF_TRY(read_dim(record, "head_dim", &s->head_dim));
  s->kv_heads = s->heads;
  s->kv_len = s->q_len;
  s->v_dim = s->head_dim;
  RF_TRY(rf_read_integer(record, "kv_heads", 1, s->heads, &s->kv_heads));
  RF_TRY(rf_read_integer(record, "kv_len", 1, LARGEST_SIZE / s->batch, &s->kv_len));
  RF_TRY(read_dim(record, "v_dim", &s->v_dim));
  if (s->heads % s->kv_heads == 0) return RAFTER_OK;
  return rf_refuse_field(record, "kv_heads", "a divisor of the %d query heads", (int)s->heads);
}

rafter_status rf_read_attention_settings(const json_t *record, rf_attention_settings *s) {
  *s = (rf_attention_settings){
      .batch = 1, .heads = 1, .window = -1, .window_right = -1, .dtype = RAFTER_BF16};
  RF_TRY(read_sizes(record, s));
  RF_TRY(rf_read_integer(record, "window", -1, LARGEST_SIZE, &s->window));
  RF_TRY(rf_read_integer(record, "window_right", -1, LARGEST_SIZE, &s->window_right));
  RF_TRY(rf_read_integer(record, "decodes", 0, s->batch, &s->decodes));
  RF_TRY(rf_read_integer(record, "page_size", 0, 1 << 20, &s->page_size));
  RF_TRY(rf_read_integer(record, "splits", 0, 1 << 16, &s->splits));
  RF_TRY(rf_read_number(record, "softcap", 0, 1e6, &s->softcap));
  RF_TRY(rf_read_flag(record, "causal", &s->causal));
  RF_TRY(rf_read_flag(record, "sinks", &s->sinks));
  RF_TRY(rf_read_flag(record, "lse", &s->lse));
  RF_TRY(rf_read_flag(record, "packed", &s->packed));
  RF_TRY(rf_read_flag(record, "ragged", &s->ragged));
  RF_TRY(rf_read_flag(record, "deterministic", &s->deterministic));
  RF_TRY(rf_read_choice(record, "dtype", dtypes, &s->dtype));
  s->kv_dtype = s->dtype;
  RF_TRY(rf_read_choice(record, "kv_dtype", dtypes, &s->kv_dtype));
  if (s->kv_dtype == s->dtype || s->kv_dtype == RAFTER_F8_E4M3) return RAFTER_OK;
  return rf_refuse_field(record, "kv_dtype", "fp8, or the dtype of the queries, which is %s",
                         rf_choice_name(dtypes, s->dtype));
}

static void list_options(const rf_attention_settings *s, json_t *row) {
  rf_add_option(row, s->dtype != RAFTER_BF16, "%s", rf_choice_name(dtypes, s->dtype));
  rf_add_option(row, s->kv_dtype != s->dtype, "fp8-cache");
  rf_add_option(row, s->v_dim != s->head_dim, "v-dim=%d", (int)s->v_dim);
  rf_add_option(row, s->causal, "causal");
  rf_add_option(row, s->window >= 0, "window=%d", (int)s->window);
  rf_add_option(row, s->window_right >= 0, "window-right=%d", (int)s->window_right);
  rf_add_option(row, s->softcap > 0, "softcap=%g", s->softcap);
  rf_add_option(row, s->sinks, "sinks");
  rf_add_option(row, s->lse, "lse");
  rf_add_option(row, s->packed, "packed");
  rf_add_option(row, s->ragged, "ragged");
  rf_add_option(row, s->decodes, "decodes=%d", (int)s->decodes);
  rf_add_option(row, s->page_size, "pages=%d", (int)s->page_size);
  rf_add_option(row, s->splits, "splits=%d", (int)s->splits);
  rf_add_option(row, s->deterministic, "deterministic");
}

rafter_status rf_describe_attention(const json_t *record, json_t *row, double *flops) {
  rf_attention_settings s;
  RF_TRY(rf_read_attention_settings(record, &s));
  *flops = 2.0 * (double)(s.batch * s.heads) * (double)(s.q_len * s.kv_len) *
           (double)(s.head_dim + s.v_dim);
  const struct {
    const char *key;
    int64_t value;
  } sizes[] = {
      {"batch", s.batch},       {"heads", s.heads},         {"kv_heads", s.kv_heads},
      {"head_dim", s.head_dim}, {"v_dim", s.v_dim},         {"q_len", s.q_len},
      {"kv_len", s.kv_len},     {"window", s.window},       {"window_right", s.window_right},
      {"decodes", s.decodes},   {"page_size", s.page_size}, {"splits", s.splits}};
  for (int i = 0; i < RF_COUNT(sizes); i++) rf_set_integer(row, sizes[i].key, sizes[i].value);
  json_object_update_new(row, json_pack("{ss ss sf sb sb sb sb sb}", "dtype",
                                        rf_choice_name(dtypes, s.dtype), "kv_dtype",
                                        rf_choice_name(dtypes, s.kv_dtype), "softcap", s.softcap,
                                        "causal", s.causal, "sinks", s.sinks, "lse", s.lse,
                                        "packed", s.packed, "ragged", s.ragged));
  if (s.deterministic) json_object_set_new(row, "deterministic", json_true());
  rf_set_text(row, "shape", "b%d h%d/%d d%d q%d k%d", (int)s.batch, (int)s.heads, (int)s.kv_heads,
              (int)s.head_dim, (int)s.q_len, (int)s.kv_len);
  list_options(&s, row);
  return RAFTER_OK;
}

void rf_shrink_attention(json_t *record) {
  rf_shrink_size(record, "batch", 16, 1);
  rf_shrink_size(record, "q_len", 256, 1);
  rf_shrink_size(record, "kv_len", 256, 1);
  rf_shrink_size(record, "window", 256, 1);
}

/* A prompt that attends to itself keeps as many queries as keys, whatever its drawn length. */
static rafter_status list_lengths(const rf_rig *rig, const rf_attention_settings *s,
                                  rf_attention_spec *spec) {
  int *q_lens = NULL;
  RF_TRY(rf_arena_take(rig->host, "the lengths", 2 * (size_t)s->batch * sizeof *q_lens, &q_lens));
  int *k_lens = q_lens + s->batch;
  rf_random random = {.seed = rig->seed};
  for (int i = 0; i < s->batch; i++) {
    k_lens[i] = (int)(s->ragged ? rf_random_between(&random, rf_ceil_div(s->kv_len, 2), s->kv_len)
                                : s->kv_len);
    q_lens[i] = i >= s->batch - s->decodes ? 1 : s->q_len == s->kv_len ? k_lens[i] : (int)s->q_len;
  }
  const bool uneven_queries = s->decodes || (s->ragged && s->q_len == s->kv_len);
  if (uneven_queries) spec->q_lens = q_lens;
  if (s->ragged) spec->k_lens = k_lens;
  spec->packed_q = s->packed || uneven_queries;
  spec->packed_k = spec->packed_q && !s->page_size;
  /* Spare room after each sequence's keys would make a batch of prompts look like a cache. */
  if (spec->packed_k && spec->k_lens) spec->k_len = 0;
  return RAFTER_OK;
}

rafter_status rf_attention_spec_of(const rf_rig *rig, const rf_attention_settings *s,
                                   rf_attention_spec *spec) {
  const bool fp8_queries = s->dtype == RAFTER_F8_E4M3;
  *spec = (rf_attention_spec){
      .batch = (int)s->batch,
      .heads = (int)s->heads,
      .kv_heads = (int)s->kv_heads,
      .qk_dim = (int)s->head_dim,
      .v_dim = (int)s->v_dim,
      .q_len = (int)s->q_len,
      .k_len = (int)s->kv_len,
      .page_size = (int)s->page_size,
      .dtype = fp8_queries ? RAFTER_BF16 : s->dtype,
      .fp8 = fp8_queries                     ? RF_FP8_ALL
             : s->kv_dtype == RAFTER_F8_E4M3 ? RF_FP8_CACHE
                                             : RF_FP8_NONE,
      .lse = s->lse,
      .sinks = s->sinks ? RAFTER_F32 : RAFTER_DTYPE_NONE,
      .flags = (s->causal ? RAFTER_ATTENTION_CAUSAL : 0) |
               (s->window >= 0 ? RAFTER_ATTENTION_WINDOW_LEFT : 0) |
               (s->window_right >= 0 ? RAFTER_ATTENTION_WINDOW_RIGHT : 0),
      .window_left = (int)rf_max(s->window, 0),
      .window_right = (int)rf_max(s->window_right, 0),
      .softcap = (float)s->softcap,
      .splits = (int)s->splits,
  };
  return list_lengths(rig, s, spec);
}

/* The scores that a sequence needs, and the keys that some query sees. A causal diagonal counts
 * half, so that a square causal case has half the arithmetic of a full one. */
static void count_sequence(const rf_attention_problem *p, rf_sequence s, double *scores,
                           double *keys) {
  for (int64_t query = 0; query < s.q_len; query++) {
    const int64_t first = rf_max(query + s.diagonal - p->window_left, 0);
    const int64_t last = rf_min(query + s.diagonal + p->window_right, s.k_len - 1);
    if (last >= first) *scores += (double)(last - first) + (p->window_right == 0 ? 0.5 : 1);
  }
  if (s.q_len) *keys += (double)(s.k_len - rf_max((int64_t)s.diagonal - p->window_left, 0));
}

rafter_status rf_count_attention_work(const rf_rig *rig, const rafter_attention_args *args,
                                      rf_measurement *measurement) {
  rf_attention_problem p;
  RF_TRY(rf_attention_read_on_host(rig, args, &p));
  double scores = 0;
  double keys = 0;
  for (int i = 0; i < p.batch; i++) {
    const rf_sequence sequence = rf_sequence_at(&p, i);
    count_sequence(&p, sequence, &scores, &keys);
    measurement->tokens += sequence.q_len;
  }
  const double q_bytes = rafter_dtype_bits(p.q.dtype) / 8.0;
  const double query_bytes = p.heads * (p.qk_dim * q_bytes + p.v_dim * 2 + (p.lse.data ? 4 : 0));
  const double key_bytes = p.kv_heads * (p.qk_dim + p.v_dim) * (rafter_dtype_bits(p.k.dtype) / 8.0);
  measurement->flops = 2 * scores * p.heads * (p.qk_dim + p.v_dim);
  measurement->bytes = (double)measurement->tokens * query_bytes + keys * key_bytes;
  /* The tensor cores multiply FP8 at twice the rate. */
  if (rf_is_gpu(rig->device))
    measurement->roofline_us =
        rf_roofline_us(&rig->context->gpu, measurement->flops * q_bytes / 2, measurement->bytes);
  return RAFTER_OK;
}
