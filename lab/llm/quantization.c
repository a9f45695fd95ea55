#include "lab/llm/quantization.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "lab/input/json_file.h"

enum { UNQUANTIZED = 0, NO_MATCH = -1 };

/* What checkpoints put before the language model's own names. */
static const char *const prefixes[] = {
    "model.language_model.", "language_model.model.", "language_model.", "model.", "backbone.", ""};

rf_weight_format rf_format_of(rf_precision precision) {
  rf_weight_format format = {
      .bytes = rf_precision_bytes(precision), .is_known = true, .precision = precision};
  snprintf(format.name, sizeof format.name, "%s", rf_choice_name(rf_precisions, (int)precision));
  return format;
}

/* A group has a 16-bit scale, and perhaps a zero point. */
static rf_weight_format integer_format(double bits, double group, bool has_zeros) {
  rf_weight_format format = {.bytes = bits / 8};
  if (group >= 1) format.bytes += (2 + (has_zeros ? bits / 8 : 0)) / group;
  snprintf(format.name, sizeof format.name, "int%.0f", bits);
  return format;
}

static rafter_status add_format(rf_llm_formats *q, rf_weight_format format, int *index) {
  for (*index = 0; *index < q->format_count; ++*index) {
    const rf_weight_format *old = &q->formats[*index];
    if (!strcmp(old->name, format.name) && old->bytes == format.bytes &&
        old->keeps_activations == format.keeps_activations)
      return RAFTER_OK;
  }
  if (q->format_count == RF_MOST_FORMATS)
    return RF_FAIL(RAFTER_FILE_ERROR, "%s: the limit is %d formats", q->source, RF_MOST_FORMATS);
  q->formats[q->format_count++] = format;
  return RAFTER_OK;
}

static rafter_status refuse_method(const rf_llm_formats *q, const char *name) {
  return RF_FAIL(RAFTER_FILE_ERROR,
                 "%s: the quantisation \"%.60s\" is not known; give --dtype for the weights",
                 q->source, name ? name : "");
}

/* Python's \d and (?: have other spellings in POSIX. Counts and back-references are left out, since
 * they can take any time to match. */
static bool compile_expression(const char *python, regex_t *expression) {
  char posix[1024] = "^(";
  size_t length = strlen(posix);
  for (const char *at = python; *at; at++) {
    const bool is_escape = *at == '\\' && at[1];
    if (*at == '{' || (is_escape && isdigit((unsigned char)at[1]))) return false;
    const bool is_digit = is_escape && at[1] == 'd';
    length += (size_t)snprintf(posix + length, sizeof posix - length, "%.*s",
                               is_digit ? 5 : 1 + is_escape, is_digit ? "[0-9]" : at);
    at += strncmp(at, "(?:", 3) ? is_escape : 2;
  }
  snprintf(posix + length, sizeof posix - length, ")");
  return regcomp(expression, posix, REG_EXTENDED | REG_NOSUB) == 0;
}

static rafter_status add_rule(rf_llm_formats *q, const char *modules, int format) {
  if (!modules) return RF_FAIL(RAFTER_FILE_ERROR, "%s: a module's name is no string", q->source);
  const bool is_expression = strncmp(modules, "re:", 3) == 0;
  if (!is_expression && !strpbrk(modules, "*?[")) {
    const char *const *prefix = prefixes;
    while (strncmp(modules, *prefix, strlen(*prefix)) != 0) prefix++;
    rf_set_integer(q->by_name, modules + strlen(*prefix), format);
    return RAFTER_OK;
  }
  struct rf_module_pattern *pattern = &q->patterns[q->pattern_count];
  if (q->pattern_count == RF_MOST_PATTERNS || strlen(modules) + 2 >= sizeof pattern->glob)
    return RF_FAIL(RAFTER_FILE_ERROR, "%s: the limit is %d patterns of modules, of %zu bytes each",
                   q->source, RF_MOST_PATTERNS, sizeof pattern->glob - 3);
  if (!is_expression)
    snprintf(pattern->glob, sizeof pattern->glob, "%s", modules);
  else if (!compile_expression(modules + 3, &pattern->expression))
    return RF_FAIL(RAFTER_FILE_ERROR,
                   "%s: cannot follow the pattern \"%s\"; give --dtype for the weights", q->source,
                   modules);
  pattern->format = format;
  q->pattern_count++;
  return RAFTER_OK;
}

