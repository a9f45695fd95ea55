#include "lab/validate/sample.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lab/built_in.h"
#include "lab/data/random.h"

enum { MOST_SPELLINGS = 1024 };

static const rf_field instruction_fields[] = {
    {.name = "ablayout", .required = true},
    {.name = "ctagroup", .required = true},
    {.name = "pipelinedepth"},
    {.name = "cyclespermma"},
    {.name = "mediancycles"},
    {0},
};

static const rf_field decompression_fields[] = {
    {.name = "codec", .required = true},
    {.name = "chunk_bytes", .required = true},
    {.name = "chunks", .required = true},
    {.name = "ratio", .required = true},
    {.name = "done_by"},
    {0},
};

static const rf_field plan_fields[] = {
    {.name = "kernel"}, {.name = "picked"}, {.name = "group"}, {0}};

rafter_status rf_sampler_open(const rf_facts *facts, const char *constants_path,
                              rf_sampler *sampler) {
  *sampler = (rf_sampler){.facts = facts,
                          .constants = json_array(),
                          .family = RF_FAMILIES,
                          .sheet_by_spelling = json_object()};
  RF_TRY(rf_read_constants(NULL, sampler->constants));
  if (!constants_path) return RAFTER_OK;
  RF_TRY(rf_read_constants(constants_path, sampler->constants));
  /* Applying them to any GPU checks every row. */
  rf_constants scratch[RF_FITTED_MODELS] = {0};
  return rf_apply_constants(sampler->constants, RF_WGMMA, RF_VENDOR_KERNELS, scratch);
}

void rf_sampler_close(rf_sampler *sampler) {
  for (int i = 0; i < RF_FAMILIES * RF_MAX_SHEETS; i++)
    free(sampler->targets[i / RF_MAX_SHEETS][i % RF_MAX_SHEETS]);
  json_decref(sampler->constants);
  json_decref(sampler->sheet_by_spelling);
}

static rafter_status find_sheet(rf_sampler *sampler, const char *gpu, int64_t *index) {
  const json_t *known = json_object_get(sampler->sheet_by_spelling, gpu);
  *index = json_integer_value(known);
  if (known) return RAFTER_OK;
  rf_target target;
  RF_TRY(rf_find_target(sampler->facts, gpu, RF_VENDOR_KERNELS, &target));
  *index = target.sheet - sampler->facts->sheets;
  if (json_object_size(sampler->sheet_by_spelling) < MOST_SPELLINGS)
    rf_set_integer(sampler->sheet_by_spelling, gpu, *index);
  return RAFTER_OK;
}

rafter_status rf_sampler_target(rf_sampler *sampler, const char *gpu, rf_family family,
                                rf_target **target) {
  int64_t index = 0;
  RF_TRY(find_sheet(sampler, gpu, &index));
  rf_target **slot = &sampler->targets[family][index];
  if (!*slot) {
    rf_target made;
    RF_TRY(rf_make_target(&sampler->facts->sheets[index], family, &made));
    RF_TRY(rf_use_constants(sampler->constants, &made));
    *slot = malloc(sizeof made);
    if (!*slot) return RF_FAIL(RAFTER_OUT_OF_MEMORY, "there is no memory for %.80s", gpu);
    **slot = made;
  }
  *target = *slot;
  return RAFTER_OK;
}

static bool hashes_odd(const int64_t *sizes, int count) {
  uint64_t hash = 0;
  for (int i = 0; i < count; i++) hash = rf_random_bits(hash, (uint64_t)sizes[i]);
  return hash & 1;
}

#define HASHES_ODD(...) hashes_odd((int64_t[]){__VA_ARGS__}, RF_COUNT(((int64_t[]){__VA_ARGS__})))

static bool is_unseen(const rf_shape *shape) {
  const rf_gemm_shape *g = &shape->gemm;
  const rf_attention_shape *a = &shape->attention;
  const rf_moe_shape *e = &shape->moe;
  switch (shape->op) {
  case RF_GEMM_MODEL: return HASHES_ODD(g->m, g->n, g->k);
  case RF_ATTENTION_MODEL: return HASHES_ODD(a->batch, a->heads, a->kv_heads, a->q_len, a->kv_len);
  default: return HASHES_ODD(e->tokens, e->experts, e->hidden, e->intermediate);
  }
}

