/* Lists a model's operators, and counts their weights. */
#pragma once

#include "lab/llm/llm.h"

#define RF_ACTIVATION_KEYS "hidden_act hidden_activation activation_function activation"
#define RF_SHARED_COUNT_KEYS "n_shared_experts num_shared_experts moe_num_shared_experts"
#define RF_SHARED_WIDTH_KEYS                                                                       \
  "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size"

enum { RF_MOST_PARTS_IN_A_LAYER = 32 };

/* `llm` has its layers and hidden size, and room for the parts of two layers more. */
void rf_add_parts(rf_config *config, const rf_llm_formats *quantization, rf_llm *llm);
