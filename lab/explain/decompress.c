#include "lab/predict/decompress.h"

#include <string.h>

#include "lab/explain/analysis.h"

#define USUAL_RATIO 3.0
#define USUAL_NONZEROS_IN_A_ROW 32.0

static const rf_field fields[] = {
    {"bytes", "SIZE", "of the output, as in 4096, 64KiB or 1.5GB", true},
    {"codec", "NAME", "lz4 (default), snappy or deflate", false},
    {"ratio", "NUMBER", "output over input (3)", false},
    {"chunk_bytes", "SIZE", "of output in a chunk (the advised size)", false},
    {"link_gb_per_s", "NUMBER", "of the link that brings the input (0: it is in memory)", false},
    {"on_sms", NULL, "use the SMs even where there is an engine", false},
    {"row_nonzeros", "NUMBER", "of the sparse matrix that the output is taken to be (32)", false},
    {"consumer_us", "NUMBER", "the time of another consumer, in place of that product", false},
    {0},
};

static const rf_column rates[] = {
    RF_CASE_COLUMNS,
    {.key = "codec"},
    {.key = "ratio"},
    {"unit", "on", RF_PLAIN},
    {"predicted_us", "time µs", RF_FIGURES},
    {"limit", "limit", RF_PLAIN},
    {"output_gb_per_s", "output GB/s", RF_FIGURES},
    {"input_ceiling_gb_per_s", "input's ceiling", RF_FIGURES},
    {"output_ceiling_gb_per_s", "output's ceiling", RF_FIGURES},
    {.key = "advice"},
    {0},
};

static const rf_column chunks[] = {
    RF_CASE_COLUMNS,
    {"chunk_kib", "chunk KiB", RF_FACT},
    {"chunks", "chunks", RF_FACT},
    {"advised_chunk_kib", "advised KiB", RF_FACT},
    {"advised_chunks", "advised in flight", RF_FACT},
    {0},
};

static const rf_column feeding[] = {
    RF_CASE_COLUMNS,
    {"consumer", "consumer", RF_PLAIN},
    {"consumer_us", "alone µs", RF_FIGURES},
    {.key = "link_gb_per_s"},
    {"plain_us", "fed plain µs", RF_FIGURES},
    {"compressed_us", "fed compressed µs", RF_FIGURES},
    {"gain", "gain", RF_RATIO},
    {"break_even_gb_per_s", "pays below GB/s", RF_FIGURES},
    {0},
};

static rafter_status read_shape(const json_t *record, rf_decompression_shape *shape) {
  *shape = (rf_decompression_shape){.ratio = USUAL_RATIO};
  int codec = RF_LZ4;
  double link_gb_per_s = 0;
  RF_TRY(rf_require_fields(record, fields));
  RF_TRY(rf_read_bytes(record, "bytes", &shape->output_bytes));
  RF_TRY(rf_read_choice(record, "codec", rf_codecs, &codec));
  RF_TRY(rf_read_number(record, "ratio", 1, 1e4, &shape->ratio));
  RF_TRY(rf_read_bytes(record, "chunk_bytes", &shape->chunk_bytes));
  RF_TRY(rf_read_number(record, "link_gb_per_s", 0, 1e6, &link_gb_per_s));
  shape->codec = codec;
  shape->link_bytes_per_us = 1e3 * link_gb_per_s;
  return rf_read_flag(record, "on_sms", &shape->on_sms);
}

static rafter_status time_consumer(const rf_target *target, const json_t *record, double bytes,
                                   double *us) {
  double nonzeros = USUAL_NONZEROS_IN_A_ROW;
  RF_TRY(rf_read_number(record, "row_nonzeros", 1, 1e9, &nonzeros));
  const double rows =
      bytes / (rf_spmv_matrix_bytes(2, 2 * nonzeros) - rf_spmv_matrix_bytes(1, nonzeros));
  *us = rf_predict_spmv(target, rows, rows * nonzeros).us;
  return rf_read_number(record, "consumer_us", 0, 1e12, us);
}