static rafter_status read_operator(const json_t *record, rf_sample *sample) {
  const char *group = rf_get_text(record, "group");
  RF_TRY(rf_read_shape(record, &sample->shape));
  /* A sweep shows a trend only if the fit has seen none of it. */
  sample->unseen = is_unseen(&sample->shape) || (group && rf_name_matches("*-trend", group));
  bool picked = true;
  RF_TRY(rf_read_flag(record, "picked", &picked));
  /* Only a GEMM's plans are compared, so of another operator's sweep the pick is the time. */
  sample->is_one_plan =
      rf_get_text(record, "picked") && (sample->shape.op == RF_GEMM_MODEL || !picked);
  return rf_read_time_us(record, &sample->measured);
}

static rafter_status read_decompression(const json_t *record, rf_sample *sample) {
  rf_decompression_shape *d = &sample->decompression;
  const char *done_by = rf_get_text(record, "done_by");
  int codec = 0;
  int64_t chunks = 0;
  int64_t chunk_bytes = 0;
  RF_TRY(rf_require_fields(record, decompression_fields));
  RF_TRY(rf_read_choice(record, "codec", rf_codecs, &codec));
  RF_TRY(rf_read_integer(record, "chunks", 1, INT32_MAX, &chunks));
  RF_TRY(rf_read_integer(record, "chunk_bytes", 1, INT32_MAX, &chunk_bytes));
  *d = (rf_decompression_shape){.codec = codec,
                                .output_bytes = (double)chunks * (double)chunk_bytes,
                                .chunk_bytes = (double)chunk_bytes,
                                .on_sms = !done_by || rf_same_name(done_by, "sms")};
  RF_TRY(rf_read_number(record, "ratio", 1, 1e6, &d->ratio));
  sample->unseen = HASHES_ODD(codec, chunks, chunk_bytes, llround(d->ratio));
  return rf_read_time_us(record, &sample->measured);
}

static rafter_status read_instruction(const json_t *record, rf_sample *sample) {
  static const rf_choice layouts[] = {{"SS", true}, {"TS", false}, {0}};
  int a_in_shared = 0;
  int64_t m = 0, n = 0, sms = 0, depth = 0;
  RF_TRY(rf_require_fields(record, instruction_fields));
  RF_TRY(rf_read_choice(record, "ablayout", layouts, &a_in_shared));
  RF_TRY(rf_read_integer(record, "ctagroup", 1, 2, &sms));
  RF_TRY(rf_read_integer(record, "m", 64 * sms, 128 * sms, &m));
  RF_TRY(rf_read_integer(record, "n", 8, 256, &n));
  RF_TRY(rf_read_integer(record, "pipelinedepth", 1, INT32_MAX, &depth));
  if (m == 0 || n == 0) return rf_refuse_field(record, m ? "n" : "m", "given in every row");
  const char *column = depth ? "cyclespermma" : "mediancycles";
  sample->instruction = (rf_instruction){(int)m, (int)n, (int)sms, a_in_shared, depth};
  sample->unseen = true;
  return rf_read_measure(record, column, 1, 1e6, &sample->measured);
}

static rafter_status find_target(rf_sampler *sampler, const json_t *record, rf_sample *sample) {
  const char *gpu = rf_get_text(record, "gpu"), *kernel = rf_get_text(record, "kernel");
  if (!gpu) gpu = sampler->usual_gpu;
  if (!gpu && sample->kind == RF_INSTRUCTION_SAMPLE) gpu = "b200";
  if (!gpu) return rf_refuse_field(record, "gpu", "given, in the file or with --gpu");
  const bool is_ours = kernel && rf_name_matches("sm[0-9][0-9]-*,sm[0-9][0-9][0-9]-*", kernel);
  rf_family family = is_ours ? RF_RAFTER_KERNELS : RF_VENDOR_KERNELS;
  if (sampler->family != RF_FAMILIES && sample->kind == RF_OPERATOR_SAMPLE)
    family = sampler->family;
  const rafter_status status = rf_sampler_target(sampler, gpu, family, &sample->target);
  if (status != RAFTER_OK)
    return RF_FAIL(status, "%s: %s", rf_get_text(record, "where"), rafter_last_error());
  if (sample->kind != RF_INSTRUCTION_SAMPLE || sample->target->architecture == RF_TCGEN05)
    return RAFTER_OK;
  return RF_INVALID("%s: the row times tcgen05, which %s lacks; name a GPU such as b200",
                    rf_get_text(record, "where"), sample->target->sheet->name);
}

