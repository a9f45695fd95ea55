#include "lab/llm/parts.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_WIDTH = 1 << 20, MOST_HEADS = 1 << 12, LARGEST_DIM = 2048, MOST_EXPERTS = 1 << 16 };
enum { LARGEST_VOCABULARY = 1 << 24, LONGEST_WINDOW = (1 << 30) - 1, PLAIN_BYTES = 2 };

typedef struct builder {
  rf_config *config;
  const rf_llm_formats *quantization;
  rf_llm *llm;
  int64_t hidden;
  int layer;
  const char *block; /* The checkpoint's name for the module that is being listed. */
} builder;

static bool has(const builder *b, const char *keys) { return rf_config_flag(b->config, keys); }

static int64_t size_of(const builder *b, const char *keys, int64_t most) {
  return rf_config_size(b->config, keys, most);
}

/* A size that the config may leave out. */
static int64_t size_or(const builder *b, const char *keys, int64_t most, int64_t usual) {
  return rf_config_value(b->config, keys) ? size_of(b, keys, most) : usual;
}

static rf_part *add(const builder *b, rf_part_kind kind, const char *name, rf_cut cut) {
  rf_part *part = &b->llm->parts[b->llm->part_count++];
  *part = (rf_part){.kind = kind, .layer = b->layer, .cut = cut};
  snprintf(part->name, sizeof part->name, "%s", name);
  return part;
}

/* Weights that stay at 16 bits. */
static void add_plain(rf_part *part, int64_t parameters) {
  part->parameters += (double)parameters;
  part->bytes += PLAIN_BYTES * (double)parameters;
}

static rf_part *add_stream(const builder *b, const char *name, int64_t values, rf_cut cut) {
  rf_part *part = add(b, RF_STREAM_PART, name, cut);
  part->n = values;
  return part;
}

/* It reads the residual and a block's result, and writes their sum and its norm. */
static void add_norm(const builder *b) {
  add_plain(add_stream(b, "norm and residual", 4 * b->hidden, RF_UNCUT),
            has(b, "has_bare_norms") ? 0 : b->hidden * (1 + has(b, "has_norm_bias")));
}

static void add_output_norm(const builder *b) {
  add_plain(add_stream(b, "output norm", 2 * b->hidden, RF_UNCUT), b->hidden);
}

static void end_block(const builder *b) {
  add(b, RF_SUM_PART, "all-reduce", RF_UNCUT)->n = b->hidden;
  if (has(b, "has_output_norms")) add_output_norm(b);
}

static rf_weight_format format_of(const builder *b, const char *module, rf_matrix_role role) {
  char name[200];
  snprintf(name, sizeof name, "layers.%d.%.40s.%.100s", b->layer, b->block, module);
  return rf_module_format(b->quantization, name, role);
}

typedef struct matrix {
  const char *name, *module;
  int64_t n, k;
  rf_cut cut;
  bool has_bias;
  rf_matrix_role role;
} matrix;

/* Neighbours of one name and format are one product, as serving engines fuse them. */
static rf_part *add_linear(const builder *b, matrix m) {
  const rf_weight_format format = format_of(b, m.module, m.role);
  rf_part *part = &b->llm->parts[b->llm->part_count - 1];
  if (strcmp(part->name, m.name) != 0 || strcmp(part->format.name, format.name) != 0)
    part = add(b, RF_LINEAR_PART, m.name, m.cut);
  part->format = format;
  part->n += m.n;
  part->k = m.k;
  part->parameters += (double)m.n * (double)m.k;
  part->bytes += (double)m.n * (double)m.k * format.bytes;
  add_plain(part, m.has_bias ? m.n : 0);
  return part;
}

#define ADD_LINEAR(b, ...) add_linear(b, (matrix){.name = __VA_ARGS__})

static rf_part *add_scores(const builder *b, rf_mixer mixer, const char *full_name, int64_t heads) {
  const bool slides = mixer == RF_SLIDING_ATTENTION;
  const bool is_chunked = mixer == RF_CHUNKED_ATTENTION;
  rf_part *part = add(b, RF_ATTENTION_PART,
                      slides       ? "sliding attention"
                      : is_chunked ? "chunked attention"
                                   : full_name,
                      RF_CUT_OUTPUTS);
  part->heads = part->kv_heads = heads;
  if (slides) part->window = size_of(b, "sliding_window", LONGEST_WINDOW);
  if (is_chunked) part->chunk = size_of(b, "attention_chunk_size", LONGEST_WINDOW);
  if (has(b, "has_sinks")) add_plain(part, heads);
  if (has(b, "index_topk")) {
    part->lacks_weights = true;
    snprintf(part->name, sizeof part->name, "sparse attention");
    part->why_unpriced = "there is no model of its indexer, whose weights are not counted";
  }
  return part;
}

