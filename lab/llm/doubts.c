#include "lab/llm/doubts.h"

#include <stdio.h>

#include "lab/llm/parts.h"

#define UNFOLLOWED_KEYS                                                                            \
  "is_encoder_decoder add_cross_attention block_configs num_kv_shared_layers "                     \
  "hidden_size_per_layer_input zero_expert_num compress_ratios swa_head_dim"

/* They change neither a matrix nor the cache. */
static const char harmless_keys[] =
    "_*,architectures,auto_map,transformers_version,quantization_config,use_cache,output_*,"
    "return_dict,id2label,label2id,*token_id,*token_ids,tokenizer_class,initializer_range,*_eps,"
    "*epsilon,*dropout*,*pdrop,rope_*,*rotary*,original_max_position_embeddings,pretraining_tp,"
    "*softcapping,use_sliding_window,max_window_layers,norm_topk_prob,routed_scaling_factor,"
    "scoring_func,topk_method,topk_group,n_group,*aux_loss*,router_jitter_noise,"
    "chunk_size_feed_forward";

rafter_status rf_check_settings(const rf_config *config) {
  rf_text key = rf_config_key_in_use(config, UNFOLLOWED_KEYS);
  const json_t *narrow = rf_config_value(config, "word_embed_proj_dim");
  if (narrow && !json_equal(narrow, rf_config_value(config, "hidden_size")))
    key = (rf_text){"word_embed_proj_dim"};
  if (!key.text[0]) return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR,
                 "%s has %s, which changes the layers in a way that cannot be counted or priced; "
                 "--shapes takes their operators one by one",
                 config->source, key.text);
}

static rf_name_list unread_keys(const rf_config *config) {
  rf_name_list unread = {""};
  const char *key = NULL;
  json_t *value = NULL;
  json_object_foreach(config->text, key, value) {
    if (!json_is_null(value) && !json_object_get(config->asked, key) &&
        !rf_name_matches(harmless_keys, key))
      rf_list_name(&unread, key);
  }
  return unread;
}

static bool has_experts(const rf_llm *llm) {
  for (int i = 0; i < llm->part_count; i++)
    if (llm->parts[i].kind == RF_EXPERTS_PART) return true;
  return false;
}

/* Families differ in these without a word in their configs. NULL if nothing is left unsaid. */
static const char *unsaid(rf_config *config, const rf_llm *llm) {
  if (!rf_name_matches("silu,swish,swiglu", rf_config_text(config, RF_ACTIVATION_KEYS, "")))
    return "whether its MLP has a gate";
  if (!rf_config_value(config, "tie_word_embeddings"))
    return "whether the head is tied to the embedding (tie_word_embeddings)";
  if (has_experts(llm) && !rf_config_value(config, RF_SHARED_COUNT_KEYS " " RF_SHARED_WIDTH_KEYS))
    return "whether it has shared experts (n_shared_experts)";
  return NULL;
}

rafter_status rf_check_family(rf_config *config, const rf_llm *llm) {
  if (config->is_known) return RAFTER_OK;
  const char *missing = unsaid(config, llm);
  const rf_name_list unread = unread_keys(config);
  /* One that was written by hand names no family, and means the usual. */
  const bool is_usual =
      !config->type && rf_name_matches("silu", rf_config_text(config, RF_ACTIVATION_KEYS, "silu"));
  if (!unread.text[0] && (!missing || is_usual)) return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR,
                 "%s: \"%s\" is not a known family, and %s %.150s. If it is built like one that is "
                 "known, such as llama or mixtral, make that its model_type in a copy of the file",
                 config->source, llm->type,
                 unread.text[0] ? "these settings may change its size:" : "the config does not say",
                 unread.text[0] ? unread.text : missing);
}