rafter_status rf_read_sample(rf_sampler *sampler, const json_t *record, rf_sample *sample) {
  *sample = (rf_sample){.measured = NAN};
  if (rf_get_text(record, "ctagroup")) sample->kind = RF_INSTRUCTION_SAMPLE;
  if (rf_get_text(record, "codec")) sample->kind = RF_DECOMPRESSION_SAMPLE;
  RF_TRY(find_target(sampler, record, sample));
  switch (sample->kind) {
  case RF_OPERATOR_SAMPLE: return read_operator(record, sample);
  case RF_DECOMPRESSION_SAMPLE: return read_decompression(record, sample);
  default: return read_instruction(record, sample);
  }
}

typedef struct visit {
  rf_sampler *sampler;
  rf_sample_visitor *visitor;
  void *context;
} visit;

static rafter_status visit_record(const visit *v, const json_t *record) {
  rf_sample sample;
  RF_TRY(rf_read_sample(v->sampler, record, &sample));
  const rafter_status status = v->visitor(&sample, record, v->context);
  if (status == RAFTER_OK) return status;
  return RF_FAIL(status, "%s: %s", rf_get_text(record, "where"), rafter_last_error());
}

static rafter_status visit_row(const rf_csv_row *row, void *context) {
  return visit_record(context, row->record);
}

rafter_status rf_stream_samples(rf_sampler *sampler, const char *path, rf_sample_visitor *visitor,
                                void *context) {
  const rf_field *kinds[8] = {instruction_fields, decompression_fields, plan_fields};
  for (int i = 0; rf_shape_columns[i]; i++) kinds[3 + i] = rf_shape_columns[i];
  return rf_stream_csv(path, kinds, visit_row, &(visit){sampler, visitor, context});
}

rafter_status rf_read_built_in_rows(const char *pattern, json_t *records) {
  static const char probes[] = "data/probes/";
  static const rf_field probe_fields[] = {{.name = "spread", .required = true}, {0}};
  static const rf_field other_fields[] = {{.name = "gpu", .required = true}, {0}};
  for (const rf_built_in_file *file = rf_built_in_files; file->path; file++) {
    if (!rf_name_matches(pattern, file->path)) continue;
    const bool is_probe = strncmp(file->path, probes, strlen(probes)) == 0;
    const char *folder = is_probe ? file->path + strlen(probes) : "";
    size_t i = json_array_size(records);
    RF_TRY(rf_parse_whole_csv(file->path, file->text, is_probe ? probe_fields : other_fields,
                              records));
    for (; is_probe && i < json_array_size(records); i++)
      rf_set_text(json_array_get(records, i), "gpu", "%.*s", (int)strcspn(folder, "/"), folder);
  }
  return RAFTER_OK;
}

rafter_status rf_visit_built_in_samples(rf_sampler *sampler, const char *pattern,
                                        rf_sample_visitor *visitor, void *context) {
  json_t *records = json_array();
  rafter_status status = rf_read_built_in_rows(pattern, records);
  for (size_t i = 0; status == RAFTER_OK && i < json_array_size(records); i++)
    status = visit_record(&(visit){sampler, visitor, context}, json_array_get(records, i));
  json_decref(records);
  return status;
}

/* A run of instructions pays the first one's latency once. */
static double instruction_cycles(const rf_instruction *i) {
  const double latency = rf_tcgen05_latency_cycles(i->m, i->n, i->sms, i->a_in_shared);
  if (i->depth == 0) return latency;
  const double pipelined = rf_tcgen05_cycles(i->m, i->n, i->sms, i->a_in_shared);
  return (latency + pipelined * (double)(i->depth - 1)) / (double)i->depth;
}

rafter_status rf_predict_sample(const rf_sample *sample, rf_prediction *prediction) {
  if (sample->kind == RF_OPERATOR_SAMPLE)
    return rf_predict_shape(sample->target, &sample->shape, prediction);
  rf_decompression_explanation decompression;
  if (sample->kind == RF_DECOMPRESSION_SAMPLE)
    RF_TRY(rf_explain_decompression(sample->target, &sample->decompression, &decompression));
  *prediction = (rf_prediction){.us = sample->kind == RF_DECOMPRESSION_SAMPLE
                                          ? decompression.us
                                          : instruction_cycles(&sample->instruction),
                                .roofline_us = NAN};
  return RAFTER_OK;
}

rf_model rf_sample_model(const rf_sample *sample) {
  switch (sample->kind) {
  case RF_OPERATOR_SAMPLE: return sample->shape.op;
  case RF_DECOMPRESSION_SAMPLE: return RF_DECOMPRESSION_MODEL;
  default: return RF_FITTED_MODELS;
  }
}
