#include "lab/input/presets.h"

#define HEADER "group,batch,heads,kv_heads,q_len,kv_len,head_dim,causal,page_size,dtype,kv_dtype\n"

#define FULL_AND_CAUSAL(group, sizes, dtype)                                                       \
  group "," sizes ",0,," dtype "\n" group "," sizes ",1,," dtype "\n"

#define LONG_PREFILL(group, dtype)                                                                 \
  FULL_AND_CAUSAL(group, "1,16,16,16384,16384,128", dtype)                                         \
  FULL_AND_CAUSAL(group, "2,32,8,8192,8192,128", dtype)

#define PREFILL                                                                                    \
  FULL_AND_CAUSAL("prefill", "16,16,16,1024,1024,128", "bf16")                                     \
  FULL_AND_CAUSAL("prefill", "4,16,16,4096,4096,128", "bf16")                                      \
  LONG_PREFILL("prefill", "bf16")                                                                  \
  FULL_AND_CAUSAL("prefill", "4,32,32,4096,4096,64", "bf16")                                       \
  FULL_AND_CAUSAL("prefill", "4,8,8,4096,4096,256", "bf16")

#define PAGED_DECODE(group, batch, length, kv_dtype)                                               \
  group "," batch ",32,8,1," length ",128,0,16,bf16," kv_dtype "\n"

#define LARGE_DECODE(group, kv_dtype)                                                              \
  PAGED_DECODE(group, "1", "131072", kv_dtype)                                                     \
  PAGED_DECODE(group, "16", "4096", kv_dtype)                                                      \
  PAGED_DECODE(group, "64", "8192", kv_dtype)

#define DECODE PAGED_DECODE("decode", "1", "8192", "") LARGE_DECODE("decode", "")
#define PREFILL_FP8 LONG_PREFILL("prefill-fp8", "fp8")
#define DECODE_FP8 LARGE_DECODE("decode-fp8", "fp8")

#define BACKWARD_HEADER "group,batch,heads,kv_heads,q_len,kv_len,head_dim,causal\n"
#define BACKWARD_PAIR(sizes) "backward," sizes ",0\nbackward," sizes ",1\n"
#define BACKWARD                                                                                   \
  BACKWARD_PAIR("4,16,16,4096,4096,128")                                                           \
  BACKWARD_PAIR("2,32,8,8192,8192,128")                                                            \
  BACKWARD_PAIR("4,32,32,4096,4096,64")                                                            \
  BACKWARD_PAIR("4,8,8,4096,4096,256")

static bool is_decode(const json_t *record) { return rf_preset_size(record, "q_len") == 1; }

static void vary_sizes(json_t *record, rf_random *random) {
  rf_jitter_size(record, "batch", 1, random);
  rf_jitter_size(record, "kv_len", 1, random);
  if (!is_decode(record)) rf_set_preset_size(record, "q_len", rf_preset_size(record, "kv_len"));
}

enum { OPTIONS = 7, PAGES_TURN = 4 };

static void vary_option(json_t *record, int turn) {
  switch (turn % OPTIONS) {
  case 0: rf_set_preset_size(record, "window", rf_preset_size(record, "kv_len") / 2); break;
  case 1: rf_set_text(record, "ragged", "1"); break;
  case 2: rf_set_text(record, "sinks", "1"); break;
  case 3: rf_set_text(record, "softcap", "50"); break;
  case PAGES_TURN: rf_set_preset_size(record, "page_size", is_decode(record) ? 64 : 16); break;
  case 5: rf_set_text(record, "dtype", "fp16"); break;
  default: rf_set_text(record, "packed", "1");
  }
}

static void vary_backward_option(json_t *record, int turn) {
  if (turn % OPTIONS == PAGES_TURN)
    rf_set_text(record, "deterministic", "1");
  else
    vary_option(record, turn);
}

const rf_preset rf_attention_backward_presets[] = {
    {.name = "speed",
     .summary = "four BF16 shapes, each full and causal",
     .csv = BACKWARD_HEADER BACKWARD},
    {.name = "neighbours",
     .summary = "each case of speed, then seeded sizes near it, then one more option",
     .csv = BACKWARD_HEADER BACKWARD,
     .vary_sizes = vary_sizes,
     .vary_option = vary_backward_option},
    {0},
};

const rf_preset rf_attention_presets[] = {
    {.name = "speed", .summary = "prefill and decode", .csv = HEADER PREFILL DECODE},
    {.name = "prefill", .summary = "six BF16 shapes, each full and causal", .csv = HEADER PREFILL},
    {.name = "decode",
     .summary = "four BF16 shapes with shuffled pages of 16",
     .csv = HEADER DECODE},
    {.name = "prefill-fp8",
     .summary = "the prefill shapes of 8192 tokens and more, in FP8",
     .csv = HEADER PREFILL_FP8},
    {.name = "decode-fp8",
     .summary = "the three larger decode shapes, with an FP8 cache",
     .csv = HEADER DECODE_FP8},
    {.name = "neighbours",
     .summary = "each case of speed, then seeded sizes near it, then one more option",
     .csv = HEADER PREFILL DECODE,
     .vary_sizes = vary_sizes,
     .vary_option = vary_option},
    {.name = "hopper-h100",
     .summary = "causal BF16: batch 4, 8 heads, length 2048, dim 64",
     .csv = HEADER ",4,8,8,2048,2048,64,1,,bf16\n",
     .is_published = true},
    {.name = "ampere-a100",
     .summary = "causal FP16: batch 4, 16 heads, length 1024, dim 64",
     .csv = HEADER ",4,16,16,1024,1024,64,1,,fp16\n",
     .is_published = true},
    {0},
};
