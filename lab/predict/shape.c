#include "lab/predict/shape.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { LONGEST_SEQUENCE = (1 << 30) - 1, MOST_HEADS = 1 << 16, LARGEST_DIM = 4096 };
enum { MOST_EXPERTS = 1 << 16, LARGEST_WIDTH = 1 << 20 };

const rf_field rf_gemm_shape_fields[] = {
    {"m", "SIZE", "rows of the activations: the tokens", true},
    {"n", "SIZE", "rows of the weights", true},
    {"k", "SIZE", "length of a row", true},
    {"batch", "SIZE", "products in one call (1)", false},
    {"dtype", "NAME", "bf16 (default), fp16, fp8, nvfp4 or mxfp4, for both operands", false},
    {"weight_format", "NAME", "fp8, nvfp4 or mxfp4 weights under 16-bit activations", false},
    {"mode", "NAME", "dense, fp8, w4a16 or w4a4, as `rafter bench` names those two", false},
    {"groups", "SIZE", "cut M into equal groups, each with its own weights", false},
    {0},
};

const rf_field rf_attention_shape_fields[] = {
    {"heads", "SIZE", "query heads", true},
    {"head_dim", "SIZE", "of the queries and keys", true},
    {"q_len", "SIZE", "queries in a sequence; 1 is decode", true},
    {"kv_len", "SIZE", "keys in a sequence (as many as the queries)", false},
    {"batch", "SIZE", "sequences (1)", false},
    {"kv_heads", "SIZE", "key and value heads (as many as the query heads)", false},
    {"v_dim", "SIZE", "the values' head dim (as the keys')", false},
    {"dtype", "NAME", "bf16 (default), fp16, or fp8 for all of q, k and v", false},
    {"kv_dtype", "NAME", "fp8 for an FP8 cache under 16-bit queries", false},
    {"causal", NULL, "mask the keys right of the diagonal", false},
    {"window", "SIZE", "keys seen left of the diagonal (-1: all)", false},
    {0},
};

const rf_field rf_moe_shape_fields[] = {
    {"tokens", "SIZE", "rows of the input, on each GPU", true},
    {"experts", "SIZE", "routed experts", true},
    {"top_k", "SIZE", "experts for each token", true},
    {"hidden", "SIZE", "a token's width", true},
    {"intermediate", "SIZE", "an expert's width", true},
    {"shared", "SIZE", "a shared expert's width (0: none)", false},
    {"dtype", "NAME", "the weights': bf16 (default), fp16, fp8, nvfp4 or mxfp4", false},
    {"expert_format", "NAME", "the same, as `rafter bench` names it", false},
    {"activation", "NAME", "swiglu (default), geglu, clamped-swiglu, or relu2 without a gate",
     false},
    {0},
};

static const rf_field labels[] = {{.name = "gpu"},     {.name = "op"},      {.name = "name"},
                                  {.name = "time_us"}, {.name = "time_ms"}, {0}};

const rf_field *const rf_shape_columns[] = {[RF_GEMM_MODEL] = rf_gemm_shape_fields,
                                            [RF_ATTENTION_MODEL] = rf_attention_shape_fields,
                                            [RF_MOE_MODEL] = rf_moe_shape_fields,
                                            labels,
                                            NULL};

rafter_status rf_read_precision(const json_t *record, const char *name, rf_precision *precision) {
  int choice = (int)*precision;
  RF_TRY(rf_read_choice(record, name, rf_precisions, &choice));
  *precision = choice;
  return RAFTER_OK;
}

static rafter_status read_gemm_precisions(const json_t *record, rf_gemm_shape *s) {
  enum { BY_DTYPE, DENSE, FP8, W4A16, W4A4 };
  static const rf_choice modes[] = {
      {"dense", DENSE}, {"fp8", FP8}, {"w4a16", W4A16}, {"w4a4", W4A4}, {0}};
  int mode = BY_DTYPE;
  RF_TRY(rf_read_choice(record, "mode", modes, &mode));
  RF_TRY(rf_read_precision(record, "dtype", &s->activations));
  if ((mode == DENSE || mode == W4A16) && s->activations > RF_FP16)
    return rf_refuse_field(record, "dtype", "bf16 or fp16 in mode %s", rf_choice_name(modes, mode));
  if (mode == FP8) s->activations = RF_FP8;
  if (mode == W4A4 && !rf_is_fp4(s->activations)) s->activations = RF_NVFP4;
  s->weights = mode == W4A16 ? RF_NVFP4 : s->activations;
  RF_TRY(rf_read_precision(record, "weight_format", &s->weights));
  if (s->weights == s->activations || (s->activations <= RF_FP16 && s->weights > RF_FP16))
    return RAFTER_OK;
  return rf_refuse_field(record, "weight_format", "%s, as the activations are%s",
                         rf_choice_name(rf_precisions, (int)s->activations),
                         s->activations <= RF_FP16 ? ", or narrower" : "");
}

