#include "lab/validate/survey.h"

#include <math.h>

/* A few milliseconds of an H100. */
#define MOST_FLOPS 2.2e12
#define MOST_BYTES 5e9

#define ONE_OF(random, ...)                                                                        \
  (((int64_t[]){                                                                                   \
      __VA_ARGS__})[rf_random_between(random, 0, RF_COUNT(((int64_t[]){__VA_ARGS__})) - 1)])

/* Evenly spread in its logarithm. Half are powers of two, as people choose them. */
static int64_t draw_size(rf_random *random, double low, double high, int64_t step) {
  const double share = (double)rf_random_between(random, 0, 999) / 999;
  const double exponent = log2(low) + share * log2(high / low);
  const bool is_round = rf_random_between(random, 0, 1);
  return rf_round_up(llround(exp2(is_round ? round(exponent) : exponent)), step);
}

static double set_size(json_t *record, const char *name, int64_t size) {
  rf_set_preset_size(record, name, size);
  return (double)size;
}

static void set_mode(json_t *record, int index) {
  static const char *const modes[] = {"dense", "w4a16", "fp8",   "dense",
                                      "w4a4",  "fp8",   "w4a16", "dense"};
  rf_set_text(record, "mode", "%s", modes[index % RF_COUNT(modes)]);
}

static bool draw_gemm(rf_random *random, int index, json_t *record) {
  set_mode(record, index);
  const double m = set_size(record, "m", draw_size(random, 1, 16384, 1));
  const double n = set_size(record, "n", draw_size(random, 768, 32768, 128));
  const double k = set_size(record, "k", draw_size(random, 768, 16384, 128));
  return 2 * m * n * k < MOST_FLOPS;
}

/* Each has dozens of plans to time. */
static bool draw_short_gemm(rf_random *random, int index, json_t *record) {
  set_mode(record, index);
  const double m = set_size(record, "m", draw_size(random, 4, 2048, 1));
  const double n = set_size(record, "n", draw_size(random, 2048, 16384, 128));
  const double k = set_size(record, "k", draw_size(random, 2048, 16384, 128));
  return 2 * m * n * k < MOST_FLOPS / 20;
}

static bool draw_attention(rf_random *random, int index, json_t *record) {
  const bool decode = index % 5 < 2, fp8 = index % 4 == 3;
  const int64_t heads = ONE_OF(random, 8, 16, 24, 32, 32, 64);
  set_size(record, "heads", heads);
  const double kv_heads = set_size(record, "kv_heads", heads / ONE_OF(random, 1, 4, 4, 8));
  const double dim = set_size(record, "head_dim", ONE_OF(random, 64, 128, 128, 128, 256));
  const double batch = set_size(record, "batch", draw_size(random, 1, decode ? 256 : 16, 1));
  const int64_t length = draw_size(random, 256, decode ? 131072 : 16384, 1);
  const double keys = set_size(record, "kv_len", length);
  const double queries = set_size(record, "q_len", decode ? 1 : length);
  set_size(record, "causal", decode ? 0 : ONE_OF(random, 0, 1, 1));
  if (fp8) rf_set_text(record, decode ? "kv_dtype" : "dtype", "fp8");
  return 4 * batch * (double)heads * queries * keys * dim < MOST_FLOPS &&
         4 * batch * kv_heads * keys * dim < MOST_BYTES / 2;
}

static bool draw_moe(rf_random *random, int index, json_t *record) {
  static const char *const formats[] = {"dense", "fp8", "dense", "nvfp4"};
  rf_set_text(record, "expert_format", "%s", formats[index % RF_COUNT(formats)]);
  const double tokens = set_size(record, "tokens", draw_size(random, 1, 16384, 1));
  const double experts = set_size(record, "experts", ONE_OF(random, 8, 16, 32, 64, 128, 256));
  const double top_k = set_size(record, "top_k", experts < 32 ? 2 : ONE_OF(random, 4, 6, 8, 8));
  const double hidden = set_size(record, "hidden", draw_size(random, 1536, 7168, 128));
  const double width = set_size(record, "intermediate", draw_size(random, 512, 14336, 128));
  return 6 * tokens * top_k * hidden * width < 2 * MOST_FLOPS &&
         6 * experts * hidden * width < MOST_BYTES;
}

/* Few tokens, where the operands' order matters. */
static bool draw_swapped_gemm(rf_random *random, int index, json_t *record) {
  (void)random;
  static const int sizes[] = {1024, 4096};
  rf_set_text(record, "mode", "dense");
  set_size(record, "m", 8 << index % 5);
  set_size(record, "n", 8192);
  set_size(record, "k", sizes[index / 5]);
  return true;
}

static bool draw_tiled_gemm(rf_random *random, int index, json_t *record) {
  (void)random;
  rf_set_text(record, "mode", "%s", index < 2 ? "dense" : "w4a16");
  set_size(record, "m", index == 1 ? 1024 : 128);
  set_size(record, "n", 6144);
  set_size(record, "k", 4096);
  return true;
}

/* One layer's weights, with the tokens doubling. */
static bool draw_gemm_trend(rf_random *random, int index, json_t *record) {
  (void)random;
  rf_set_text(record, "mode", "dense");
  set_size(record, "m", 8 << index);
  set_size(record, "n", 6144);
  set_size(record, "k", 4096);
  return true;
}

/* One decoding step, with the sequences doubling. */
static bool draw_attention_trend(rf_random *random, int index, json_t *record) {
  (void)random;
  json_object_update_new(record, json_pack("{ss ss ss ss ss}", "heads", "32", "kv_heads", "8",
                                           "head_dim", "128", "q_len", "1", "kv_len", "2048"));
  set_size(record, "batch", 1 << index);
  return true;
}

/* One layer, with four times the tokens in each case. */
static bool draw_moe_trend(rf_random *random, int index, json_t *record) {
  (void)random;
  json_object_update_new(record, json_pack("{ss ss ss ss}", "experts", "64", "top_k", "8", "hidden",
                                           "2048", "intermediate", "1024"));
  set_size(record, "tokens", 1 << 2 * index);
  return true;
}

const rf_survey rf_surveys[] = {
    {"gemm", &rf_gemm_benchmark, false, 128, draw_gemm},
    {"attention", &rf_attention_benchmark, false, 80, draw_attention},
    {"moe", &rf_moe_benchmark, false, 56, draw_moe},
    {"gemm-trend", &rf_gemm_benchmark, false, 10, draw_gemm_trend},
    {"attention-trend", &rf_attention_benchmark, false, 8, draw_attention_trend},
    {"moe-trend", &rf_moe_benchmark, false, 7, draw_moe_trend},
    {"gemm-plans", &rf_gemm_benchmark, true, 32, draw_short_gemm},
    {"gemm-swap", &rf_gemm_benchmark, true, 10, draw_swapped_gemm},
    {"gemm-tiles", &rf_gemm_benchmark, true, 3, draw_tiled_gemm},
    {0},
};

void rf_add_survey(const rf_survey *survey, uint64_t seed, json_t *records) {
  rf_random random = {.seed = rf_random_bits(seed, (uint64_t)(survey - rf_surveys))};
  for (int index = 0; index < survey->cases; index++) {
    json_t *record = rf_add_row(records);
    rf_set_text(record, "group", "%s", survey->name);
    while (!survey->draw(&random, index, record)) continue;
  }
}
