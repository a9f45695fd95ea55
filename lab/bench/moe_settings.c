#include "lab/bench/moe_settings.h"

enum { LARGEST_WIDTH = 1 << 20, MOST_TOKENS = 1 << 24 };

const rf_field rf_moe_fields[] = {
    {"tokens", "SIZE", "rows of the input", true},
    {"experts", "SIZE", "routed experts, up to 1024", true},
    {"top_k", "SIZE", "experts for each token, up to 32", true},
    {"hidden", "SIZE", "a token's width", true},
    {"intermediate", "SIZE", "an expert's width", true},
    {"dtype", "NAME", "bf16 (default) or fp16", false},
    {"expert_format", "NAME", "dense (default), fp8 in blocks, fp8-rows, nvfp4 or mxfp4", false},
    {"router", "NAME", "mixtral (default), olmoe, deepseek-v3, nemotron, gpt-oss, llama4 or gemma4",
     false},
    {"activation", "NAME", "swiglu (default), geglu, clamped-swiglu or relu2", false},
    {"routing", "NAME", "uniform (default), skewed, or same for one set of k experts", false},
    {"shared", "SIZE", "a shared expert's width (0: none)", false},
    {"shared_gate", NULL, "scale the shared expert by a sigmoid", false},
    {"biases", NULL, "give the experts biases", false},
    {"interleaved", NULL, "alternate the gate and up rows", false},
    {"transposed", NULL, "store dense weights as [E, K, N]", false},
    {"steps", NULL, "also note the steps, and in a forward pass what each adds to the time", false},
    {.name = "op"},
    {.name = "name"},
    {.name = "group"},
    {0},
};

const rf_column rf_moe_columns[] = {
    {"tokens", "tokens", RF_PLAIN},
    {"experts", "experts", RF_PLAIN},
    {"top_k", "k", RF_PLAIN},
    {"hidden", "hidden", RF_PLAIN},
    {"intermediate", "width", RF_PLAIN},
    {.key = "dtype"},
    {.key = "expert_format"},
    {.key = "router"},
    {.key = "activation"},
    {.key = "routing"},
    {.key = "shared"},
    {.key = "shared_gate"},
    {.key = "biases"},
    {.key = "interleaved"},
    {.key = "transposed"},
    {0},
};

/* The first of each list is the default. */
static const rf_choice dtypes[] = {{"bf16", RAFTER_BF16},
                                   {"bfloat16", RAFTER_BF16},
                                   {"fp16", RAFTER_F16},
                                   {"float16", RAFTER_F16},
                                   {0}};
static const rf_choice formats[] = {
    {"dense", RF_EXPERTS_DENSE}, {"fp8", RF_EXPERTS_FP8_BLOCKS}, {"fp8-rows", RF_EXPERTS_FP8_ROWS},
    {"nvfp4", RF_EXPERTS_NVFP4}, {"mxfp4", RF_EXPERTS_MXFP4},    {0}};
static const rf_choice routers[] = {{"mixtral", RF_ROUTER_MIXTRAL},
                                    {"qwen3", RF_ROUTER_MIXTRAL},
                                    {"olmoe", RF_ROUTER_OLMOE},
                                    {"deepseek-v3", RF_ROUTER_DEEPSEEK_V3},
                                    {"nemotron", RF_ROUTER_NEMOTRON},
                                    {"gpt-oss", RF_ROUTER_GPT_OSS},
                                    {"llama4", RF_ROUTER_LLAMA4},
                                    {"gemma4", RF_ROUTER_GEMMA4},
                                    {0}};
static const rf_choice activations[] = {{"swiglu", RAFTER_SWIGLU},
                                        {"geglu", RAFTER_GEGLU},
                                        {"clamped-swiglu", RAFTER_CLAMPED_SWIGLU},
                                        {"relu2", RAFTER_RELU2},
                                        {0}};
static const rf_choice loads[] = {
    {"uniform", RF_LOAD_UNIFORM}, {"skewed", RF_LOAD_SKEWED}, {"same", RF_LOAD_SAME}, {0}};

enum { DTYPE, FORMAT, ROUTER, ACTIVATION, LOAD, NAMED_FIELDS };

static const struct {
  const char *key;
  const rf_choice *choices;
} named_fields[NAMED_FIELDS] = {[DTYPE] = {"dtype", dtypes},
                                [FORMAT] = {"expert_format", formats},
                                [ROUTER] = {"router", routers},
                                [ACTIVATION] = {"activation", activations},
                                [LOAD] = {"routing", loads}};

static rafter_status read_names(const json_t *record, int values[NAMED_FIELDS]) {
  for (int i = 0; i < NAMED_FIELDS; i++) {
    values[i] = named_fields[i].choices[0].value;
    RF_TRY(rf_read_choice(record, named_fields[i].key, named_fields[i].choices, &values[i]));
  }
  return RAFTER_OK;
}

static rafter_status read_size(const json_t *record, const char *name, int low, int high, int step,
                               int *size) {
  int64_t value = low;
  RF_TRY(rf_read_integer(record, name, low, high, &value));
  *size = (int)value;
  return value % step ? rf_refuse_field(record, name, "a multiple of %d", step) : RAFTER_OK;
}