rafter_status rf_read_gemm_shape(const json_t *record, rf_gemm_shape *shape) {
  *shape = (rf_gemm_shape){.batch = 1};
  int64_t groups = 0;
  RF_TRY(rf_require_fields(record, rf_gemm_shape_fields));
  RF_TRY(rf_read_integer(record, "m", 1, INT32_MAX, &shape->m));
  RF_TRY(rf_read_integer(record, "n", 1, INT32_MAX, &shape->n));
  RF_TRY(rf_read_integer(record, "k", 1, INT32_MAX, &shape->k));
  RF_TRY(rf_read_integer(record, "batch", 1, INT32_MAX, &shape->batch));
  RF_TRY(rf_read_integer(record, "groups", 0, MOST_EXPERTS, &groups));
  if (groups && shape->batch > 1) return rf_refuse_field(record, "batch", "1 with groups");
  if (groups) {
    shape->batch = rf_min(groups, shape->m);
    shape->m = rf_ceil_div(shape->m, groups);
  }
  return read_gemm_precisions(record, shape);
}

static rafter_status read_attention_precisions(const json_t *record, rf_attention_shape *s) {
  RF_TRY(rf_read_precision(record, "dtype", &s->queries));
  if (rf_is_fp4(s->queries)) return rf_refuse_field(record, "dtype", "bf16, fp16 or fp8");
  s->cache = s->queries;
  RF_TRY(rf_read_precision(record, "kv_dtype", &s->cache));
  if (s->cache == s->queries || s->cache == RF_FP8) return RAFTER_OK;
  return rf_refuse_field(record, "kv_dtype", "that of the queries, or fp8");
}

rafter_status rf_read_attention_shape(const json_t *record, rf_attention_shape *shape) {
  *shape = (rf_attention_shape){.batch = 1};
  RF_TRY(rf_require_fields(record, rf_attention_shape_fields));
  RF_TRY(rf_read_integer(record, "batch", 1, LONGEST_SEQUENCE, &shape->batch));
  RF_TRY(rf_read_integer(record, "heads", 1, MOST_HEADS, &shape->heads));
  RF_TRY(rf_read_integer(record, "head_dim", 1, LARGEST_DIM, &shape->head_dim));
  RF_TRY(rf_read_integer(record, "q_len", 1, LONGEST_SEQUENCE, &shape->q_len));
  shape->kv_heads = shape->heads;
  shape->v_dim = shape->head_dim;
  shape->kv_len = shape->q_len;
  int64_t left = -1;
  RF_TRY(rf_read_integer(record, "kv_heads", 1, MOST_HEADS, &shape->kv_heads));
  RF_TRY(rf_read_integer(record, "v_dim", 1, LARGEST_DIM, &shape->v_dim));
  RF_TRY(rf_read_integer(record, "kv_len", 1, LONGEST_SEQUENCE, &shape->kv_len));
  RF_TRY(rf_read_integer(record, "window", -1, LONGEST_SEQUENCE - 1, &left));
  RF_TRY(rf_read_flag(record, "causal", &shape->causal));
  shape->window = left + 1;
  if (shape->heads % shape->kv_heads)
    return rf_refuse_field(record, "kv_heads", "a divisor of the %" PRId64 " heads", shape->heads);
  return read_attention_precisions(record, shape);
}

rafter_status rf_read_moe_shape(const json_t *record, rf_moe_shape *shape) {
  enum { AS_DTYPE = -1 };
  static const rf_choice formats[] = {{"dense", AS_DTYPE},  {"fp8", RF_FP8},
                                      {"fp8-rows", RF_FP8}, {"nvfp4", RF_NVFP4},
                                      {"mxfp4", RF_MXFP4},  {0}};
  static const rf_choice activations[] = {
      {"swiglu", 0}, {"geglu", 1}, {"clamped-swiglu", 2}, {"relu2", -1}, {0}};
  *shape = (rf_moe_shape){0};
  int format = AS_DTYPE;
  int activation = 0;
  RF_TRY(rf_require_fields(record, rf_moe_shape_fields));
  RF_TRY(rf_read_integer(record, "tokens", 1, LONGEST_SEQUENCE, &shape->tokens));
  RF_TRY(rf_read_integer(record, "experts", 1, MOST_EXPERTS, &shape->experts));
  RF_TRY(rf_read_integer(record, "top_k", 1, shape->experts, &shape->top_k));
  RF_TRY(rf_read_integer(record, "hidden", 1, LARGEST_WIDTH, &shape->hidden));
  RF_TRY(rf_read_integer(record, "intermediate", 1, LARGEST_WIDTH, &shape->intermediate));
  RF_TRY(rf_read_integer(record, "shared", 0, LARGEST_WIDTH, &shape->shared));
  RF_TRY(rf_read_precision(record, "dtype", &shape->weights));
  RF_TRY(rf_read_choice(record, "expert_format", formats, &format));
  RF_TRY(rf_read_choice(record, "activation", activations, &activation));
  if (format != AS_DTYPE) shape->weights = format;
  shape->ungated = activation < 0;
  return RAFTER_OK;
}

