/* The backward pass's cases for `rafter check`: listed ones, a sweep over what is compiled, and
 * drawn ones. */
#include <stdio.h>

#include "lab/data/random.h"
#include "lab/workloads/attention_backward.h"

#define CAUSAL RAFTER_ATTENTION_CAUSAL
#define LEFT RAFTER_ATTENTION_WINDOW_LEFT
#define RIGHT RAFTER_ATTENTION_WINDOW_RIGHT
#define LENGTHS(...) ((const int[]){__VA_ARGS__})

typedef enum case_size { SMALL, QUICK, LARGE } case_size;

typedef struct listed_case {
  const char *name;
  case_size size;
  rf_backward_spec spec;
} listed_case;

/* clang-format off */
static const listed_case listed[] = {
  {"one-key", SMALL, {.forward = {.heads = 1, .qk_dim = 8, .q_len = 1, .k_len = 1}}},
  {"no-keys", SMALL, {{.batch = 2, .heads = 2, .qk_dim = 64, .q_len = 70, .sinks = RAFTER_F32},
                      .d_lse = true}},
  {"no-queries", SMALL, {.forward = {.batch = 2, .heads = 2, .qk_dim = 64, .q_lens = LENGTHS(0, 0),
                                     .k_len = 9, .sinks = RAFTER_F32}}},
  {"no-sequences", SMALL, {{.batch = 2, .heads = 2, .qk_dim = 64, .q_len = 9, .k_len = 9,
                            .packed_q = true, .packed_k = true}, .drops_ends = true}},
  {"rows-without-keys", QUICK, {.forward = {.batch = 3, .heads = 2, .qk_dim = 64, .flags = CAUSAL,
                                            .q_lens = LENGTHS(76, 34, 146), .packed_k = true,
                                            .k_lens = LENGTHS(1, 1, 1)}}},
  {"empty-sequences", LARGE, {.forward = {.batch = 4, .heads = 4, .kv_heads = 1, .qk_dim = 256,
                                          .q_lens = LENGTHS(0, 1208, 840, 0), .packed_k = true,
                                          .k_lens = LENGTHS(2538, 1742, 840, 3072)}}},
  {"tokens-of-no-sequence", QUICK, {{.batch = 4, .heads = 2, .kv_heads = 1, .qk_dim = 64,
                                     .q_lens = LENGTHS(130, 70, 5, 300), .k_len = 90,
                                     .k_lens = LENGTHS(200, 131, 20, 9), .packed_k = true,
                                     .sinks = RAFTER_BF16}, .drops_ends = true}},
  {"poisoned-tails", QUICK, {.forward = {.batch = 4, .heads = 2, .qk_dim = 128, .q_len = 33,
                                         .k_len = 150, .k_lens = LENGTHS(32, 0, 129, 48)}}},
  {"window-both-sides", SMALL, {.forward = {.heads = 1, .qk_dim = 64, .q_len = 500, .k_len = 450,
                                            .flags = LEFT | RIGHT, .window_left = 140,
                                            .window_right = 65}}},
  {"window-hides-keys", SMALL, {.forward = {.heads = 2, .qk_dim = 64, .q_len = 70, .k_len = 700,
                                            .flags = LEFT | CAUSAL, .window_left = 33}}},
  {"window-of-one-key", SMALL, {{.heads = 2, .qk_dim = 64, .q_len = 257, .k_len = 257,
                                 .flags = LEFT | CAUSAL}, .d_lse = true}},
  {"window-widest", SMALL, {.forward = {.heads = 1, .qk_dim = 64, .q_len = 70, .k_len = 200,
                                        .flags = LEFT | RIGHT, .window_left = INT32_MAX,
                                        .window_right = INT32_MAX}}},
  {"top-left", SMALL, {.forward = {.batch = 2, .heads = 1, .qk_dim = 64, .q_lens = LENGTHS(300, 40),
                                   .k_len = 150, .flags = CAUSAL | RAFTER_ATTENTION_TOP_LEFT}}},
  {"heads-28-4", SMALL, {{.heads = 28, .kv_heads = 4, .qk_dim = 128, .q_len = 19, .k_len = 70,
                          .flags = CAUSAL}, .deterministic = true}},
  {"heads-71-1", SMALL, {.forward = {.heads = 71, .kv_heads = 1, .qk_dim = 64, .q_len = 2,
                                     .k_len = 140}}},
  {"hints-too-small", SMALL, {.forward = {.batch = 3, .heads = 1, .qk_dim = 64, .flags = CAUSAL,
                                          .q_lens = LENGTHS(5, 300, 129), .packed_k = true,
                                          .k_lens = LENGTHS(700, 300, 129), .max_seqlen_q = 1,
                                          .max_seqlen_k = 1}}},
  {"softcap-and-sinks", QUICK, {{.heads = 4, .kv_heads = 2, .qk_dim = 64, .q_len = 100, .k_len = 140,
                                 .flags = CAUSAL, .softcap = 3, .sinks = RAFTER_F16},
                                .d_lse = true}},
  {"scale-zero", SMALL, {.forward = {.heads = 1, .qk_dim = 64, .q_len = 150, .k_len = 150,
                                     .flags = CAUSAL | RAFTER_ATTENTION_SCALE}}},
  {"scale-negative", SMALL, {.forward = {.heads = 1, .qk_dim = 64, .q_len = 150, .k_len = 170,
                                         .flags = CAUSAL, .scale = -0.25F}}},
  {"scores-large", SMALL, {.forward = {.heads = 1, .qk_dim = 128, .q_len = 70, .k_len = 300,
                                       .deviation = 6}}},
  {"d-out-transposed", QUICK, {{.batch = 2, .heads = 3, .qk_dim = 72, .q_len = 131, .k_len = 40},
                               .d_out = RF_D_OUT_TRANSPOSED}},
  {"d-out-broadcast", SMALL, {{.batch = 2, .heads = 2, .qk_dim = 64, .q_lens = LENGTHS(140, 3),
                               .k_len = 70}, .d_out = RF_D_OUT_BROADCAST}},
  {"d-out-unaligned", SMALL, {{.heads = 2, .qk_dim = 128, .q_len = 70, .k_len = 70},
                              .d_out = RF_D_OUT_UNALIGNED}},
  {"d-out-far", LARGE, {{.heads = 2, .qk_dim = 128, .q_len = 300, .k_len = 200},
                        .d_out = RF_D_OUT_FAR}},
  {"many-sequences", LARGE, {.forward = {.batch = 70000, .heads = 1, .qk_dim = 8, .q_len = 2,
                                         .k_len = 3}}},
  {"many-packed-sequences", LARGE, {.forward = {.batch = 3000, .heads = 2, .qk_dim = 32,
                                                .q_len = 20, .k_len = 40, .ragged_q = true,
                                                .ragged_k = true, .packed_k = true,
                                                .flags = CAUSAL}}},
  {"long", LARGE, {.forward = {.batch = 2, .heads = 8, .kv_heads = 4, .qk_dim = 128, .q_len = 2700,
                               .k_len = 2700, .flags = CAUSAL}}},
  /* More tasks than SMs, which is when the order of their sums would vary. */
  {"long-deterministic", LARGE, {{.batch = 3, .heads = 8, .kv_heads = 4, .qk_dim = 128,
                                  .q_len = 1500, .k_len = 1900, .sinks = RAFTER_F32},
                                 .deterministic = true}},
  {"long-window-deterministic", LARGE, {{.batch = 6, .heads = 8, .qk_dim = 64, .q_len = 1700,
                                         .k_len = 1700, .ragged_q = true, .ragged_k = true,
                                         .packed_k = true, .flags = CAUSAL | LEFT,
                                         .window_left = 500}, .deterministic = true}},
  {"long-256-deterministic", LARGE, {{.batch = 2, .heads = 8, .qk_dim = 256, .q_len = 1100,
                                      .k_len = 1100, .flags = CAUSAL}, .deterministic = true}},
};
/* clang-format on */