rafter_status rf_moe_read_settings(const json_t *record, rf_moe_spec *s) {
  int names[NAMED_FIELDS];
  RF_TRY(read_names(record, names));
  *s = (rf_moe_spec){.dtype = names[DTYPE],
                     .format = names[FORMAT],
                     .router = names[ROUTER],
                     .activation = names[ACTIVATION],
                     .load = names[LOAD]};
  const int step = rf_expert_width_step(s->format);
  RF_TRY(read_size(record, "tokens", 1, MOST_TOKENS, 1, &s->tokens));
  RF_TRY(read_size(record, "experts", 1, RAFTER_MAX_EXPERTS, 1, &s->experts));
  RF_TRY(read_size(record, "top_k", 1, (int)rf_min(s->experts, RAFTER_MAX_TOP_K), 1, &s->top_k));
  RF_TRY(read_size(record, "hidden", step, LARGEST_WIDTH, step, &s->hidden));
  RF_TRY(read_size(record, "intermediate", step, LARGEST_WIDTH, step, &s->intermediate));
  RF_TRY(read_size(record, "shared", 0, LARGEST_WIDTH, step, &s->shared));
  RF_TRY(rf_read_flag(record, "shared_gate", &s->shared_gate));
  RF_TRY(rf_read_flag(record, "biases", &s->biases));
  RF_TRY(rf_read_flag(record, "interleaved", &s->interleaved));
  RF_TRY(rf_read_flag(record, "transposed", &s->transposed));
  if (s->shared_gate && !s->shared)
    return rf_refuse_field(record, "shared_gate", "0 without a shared expert");
  if (s->interleaved && s->activation == RAFTER_RELU2)
    return rf_refuse_field(record, "interleaved", "0 for relu2, which has no gate");
  if (s->transposed && s->format != RF_EXPERTS_DENSE)
    return rf_refuse_field(record, "transposed", "0 for quantised experts");
  return RAFTER_OK;
}

double rf_expert_weight_count(const rf_moe_spec *spec, int intermediate) {
  return (spec->activation == RAFTER_RELU2 ? 2.0 : 3.0) * spec->hidden * intermediate;
}

double rf_moe_flops(const rf_moe_spec *spec) {
  return 2.0 * spec->tokens *
         (spec->top_k * rf_expert_weight_count(spec, spec->intermediate) +
          rf_expert_weight_count(spec, spec->shared) + (double)spec->experts * spec->hidden);
}

rafter_status rf_moe_describe_case(const json_t *record, json_t *row, double *flops) {
  rf_moe_spec s;
  int names[NAMED_FIELDS];
  RF_TRY(rf_moe_read_settings(record, &s));
  RF_TRY(read_names(record, names));
  *flops = rf_moe_flops(&s);
  json_object_update_new(row, json_pack("{si si si si si si}", "tokens", s.tokens, "experts",
                                        s.experts, "top_k", s.top_k, "hidden", s.hidden,
                                        "intermediate", s.intermediate, "shared", s.shared));
  rf_set_text(row, "shape", "t%d e%d k%d h%d i%d", s.tokens, s.experts, s.top_k, s.hidden,
              s.intermediate);
  for (int i = 0; i < NAMED_FIELDS; i++) {
    const char *name = rf_choice_name(named_fields[i].choices, names[i]);
    rf_set_text(row, named_fields[i].key, "%s", name);
    rf_add_option(row, names[i] != named_fields[i].choices[0].value, "%s", name);
  }
  rf_add_option(row, s.shared, "shared=%d", s.shared);
  const struct {
    const char *key;
    bool set;
  } flags[] = {{"shared_gate", s.shared_gate},
               {"biases", s.biases},
               {"interleaved", s.interleaved},
               {"transposed", s.transposed}};
  for (int i = 0; i < RF_COUNT(flags); i++) {
    json_object_set_new(row, flags[i].key, json_boolean(flags[i].set));
    rf_add_option(row, flags[i].set, "%s", flags[i].key);
  }
  return RAFTER_OK;
}

void rf_moe_shrink_case(json_t *record) {
  rf_shrink_size(record, "tokens", 1024, 1);
  rf_shrink_size(record, "hidden", 128, 32);
  rf_shrink_size(record, "intermediate", 256, 32);
  rf_shrink_size(record, "shared", 256, 32);
}

double rf_tensor_bytes(const rafter_tensor *tensor) {
  const rafter_quantization *q = tensor->quantization;
  return (double)(rf_span_bytes(tensor) +
                  (q ? rf_span_bytes(&q->block_scales) + rf_span_bytes(&q->global_scale) : 0));
}

double rf_mlp_bytes(const rafter_expert_weights *mlp) {
  return rf_tensor_bytes(&mlp->gate_up) + rf_tensor_bytes(&mlp->down) +
         rf_tensor_bytes(&mlp->gate_up_bias) + rf_tensor_bytes(&mlp->down_bias);
}
