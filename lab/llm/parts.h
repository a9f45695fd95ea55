/* Lists a model's operators, and counts their weights. */
#pragma once

#include "lab/llm/llm.h"

enum { RF_MOST_PARTS_IN_A_LAYER = 24 };

/* `llm` has its layers and hidden size, and room for the parts of two layers more. */
void rf_add_parts(rf_config *config, const rf_llm_formats *quantization, rf_llm *llm);
