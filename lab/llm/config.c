#include "lab/llm/config.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>

#include "lab/built_in.h"
#include "lab/input/json_file.h"
#include "lab/input/text_file.h"

/* Takes a list's first key, and returns false at its end. */
static bool next_key(const char **keys, rf_text *key) {
  const size_t length = strcspn(*keys, " ");
  snprintf(key->text, sizeof key->text, "%.*s", (int)length, *keys);
  *keys += length + ((*keys)[length] == ' ');
  return length > 0;
}

/* A default of "=key" is the family's own name for the setting. */
static const json_t *follow_default(const rf_config *c, const json_t *value, rf_text *key) {
  const char *text = json_string_value(value);
  if (!text || text[0] != '=') return value;
  snprintf(key->text, sizeof key->text, "%s", text + 1);
  const json_t *own = json_object_get(c->text, key->text);
  return own ? own : json_object_get(c->defaults, key->text);
}

/* A null in the file hides the family's default, as it does in transformers. */
static const json_t *find(const rf_config *c, const char *keys, rf_text *key) {
  for (const char *rest = keys; !c->is_known && next_key(&rest, key);)
    json_object_set(c->asked, key->text, json_true());
  const json_t *const places[] = {c->text, c->defaults};
  bool has_null = false;
  for (int i = 0; i < RF_COUNT(places) && !has_null; i++)
    for (const char *rest = keys; next_key(&rest, key);) {
      const json_t *value = json_object_get(places[i], key->text);
      if (places[i] == c->defaults) value = follow_default(c, value, key);
      if (value && !json_is_null(value)) return value;
      has_null |= value != NULL;
    }
  next_key(&keys, key);
  return NULL;
}

const json_t *rf_config_value(const rf_config *config, const char *keys) {
  rf_text key;
  return find(config, keys, &key);
}

static bool is_in_use(const json_t *value) {
  if (json_is_string(value)) return !rf_same_name(json_string_value(value), "false");
  if (json_is_number(value)) return json_number_value(value) != 0;
  return json_is_true(value) || json_array_size(value) || json_object_size(value);
}

rf_text rf_config_key_in_use(const rf_config *config, const char *keys) {
  rf_text key;
  while (next_key(&keys, &key) && !is_in_use(rf_config_value(config, key.text))) continue;
  return key;
}

void rf_config_refuse(rf_config *config, const char *keys, const char *format, ...) {
  if (config->status != RAFTER_OK) return;
  char advice[200];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(advice, sizeof advice, format, arguments);
  va_end(arguments);
  rf_text key;
  const json_t *value = find(config, keys, &key);
  char *shown = json_dumps(value, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
  if (json_is_number(value)) snprintf(shown, strlen(shown) + 1, "%.15g", json_number_value(value));
  config->status = RF_FAIL(RAFTER_FILE_ERROR, "%s: %s is %.60s; it must be %s", config->source,
                           key.text, shown ? shown : "missing", advice);
  free(shown);
}

static double number_in(const json_t *value) {
  const char *text = json_string_value(value);
  if (text && text[0] && !text[strspn(text, "0123456789")]) return strtod(text, NULL);
  return json_is_number(value) ? json_number_value(value) : NAN;
}

static int64_t read_integer(rf_config *c, const char *keys, int64_t least, int64_t most) {
  const double number = number_in(rf_config_value(c, keys));
  if (number == floor(number) && number >= (double)least && number <= (double)most)
    return (int64_t)number;
  rf_config_refuse(c, keys, "a whole number from %" PRId64 " to %" PRId64, least, most);
  return 1;
}

int64_t rf_config_size(rf_config *config, const char *keys, int64_t most) {
  return read_integer(config, keys, 1, most);
}

int64_t rf_config_count(rf_config *config, const char *keys, int64_t most, int64_t usual) {
  return rf_config_value(config, keys) ? read_integer(config, keys, 0, most) : usual;
}

const char *rf_config_text(rf_config *config, const char *keys, const char *usual) {
  const json_t *value = rf_config_value(config, keys);
  if (value && !json_is_string(value)) rf_config_refuse(config, keys, "a string");
  return json_is_string(value) ? json_string_value(value) : usual;
}

const json_t *rf_config_list(rf_config *config, const char *keys) {
  const json_t *value = rf_config_value(config, keys);
  if (value && !json_is_array(value)) rf_config_refuse(config, keys, "a list");
  return json_is_array(value) ? value : NULL;
}

static json_t *find_family(json_t *families, const char *type) {
  const char *name = NULL;
  json_t *family = NULL;
  json_object_foreach(families, name, family) {
    rf_text of_text;
    snprintf(of_text.text, sizeof of_text.text, "%s_text", name);
    if (rf_same_name(type, name) || rf_same_name(type, of_text.text)) return family;
  }
  return NULL;
}

static void add_defaults(rf_config *c) {
  json_t *table = json_loads(rf_built_in_text("data/model_families.json"), 0, NULL);
  json_t *families = json_object_get(table, "families");
  json_t *family = find_family(families, c->type);
  c->is_known = family != NULL;
  while (family) {
    json_object_update_missing(c->defaults, family);
    const char *like = rf_get_text(family, "like");
    family = like ? json_object_get(families, like) : NULL;
  }
  json_decref(table);
}

/* A model with images or sound keeps its language model apart, but for a few settings. */
static void find_language_model(rf_config *c) {
  static const char *const nests[] = {"thinker_config", "text_config", "llm_config",
                                      "language_config"};
  static const char *const inherited[] = {"model_type", "tie_word_embeddings", "torch_dtype",
                                          "dtype",      "quantization_config", "vocab_size"};
  c->text = c->root;
  for (int i = 0; i < RF_COUNT(nests); i++) {
    json_t *inner = json_object_get(c->text, nests[i]);
    if (!json_is_object(inner)) continue;
    for (int j = 0; j < RF_COUNT(inherited); j++)
      if (!json_object_get(inner, inherited[j]))
        json_object_set(inner, inherited[j], json_object_get(c->text, inherited[j]));
    c->text = inner;
  }
}

rafter_status rf_config_open(const char *path, rf_config *config) {
  *config = (rf_config){
      .source = rf_source_name(path), .defaults = json_object(), .asked = json_object()};
  RF_TRY(rf_read_json_file(path, &config->root));
  find_language_model(config);
  config->type = rf_config_text(config, "model_type", NULL);
  if (config->type) add_defaults(config);
  return config->status;
}

void rf_config_close(rf_config *config) {
  json_decref(config->root);
  json_decref(config->defaults);
  json_decref(config->asked);
}
