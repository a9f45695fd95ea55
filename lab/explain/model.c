#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "lab/explain/analysis.h"
#include "lab/llm/serving.h"

enum { MOST_WAYS = 1 << 12, MOST_SEQUENCES = 1 << 20, LONGEST_CONTEXT = 1 << 27 };

static const rf_field fields[] = {
    {"model", "PATH", "a Hugging Face config.json, or its folder", true},
    {"batch", "SIZE", "sequences in all (1)", false},
    {"context", "SIZE", "tokens of each: the prompt in prefill, the cache in decode (4096)", false},
    {"dtype", "NAME", "the layers' weights: bf16, fp16, fp8, nvfp4 or mxfp4 (the checkpoint's)",
     false},
    {"kv_dtype", "NAME", "bf16 (default), fp16 or fp8", false},
    {"tp", "SIZE", "tensor parallelism (1)", false},
    {"ep", "SIZE", "expert parallelism, over the same GPUs; beyond --tp it adds copies (1)", false},
    {"pp", "SIZE", "pipeline parallelism (1)", false},
    {"memory_share", "NUMBER", "of a GPU's memory for weights and caches (0.9)", false},
    RF_FABRIC_FIELDS,
    {0},
};

static const rf_column memory[] = {
    RF_CASE_COLUMNS,
    {.key = "batch"},
    {.key = "context"},
    {.key = "parameters"},
    {.key = "weight_bytes"},
    {.key = "kv_bytes_per_token"},
    {"gpus", "GPUs", RF_PLAIN},
    {"weights_gb", "weights GB a GPU", RF_FIGURES},
    {"cache_gb", "cache GB", RF_FIGURES},
    {"memory_gb", "usable GB", RF_FIGURES},
    {.key = "fits"},
    {"verdict", "fits", RF_PLAIN},
    {"most_sequences", "largest batch", RF_PLAIN},
    {0},
};

static const rf_column times[] = {
    RF_CASE_COLUMNS,
    {"bound", "time", RF_PLAIN},
    {"prefill_ms", "prefill ms", RF_FIGURES},
    {"prefill_tokens_per_s", "tokens/s", RF_FIGURES},
    {"decode_ms", "decode step ms", RF_FIGURES},
    {"decode_tokens_per_s", "tokens/s", RF_FIGURES},
    {.key = "unpriced"},
    {.key = "advice"},
    {0},
};

static const rf_column operators[] = {
    {"gpu", "GPU", RF_PLAIN},
    {"case", "case", RF_PLAIN},
    {"operator", "operator", RF_PLAIN},
    {"calls", "calls", RF_PLAIN},
    {"weights", "weights", RF_PLAIN},
    {"prefill_ms", "prefill ms", RF_FIGURES},
    {"prefill_share", "share", RF_PERCENT},
    {"prefill_limit", "limit", RF_PLAIN},
    {"decode_ms", "decode ms", RF_FIGURES},
    {"decode_share", "share", RF_PERCENT},
    {"decode_limit", "limit", RF_PLAIN},
    {"decode_shape", "a GPU's shape in decode", RF_PLAIN},
    {0},
};

static const struct phase_keys {
  const char *name, *ms, *tokens_per_s, *share, *limit, *shape;
} phases[RF_PHASES] = {
    {"prefill", "prefill_ms", "prefill_tokens_per_s", "prefill_share", "prefill_limit",
     "prefill_shape"},
    {"decode", "decode_ms", "decode_tokens_per_s", "decode_share", "decode_limit", "decode_shape"},
};

typedef struct job {
  const rf_platform *platform;
  rf_fabric fabric;
  rf_serving serving;
  const rf_llm *llm;
  rf_report *report;
  json_t *row, *operators; /* Its result, and its own operators' rows. */
  rf_name_list unpriced;
} job;

