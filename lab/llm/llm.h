/* A language model as the list of operators that a token passes, read from its config.json. */
#pragma once

#include "lab/llm/layers.h"
#include "lab/llm/quantization.h"

typedef enum rf_part_kind {
  RF_LINEAR_PART,
  RF_ATTENTION_PART,
  RF_EXPERTS_PART,
  RF_STREAM_PART,   /* Norms, activations and the like, which only move their values. */
  RF_SUM_PART,      /* Adds up the shares of tensor parallelism. */
  RF_UNPRICED_PART, /* The cost model has nothing for it. */
} rf_part_kind;

/* What tensor parallelism divides. */
typedef enum rf_cut { RF_UNCUT, RF_CUT_OUTPUTS, RF_CUT_INPUTS } rf_cut;

/* Sizes are those of the whole model. */
typedef struct rf_part {
  rf_part_kind kind;
  char name[48];
  const char *why_unpriced;
  int layer; /* The embedding counts as the first layer's, and the head as the last one's. */
  rf_cut cut;

  /* A linear part's matrix, or an expert's width and input. A stream moves `n` values a token. */
  int64_t n, k;
  rf_weight_format format;
  int64_t kv_rows;  /* Those of `n` that are copied, not cut, beyond a GPU for each KV head. */
  bool is_head;     /* It sees only a sequence's last token. */
  bool is_absorbed; /* Decode folds it into the queries and the output, head by head. */

  int64_t heads, kv_heads, head_dim, v_dim;
  int64_t window, chunk; /* Zero for none. */
  int64_t latent, rope;  /* What latent attention caches in place of keys and values. */

  int64_t experts, top_k;
  bool ungated;

  double parameters, bytes; /* With the biases, norms and router that belong to it. */
  double tied_bytes;        /* Of a matrix that the embedding has counted. */
  double state_bytes;       /* What a recurrent part keeps for each sequence. */
  bool lacks_weights;       /* It has more than are counted. */
} rf_part;

typedef struct rf_llm {
  char type[48];
  int layers;
  int64_t hidden, longest_context; /* The latter is zero if the config has none. */
  rf_precision activations;
  double parameters, active_parameters, weight_bytes;
  bool lacks_weights;   /* Then those, and the cache, are lower bounds. */
  double cached_values; /* For a token, in all layers. */
  json_t *notes;        /* What was assumed or left out. */
  int part_count;
  rf_part parts[];
} rf_llm;

/* The values that a part caches for each token. */
static inline double rf_cached_values(const rf_part *p) {
  return (double)(p->latent ? p->latent + p->rope : p->kv_heads * (p->head_dim + p->v_dim));
}

/* The files that a model is read from. `quantization` is empty if there is no such file. */
typedef struct rf_llm_files {
  char config[4200], quantization[4200];
} rf_llm_files;

/* `path` is a config.json or its folder. */
rf_llm_files rf_find_llm_files(const char *path);

/* `weights` replaces the checkpoint's formats, unless it is NULL. Free it whatever the status. */
rafter_status rf_read_llm(const rf_llm_files *files, const rf_precision *weights, rf_llm **llm);
void rf_llm_free(rf_llm *llm);
