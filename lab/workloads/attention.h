/* Attention as an experiment: seeded operands for a described case, and the check of a result. */
#pragma once

#include "attention/plan.h"
#include "lab/check/suite.h"

RF_BEGIN_C

typedef enum rf_attention_layout {
  RF_LAYOUT_CONTIGUOUS,
  RF_LAYOUT_HEAD_MAJOR, /* Views of [batch, heads, length, dim], as PyTorch's models keep them. */
  RF_LAYOUT_PADDED,     /* A poisoned gap after each row and each token. */
} rf_attention_layout;

typedef enum rf_attention_fp8 {
  RF_FP8_NONE,
  RF_FP8_CACHE, /* k and v are E4M3. */
  RF_FP8_ALL,   /* So is q. */
} rf_attention_fp8;

typedef enum rf_attention_descales {
  RF_DESCALES_ON_HOST, /* One value. */
  RF_DESCALES_PER_HEAD,
  RF_DESCALES_PER_SEQUENCE_AND_HEAD,
} rf_attention_descales;

/* Zero is the default of every field but heads, qk_dim and the lengths. */
typedef struct rf_attention_spec {
  int batch;           /* 1 */
  int heads, kv_heads; /* As many as heads. */
  int qk_dim, v_dim;   /* As qk_dim. */
  /* Of every sequence. Where lengths are listed or drawn, k_len is the least room for one. */
  int q_len, k_len;
  const int *q_lens, *k_lens; /* [batch]. Queries of several lengths are packed. */
  bool ragged_q, ragged_k;    /* Lengths are drawn, from 0 to q_len or k_len. */
  bool packed_q, packed_k;
  int page_size; /* Shuffled pages of this size, if not zero. */

  rafter_dtype dtype; /* Of out and the 16-bit operands; BF16. */
  rf_attention_fp8 fp8;
  rf_attention_descales descales;
  rf_attention_layout layout;
  float deviation; /* Of the values of q and k; 1. */

  bool lse;
  rafter_dtype sinks; /* None. */
  /* These go into the call as they are, but that a hint of zero becomes the longest length. */
  uint32_t flags;
  int window_left, window_right;
  float scale, softcap;
  int max_seqlen_q, max_seqlen_k;
  int splits;
} rf_attention_spec;

/* Makes a call's tensors in the rig's memory. The outputs, and all of k and v that no sequence
 * uses, are poisoned. There is no workspace yet. */
rafter_status rf_attention_make(const rf_rig *rig, const rf_attention_spec *spec, uint64_t seed,
                                rafter_attention_args *args);

/* Gives the call a poisoned workspace of the size that the library asks for. */
rafter_status rf_attention_add_workspace(const rf_rig *rig, rafter_attention_args *args);

/* The call's problem, with its lengths, pages, sinks and descales copied to the host. */
rafter_status rf_attention_read_on_host(const rf_rig *rig, const rafter_attention_args *args,
                                        rf_attention_problem *problem);

/* A view of one sequence's tokens, in a dense or a packed tensor. */
rafter_tensor rf_slice_sequence(const rafter_tensor *tensor, int sequence, int start, int length);

/* The reference's results for a call, with their bounds: all rows of a small one, and a sample of
 * a large one. It lies in the rig's host memory, and serves any plan. */
typedef struct rf_attention_expected rf_attention_expected;

rafter_status rf_attention_expect(const rf_rig *rig, const rafter_attention_args *args,
                                  rf_attention_expected **expected);

/* Compares out and lse with those rows. Unless out is large, it also requires that every other
 * row of a sequence holds no NaN, and that what belongs to none is still poisoned. */
rafter_status rf_attention_compare(const rf_rig *rig, const rf_attention_expected *expected,
                                   const rafter_attention_args *args, rf_comparison *comparison);

/* Poisons the outputs and the workspace, and runs the call with one of its candidate plans, or
 * through the public function if `plan` is NULL. */
rafter_status rf_attention_run_afresh(const rf_rig *rig, const rafter_attention_args *args,
                                      const rf_attention_plan *plan);

/* Runs a call that has its workspace with the planner's choice and with every candidate, and
 * compares each result. The outcome names the first plan that fails, or else the chosen one. */
rafter_status rf_attention_check_plans(const rf_rig *rig, const rafter_attention_args *args,
                                       rf_outcome *outcome);

/* All of the above for one case, which is skipped if the back end has no E4M3 queries. */
rafter_status rf_attention_check(const rf_rig *rig, const rf_attention_spec *spec, uint64_t seed,
                                 rf_outcome *outcome);

/* A small case with every option drawn from the seed. */
rf_attention_spec rf_attention_random_spec(uint64_t seed);

RF_END_C
