/* A mixture-of-experts layer whose experts are spread over GPUs, each of which has tokens of its
 * own. Times are those of the GPU with the most experts, under uniform routing. */
#pragma once

#include "lab/predict/fabric.h"
#include "lab/predict/moe.h"

/* One GPU's part of the work when `tokens` in all go to experts on `gpus`. */
rf_moe_shape rf_share_of_experts(const rf_moe_shape *layer, int64_t tokens, int64_t gpus);

typedef struct rf_all_to_all {
  double link_bytes, network_bytes; /* That a GPU receives, within its domain and from beyond. */
  double exchange_us;               /* Of the dispatch, and again of the combine. */
  double experts_us;
  double serial_us; /* Dispatch, experts and combine in turn. */
  /* With the tokens cut in chunks, so that one's exchanges run beside another's experts. Each chunk
   * reads the weights again, so this can be the slower. */
  int64_t chunks;
  double overlapped_us;
} rf_all_to_all;

/* `layer->tokens` are on each GPU. With `chunks` of zero it takes the best number from 2 to 16. */
rafter_status rf_predict_all_to_all(const rf_target *target, const rf_fabric *fabric,
                                    const rf_moe_shape *layer, int64_t gpus, int64_t chunks,
                                    rf_all_to_all *result);
