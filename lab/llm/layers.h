/* What each layer of a model is. Families say it in a dozen ways. */
#pragma once

#include "lab/llm/config.h"

enum { RF_MOST_LAYERS = 1024 };

/* What mixes the tokens. */
typedef enum rf_mixer {
  RF_NO_MIXER,
  RF_FULL_ATTENTION,
  RF_SLIDING_ATTENTION,
  RF_CHUNKED_ATTENTION,
  RF_GATED_DELTA_NET,
  RF_MAMBA2,
  RF_OTHER_MIXER, /* Neither its weights nor its work are known. */
} rf_mixer;

typedef enum rf_feed_forward { RF_NO_FEED_FORWARD, RF_DENSE_MLP, RF_EXPERTS } rf_feed_forward;

typedef struct rf_layer {
  rf_mixer mixer;
  char mixer_name[48]; /* The config's own word, for RF_OTHER_MIXER. */
  rf_feed_forward feed_forward;
} rf_layer;

#define RF_EXPERT_KEYS "num_local_experts num_experts n_routed_experts moe_num_experts"

int rf_count_layers(rf_config *config);
rf_layer rf_read_layer(rf_config *config, int index);