static rafter_status find_operator(const json_t *record, rf_model *found) {
  int op = RF_MODELS;
  RF_TRY(rf_read_choice(record, "op", rf_models, &op));
  *found = op;
  if (op != RF_MODELS) return RAFTER_OK;
  int complete = 0;
  int most_given = 0;
  for (rf_model model = 0; model < RF_MODELS; model++) {
    int given = 0;
    int required = 0;
    for (const rf_field *field = rf_shape_columns[model]; field->required; field++, required++)
      given += rf_get_text(record, field->name) != NULL;
    if (given == required || (!complete && given > most_given)) *found = model;
    most_given = (int)rf_max(most_given, given);
    complete += given == required;
  }
  if (complete <= 1 && most_given) return RAFTER_OK;
  return rf_refuse_field(record, "op", "gemm, attention or moe, since the row has the sizes of %s",
                         complete ? "several" : "none");
}

rafter_status rf_read_shape(const json_t *record, rf_shape *shape) {
  RF_TRY(find_operator(record, &shape->op));
  switch (shape->op) {
  case RF_GEMM_MODEL: return rf_read_gemm_shape(record, &shape->gemm);
  case RF_ATTENTION_MODEL: return rf_read_attention_shape(record, &shape->attention);
  default: return rf_read_moe_shape(record, &shape->moe);
  }
}

rafter_status rf_read_time_us(const json_t *record, double *us) {
  *us = NAN;
  if (rf_get_text(record, "time_us")) return rf_read_measure(record, "time_us", 1e-3, 1e12, us);
  RF_TRY(rf_read_measure(record, "time_ms", 1e-6, 1e9, us));
  *us *= 1e3;
  return RAFTER_OK;
}

rafter_status rf_predict_shape(const rf_target *target, const rf_shape *shape,
                               rf_prediction *prediction) {
  switch (shape->op) {
  case RF_GEMM_MODEL: return rf_predict_gemm(target, &shape->gemm, prediction);
  case RF_ATTENTION_MODEL: return rf_predict_attention(target, &shape->attention, prediction);
  default: return rf_predict_moe(target, &shape->moe, prediction);
  }
}

rf_text rf_describe_sizes(const rf_shape *shape) {
  const rf_gemm_shape *g = &shape->gemm;
  const rf_attention_shape *a = &shape->attention;
  const rf_moe_shape *e = &shape->moe;
  rf_text t;
  char extra[32] = "";
  if (shape->op == RF_GEMM_MODEL) {
    if (g->batch > 1) snprintf(extra, sizeof extra, "%d of ", (int)g->batch);
    snprintf(t.text, sizeof t.text, "%s%dx%dx%d", extra, (int)g->m, (int)g->n, (int)g->k);
  } else if (shape->op == RF_ATTENTION_MODEL) {
    if (a->window) snprintf(extra, sizeof extra, " window=%d", (int)a->window - 1);
    snprintf(t.text, sizeof t.text, "b%d h%d/%d d%d q%d k%d%s%s", (int)a->batch, (int)a->heads,
             (int)a->kv_heads, (int)a->head_dim, (int)a->q_len, (int)a->kv_len,
             a->causal ? " causal" : "", extra);
  } else {
    if (e->shared) snprintf(extra, sizeof extra, " shared=%d", (int)e->shared);
    snprintf(t.text, sizeof t.text, "t%d e%d k%d h%d i%d%s", (int)e->tokens, (int)e->experts,
             (int)e->top_k, (int)e->hidden, (int)e->intermediate, extra);
  }
  return t;
}

static rf_text describe_pair(rf_precision first, rf_precision second) {
  rf_text t;
  snprintf(t.text, sizeof t.text, first == second ? "%s" : "%s/%s",
           rf_choice_name(rf_precisions, (int)first), rf_choice_name(rf_precisions, (int)second));
  return t;
}

rf_text rf_describe_precisions(const rf_shape *shape) {
  switch (shape->op) {
  case RF_GEMM_MODEL: return describe_pair(shape->gemm.activations, shape->gemm.weights);
  case RF_ATTENTION_MODEL: return describe_pair(shape->attention.queries, shape->attention.cache);
  default: return describe_pair(shape->moe.weights, shape->moe.weights);
  }
}