static bool has_word(const char *text, const char *word) {
  for (; text && *text; text++)
    if (strncasecmp(text, word, strlen(word)) == 0) return true;
  return false;
}

/* ModelOpt's quant_algo, or the quant_method of transformers. */
static rafter_status read_method(rf_llm_formats *q, const json_t *settings, int *index) {
  const char *name = rf_get_text(settings, "quant_algo");
  if (!name) name = rf_get_text(settings, "quant_method");
  const double group = rf_get_number(settings, "group_size");
  double bits = rf_get_number(settings, "bits");
  if (has_word(name, "int4") || has_word(name, "w4a8_awq")) bits = 4;
  if (has_word(name, "int8") || json_is_true(json_object_get(settings, "load_in_8bit"))) bits = 8;
  rf_weight_format format;
  if (has_word(name, "mxfp4"))
    format = rf_format_of(RF_MXFP4);
  else if (has_word(name, "nvfp4"))
    format = rf_format_of(RF_NVFP4);
  else if (has_word(name, "fp8") && !has_word(name, "mxfp8"))
    format = rf_format_of(RF_FP8);
  else if (bits >= 1 && bits <= 8)
    format = integer_format(bits, group, true);
  else
    return refuse_method(q, name);
  const json_t *block = json_object_get(settings, "weight_block_size");
  const double area =
      json_number_value(json_array_get(block, 0)) * json_number_value(json_array_get(block, 1));
  if (area >= 1) format.bytes += sizeof(float) / area;
  format.keeps_activations = has_word(name, "a16");
  return add_format(q, format, index);
}

/* One of compressed-tensors' config_groups. */
static rafter_status read_group(rf_llm_formats *q, const json_t *group) {
  const json_t *weights = json_object_get(group, "weights");
  const double bits = rf_get_number(weights, "num_bits");
  const double size = rf_get_number(weights, "group_size");
  const bool is_float = has_word(rf_get_text(weights, "type"), "float");
  if (is_float ? bits != 4 && bits != 8 : bits < 1 || bits > 8)
    return refuse_method(q, "config_groups");
  rf_weight_format format =
      is_float ? rf_format_of(bits == 8    ? RF_FP8
                              : size == 32 ? RF_MXFP4
                                           : RF_NVFP4)
               : integer_format(bits, size, json_is_false(json_object_get(weights, "symmetric")));
  format.keeps_activations = !json_is_object(json_object_get(group, "input_activations"));
  int index = 0;
  RF_TRY(add_format(q, format, &index));
  const json_t *targets = json_object_get(group, "targets");
  if (json_array_size(targets) == 0) q->usual = index;
  for (size_t i = 0; i < json_array_size(targets); i++) {
    const char *target = json_string_value(json_array_get(targets, i));
    if (target && strcmp(target, "Linear") == 0)
      q->usual = index;
    else
      RF_TRY(add_rule(q, target, index));
  }
  return RAFTER_OK;
}

static rafter_status read_formats(rf_llm_formats *q, const json_t *settings) {
  json_t *layers = json_object_get(settings, "quantized_layers");
  json_t *groups = json_object_get(settings, "config_groups");
  const char *name = NULL;
  json_t *entry = NULL;
  json_object_foreach(layers, name, entry) {
    int index = 0;
    RF_TRY(read_method(q, entry, &index));
    RF_TRY(add_rule(q, name, index));
  }
  if (json_object_size(layers)) return RAFTER_OK;
  json_object_foreach(groups, name, entry) RF_TRY(read_group(q, entry));
  if (json_object_size(groups)) return RAFTER_OK;
  q->experts_only = has_word(rf_get_text(settings, "quant_method"), "mxfp4");
  return read_method(q, settings, &q->usual);
}

