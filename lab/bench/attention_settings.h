/* A benchmark's attention case, as the forward and the backward pass both read it. */
#pragma once

#include "lab/bench/benchmark.h"
#include "lab/workloads/attention.h"

/* clang-format off */
#define RF_ATTENTION_FIELDS                                                                        \
  {"heads", "SIZE", "query heads", true},                                                          \
  {"head_dim", "SIZE", "a multiple of 8 up to 256", true},                                         \
  {"q_len", "SIZE", "queries in a sequence; 1 is decode", true},                                   \
  {"kv_len", "SIZE", "keys in a sequence (as many as the queries)", false},                        \
  {"batch", "SIZE", "sequences (1)", false},                                                       \
  {"kv_heads", "SIZE", "key and value heads (as many as the query heads)", false},                 \
  {"v_dim", "SIZE", "the values' head dim (as the keys')", false},                                 \
  {"causal", NULL, "mask the keys right of the diagonal", false},                                  \
  {"window", "SIZE", "keys seen left of the diagonal (-1: all)", false},                           \
  {"window_right", "SIZE", "keys seen right of the diagonal (-1: all)", false},                    \
  {"softcap", "NUMBER", "the scores' soft cap (0: none)", false},                                  \
  {"sinks", NULL, "give each head a sink", false},                                                 \
  {"packed", NULL, "pack the sequences, with cu_seqlens", false},                                  \
  {"ragged", NULL, "draw each sequence's length, from half of kv-len to all of it", false},        \
  {.name = "op"},                                                                                  \
  {.name = "name"},                                                                                \
  {.name = "group"}
/* clang-format on */

/* A case's fields, with their defaults filled in. */
typedef struct rf_attention_settings {
  int64_t batch, heads, kv_heads, head_dim, v_dim, q_len, kv_len;
  int64_t window, window_right, decodes, page_size, splits;
  int dtype, kv_dtype;
  double softcap;
  bool causal, sinks, lse, packed, ragged, deterministic;
} rf_attention_settings;

rafter_status rf_read_attention_settings(const json_t *record, rf_attention_settings *s);

/* An rf_benchmark's members. */
extern const rf_column rf_attention_columns[];
rafter_status rf_describe_attention(const json_t *record, json_t *row, double *flops);
void rf_shrink_attention(json_t *record);

/* Drawn lengths lie in the rig's host memory. */
rafter_status rf_attention_spec_of(const rf_rig *rig, const rf_attention_settings *s,
                                   rf_attention_spec *spec);

/* Sets the forward pass's tokens, FLOPs, bytes and roofline. */
rafter_status rf_count_attention_work(const rf_rig *rig, const rafter_attention_args *args,
                                      rf_measurement *measurement);
