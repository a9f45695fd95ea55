/* The case studies. Each is what `rafter predict` says of the sizes in its captions. */
#include "lab/study/sections.h"

#define WEIGHTS "n=7168 k=8192 "
#define TOKENS "1,2,4,8,16,32,64,128,256,512,1024,2048,4096,8192"
#define QWEN3_LAYER "experts=128 top_k=8 hidden=2048 intermediate=768 "
#define DEEPSEEK_LAYER "tokens=4096 experts=256 top_k=8 hidden=7168 intermediate=2048 dtype=fp8 "

/* The columns of one of the tables that `rafter predict` prints. */
static const rf_column *view(const rf_analysis *analysis, int index) {
  return analysis->tables[index].columns;
}

static const char *first_gpu(const rf_study *study) { return study->gpus->platforms[0]->name; }

static void write_swap_ab(const rf_study *study) {
  rf_document *d = study->document;
  json_t *gains = rf_predicted(study, &rf_gemm_analysis, WEIGHTS "weight_format=nvfp4 m=" TOKENS);
  const rf_axis tokens = {"m", "tokens (M)", .log_base = 2};
  rf_paragraph(d, 0,
               "With few tokens, most of an instruction's fixed M is padding. SwapAB removes that "
               "waste from the tensor cores, but shortens the product only where they, and not "
               "memory, are the limit.");
  rf_add_plot(d, "swap-tensor-gain", RF_PREDICTED,
              (rf_plot){RF_LINES, tokens,
                        .y = {"swap_tensor_gain", "gain in tensor cycles", .notation = RF_RATIO}},
              gains, "What SwapAB saves the tensor cores, with NVFP4 weights under BF16 tokens.");
  rf_add_plot(d, "swap-gain", RF_PREDICTED,
              (rf_plot){RF_LINES, tokens, .y = {"swap_gain", "gain in time", .notation = RF_RATIO}},
              gains, "What it saves the same products in time.");
  rf_add_table(d, "swap-ab", RF_PREDICTED, view(&rf_gemm_analysis, 3),
               rf_where(study, gains, "m=16"), "With and without SwapAB, at 16 tokens.");
}

static void write_gemm(const rf_study *study) {
  rf_document *d = study->document;
  json_t *wide = rf_predicted(study, &rf_gemm_analysis, WEIGHTS "m=" TOKENS);
  json_t *narrow = rf_predicted(study, &rf_gemm_analysis, WEIGHTS "dtype=nvfp4 m=" TOKENS);
  const rf_plot plot = {
      RF_LINES, {"m", "tokens (M)", .log_base = 2}, .y = {"predicted_us", "µs", .log_base = 10}};
  rf_subsection(d, "gemm", "A matrix product, with and without SwapAB");
  rf_paragraph(d, 0,
               "M tokens meet 7168 × 8192 weights. While reading the weights is the limit, more "
               "tokens are nearly free; past the tipping point, time grows with them.");
  rf_add_plot(d, "gemm-bf16", RF_PREDICTED, plot, wide, "Time of the product in BF16.");
  rf_add_plot(d, "gemm-nvfp4", RF_PREDICTED, plot, narrow,
              "The same in NVFP4. Without FP4 instructions, only the flat part drops.");
  json_t *samples = rf_where(study, wide, "m=16");
  json_array_extend(samples, rf_where(study, wide, "m=4096"));
  rf_add_table(d, "gemm-resources", RF_PREDICTED, rf_resource_columns, samples,
               "What each resource alone would take. The largest is the limit.");
  rf_add_folded_table(
      d, "gemm-tiles", RF_PREDICTED, view(&rf_gemm_analysis, 2), samples,
      "Their best tiles, what quantisation leaves of them, and the tipping points.");
  const json_t *first = json_array_get(samples, 0);
  if (rf_get_number(first, "tipping_m") > 0)
    rf_add_finding(study, RF_PREDICTED,
                   rf_json_text("%.0f tokens", rf_get_number(first, "tipping_m")),
                   rf_json_text("are needed before a BF16 product on %s is limited by its tensor "
                                "cores.",
                                rf_get_text(first, "gpu")));
  write_swap_ab(study);
}

