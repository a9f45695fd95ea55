#include "lab/llm/llm.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "lab/llm/doubts.h"
#include "lab/llm/parts.h"

/* Beyond it a count is no longer exact. */
#define MOST_PARAMETERS 1e15

#define note(llm, ...) json_array_append_new((llm)->notes, rf_json_text(__VA_ARGS__))

rf_llm_files rf_find_llm_files(const char *path) {
  rf_llm_files files;
  struct stat found;
  const bool is_folder = stat(path, &found) == 0 && S_ISDIR(found.st_mode);
  const bool needs_slash = is_folder && path[strlen(path) - 1] != '/';
  snprintf(files.config, sizeof files.config, "%.4096s%s%s", path, needs_slash ? "/" : "",
           is_folder ? "config.json" : "");
  const char *slash = strrchr(files.config, '/');
  snprintf(files.quantization, sizeof files.quantization, "%.*shf_quant_config.json",
           slash ? (int)(slash + 1 - files.config) : 0, files.config);
  if (strcmp(path, "-") == 0 || stat(files.quantization, &found) != 0) files.quantization[0] = '\0';
  return files;
}

static void add_notes(rf_config *config, const rf_llm_formats *quantization, rf_llm *llm) {
  static const char *const towers[] = {"vision_config", "audio_config"};
  if (!config->is_known)
    note(llm,
         "\"%s\" is not a known family, but it has only the usual settings. Its layers are "
         "taken to be built as Llama's are.",
         llm->type);
  for (int i = 0; i < RF_COUNT(towers); i++)
    if (json_is_object(json_object_get(config->root, towers[i])))
      note(llm, "The encoder in %s is neither counted nor priced: text does not pass it.",
           towers[i]);
  const rf_text drafts =
      rf_config_key_in_use(config, "num_nextn_predict_layers mtp_num_hidden_layers");
  if (drafts.text[0])
    note(llm,
         "The multi-token prediction layer (%s) is neither counted nor priced: only speculative "
         "decoding loads it.",
         drafts.text);
  if (strstr(rf_config_text(config, "dtype torch_dtype", ""), "32"))
    note(llm, "The checkpoint is FP32. It is counted and priced in 16 bits, as servers load it.");
  if (quantization->source) note(llm, "The weights' formats are from %s.", quantization->source);
  if (quantization->has_fp8_cache)
    note(llm, "The checkpoint has scales for an FP8 cache, which --kv-dtype fp8 selects.");
}

static rafter_status add_up(const rf_config *config, rf_llm *llm) {
  for (const rf_part *part = llm->parts; part < llm->parts + llm->part_count; part++) {
    llm->parameters += part->parameters;
    llm->weight_bytes += part->bytes;
    llm->lacks_weights |= part->lacks_weights;
    if (part->kind == RF_ATTENTION_PART) llm->cached_values += rf_cached_values(part);
  }
  llm->active_parameters += llm->parameters;
  if (llm->parameters <= MOST_PARAMETERS) return RAFTER_OK;
  return RF_FAIL(RAFTER_FILE_ERROR, "%s describes %.2g parameters; the limit is %.0g",
                 config->source, llm->parameters, MOST_PARAMETERS);
}

static rafter_status build(rf_config *config, const rf_llm_formats *quantization, rf_llm **made) {
  RF_TRY(rf_check_settings(config));
  const int64_t hidden = rf_config_size(config, "hidden_size n_embd n_embed d_model", 1 << 20);
  const int layers = rf_count_layers(config);
  RF_TRY(config->status);
  rf_llm *llm = *made =
      calloc(1, sizeof *llm + (size_t)(layers + 2) * RF_MOST_PARTS_IN_A_LAYER * sizeof(rf_part));
  if (!llm) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for the model's layers");
  snprintf(llm->type, sizeof llm->type, "%s", config->type ? config->type : "unnamed");
  llm->notes = json_array();
  llm->layers = layers;
  llm->hidden = hidden;
  llm->activations = quantization->formats[0].precision;
  llm->longest_context =
      rf_config_count(config, "max_position_embeddings n_positions", INT64_C(1) << 40, 0);
  rf_add_parts(config, quantization, llm);
  add_notes(config, quantization, llm);
  RF_TRY(config->status);
  RF_TRY(rf_check_family(config, llm));
  return add_up(config, llm);
}

rafter_status rf_read_llm(const rf_llm_files *files, const rf_precision *weights, rf_llm **llm) {
  rf_config config;
  rf_llm_formats *quantization = NULL;
  *llm = NULL;
  rafter_status status = rf_config_open(files->config, &config);
  if (status == RAFTER_OK)
    status = rf_read_llm_formats(&config, files->quantization[0] ? files->quantization : NULL,
                                 weights, &quantization);
  if (status == RAFTER_OK) status = build(&config, quantization, llm);
  if (config.status != RAFTER_OK && config.type && !config.is_known)
    status = RF_FAIL(
        status, "%s. \"%.40s\" is not a known family, and may have other names for its settings",
        rafter_last_error(), config.type);
  rf_llm_formats_free(quantization);
  rf_config_close(&config);
  return status;
}

void rf_llm_free(rf_llm *llm) {
  if (llm) json_decref(llm->notes);
  free(llm);
}
