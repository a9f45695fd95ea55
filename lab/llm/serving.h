/* What a model costs to serve: its memory on the fullest GPU, and each operator's time.
 *
 * Tensor parallelism cuts attention and the dense layers. Expert parallelism spreads the experts
 * over the same GPUs, and cuts each expert if it is the smaller. If it is the larger, there are
 * several copies of all but the experts, each with its share of the batch. */
#pragma once

#include "lab/llm/llm.h"
#include "lab/predict/fabric.h"
#include "lab/predict/prediction.h"

typedef struct rf_serving {
  int64_t batch, context;
  int64_t tensor, expert, pipeline; /* The degrees of parallelism. */
  rf_precision cache;
  double memory_share; /* That weights and caches may take. */
} rf_serving;

static inline int64_t rf_stage_gpus(const rf_serving *s) { return rf_max(s->tensor, s->expert); }

static inline int64_t rf_copies(const rf_serving *s) { return rf_stage_gpus(s) / s->tensor; }

/* The sequences of one copy. */
static inline int64_t rf_own_batch(const rf_serving *s) {
  return rf_ceil_div(s->batch, rf_copies(s));
}

/* Refuses degrees that the model cannot be cut in. */
rafter_status rf_check_serving(const rf_llm *llm, const rf_serving *serving);

/* The same part as one GPU has it: its sizes and bytes are cut. */
rf_part rf_own_share(const rf_part *part, const rf_serving *serving);

typedef struct rf_footprint {
  double weight_bytes, cache_bytes; /* Of the fullest GPU. The cache honours windows. */
  double most_sequences;            /* That fit at this context; NaN if the memory is unknown. */
} rf_footprint;

rf_footprint rf_footprint_of(const rf_llm *llm, const rf_serving *serving, double memory_bytes);

typedef enum rf_phase { RF_PREFILL, RF_DECODE, RF_PHASES } rf_phase;

typedef struct rf_part_cost {
  double us; /* Of one call; NaN if it is not priced. */
  const char *limit;
  rf_text shape;
  char why_unpriced[256];
} rf_part_cost;

/* Prefill takes the whole batch's context in one pass, and decode one more token of each. */
rf_part_cost rf_price_part(const rf_target *target, const rf_fabric *fabric, const rf_llm *llm,
                           const rf_serving *serving, const rf_part *part, rf_phase phase);

/* All the steps from one stage of the pipeline to the next. */
double rf_handover_us(const rf_fabric *fabric, const rf_llm *llm, const rf_serving *serving,
                      rf_phase phase);