static void write_chain(const rf_study *study) {
  rf_document *d = study->document;
  json_t *rows = rf_predicted(study, &rf_chain_analysis,
                              "m=65536 k=256 inner=1024 n=32,64,128,256,512,1024,2048,4096");
  rf_subsection(d, "chain", "A chain of two products, resident in TMEM or registers");
  rf_paragraph(d, 0,
               "Fusing two products keeps their intermediate on the SM, in TMEM where there is one "
               "and else in registers. That pays while a block can also hold its rows of the "
               "result. Beyond that, it must compute the first product again. Rafter has no such "
               "kernel: these are a design's costs.");
  rf_add_plot(d, "chain-gain", RF_PREDICTED,
              (rf_plot){RF_LINES,
                        {"n", "width of the result", .log_base = 2},
                        .y = {"gain", "gain from fusing", .notation = RF_RATIO}},
              rows, "65,536 rows of BF16, from width 256 through 1024. Below 1× fusing loses.");
  rf_add_table(d, "chain", RF_PREDICTED, view(&rf_chain_analysis, 0),
               rf_where(study, rows, "n=256"), "Through device memory, against fused.");
}

static void write_attention(const rf_study *study) {
  static const rf_column variant_columns[] = {RF_GPU_COLUMN,
                                              {"name", "design", RF_PLAIN},
                                              {"tile", "tile", RF_PLAIN},
                                              {"cycles", "cycles for 128 × 128 scores", RF_FIGURES},
                                              {"speed", "speed", RF_RATIO},
                                              {"limit", "limit", RF_PLAIN},
                                              {0}};
  static const rf_column best_columns[] = {RF_GPU_COLUMN,
                                           {"predicted_us", "µs", RF_FIGURES},
                                           {"tflops", "TFLOP/s", RF_FIGURES},
                                           {"limit", "limit", RF_PLAIN},
                                           {"schedule", "best schedule", RF_PLAIN},
                                           {0}};
  rf_document *d = study->document;
  const json_t *tables = rf_study_cases(study, &rf_attention_analysis, study->gpus,
                                        "batch=4 heads=32 head_dim=128 q_len=8192");
  json_t *results = json_object_get(tables, "results");
  json_t *bars = rf_keep(study, json_array());
  for (size_t i = 0; i < json_array_size(results); i++) {
    static const char *const keys[][2] = {
        {"tensor_us", "tensor cores"}, {"softmax_us", "softmax"}, {"shared_us", "shared memory"}};
    const json_t *row = json_array_get(results, i);
    for (int k = 0; k < RF_COUNT(keys); k++)
      json_array_append_new(
          bars,
          json_pack("{ss ss sf}", "gpu", rf_get_text(row, "gpu"), "resource", keys[k][1], "busy",
                    rf_get_number(row, keys[k][0]) / rf_get_number(row, "predicted_us")));
  }
  const json_t *busiest = rf_largest(rf_where(study, bars, "resource=softmax"), "busy");
  if (busiest)
    rf_add_finding(study, RF_PREDICTED,
                   rf_json_text("%.0f%%", 100 * rf_get_number(busiest, "busy")),
                   rf_json_text("of the time, attention on %s keeps the exponential units busy. "
                                "That caps what faster products can gain.",
                                rf_get_text(busiest, "gpu")));
  rf_subsection(d, "attention", "Attention");
  rf_paragraph(d, 0,
               "Each tile of scores needs two products and, between them, an exponential for every "
               "score. Tensor cores have grown faster than the exponential units, so the schedule "
               "that overlaps the two matters more with each generation. The prefill here has 4 "
               "sequences of 8192, and 32 heads of 128.");
  rf_add_plot(d, "attention-resources", RF_PREDICTED,
              (rf_plot){RF_BARS,
                        {"busy", "share of the time that it is busy", .notation = RF_PERCENT},
                        {.key = "gpu"},
                        "resource"},
              bars, "How busy each resource is in that prefill, in BF16.");
  rf_add_plot(d, "attention-rate", RF_PREDICTED,
              (rf_plot){RF_LINES, {"q_len", "length", .log_base = 2}, .y = {"tflops", "TFLOP/s"}},
              rf_predicted(study, &rf_attention_analysis,
                           "batch=4 heads=32 head_dim=128 q_len=128,256,512,1024,2048,4096,8192,"
                           "16384,32768"),
              "Its rate at other lengths. Short ones pay for filling the pipeline.");
  rf_add_table(d, "attention", RF_PREDICTED, best_columns, results,
               "Its time, and the best schedule.");
  rf_add_table(d, "attention-variants", RF_PREDICTED, variant_columns,
               rf_where(study, json_object_get(tables, "variants"), "name=FP8*,*shared*"),
               "How the limit moves with one change of precision or staging.");
  rf_add_folded_table(d, "attention-stages", RF_PREDICTED, view(&rf_attention_analysis, 2),
                      json_object_get(tables, "stages"), "FLOPs, bytes and cycles of each stage.");
  rf_add_folded_table(d, "all-attention-variants", RF_PREDICTED, variant_columns,
                      json_object_get(tables, "variants"),
                      "Every change of precision, accumulator and staging.");
  rf_add_folded_table(d, "attention-schedules", RF_PREDICTED, variant_columns,
                      json_object_get(tables, "schedules"), "The schedules that come next.");
}

