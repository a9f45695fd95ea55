/* The section of guidelines. Each rule's figures come from the model, for each GPU. */
#include <math.h>
#include <string.h>

#include "lab/study/sections.h"

#define WEIGHTS "n=7168 k=8192 "
#define DECODE "batch=64 heads=32 kv_heads=8 head_dim=128 q_len=1 kv_len=8192 "
#define PREFILL "batch=4 heads=32 head_dim=128 q_len=8192 "

/* The figure is `key` of the case, or else the time of `before` over the case's. */
static const struct rule {
  const char *advice, *figure;
  const rf_analysis *analysis;
  const char *options, *key, *before;
} rules[] = {
    {"Batch tokens up to the tipping point: until then they cost little.",
     "The tipping point in tokens, for 7168 × 8192 in BF16", &rf_gemm_analysis, WEIGHTS "m=16",
     .key = "tipping_m"},
    {"Below it, shrink the weights, with or without FP4 instructions.",
     "Gain from NVFP4 weights, at 16 tokens", &rf_gemm_analysis, WEIGHTS "m=16 weight_format=nvfp4",
     .before = WEIGHTS "m=16"},
    {"Above it, only a narrower instruction helps.", "Gain from NVFP4 operands, at 8192 tokens",
     &rf_gemm_analysis, WEIGHTS "m=8192 dtype=nvfp4", .before = WEIGHTS "m=8192"},
    {"Keep instructions wide, or take operand A from registers or TMEM.",
     "The N from which arithmetic outlasts the feed", &rf_gemm_analysis, WEIGHTS "m=8192",
     .key = "tipping_instruction_n"},
    {"Swap the operands when tokens are few, but expect little where memory is the limit.",
     "Gain from SwapAB, with NVFP4 weights and 16 tokens", &rf_gemm_analysis,
     WEIGHTS "m=16 weight_format=nvfp4", .key = "swap_gain"},
    {"Fuse narrow chains of products.", "Gain, from width 256 through 1024 to 256",
     &rf_chain_analysis, "m=65536 k=256 inner=1024 n=256", .key = "gain"},
    {"In decode, shrink the cache.", "Gain from an FP8 cache, for 64 sequences of 8192",
     &rf_attention_analysis, DECODE "kv_dtype=fp8", .before = DECODE},
    {"In prefill, the softmax caps what FP8 can give.", "Gain from FP8, at length 8192",
     &rf_attention_analysis, PREFILL "dtype=fp8", .before = PREFILL},
    {"Keep experts within one NVLink domain, and overlap their exchanges in chunks.",
     "Gain from overlap, for DeepSeek-V3's layer on 8 GPUs", &rf_moe_analysis,
     "tokens=4096 experts=256 top_k=8 hidden=7168 intermediate=2048 dtype=fp8 gpus=8",
     .key = "overlap_gain"},
    {"Compress only what crosses a slow link.", "GB/s of a link below which LZ4 at 3:1 pays",
     &rf_decompression_analysis, "bytes=1GiB", .key = "break_even_gb_per_s"},
};

static double first_value(const rf_study *study, const struct rule *rule, const char *gpu,
                          const char *options, const char *key) {
  const json_t *row = json_array_get(rf_predicted_on(study, rule->analysis, gpu, options), 0);
  return json_is_number(json_object_get(row, key)) ? rf_get_number(row, key) : NAN;
}

static double figure_of(const rf_study *study, const struct rule *rule, const char *gpu) {
  if (rule->key) return first_value(study, rule, gpu, rule->options, rule->key);
  return first_value(study, rule, gpu, rule->before, "predicted_us") /
         first_value(study, rule, gpu, rule->options, "predicted_us");
}

static void add_rule(const rf_study *study, const struct rule *rule, json_t *row) {
  const bool is_gain = !rule->key || strstr(rule->key, "gain");
  rf_set_text(row, "guideline", "%s", rule->advice);
  rf_set_text(row, "figure", "%s", rule->figure);
  for (int g = 0; g < study->gpus->count; g++) {
    const char *gpu = study->gpus->platforms[g]->name;
    const double figure = figure_of(study, rule, gpu);
    if (is_gain || !isfinite(figure))
      rf_set_number(row, gpu, figure);
    else
      rf_set_integer(row, gpu, llround(figure));
  }
}

void rf_write_guidelines(rf_study *study) {
  json_t *rows = rf_keep(study, json_array());
  rf_section(study->document, "guidelines", "Guidelines");
  rf_column *columns =
      rf_add_open_table(study->document, "guidelines", RF_PREDICTED, 2 + study->gpus->count, rows,
                        "What to do, and what it is worth on each GPU that can.");
  if (!columns) return;
  columns[0] = (rf_column){"guideline", "guideline", RF_PLAIN};
  columns[1] = (rf_column){"figure", "figure", RF_PLAIN};
  for (int g = 0; g < study->gpus->count; g++) {
    const char *gpu = study->gpus->platforms[g]->name;
    columns[2 + g] = (rf_column){gpu, gpu, RF_RATIO};
  }
  for (int i = 0; i < RF_COUNT(rules); i++) add_rule(study, &rules[i], rf_add_row(rows));
}
