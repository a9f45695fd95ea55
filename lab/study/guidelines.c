/* The section of guidelines. Each rule's figures come from the model, for each GPU. */
#include <math.h>

#include "lab/study/sections.h"

#define WEIGHTS "n=7168 k=8192 "
#define DECODE "batch=64 heads=32 kv_heads=8 head_dim=128 q_len=1 kv_len=8192 "
#define PREFILL "batch=4 heads=32 head_dim=128 q_len=8192 "

/* The figure is `key` of the case, or the time of `before` over the case's. */
static const struct rule {
  const char *advice, *figure;
  const rf_analysis *analysis;
  const char *options, *key, *before;
  const char *unit;
} rules[] = {
    {"Batch tokens up to the tipping point: until then they cost little.",
     "For BF16 weights of 7168 × 8192 it is", &rf_gemm_analysis, WEIGHTS "m=16", "tipping_m", NULL,
     " tokens"},
    {"Below it, shrink the weights, with or without FP4 instructions.",
     "NVFP4 weights speed 16 tokens by", &rf_gemm_analysis, WEIGHTS "m=16 weight_format=nvfp4",
     NULL, WEIGHTS "m=16", "×"},
    {"Above it, only a narrower instruction helps.", "NVFP4 operands speed 8192 tokens by",
     &rf_gemm_analysis, WEIGHTS "m=8192 dtype=nvfp4", NULL, WEIGHTS "m=8192", "×"},
    {"Keep instructions wide, or take operand A from registers or TMEM.",
     "Arithmetic outlasts the feed from an N of", &rf_gemm_analysis, WEIGHTS "m=8192",
     "tipping_instruction_n", NULL, ""},
    {"Swap the operands when tokens are few, but expect little where memory is the limit.",
     "With NVFP4 weights and 16 tokens, SwapAB gains", &rf_gemm_analysis,
     WEIGHTS "m=16 weight_format=nvfp4", "swap_gain", NULL, "×"},
    {"Fuse narrow chains of products.", "From width 256 through 1024 to 256, fusing gains",
     &rf_chain_analysis, "m=65536 k=256 inner=1024 n=256", "gain", NULL, "×"},
    {"In decode, shrink the cache.", "For 64 sequences of 8192, an FP8 cache gains",
     &rf_attention_analysis, DECODE "kv_dtype=fp8", NULL, DECODE, "×"},
    {"In prefill, the softmax caps what FP8 can give.", "At length 8192, FP8 gains",
     &rf_attention_analysis, PREFILL "dtype=fp8", NULL, PREFILL, "×"},
    {"Keep experts within one NVLink domain, and overlap their exchanges in chunks.",
     "For DeepSeek-V3's layer on 8 GPUs, overlap gains", &rf_moe_analysis,
     "tokens=4096 experts=256 top_k=8 hidden=7168 intermediate=2048 dtype=fp8 gpus=8",
     "overlap_gain", NULL, "×"},
    {"Compress only what crosses a slow link.", "LZ4 at 3:1 pays behind a link of less than",
     &rf_decompression_analysis, "bytes=1GiB", "break_even_gb_per_s", NULL, " GB/s"},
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

void rf_write_guidelines(rf_study *study) {
  static const rf_column columns[] = {
      {"guideline", "guideline", RF_PLAIN}, {"evidence", "what it is worth", RF_PLAIN}, {0}};
  rf_section(study->document, "guidelines", "Guidelines");
  json_t *rows = rf_add_table(study->document, "guidelines", RF_PREDICTED, columns, NULL,
                              "What to do, and its figure on each GPU that can.");
  for (const struct rule *rule = rules; rule < rules + RF_COUNT(rules); rule++) {
    const bool is_gain = rf_same_name(rule->unit, "×");
    char figures[3000] = "";
    size_t used = 0;
    for (int g = 0; g < study->gpus->count && used < sizeof figures; g++) {
      const char *gpu = study->gpus->platforms[g]->name;
      const double figure = figure_of(study, rule, gpu);
      if (isnan(figure)) continue;
      used += (size_t)snprintf(figures + used, sizeof figures - used, "%s %.*f%s on %s",
                               used ? "," : "", is_gain ? 2 : 0, figure, rule->unit, gpu);
    }
    json_t *row = rf_add_row(rows);
    rf_set_text(row, "guideline", "%s", rule->advice);
    if (used) rf_set_text(row, "evidence", "%s%s.", rule->figure, figures);
  }
}