static void plot_all_to_all(const rf_study *study) {
  static const rf_column columns[] = {RF_GPU_COLUMN,
                                      {"gpus", "GPUs", RF_PLAIN},
                                      {"link_mb", "MB in the domain", RF_FIGURES},
                                      {"network_mb", "MB beyond", RF_FIGURES},
                                      {"all_to_all_us", "all-to-all µs", RF_FIGURES},
                                      {"experts_us", "experts µs", RF_FIGURES},
                                      {"serial_us", "in turn µs", RF_FIGURES},
                                      {"overlapped_us", "overlapped µs", RF_FIGURES},
                                      {"chunks", "chunks", RF_PLAIN},
                                      {"overlap_gain", "gain", RF_RATIO},
                                      {0}};
  static const char sizes[] = DEEPSEEK_LAYER "gpus=2,4,8,16,32,64,128,256";
  json_t *rows = rf_predicted(study, &rf_moe_analysis, sizes);
  if (json_array_size(rf_where(study, rows, "gpu=gb200*")) == 0)
    json_array_extend(rows, rf_predicted_on(study, &rf_moe_analysis, "gb200-nvl72", sizes));
  rf_add_plot(study->document, "moe-all-to-all", RF_PREDICTED,
              (rf_plot){RF_LINES, {"gpus", "GPUs", .log_base = 2}, .y = {"predicted_us", "µs"}},
              rows,
              "DeepSeek-V3's layer in FP8, with 4096 tokens on each GPU. The time jumps where the "
              "all-to-all leaves the NVLink domain. No link has been measured, and GPUs whose "
              "links are unknown are left out.");
  rf_add_table(study->document, "moe-overlap", RF_PREDICTED, columns,
               rf_where(study, rows, "gpus=8,64,128"),
               "That layer's dispatch and combine, with and without chunked overlap.");
}

static void write_moe(const rf_study *study) {
  rf_document *d = study->document;
  json_t *rows = rf_predicted(study, &rf_moe_analysis, QWEN3_LAYER "tokens=" TOKENS ",16384");
  const json_t *first = rf_rows_with(study, rows, "gpu", first_gpu(study));
  rf_subsection(d, "moe", "A mixture of experts");
  rf_paragraph(d, 0,
               "A few tokens already touch most experts, and then the layer takes as long as "
               "reading all its weights. Experts get uneven numbers of rows: padding fills each to "
               "the fullest, block-sparse rounds each up to 128, and packing wastes the least.");
  json_t *layouts = rf_add_plot(
      d, "moe-layouts", RF_PREDICTED,
      (rf_plot){
          RF_LINES, {"tokens", "tokens", .log_base = 2}, {"value", "µs", .log_base = 10}, "series"},
      NULL,
      rf_kept_text(study,
                   "Qwen3-30B-A3B's layer in BF16 on %s, under "
                   "uniform routing.",
                   first_gpu(study)));
  rf_add_series(layouts, first, "packed_us", "packed");
  rf_add_series(layouts, first, "padded_us", "padded");
  rf_add_series(layouts, first, "block_sparse_us", "block-sparse");
  plot_all_to_all(study);
  json_t *samples = rf_where(study, rows, "tokens=1,32,4096");
  rf_add_folded_table(d, "moe-steps", RF_PREDICTED, view(&rf_moe_analysis, 1), samples,
                      "Qwen3-30B-A3B's layer: the experts touched, and each step's time.");
  rf_add_folded_table(d, "moe-rows", RF_PREDICTED, view(&rf_moe_analysis, 2), samples,
                      "Its three layouts, and the rows that each multiplies.");
}