static rafter_status read_job(const json_t *record, job *j) {
  rf_serving *s = &j->serving;
  *s = (rf_serving){1, 4096, 1, 1, 1, RF_BF16, .memory_share = 0.9};
  RF_TRY(rf_require_fields(record, fields));
  RF_TRY(rf_read_integer(record, "batch", 1, MOST_SEQUENCES, &s->batch));
  RF_TRY(rf_read_integer(record, "context", 1, LONGEST_CONTEXT, &s->context));
  RF_TRY(rf_read_integer(record, "tp", 1, MOST_WAYS, &s->tensor));
  RF_TRY(rf_read_integer(record, "ep", 1, MOST_WAYS, &s->expert));
  RF_TRY(rf_read_integer(record, "pp", 1, MOST_WAYS, &s->pipeline));
  RF_TRY(rf_read_number(record, "memory_share", 0.01, 1, &s->memory_share));
  RF_TRY(rf_read_precision(record, "kv_dtype", &s->cache));
  if (rf_is_fp4(s->cache)) return rf_refuse_field(record, "kv_dtype", "bf16, fp16 or fp8");
  return rf_read_fabric(record, &j->fabric);
}

static void set_totals(json_t *object, const job *j) {
  rf_set_integer(object, "parameters", llround(j->llm->parameters));
  rf_set_integer(object, "active_parameters", llround(j->llm->active_parameters));
  json_object_set_new(object, "all_weights_counted", json_boolean(!j->llm->lacks_weights));
  rf_set_integer(object, "weight_bytes", llround(j->llm->weight_bytes));
  rf_set_integer(object, "kv_bytes_per_token",
                 llround(j->llm->cached_values * rf_precision_bytes(j->serving.cache)));
}

/* The document's own totals are those of the first case. */
static void describe_model(const job *j) {
  const rf_llm *llm = j->llm;
  json_t *document = j->report->document;
  if (json_array_size(j->report->results) == 0) {
    rf_set_text(document, "title",
                "%s: %d layers, %s%.4g billion parameters (%.3g for a token), %.4g GB of weights, "
                "%.0f bytes of cache a token",
                llm->type, llm->layers, llm->lacks_weights ? "at least " : "",
                llm->parameters / 1e9, llm->active_parameters / 1e9, llm->weight_bytes / 1e9,
                llm->cached_values * rf_precision_bytes(j->serving.cache));
    rf_set_text(document, "model_type", "%s", llm->type);
    rf_set_integer(document, "layers", llm->layers);
    set_totals(document, j);
    rf_appendix_rows(j->report, "unpriced");
  }
  for (size_t i = 0; i < json_array_size(llm->notes); i++)
    rf_note_once(j->report, json_incref(json_array_get(llm->notes, i)));
  if (llm->longest_context && j->serving.context > llm->longest_context)
    rf_note_once(j->report, rf_json_text("The config allows a context of only %" PRId64 " tokens.",
                                         llm->longest_context));
}

static void start_row(job *j, const char *dtype) {
  const rf_serving *s = &j->serving;
  char name[160];
  int used = snprintf(name, sizeof name, "b%" PRId64 " c%" PRId64, s->batch, s->context);
  const int64_t degrees[] = {s->tensor, s->expert, s->pipeline};
  for (int i = 0; i < RF_COUNT(degrees); i++)
    if (degrees[i] > 1)
      used += snprintf(name + used, sizeof name - used, " %cp%" PRId64, "tep"[i], degrees[i]);
  char precision[64];
  snprintf(precision, sizeof precision, "%s%s", dtype, s->cache == RF_FP8 ? ", fp8 cache" : "");
  j->row = rf_add_case(j->report->results, j->platform, name, precision);
  rf_set_integer(j->row, "batch", s->batch);
  rf_set_integer(j->row, "context", s->context);
  rf_set_integer(j->row, "gpus", rf_stage_gpus(s) * s->pipeline);
  set_totals(j->row, j);
}