static void add_latent_attention(const builder *b, rf_mixer mixer, int64_t heads) {
  const int64_t q_rank = rf_config_count(b->config, "q_lora_rank", LARGEST_WIDTH, 0);
  const int64_t latent = size_of(b, "kv_lora_rank", LARGEST_DIM);
  const int64_t plain = size_of(b, "qk_nope_head_dim", LARGEST_DIM);
  const int64_t rope = size_of(b, "qk_rope_head_dim", LARGEST_DIM);
  const int64_t v_dim = size_of(b, "v_head_dim", LARGEST_DIM);
  if (q_rank) ADD_LINEAR(b, "q and kv down", .module = "q_a_proj", q_rank, b->hidden);
  ADD_LINEAR(b, q_rank ? "q and kv down" : "kv down", .module = "kv_a_proj_with_mqa", latent + rope,
             b->hidden);
  add_plain(add_stream(b, "latent norm and cache", 2 * (q_rank + latent + rope), RF_UNCUT),
            q_rank + latent);
  ADD_LINEAR(b, "q up", .module = q_rank ? "q_b_proj" : "q_proj", heads * (plain + rope),
             q_rank ? q_rank : b->hidden, RF_CUT_OUTPUTS);
  rf_part *up = ADD_LINEAR(b, "kv up", .module = "kv_b_proj", heads * (plain + v_dim), latent,
                           RF_CUT_OUTPUTS);
  up->is_absorbed = true;
  up->heads = heads;
  up->head_dim = plain;
  up->v_dim = v_dim;
  rf_part *scores = add_scores(b, mixer, "latent attention", heads);
  scores->head_dim = plain + rope;
  scores->v_dim = v_dim;
  scores->latent = latent;
  scores->rope = rope;
  ADD_LINEAR(b, "attention output", .module = "o_proj", b->hidden, heads * v_dim, RF_CUT_INPUTS);
}

/* Its keys are the layers' numbers, with or without zeros before them. */
static int64_t size_in_layer(const builder *b, const char *key, int64_t most, int64_t usual) {
  const char *layer = NULL;
  json_t *settings = NULL;
  json_object_foreach((json_t *)rf_config_value(b->config, "per_layer_config"), layer, settings) {
    if (strtol(layer, NULL, 10) != b->layer) continue;
    const json_t *value = json_object_get(settings, key);
    const double size = value ? json_number_value(value) : (double)usual;
    const size_t followed = (json_object_get(settings, "head_dim") != NULL) +
                            (json_object_get(settings, "num_key_value_heads") != NULL);
    if (size >= 1 && size <= (double)most && followed == json_object_size(settings))
      return (int64_t)size;
    rf_config_refuse(b->config, "per_layer_config", "sizes for head_dim or num_key_value_heads");
  }
  return usual;
}

#define KV_HEAD_KEYS "num_key_value_heads num_kv_heads n_head_kv"

/* `shares_kv` if one projection gives both the keys and the values. */
static int64_t count_kv_heads(const builder *b, int64_t heads, bool shares_kv) {
  /* Falcon's config has both settings, and its architecture decides between them. */
  if (has(b, "multi_query") && !has(b, "new_decoder_architecture")) return 1;
  int64_t count = size_or(b, KV_HEAD_KEYS, heads, heads);
  if (shares_kv) count = size_or(b, "num_global_key_value_heads", heads, count);
  return size_in_layer(b, "num_key_value_heads", heads, count);
}

static int64_t head_size(const builder *b, rf_mixer mixer, int64_t heads) {
  int64_t dim = size_or(b, "head_dim attention_head_dim", LARGEST_DIM, b->hidden / heads);
  if (mixer == RF_FULL_ATTENTION && !rf_config_value(b->config, "per_layer_config"))
    dim = size_or(b, "global_head_dim", LARGEST_DIM, dim);
  return size_in_layer(b, "head_dim", LARGEST_DIM, dim);
}