static void write_decompression(const rf_study *study) {
  static const rf_column columns[] = {
      RF_GPU_COLUMN,
      {"codec", "codec", RF_PLAIN},
      {"unit", "on", RF_PLAIN},
      {"input_ceiling_gb_per_s", "input's ceiling GB/s", RF_FIGURES},
      {"output_ceiling_gb_per_s", "output's ceiling GB/s", RF_FIGURES},
      {"limit", "limit", RF_PLAIN},
      {"advised_chunk_kib", "chunk KiB", RF_FACT},
      {"advised_chunks", "in flight", RF_FACT},
      {"gain", "SpMV's gain", RF_RATIO},
      {"break_even_gb_per_s", "pays below GB/s", RF_FIGURES},
      {0}};
  rf_document *d = study->document;
  rf_subsection(d, "decompression", "Decompression");
  rf_paragraph(d, 0,
               "Decoders are much slower than device memory, so compression helps only data that "
               "arrives over a slower link. The consumer here is a sparse matrix-vector product "
               "over 1 GiB that compresses 3:1. An engine's rate is its vendor's upper bound.");
  json_t *dots = rf_add_plot(d, "decompression-concurrency", 0,
                             (rf_plot){RF_LINES,
                                       {"chunks", "chunks of 64 KiB in a call", .log_base = 2},
                                       {"output_gb_per_s", "GB/s of output", .log_base = 10},
                                       "series"},
                             NULL, "nvCOMP needs thousands of chunks at once to reach its rate.");
  rf_add_series(
      dots, rf_probed(study, "decompress", "chunk_bytes=65536 repeat_percent=75 codec=* done_by=*"),
      "output_gb_per_s", NULL);
  for (size_t i = 0; i < json_array_size(dots); i++) {
    json_t *row = json_array_get(dots, i);
    rf_set_text(row, "series", "%s, %s %s", rf_get_text(row, "codec"), rf_get_text(row, "gpu"),
                rf_get_text(row, "done_by"));
  }
  rf_add_plot(d, "decompression-gain", RF_PREDICTED,
              (rf_plot){RF_LINES,
                        {"link_gb_per_s", "GB/s of the link that brings the matrix", .log_base = 2},
                        .y = {"gain", "gain from compression", .notation = RF_RATIO}},
              rf_predicted(study, &rf_decompression_analysis,
                           "bytes=1GiB link_gb_per_s=8,12,16,24,32,48,64,96,128,192,256,384,512,"
                           "768,1024"),
              "Feeding the product LZ4. Below 1× plain data is faster.");
  rf_add_table(d, "decompression", RF_PREDICTED, columns,
               rf_predicted(study, &rf_decompression_analysis,
                            "bytes=1GiB codec=lz4,snappy,deflate link_gb_per_s=64"),
               "Behind PCIe 5.0, at 64 GB/s. Ceilings are of the output.");
}

static rafter_status write_model(const rf_study *study) {
  rf_document *d = study->document;
  rf_report report = rf_report_start("model");
  rf_keep(study, report.document);
  json_t *options = rf_keep(study, json_pack("{ss}", "batch", "1,32"));
  json_object_set_new(options, "model", json_string_nocheck(study->files->model));
  RF_TRY(rf_analyse(&rf_model_analysis, study->gpus, options, &report));
  rf_subsection(d, "model", "A whole model");
  rf_paragraph(d, RF_PREDICTED, "%s.", rf_get_text(report.document, "title"));
  rf_add_table(d, "model-memory", RF_PREDICTED, view(&rf_model_analysis, 0), report.results,
               "Whether it fits on one GPU, by batch (b) and context (c).");
  rf_add_table(d, "model-times", RF_PREDICTED, view(&rf_model_analysis, 1), report.results,
               "Its prefill, and one step of decode.");
  rf_add_folded_table(d, "model-operators", RF_PREDICTED, view(&rf_model_analysis, 2),
                      json_object_get(report.document, "operators"), "Each operator's time.");
  for (size_t i = 0; i < json_array_size(report.notes); i++)
    rf_item(d, 0, "%s", json_string_value(json_array_get(report.notes, i)));
  return RAFTER_OK;
}

rafter_status rf_write_cases(rf_study *study) {
  rf_section(study->document, "cases", "Case studies");
  rf_paragraph(study->document, 0,
               "`rafter predict` gives each of these for any sizes and any GPU.");
  write_gemm(study);
  write_chain(study);
  write_attention(study);
  write_moe(study);
  write_decompression(study);
  return study->files->model ? write_model(study) : RAFTER_OK;
}
