#include "parallel/partition.h"

#include "moe/reader.h"

enum {
  /* With this many rows an expert, its GEMMs wait for the tensor cores and not for its weights. */
  CHUNK_ROWS_PER_EXPERT = 512,
  MOST_PICKED_CHUNKS = 4,
  MOST_HIDDEN = 1 << 20,
};

_Static_assert(RAFTER_MAX_CHUNKS <= RAFTER_MAX_EXPERTS / RAFTER_MAX_RANKS,
               "destinations are sorted as experts are");

static int pick_chunks(const rafter_parallel_config *c) {
  if (c->ranks == 1 || c->reserved_sms == 0) return 1;
  const int64_t rows = (int64_t)c->max_tokens * c->ranks * c->top_k / c->experts;
  return (int)rf_max(1, rf_min(rows / CHUNK_ROWS_PER_EXPERT, MOST_PICKED_CHUNKS));
}

rafter_status rf_read_partition(const rafter_parallel_config *config, rf_partition *partition) {
  RF_TRY(rf_check_range("ranks", config->ranks, 1, RAFTER_MAX_RANKS));
  RF_TRY(rf_check_range("experts", config->experts, config->ranks, RAFTER_MAX_EXPERTS));
  RF_TRY(rf_check_range("top_k", config->top_k, 1, RAFTER_MAX_TOP_K));
  RF_TRY(rf_check_range("hidden", config->hidden, 1, MOST_HIDDEN));
  /* One rank may get every rank's slots, and counts them in 32 bits. */
  RF_TRY(rf_check_range("max_tokens", config->max_tokens, 1,
                        INT32_MAX / config->ranks / config->top_k));
  RF_TRY(rf_check_range("chunks", config->chunks, 0, RAFTER_MAX_CHUNKS));
  *partition = (rf_partition){.rank = config->rank,
                              .ranks = config->ranks,
                              .experts = config->experts,
                              .top_k = config->top_k,
                              .hidden = config->hidden,
                              .max_tokens = config->max_tokens,
                              .chunks = config->chunks ? config->chunks : pick_chunks(config)};
  return RAFTER_OK;
}

int rafter_parallel_first_expert(int experts, int ranks, int rank) {
  if (ranks < 1 || experts < ranks || experts > RAFTER_MAX_EXPERTS || rank < 0 || rank > ranks)
    return -1;
  return rf_first_expert(&(rf_partition){.ranks = ranks, .experts = experts}, rank);
}