static void add_grouped_attention(const builder *b, rf_mixer mixer, int64_t heads) {
  const bool shares_kv = mixer == RF_FULL_ATTENTION && has(b, "attention_k_eq_v");
  const int64_t kv_heads = count_kv_heads(b, heads, shares_kv);
  const int64_t dim = head_size(b, mixer, heads);
  if (heads % kv_heads)
    rf_config_refuse(b->config, KV_HEAD_KEYS, "a divisor of the %" PRId64 " heads", heads);
  if (dim < 1 || dim > LARGEST_DIM) rf_config_refuse(b->config, "head_dim", "given");
  const bool bias = has(b, "attention_bias qkv_bias");
  ADD_LINEAR(b, "qkv", .module = "q_proj", heads * dim * (1 + has(b, "attn_output_gate")),
             b->hidden, RF_CUT_OUTPUTS, bias);
  for (int i = 0; i < 2 - shares_kv; i++) {
    rf_part *part = ADD_LINEAR(b, "qkv", .module = i ? "v_proj" : "k_proj", kv_heads * dim,
                               b->hidden, RF_CUT_OUTPUTS, bias);
    part->kv_rows += kv_heads * dim;
    part->kv_heads = kv_heads;
  }
  rf_part *rope = add_stream(b, "rope and cache", 2 * (heads + 2 * kv_heads) * dim, RF_CUT_OUTPUTS);
  if (has(b, "has_qk_norm")) add_plain(rope, 2 * dim);
  if (has(b, "has_wide_qk_norm")) add_plain(rope, (heads + kv_heads) * dim);
  rf_part *scores = add_scores(b, mixer, "attention", heads);
  scores->kv_heads = kv_heads;
  scores->head_dim = scores->v_dim = dim;
  ADD_LINEAR(b, "attention output", .module = "o_proj", b->hidden, heads * dim, RF_CUT_INPUTS,
             has(b, "attention_bias") && !has(b, "has_no_output_bias"));
}

static void add_attention(builder *b, rf_mixer mixer) {
  const int64_t heads = size_of(b, "num_attention_heads n_head n_heads", MOST_HEADS);
  b->block = rf_config_text(b->config, "attention_module", "self_attn");
  if (has(b, "kv_lora_rank"))
    add_latent_attention(b, mixer, heads);
  else
    add_grouped_attention(b, mixer, heads);
}

/* A short convolution over `channels`, and then a scan whose state is FP32. */
static rf_part *add_scan(const builder *b, const char *name, int64_t channels, int64_t taps,
                         int64_t state) {
  rf_part *part = add(b, RF_UNPRICED_PART, name, RF_CUT_OUTPUTS);
  part->why_unpriced = "there is no model of a recurrent scan; its projections are priced";
  part->state_bytes =
      (double)(state * (int64_t)sizeof(float) + channels * (taps - 1) * PLAIN_BYTES);
  add_plain(part, channels * taps);
  return part;
}

static void add_gated_delta_net(builder *b) {
  const int64_t key_dim = size_of(b, "linear_key_head_dim", LARGEST_DIM);
  const int64_t value_dim = size_of(b, "linear_value_head_dim", LARGEST_DIM);
  const int64_t heads = size_of(b, "linear_num_value_heads", MOST_HEADS);
  const int64_t values = heads * value_dim;
  const int64_t channels = 2 * size_of(b, "linear_num_key_heads", MOST_HEADS) * key_dim + values;
  b->block = "linear_attn";
  ADD_LINEAR(b, "delta net input", .module = "in_proj_qkv", channels, b->hidden, RF_CUT_OUTPUTS);
  ADD_LINEAR(b, "delta net input", .module = "in_proj_z", values, b->hidden, RF_CUT_OUTPUTS);
  ADD_LINEAR(b, "delta net gates", .module = "in_proj_b", 2 * heads, b->hidden, RF_CUT_OUTPUTS,
             .role = RF_LEFT_ALONE);
  add_plain(add_scan(b, "linear_attention (gated delta net)", channels,
                     size_or(b, "linear_conv_kernel_dim", LARGEST_DIM, 4), values * key_dim),
            2 * heads + value_dim);
  ADD_LINEAR(b, "delta net output", .module = "out_proj", b->hidden, values, RF_CUT_INPUTS);
}

