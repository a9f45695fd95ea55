/* Configs whose model would be counted wrongly, and so is not counted at all. */
#pragma once

#include "lab/llm/llm.h"

/* Refuses settings that change the layers in ways which no part describes. */
rafter_status rf_check_settings(const rf_config *config);

/* Once the parts are listed, refuses a family that is not known if its config leaves any doubt
 * about its matrices. */
rafter_status rf_check_family(rf_config *config, const rf_llm *llm);
