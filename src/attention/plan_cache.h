#pragma once

#include "attention/plan.h"

/* What rf_attention_choose gives for the context's GPU, and at once if the thread asked lately. */
rafter_status rf_attention_choose_or_recall(const rafter_context *context,
                                            const rf_attention_problem *problem,
                                            rf_attention_plan *plan);