static void set_memory(const job *j) {
  const double memory_bytes = rf_figure(j->platform->target.sheet, RF_MEMORY_SIZE);
  const double usable = memory_bytes * j->serving.memory_share;
  const rf_footprint f = rf_footprint_of(j->llm, &j->serving, memory_bytes);
  const bool fits = f.weight_bytes + f.cache_bytes <= usable;
  const bool is_unsure = isnan(usable) || (fits && j->llm->lacks_weights);
  rf_set_number(j->row, "weights_gb", f.weight_bytes / 1e9);
  rf_set_number(j->row, "cache_gb", f.cache_bytes / 1e9);
  rf_set_number(j->row, "memory_gb", usable / 1e9);
  json_object_set_new(j->row, "fits", is_unsure ? json_null() : json_boolean(fits));
  rf_set_text(j->row, "verdict", "%s", is_unsure ? "unknown" : fits ? "yes" : "no");
  if (isfinite(f.most_sequences) && !j->llm->lacks_weights)
    rf_set_integer(j->row, "most_sequences", (int64_t)f.most_sequences);
  if (fits || isnan(usable)) return;
  if (f.most_sequences >= 1 && !j->llm->lacks_weights)
    rf_advise(j->row, "It does not fit: the largest batch is %.0f.", f.most_sequences);
  else
    rf_advise(j->row, "It does not fit: it needs at least %.0f of these GPUs.",
              ceil((f.weight_bytes + f.cache_bytes) / usable * rf_get_number(j->row, "gpus")));
}

static json_t *add_operator(const job *j, const char *name, int64_t calls) {
  json_t *row = rf_add_row(j->operators);
  rf_set_text(row, "gpu", "%s", j->platform->name);
  rf_set_text(row, "case", "%s", rf_get_text(j->row, "shape"));
  rf_set_text(row, "operator", "%s", name);
  rf_set_integer(row, "calls", calls);
  return row;
}

static void name_unpriced(job *j, const rf_part *part, int64_t calls, const char *why) {
  rf_list_name(&j->unpriced, part->name);
  const bool is_everywhere = part->why_unpriced != NULL;
  rf_note_once(j->report,
               rf_json_text("Not priced%s%s: %s, %" PRId64 " times: %s.",
                            is_everywhere ? "" : " on ", is_everywhere ? "" : j->platform->name,
                            part->name, calls, why));
  json_t *entry = json_object();
  rf_set_text(entry, "gpu", "%s", j->platform->name);
  rf_set_text(entry, "operator", "%s", part->name);
  rf_set_integer(entry, "calls", calls);
  rf_set_text(entry, "reason", "%s", why);
  json_array_append_new(rf_appendix_rows(j->report, "unpriced"), entry);
}

static void add_part(job *j, const rf_part *part, int64_t calls) {
  json_t *row = add_operator(j, part->name, calls);
  if (part->format.name[0]) rf_set_text(row, "weights", "%s", part->format.name);
  bool is_named = false;
  for (rf_phase phase = 0; phase < RF_PHASES; phase++) {
    const rf_part_cost cost =
        rf_price_part(&j->platform->target, &j->fabric, j->llm, &j->serving, part, phase);
    rf_set_number(row, phases[phase].ms, cost.us * (double)calls / 1e3);
    rf_set_text(row, phases[phase].limit, "%s", isnan(cost.us) ? "not priced" : cost.limit);
    if (cost.shape.text[0]) rf_set_text(row, phases[phase].shape, "%s", cost.shape.text);
    if (isnan(cost.us) && !is_named) name_unpriced(j, part, calls, cost.why_unpriced);
    is_named |= isnan(cost.us);
  }
}

/* Within a model, a name and these sizes decide all others. */
static bool is_same_call(const rf_part *a, const rf_part *b) {
  return a->n == b->n && a->k == b->k && a->kv_heads == b->kv_heads && a->head_dim == b->head_dim &&
         a->kind == b->kind && !strcmp(a->name, b->name) &&
         !strcmp(a->format.name, b->format.name) &&
         a->format.keeps_activations == b->format.keeps_activations;
}

static void add_operators(job *j) {
  const rf_part *const parts = j->llm->parts;
  const rf_part *const end = parts + j->llm->part_count;
  for (const rf_part *part = parts; part < end; part++) {
    const rf_part *first = parts;
    while (!is_same_call(first, part)) first++;
    if (first < part || (part->kind == RF_SUM_PART && j->serving.tensor == 1)) continue;
    int64_t calls = 0;
    for (const rf_part *other = part; other < end; other++) calls += is_same_call(other, part);
    add_part(j, part, calls);
  }
  if (j->serving.pipeline == 1) return;
  json_t *row = add_operator(j, "pipeline handover", j->serving.pipeline - 1);
  for (rf_phase phase = 0; phase < RF_PHASES; phase++) {
    rf_set_number(row, phases[phase].ms,
                  rf_handover_us(&j->fabric, j->llm, &j->serving, phase) / 1e3);
    rf_set_text(row, phases[phase].limit, "link");
  }
}