static const int swept_dims[][2] = {{64, 64}, {128, 128}, {192, 128}, {160, 176}, {256, 256}};

/* Each pair of dims runs in both dtypes, with and without a soft cap and determinism. */
enum { SWEPT_OPTIONS = 8, SWEPT_COUNT = RF_COUNT(swept_dims) * SWEPT_OPTIONS, DRAWN_COUNT = 24 };

static rf_backward_spec swept_case(int index, rf_case *description) {
  static const int q_lens[] = {141, 2};
  static const int k_lens[] = {200, 133};
  const int *dims = swept_dims[index / SWEPT_OPTIONS];
  const rafter_dtype dtype = index & 1 ? RAFTER_F16 : RAFTER_BF16;
  const bool capped = index & 2;
  const bool deterministic = index & 4;
  snprintf(description->name, sizeof description->name, "dims-%d-%d-%s%s%s", dims[0], dims[1],
           rafter_dtype_name(dtype), capped ? "-softcap" : "",
           deterministic ? "-deterministic" : "");
  description->quick = dtype == RAFTER_BF16 && !capped;
  /* The cpu back end has one path for all of them. */
  description->gpu_only = deterministic || capped != (dtype == RAFTER_F16);
  return (rf_backward_spec){{.batch = 2,
                             .heads = 2,
                             .kv_heads = 1,
                             .qk_dim = dims[0],
                             .v_dim = dims[1],
                             .q_lens = q_lens,
                             .k_lens = k_lens,
                             .dtype = dtype,
                             .softcap = capped ? 5 : 0,
                             .flags = CAUSAL},
                            .deterministic = deterministic};
}