static void add_mamba2(builder *b) {
  const int64_t heads = size_of(b, "mamba_num_heads mamba_n_heads", MOST_HEADS);
  const int64_t inner = heads * size_of(b, "mamba_head_dim mamba_d_head", LARGEST_DIM);
  const int64_t state = size_of(b, "ssm_state_size mamba_d_state", LARGEST_DIM);
  const int64_t channels = inner + 2 * size_or(b, "mamba_n_groups n_groups", MOST_HEADS, 1) * state;
  b->block = "mixer";
  ADD_LINEAR(b, "mamba input", .module = "in_proj", inner + channels + heads, b->hidden,
             RF_CUT_OUTPUTS);
  add_plain(add_scan(b, "mamba (state-space scan)", channels,
                     size_or(b, "conv_kernel mamba_d_conv", LARGEST_DIM, 4), inner * state),
            channels + 3 * heads + inner);
  ADD_LINEAR(b, "mamba output", .module = "out_proj", b->hidden, inner, RF_CUT_INPUTS);
}

typedef struct mlp_names {
  const char *up, *activation, *down;
} mlp_names;

/* `within` is empty, or a module's name. */
static void add_mlp(const builder *b, mlp_names names, const char *within, int64_t width) {
  static const char *const projections[] = {"gate_proj", "up_proj", "down_proj"};
  const bool bias = has(b, "mlp_bias");
  const bool ungated = has(b, "has_ungated_mlp");
  rf_text modules[RF_COUNT(projections)];
  for (int i = 0; i < RF_COUNT(projections); i++)
    snprintf(modules[i].text, sizeof modules[i].text, "%.40s%s%s", within, within[0] ? "." : "",
             projections[i]);
  for (int i = ungated; i < 2; i++)
    ADD_LINEAR(b, names.up, .module = modules[i].text, width, b->hidden, RF_CUT_OUTPUTS, bias);
  add_stream(b, names.activation, (ungated ? 2 : 3) * width, RF_CUT_OUTPUTS);
  ADD_LINEAR(b, names.down, .module = modules[2].text, b->hidden, width, RF_CUT_INPUTS, bias);
}

static void add_dense_mlp(builder *b) {
  const char *keys = has(b, "intermediate_size_mlp")
                         ? "intermediate_size_mlp"
                         : "intermediate_size ffn_dim ffn_hidden_size n_inner";
  const int64_t ratio = rf_config_value(b->config, keys) ? 0 : size_or(b, "mlp_ratio", 16, 0);
  b->block = rf_config_text(b->config, "mlp_module", "mlp");
  add_mlp(b, (mlp_names){"MLP up", "MLP activation", "MLP down"}, "",
          ratio ? ratio * b->hidden : size_of(b, keys, LARGEST_WIDTH));
}

static void add_shared_experts(const builder *b, int64_t expert_width) {
  const bool has_gate = has(b, "has_shared_expert_gate");
  const int64_t count = rf_config_count(b->config, RF_SHARED_COUNT_KEYS, 64, 0);
  const int64_t width =
      rf_config_count(b->config, RF_SHARED_WIDTH_KEYS, LARGEST_WIDTH, count * expert_width);
  if (!width) return;
  add_mlp(b, (mlp_names){"shared expert up", "shared expert activation", "shared expert down"},
          rf_config_text(b->config, "shared_module", has_gate ? "shared_expert" : "shared_experts"),
          width);
  if (has_gate) add_plain(&b->llm->parts[b->llm->part_count - 1], b->hidden);
}

static void add_experts(builder *b) {
  const int64_t latent = rf_config_count(b->config, "moe_latent_size", LARGEST_WIDTH, 0);
  b->block = rf_config_text(b->config, "moe_module", "mlp");
  if (latent)
    ADD_LINEAR(b, "experts' latent input", .module = "fc1_latent_proj", latent, b->hidden);
  rf_part *p = add(b, RF_EXPERTS_PART, "router and experts", RF_CUT_OUTPUTS);
  p->experts = size_of(b, RF_EXPERT_KEYS, MOST_EXPERTS);
  p->top_k =
      size_of(b, "num_experts_per_tok experts_per_token top_k_experts moe_k moe_topk", p->experts);
  p->n =
      size_of(b, "moe_intermediate_size expert_intermediate_size intermediate_size", LARGEST_WIDTH);
  p->k = latent ? latent : b->hidden;
  p->ungated = has(b, "has_ungated_mlp");
  p->format = format_of(b, "experts.0.up_proj", RF_OF_AN_EXPERT);
  const int64_t inputs = p->ungated ? 1 : 2;
  p->parameters = (double)(p->experts * (inputs + 1) * p->n) * (double)p->k;
  p->bytes = p->parameters * p->format.bytes;
  if (has(b, "has_expert_bias")) add_plain(p, p->experts * (inputs * p->n + p->k + 1));
  b->llm->active_parameters -= p->parameters * (1 - (double)p->top_k / (double)p->experts);
  add_plain(p, p->experts * b->hidden);
  if (latent)
    ADD_LINEAR(b, "experts' latent output", .module = "fc2_latent_proj", b->hidden, latent);
  add_shared_experts(b, p->n);
}