static void add_up(const job *j, rf_phase phase) {
  const struct phase_keys *keys = &phases[phase];
  const json_t *longest = json_array_get(j->operators, 0);
  double ms = 0;
  for (size_t i = 0; i < json_array_size(j->operators); i++) {
    const json_t *row = json_array_get(j->operators, i);
    ms += rf_get_number(row, keys->ms);
    if (rf_get_number(row, keys->ms) > rf_get_number(longest, keys->ms)) longest = row;
  }
  for (size_t i = 0; i < json_array_size(j->operators); i++) {
    json_t *row = json_array_get(j->operators, i);
    if (json_is_number(json_object_get(row, keys->ms)))
      rf_set_number(row, keys->share, rf_get_number(row, keys->ms) / ms);
  }
  const int64_t tokens = j->serving.batch * (phase == RF_PREFILL ? j->serving.context : 1);
  rf_set_number(j->row, keys->ms, ms);
  rf_set_number(j->row, keys->tokens_per_s, 1e3 * (double)tokens / ms);
  rf_advise(j->row, "In %s, \"%s\" takes the most: %.0f%%, limited by %s.", keys->name,
            rf_get_text(longest, "operator"), 100 * rf_get_number(longest, keys->share),
            rf_get_text(longest, keys->limit));
}

static rafter_status add_job(job *j, const char *dtype) {
  const int64_t gpus = rf_stage_gpus(&j->serving) * j->serving.pipeline;
  RF_TRY(rf_check_serving(j->llm, &j->serving));
  RF_TRY(rf_check_fabric(&j->fabric, gpus));
  describe_model(j);
  start_row(j, dtype);
  set_memory(j);
  j->operators = json_array();
  add_operators(j);
  for (rf_phase phase = 0; phase < RF_PHASES; phase++) add_up(j, phase);
  json_array_extend(rf_appendix_rows(j->report, "operators"), j->operators);
  json_decref(j->operators);
  if (j->unpriced.text[0]) {
    rf_set_text(j->row, "bound", "at least");
    rf_set_text(j->row, "unpriced", "%s", j->unpriced.text);
  }
  if (gpus > 1) rf_note_fabric(j->report, j->platform, &j->fabric, gpus);
  if (j->serving.pipeline > 1)
    rf_note_once(j->report, rf_json_text("Times are of one batch through all stages. With a batch "
                                         "in each stage, tokens a second rise up to --pp times."));
  rf_note_assumptions(j->report, j->platform, RF_GEMM_MODEL);
  return RAFTER_OK;
}

static rafter_status add(const rf_platform *platform, const json_t *record, rf_report *report) {
  job j = {.platform = platform, .fabric = platform->fabric, .report = report};
  rf_precision weights = RF_BF16;
  RF_TRY(read_job(record, &j));
  RF_TRY(rf_read_precision(record, "dtype", &weights));
  const bool is_forced = rf_get_text(record, "dtype") != NULL;
  const rf_llm_files files = rf_find_llm_files(rf_get_text(record, "model"));
  rf_llm *llm = NULL;
  rafter_status status = rf_read_llm(&files, is_forced ? &weights : NULL, &llm);
  j.llm = llm;
  if (status == RAFTER_OK)
    status = add_job(&j, is_forced ? rf_choice_name(rf_precisions, (int)weights) : "as stored");
  rf_llm_free(llm);
  return status;
}

const rf_analysis rf_model_analysis = {
    .name = "model",
    .about = "A whole model: whether it fits, and each operator's time in prefill and decode.",
    .examples =
        "  rafter predict --model Llama-3.1-8B --gpu h100,b200,gb10 --batch 32\n"
        "  rafter predict --model DeepSeek-V3/config.json --gpu gb200 --ep 64 --batch 4096\n",
    .fields = fields,
    .tables =
        (const rf_appendix[]){
            {"results", memory}, {"results", times}, {"operators", operators}, {0}},
    .add = add,
};