static rf_backward_spec drawn_case(uint64_t seed) {
  rf_random random = {.seed = ~seed};
  rf_backward_spec spec = {.forward = rf_attention_random_spec(seed)};
  spec.forward.fp8 = RF_FP8_NONE;
  spec.forward.page_size = 0;
  if (rf_random_next(&random) % 2)
    spec.d_out = (rf_d_out_layout)rf_random_between(&random, 0, RF_D_OUT_UNALIGNED);
  spec.d_lse = rf_random_next(&random) % 3 == 0;
  spec.deterministic = rf_random_next(&random) % 3 == 0;
  return spec;
}

static rf_backward_spec case_at(int index, uint64_t seed, rf_case *description) {
  *description = (rf_case){0};
  const int drawn = index - RF_COUNT(listed) - SWEPT_COUNT;
  if (drawn >= 0) {
    snprintf(description->name, sizeof description->name, "drawn-%d", drawn);
    description->gpu_only = drawn >= DRAWN_COUNT / 3;
    return drawn_case(rf_random_bits(seed, (uint64_t)drawn));
  }
  if (index >= RF_COUNT(listed)) return swept_case(index - RF_COUNT(listed), description);
  snprintf(description->name, sizeof description->name, "%s", listed[index].name);
  description->quick = listed[index].size == QUICK;
  description->gpu_only = listed[index].size == LARGE;
  return listed[index].spec;
}

static int count_cases(void) { return RF_COUNT(listed) + SWEPT_COUNT + DRAWN_COUNT; }

static void describe_case(int index, rf_case *description) { case_at(index, 0, description); }

static rafter_status run_case(const rf_rig *rig, int index, rf_outcome *outcome) {
  rf_case description;
  const rf_backward_spec spec = case_at(index, rig->seed, &description);
  rf_backward_call call;
  RF_TRY(rf_backward_make(rig, &spec, rig->seed + (uint64_t)index, &call));
  return rf_backward_check_plans(rig, &call, outcome);
}

const rf_suite rf_attention_backward_suite = {count_cases, describe_case, run_case};
