#include "lab/llm/layers.h"

#include <stdio.h>
#include <string.h>

#define LAYER_COUNT_KEYS "num_hidden_layers n_layer n_layers num_layers"
#define LAYER_LIST_KEYS "layer_types layers_block_type"
#define PATTERN_KEY "hybrid_override_pattern"

/* They show that some layers hold no attention, but not which. */
#define RECURRENT_KEYS                                                                             \
  "mamba_d_state ssm_state_size state_size ssm_cfg linear_attn_config linear_num_key_heads "       \
  "block_types lru_width conv_L_cache attention_hidden_size"

static int64_t count_of(rf_config *c, const char *keys, int64_t usual) {
  return rf_config_count(c, keys, RF_MOST_LAYERS, usual);
}

int rf_count_layers(rf_config *c) {
  const char *pattern = rf_config_text(c, PATTERN_KEY, NULL);
  const json_t *list = rf_config_list(c, LAYER_LIST_KEYS);
  const size_t listed = pattern ? strlen(pattern) : json_array_size(list);
  if (!rf_config_value(c, LAYER_COUNT_KEYS) && listed >= 1 && listed <= RF_MOST_LAYERS)
    return (int)listed;
  const int count = (int)rf_config_size(c, LAYER_COUNT_KEYS, RF_MOST_LAYERS);
  if ((pattern || list) && listed != (size_t)count)
    rf_config_refuse(c, LAYER_COUNT_KEYS, "%zu, the number of layers that the config lists",
                     listed);
  return count;
}

static bool lists(rf_config *c, const char *keys, int index) {
  const json_t *list = rf_config_list(c, keys);
  for (size_t i = 0; i < json_array_size(list) && i < RF_MOST_LAYERS; i++)
    if (json_is_number(json_array_get(list, i)) &&
        json_number_value(json_array_get(list, i)) == index)
      return true;
  return false;
}

/* Whether the layer is the last of each `period`. */
static bool ends_period(int index, int64_t period) { return period && (index + 1) % period == 0; }

static const char *name_by_letter(char letter) {
  switch (letter) {
  case 'M': return "mamba";
  case '*': return "attention";
  case '-': return "mlp";
  case 'E': return "moe";
  default: return NULL;
  }
}

static const char *name_of_attention(rf_config *c, int index) {
  if (rf_config_flag(c, "attention_chunk_size")) {
    const json_t *with_rope = json_array_get(rf_config_list(c, "no_rope_layers"), (size_t)index);
    const bool is_local = with_rope ? json_number_value(with_rope) != 0
                                    : !ends_period(index, count_of(c, "no_rope_layer_interval", 0));
    return is_local ? "chunked_attention" : "attention";
  }
  const bool is_switched_off =
      rf_config_value(c, "use_sliding_window") && !rf_config_flag(c, "use_sliding_window");
  const bool slides = rf_config_flag(c, "sliding_window") && !is_switched_off &&
                      index >= count_of(c, "max_window_layers", 0) &&
                      !ends_period(index, count_of(c, "sliding_window_pattern", 0));
  return slides ? "sliding_attention" : "attention";
}

/* For a config without a list of its layers' types. */
static const char *name_by_rule(rf_config *c, int index) {
  const int64_t interval = count_of(c, "full_attention_interval", 0);
  const int64_t period = count_of(c, "attn_layer_period", 0);
  const json_t *is_full = json_array_get(rf_config_list(c, "attn_type_list"), (size_t)index);
  if (interval) return ends_period(index, interval) ? "attention" : "linear_attention";
  if (period) return index % period == count_of(c, "attn_layer_offset", 0) ? "attention" : "mamba";
  if (is_full) return json_number_value(is_full) != 0 ? "attention" : "linear_attention";
  if (rf_config_value(c, "attn_layer_indices"))
    return lists(c, "attn_layer_indices", index) ? "attention" : "mamba";
  if (rf_config_value(c, "full_attn_idxs"))
    return lists(c, "full_attn_idxs", index) ? "attention" : "conv";
  if (lists(c, "cross_attention_layers", index)) return "cross_attention";
  if (rf_config_flag(c, RECURRENT_KEYS))
    return rf_config_text(c, "recurrent_layer", "recurrent or hybrid");
  return name_of_attention(c, index);
}

