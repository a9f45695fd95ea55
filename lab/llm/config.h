/* The settings of a Hugging Face config.json, with its family's defaults.
 *
 * A setting goes by several keys, so `keys` is a list with spaces between them. The first failure
 * stays in `status`, and later readings give harmless values: check it once, at the end. */
#pragma once

#include "lab/input/fields.h"

typedef struct rf_config {
  const char *source;
  json_t *root, *text; /* The file, and the language model's part of it. */
  json_t *defaults;    /* Empty for a family that is not known. */
  json_t *asked;       /* Its keys are the settings that were looked for. */
  const char *type;    /* Its model_type; NULL if it has none. */
  bool is_known;
  rafter_status status;
} rf_config;

/* Close it whatever the status. */
rafter_status rf_config_open(const char *path, rf_config *config);
void rf_config_close(rf_config *config);

/* NULL if the setting is absent or null. */
const json_t *rf_config_value(const rf_config *config, const char *keys);

/* The first of the keys that is set to anything but false, zero or an empty list; else empty. */
rf_text rf_config_key_in_use(const rf_config *config, const char *keys);

static inline bool rf_config_flag(const rf_config *config, const char *keys) {
  return rf_config_key_in_use(config, keys).text[0];
}

/* From 1 to `most`; the setting must be there. */
int64_t rf_config_size(rf_config *config, const char *keys, int64_t most);

/* From 0 to `most`; `usual` if the setting is absent. */
int64_t rf_config_count(rf_config *config, const char *keys, int64_t most, int64_t usual);

const char *rf_config_text(rf_config *config, const char *keys, const char *usual);

/* NULL if the setting is absent. */
const json_t *rf_config_list(rf_config *config, const char *keys);

/* Fails with the file, the setting and its value, and then "it must be " and the formatted text. */
void rf_config_refuse(rf_config *config, const char *keys, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