static void set_rates(json_t *row, const rf_decompression_explanation *e) {
  rf_set_text(row, "unit", "%s", e->by_engine ? "engine" : "SMs");
  rf_set_number(row, "predicted_us", e->us);
  rf_set_text(row, "limit", "%s", e->limit);
  rf_set_number(row, "output_gb_per_s", e->output_bytes_per_us / 1e3);
  rf_set_number(row, "input_ceiling_gb_per_s", e->input_ceiling_bytes_per_us / 1e3);
  rf_set_number(row, "output_ceiling_gb_per_s", e->output_ceiling_bytes_per_us / 1e3);
  rf_set_number(row, "chunk_kib", e->chunk_bytes / 1024);
  rf_set_number(row, "chunks", e->chunks);
  rf_set_number(row, "advised_chunk_kib", e->advised_chunk_bytes / 1024);
  rf_set_number(row, "advised_chunks", e->advised_chunks);
  rf_advise(row, "%s: keep %.0f chunks of %s in flight.",
            strcmp(e->limit, "input") == 0    ? "The input's source is the limit"
            : strcmp(e->limit, "output") == 0 ? "The decoder is the limit"
                                              : "There are too few chunks",
            e->advised_chunks, rf_bytes_text(e->advised_chunk_bytes).text);
}

static void set_feeding(json_t *row, const rf_feeding *f) {
  rf_set_number(row, "consumer_us", f->consumer_us);
  rf_set_number(row, "plain_us", f->plain_us);
  rf_set_number(row, "compressed_us", f->compressed_us);
  rf_set_number(row, "gain", f->gain);
  rf_set_number(row, "break_even_gb_per_s", f->break_even_link_bytes_per_us / 1e3);
  if (f->gain > 1)
    rf_advise(row, "Feeding the consumer compressed data gains %.2fx.", f->gain);
  else
    rf_advise(row,
              "Feed the consumer plain data: compression pays only behind a link of less than "
              "%.0f GB/s.",
              f->break_even_link_bytes_per_us / 1e3);
}

static rafter_status add(const rf_platform *platform, const json_t *record, rf_report *report) {
  const rf_target *target = &platform->target;
  rf_decompression_shape shape;
  rf_decompression_explanation explanation;
  rf_feeding fed;
  double consumer_us = 0;
  RF_TRY(read_shape(record, &shape));
  RF_TRY(time_consumer(target, record, shape.output_bytes, &consumer_us));
  RF_TRY(rf_explain_decompression(target, &shape, &explanation));
  RF_TRY(rf_explain_feeding(target, &shape, consumer_us, &fed));
  const char *codec = rf_choice_name(rf_codecs, (int)shape.codec);
  char link[48] = "";
  if (shape.link_bytes_per_us > 0)
    snprintf(link, sizeof link, " over %g GB/s", shape.link_bytes_per_us / 1e3);
  char name[300];
  snprintf(name, sizeof name, "%s of %s at %g:1%s", rf_bytes_text(shape.output_bytes).text, codec,
           shape.ratio, link);
  json_t *row = rf_add_case(report->results, platform, name, NULL);
  rf_set_text(row, "codec", "%s", codec);
  rf_set_number(row, "ratio", shape.ratio);
  if (link[0]) rf_set_number(row, "link_gb_per_s", shape.link_bytes_per_us / 1e3);
  rf_set_text(row, "consumer", "%s", rf_get_text(record, "consumer_us") ? "given" : "SpMV");
  set_rates(row, &explanation);
  set_feeding(row, &fed);
  if (explanation.by_engine)
    rf_note_once(report,
                 rf_json_text("An engine's rate is its vendor's upper bound, not a timing."));
  return RAFTER_OK;
}

const rf_analysis rf_decompression_analysis = {
    .name = "decompress",
    .about = "Decompression: its ceilings, the chunks to choose, and whether it helps a consumer.",
    .examples = "  rafter predict decompress --gpu h100,b200 --codec lz4,snappy --bytes 1GiB\n"
                "  rafter predict decompress --gpu b200 --ratio 2,4,8 --link-gb-per-s 0,64\n",
    .fields = fields,
    .usual_sizes = "{\"bytes\": \"1GiB\"}",
    .tables =
        (const rf_appendix[]){{"results", rates}, {"results", chunks}, {"results", feeding}, {0}},
    .add = add,
};