static rafter_status read_settings(rf_llm_formats *q, const json_t *settings) {
  static const char *const exclusions[] = {"exclude_modules", "ignore", "ignored_layers",
                                           "modules_to_not_convert", "llm_int8_skip_modules"};
  if (json_object_get(settings, "quantization"))
    settings = json_object_get(settings, "quantization");
  q->has_fp8_cache = has_word(rf_get_text(settings, "kv_cache_quant_algo"), "fp8") ||
                     rf_get_number(json_object_get(settings, "kv_cache_scheme"), "num_bits") == 8;
  if (json_is_null(json_object_get(settings, "quant_algo"))) return RAFTER_OK;
  RF_TRY(read_formats(q, settings));
  for (int i = 0; i < RF_COUNT(exclusions); i++) {
    const json_t *list = json_object_get(settings, exclusions[i]);
    for (size_t j = 0; j < json_array_size(list); j++)
      RF_TRY(add_rule(q, json_string_value(json_array_get(list, j)), UNQUANTIZED));
  }
  return RAFTER_OK;
}

rafter_status rf_read_llm_formats(rf_config *config, const char *beside, const rf_precision *forced,
                                  rf_llm_formats **quantization) {
  rf_llm_formats *q = *quantization = calloc(1, sizeof *q);
  if (!q) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the model's formats");
  q->by_name = json_object();
  const char *dtype = rf_config_text(config, "dtype torch_dtype", "");
  const bool is_fp16 = forced && *forced <= RF_FP16
                           ? *forced == RF_FP16
                           : rf_same_name(dtype, "float16") || rf_same_name(dtype, "torch.float16");
  q->formats[q->format_count++] = rf_format_of(is_fp16 ? RF_FP16 : RF_BF16);
  if (forced) return add_format(q, rf_format_of(*forced), &q->usual);
  const json_t *settings = rf_config_value(config, "quantization_config compression_config");
  q->source = settings ? config->source : beside;
  if (settings) return read_settings(q, settings);
  if (!beside) return RAFTER_OK;
  json_t *file = NULL;
  RF_TRY(rf_read_json_file(beside, &file));
  const rafter_status status = read_settings(q, file);
  json_decref(file);
  return status;
}

void rf_llm_formats_free(rf_llm_formats *quantization) {
  if (!quantization) return;
  for (int i = 0; i < quantization->pattern_count; i++)
    if (!quantization->patterns[i].glob[0]) regfree(&quantization->patterns[i].expression);
  json_decref(quantization->by_name);
  free(quantization);
}

/* An exclusion outweighs any other rule. */
static int stronger(int a, int b) { return a == UNQUANTIZED || b == NO_MATCH ? a : b; }

/* A name stands for any run of a module's words, as "self_attn" and "layers.3.mlp" do. */
static int match_names(const rf_llm_formats *q, const char *module) {
  int found = NO_MATCH;
  for (const char *start = module; *start; start++) {
    if (start > module && start[-1] != '.') continue;
    for (const char *end = start + 1; end[-1]; end++) {
      if (*end && *end != '.') continue;
      const json_t *rule = json_object_getn(q->by_name, start, (size_t)(end - start));
      if (rule) found = stronger(found, (int)json_integer_value(rule));
    }
  }
  return found;
}

static bool matches(const struct rf_module_pattern *pattern, const char *name) {
  if (!pattern->glob[0]) return regexec(&pattern->expression, name, 0, NULL, 0) == 0;
  char within[sizeof pattern->glob + 2];
  snprintf(within, sizeof within, "%s.*", pattern->glob);
  return fnmatch(pattern->glob, name, 0) == 0 || fnmatch(within, name, 0) == 0;
}

rf_weight_format rf_module_format(const rf_llm_formats *q, const char *module,
                                  rf_matrix_role role) {
  int found = match_names(q, module);
  for (int i = 0; i < RF_COUNT(prefixes); i++) {
    char name[256];
    snprintf(name, sizeof name, "%s%s", prefixes[i], module);
    for (int j = 0; j < q->pattern_count && found != UNQUANTIZED; j++)
      if (matches(&q->patterns[j], name)) found = stronger(found, q->patterns[j].format);
  }
  const bool is_usual = role == RF_OF_AN_EXPERT || (role == RF_IN_A_LAYER && !q->experts_only);
  return q->formats[found != NO_MATCH ? found : is_usual ? q->usual : UNQUANTIZED];
}