static void add_unknown_mixer(const builder *b, const char *name) {
  rf_part *part = add(b, RF_UNPRICED_PART, name, RF_UNCUT);
  part->why_unpriced =
      "this type of layer is not known, so its weights and cache are not counted either";
  part->lacks_weights = true;
}

static void add_mixer(builder *b, const rf_layer *layer) {
  switch (layer->mixer) {
  case RF_GATED_DELTA_NET: add_gated_delta_net(b); break;
  case RF_MAMBA2: add_mamba2(b); break;
  case RF_OTHER_MIXER: add_unknown_mixer(b, layer->mixer_name); break;
  default: add_attention(b, layer->mixer);
  }
}

/* Each has norms of its own, and the router a scale for its input and one for each expert. */
static void add_mlp_and_experts(builder *b) {
  add_dense_mlp(b);
  for (int i = 0; i < 3; i++) add_output_norm(b);
  add_experts(b);
  rf_part *experts = &b->llm->parts[b->llm->part_count - 1];
  add_plain(experts, b->hidden + experts->experts);
}

/* Parallel blocks read the same input, most often through one norm, and are summed together. */
static void add_layer(builder *b) {
  const rf_layer layer = rf_read_layer(b->config, b->layer);
  const bool is_parallel = layer.mixer != RF_NO_MIXER && has(b, "has_parallel_blocks");
  if (layer.mixer != RF_NO_MIXER) {
    add_norm(b);
    add_mixer(b, &layer);
    if (!is_parallel) end_block(b);
  }
  if (layer.feed_forward == RF_NO_FEED_FORWARD) return;
  if (!is_parallel || size_or(b, "num_ln_in_parallel_attn", 2, 1 + has(b, "has_two_norms")) == 2)
    add_norm(b);
  if (layer.feed_forward == RF_DENSE_MLP)
    add_dense_mlp(b);
  else if (has(b, "has_mlp_beside_experts"))
    add_mlp_and_experts(b);
  else
    add_experts(b);
  end_block(b);
}

static void add_head(const builder *b, int64_t vocabulary) {
  add_norm(b);
  rf_part *head = add(b, RF_LINEAR_PART, "output head", RF_CUT_OUTPUTS);
  head->is_head = true;
  head->n = vocabulary;
  head->k = b->hidden;
  head->format = rf_module_format(b->quantization, "lm_head", RF_LEFT_ALONE);
  const double parameters = (double)(vocabulary * b->hidden);
  if (has(b, "lm_head_bias")) add_plain(head, vocabulary);
  if (has(b, "tie_word_embeddings")) {
    head->tied_bytes = parameters * head->format.bytes;
    return;
  }
  head->parameters += parameters;
  head->bytes += parameters * head->format.bytes;
}

void rf_add_parts(rf_config *config, const rf_llm_formats *quantization, rf_llm *llm) {
  builder b = {.config = config, .quantization = quantization, .llm = llm, .hidden = llm->hidden};
  const int64_t vocabulary = size_of(&b, "vocab_size padded_vocab_size", LARGEST_VOCABULARY);
  const int64_t positions = rf_config_count(config, "learned_positions", LARGEST_VOCABULARY, 0) +
                            rf_config_count(config, "position_offset", 2, 0);
  add_plain(add_stream(&b, "embedding", 2 * b.hidden, RF_CUT_OUTPUTS),
            (vocabulary + positions) * b.hidden);
  if (has(&b, "has_embedding_norm")) add_norm(&b);
  for (; b.layer < llm->layers && config->status == RAFTER_OK; b.layer++) add_layer(&b);
  b.layer = llm->layers - 1;
  add_head(&b, vocabulary);
}
