#include "lab/input/presets.h"

#define HEADER "group,name,experts,top_k,hidden,intermediate,tokens,expert_format,routing,dtype\n"

#define MIXTRAL "Mixtral,8,2,4096,14336"
#define QWEN3 "Qwen3-30B-A3B,128,8,2048,768"
#define DEEPSEEK "DeepSeek-V3,256,8,7168,2048"

/* `options` is the expert format and the routing. */
#define FEW_TOKENS(group, layer, options)                                                          \
  group "," layer ",1," options "\n" group "," layer ",32," options "\n"
#define MANY_TOKENS(group, layer, options)                                                         \
  group "," layer ",512," options "\n" group "," layer ",4096," options "\n" group "," layer       \
        ",16384," options "\n"
#define ALL_TOKENS(group, layer, options)                                                          \
  FEW_TOKENS(group, layer, options) MANY_TOKENS(group, layer, options)
#define EACH_LAYER(TOKENS, group, options)                                                         \
  TOKENS(group, MIXTRAL, options) TOKENS(group, QWEN3, options) TOKENS(group, DEEPSEEK, options)

#define SPEED EACH_LAYER(ALL_TOKENS, "bf16", ",")

static void vary_sizes(json_t *record, rf_random *random) {
  rf_jitter_size(record, "tokens", 1, random);
  rf_jitter_size(record, "experts", 1, random);
  rf_jitter_size(record, "hidden", 64, random);
  rf_jitter_size(record, "intermediate", 64, random);
}

static void vary_option(json_t *record, int turn) {
  switch (turn % 7) {
  case 0: rf_set_text(record, "routing", "skewed"); break;
  case 1: rf_set_text(record, "router", "deepseek-v3"); break;
  case 2: rf_set_text(record, "activation", "geglu"); break;
  case 3: rf_set_text(record, "biases", "1"); break;
  case 4: rf_set_text(record, "interleaved", "1"); break;
  case 5: rf_set_text(record, "dtype", "fp16"); break;
  default: rf_set_preset_size(record, "shared", rf_preset_size(record, "intermediate"));
  }
}

#define TRAINING_TOKENS(layer) "bf16," layer ",4096,,\nbf16," layer ",16384,,\n"
#define TRAINING                                                                                   \
  TRAINING_TOKENS(MIXTRAL) TRAINING_TOKENS(QWEN3) "bf16,SonicMoE,128,8,4096,512,32768,,\n"

const rf_preset rf_moe_backward_presets[] = {
    {.name = "speed",
     .summary = "two BF16 layers at 4096 and 16384 tokens, and SonicMoE's shape",
     .csv = HEADER TRAINING},
    {.name = "neighbours",
     .summary = "each case of speed, then seeded sizes near it, then one more option",
     .csv = HEADER TRAINING,
     .vary_sizes = vary_sizes,
     .vary_option = vary_option},
    {0},
};

const rf_preset rf_moe_presets[] = {
    {.name = "speed", .summary = "three BF16 layers, from 1 to 16384 tokens", .csv = HEADER SPEED},
    {.name = "decode",
     .summary = "those at 1 and 32 tokens",
     .csv = HEADER EACH_LAYER(FEW_TOKENS, "bf16", ",")},
    {.name = "fp8",
     .summary = "the cases of speed, with FP8 experts in blocks",
     .csv = HEADER EACH_LAYER(ALL_TOKENS, "fp8", "fp8,")},
    {.name = "nvfp4",
     .summary = "the cases of decode, with NVFP4 experts",
     .csv = HEADER EACH_LAYER(FEW_TOKENS, "nvfp4", "nvfp4,")},
    {.name = "uneven",
     .summary = "from 512 tokens on: a skewed routing, and all tokens to the same experts",
     .csv = HEADER EACH_LAYER(MANY_TOKENS, "skewed", ",skewed")
         EACH_LAYER(MANY_TOKENS, "same", ",same")},
    {.name = "neighbours",
     .summary = "each case of speed, then seeded sizes near it, then one more option",
     .csv = HEADER SPEED,
     .vary_sizes = vary_sizes,
     .vary_option = vary_option},
    {.name = "hopper-h100",
     .summary = "BF16: 2048 tokens, top 8 of 256 experts, hidden and intermediate 4096",
     .csv = HEADER ",,256,8,4096,4096,2048,,,bf16\n",
     .is_published = true},
    {.name = "ampere-a100",
     .summary = "FP16: 1024 tokens, top 4 of 128 experts, hidden and intermediate 4096",
     .csv = HEADER ",,128,4,4096,4096,1024,,,fp16\n",
     .is_published = true},
    {0},
};