static void read_name(rf_config *c, int index, rf_layer *layer) {
  const char *pattern = rf_config_text(c, PATTERN_KEY, NULL);
  const json_t *list = rf_config_list(c, LAYER_LIST_KEYS);
  const char *name = pattern ? name_by_letter(pattern[index])
                     : list  ? json_string_value(json_array_get(list, (size_t)index))
                             : name_by_rule(c, index);
  if (name)
    snprintf(layer->mixer_name, sizeof layer->mixer_name, "%s", name);
  else if (pattern)
    snprintf(layer->mixer_name, sizeof layer->mixer_name, "layer type %c", pattern[index]);
  else
    rf_config_refuse(c, LAYER_LIST_KEYS, "a list of names");
}

static rf_mixer mixer_named(const rf_config *c, const char *name) {
  if (rf_same_name(name, "attention") || rf_same_name(name, "full_attention"))
    return RF_FULL_ATTENTION;
  if (rf_same_name(name, "deepseek_sparse_attention") && rf_config_flag(c, "index_topk"))
    return RF_FULL_ATTENTION;
  if (rf_same_name(name, "sliding_attention")) return RF_SLIDING_ATTENTION;
  if (rf_same_name(name, "chunked_attention")) return RF_CHUNKED_ATTENTION;
  if (!rf_same_name(name, "linear_attention") && !rf_same_name(name, "mamba"))
    return RF_OTHER_MIXER;
  if (rf_config_flag(c, "linear_num_value_heads")) return RF_GATED_DELTA_NET;
  return rf_config_flag(c, "mamba_num_heads mamba_n_heads") ? RF_MAMBA2 : RF_OTHER_MIXER;
}

static bool has_experts(rf_config *c, int index) {
  if (rf_config_count(c, RF_EXPERT_KEYS, INT32_MAX, 0) < 2) return false;
  if (rf_config_value(c, "moe_layers")) return lists(c, "moe_layers", index);
  const json_t *kind = json_array_get(rf_config_list(c, "mlp_layer_types"), (size_t)index);
  if (json_is_string(kind)) return !rf_same_name(json_string_value(kind), "dense");
  const json_t *frequency = rf_config_value(c, "moe_layer_freq");
  if (json_is_array(frequency))
    return json_number_value(json_array_get(frequency, (size_t)index)) != 0;
  const int64_t period = rf_max(1, count_of(c, "moe_layer_freq expert_layer_period", 1));
  const json_t *end = rf_config_value(c, "moe_layer_end_index");
  const double last = end ? json_number_value(end) : -1;
  return index >= count_of(c, "first_k_dense_replace num_dense_layers moe_layer_start_index", 0) &&
         index % period == count_of(c, "expert_layer_offset", 0) &&
         ends_period(
             index,
             count_of(c, "decoder_sparse_step interleave_moe_layer_step moe_layer_interval", 1)) &&
         (last < 0 || index <= last) && !lists(c, "mlp_only_layers", index);
}

rf_layer rf_read_layer(rf_config *c, int index) {
  rf_layer layer = {0};
  read_name(c, index, &layer);
  if (rf_same_name(layer.mixer_name, "mlp")) return (rf_layer){.feed_forward = RF_DENSE_MLP};
  if (rf_same_name(layer.mixer_name, "moe")) return (rf_layer){.feed_forward = RF_EXPERTS};
  layer.mixer = mixer_named(c, layer.mixer_name);
  if (!rf_config_flag(c, "has_one_block_a_layer " PATTERN_KEY))
    layer.feed_forward = has_experts(c, index) ? RF_EXPERTS : RF_DENSE_MLP;
  return layer;
}
