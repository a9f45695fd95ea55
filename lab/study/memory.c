/* The section on the memory hierarchy. */
#include "lab/study/sections.h"

static const rf_column tier_columns[] = {
    RF_GPU_COLUMN,
    {"tier", "tier", RF_PLAIN},
    {"cycles", "latency: cycles", RF_FIGURES},
    {"ns", "ns", RF_FIGURES},
    {"gb_per_s", "read GB/s", RF_FIGURES},
    {"write_gb_per_s", "write GB/s", RF_FIGURES},
    {"bytes_per_sm_clock", "bytes read per SM and clock", RF_FIGURES},
    RF_ORIGIN_COLUMN,
    {0},
};

static const rf_column bandwidth_columns[] = {
    RF_GPU_COLUMN,
    {"tier", "tier", RF_PLAIN},
    {"access", "access", RF_PLAIN},
    {"box_bytes", "TMA box bytes", RF_PLAIN},
    {"sms", "SMs", RF_PLAIN},
    {"bytes_per_sm_clock", "bytes per SM and clock", RF_FIGURES},
    {"gb_per_s", "GB/s", RF_FIGURES},
    RF_ORIGIN_COLUMN,
    {0},
};

static const rf_column tmem_columns[] = {
    RF_GPU_COLUMN,
    {"operation", "operation", RF_PLAIN},
    {"beside", "beside", RF_PLAIN},
    {"mode", "timed", RF_PLAIN},
    {"warps", "warps", RF_PLAIN},
    {"sms", "SMs", RF_PLAIN},
    {"bytes", "bytes", RF_PLAIN},
    {"cycles", "cycles", RF_FIGURES},
    {"bytes_per_sm_clock", "bytes per SM and clock", RF_FIGURES},
    {"tb_per_s_per_sm", "TB/s per SM", RF_FIGURES},
    {"shared_bytes_per_sm_clock", "shared bytes meanwhile", RF_FIGURES},
    {0},
};

static const rf_column launch_columns[] = {
    RF_GPU_COLUMN,
    {"path", "from a", RF_PLAIN},
    {"mode", "launch", RF_PLAIN},
    {"time_us", "µs", RF_FIGURES},
    RF_ORIGIN_COLUMN,
    {0},
};

static const json_t *same_tier(const rf_study *study, const json_t *probe, const json_t *row) {
  const json_t *of_gpu = rf_rows_with(study, probe, "gpu", rf_get_text(row, "gpu"));
  return json_array_get(rf_rows_with(study, of_gpu, "tier", rf_get_text(row, "tier")), 0);
}

static void write_tiers(const rf_study *study) {
  const json_t *reads = rf_probed(study, "mem_bw", "access=read sms=most");
  const json_t *writes = rf_probed(study, "mem_bw", "access=write sms=most");
  const json_t *latencies = rf_probed(study, "mem_latency", "access=pointer");
  json_t *rows = rf_add_table(study->document, "memory-tiers", 0, tier_columns, NULL,
                              "Each tier with all SMs busy. `cluster` is another block's shared "
                              "memory, and `hbm` device memory of any kind.");
  for (size_t i = 0; i < json_array_size(reads); i++) {
    json_t *row = json_copy(json_array_get(reads, i));
    const json_t *latency = same_tier(study, latencies, row);
    json_object_set(row, "cycles", json_object_get(latency, "cycles"));
    json_object_set(row, "ns", json_object_get(latency, "ns"));
    json_object_set(row, "write_gb_per_s",
                    json_object_get(same_tier(study, writes, row), "gb_per_s"));
    json_array_append_new(rows, row);
  }
}

static void plot_streams(const rf_study *study) {
  json_t *rows = rf_predicted(study, &rf_stream_analysis,
                              "bytes=64KiB,128KiB,256KiB,512KiB,1MiB,2MiB,4MiB,8MiB,16MiB,32MiB,"
                              "64MiB,128MiB,256MiB,512MiB,1GiB");
  const json_t *copies = rf_probed(study, "mem_bw", "access=copy");
  for (size_t i = 0; i < json_array_size(copies); i++) {
    json_t *row = json_copy(json_array_get(copies, i));
    rf_set_number(row, "array_bytes", rf_get_number(row, "footprint_bytes") / 2);
    json_array_append_new(rows, row);
  }
  rf_add_plot(study->document, "copy-bandwidth", RF_PREDICTED,
              (rf_plot){RF_LINES,
                        {"array_bytes", "bytes copied", .log_base = 2, .is_bytes = true},
                        .y = {"gb_per_s", "GB/s, read plus write"}},
              rows, "A copy in device memory. A small one costs a launch, whatever the bandwidth.");
}

void rf_write_memory(rf_study *study) {
  rf_document *d = study->document;
  rf_section(d, "memory", "Memory hierarchy");
  rf_paragraph(d, 0,
               "Each tier further from the tensor cores is slower to answer and narrower. Tiles "
               "exist to reuse what has crossed one: the larger a tile, the fewer times its "
               "operands are read from L2.");
  rf_add_plot(d, "latency-by-footprint", 0,
              (rf_plot){RF_LINES,
                        {"footprint_bytes", "footprint", .log_base = 2, .is_bytes = true},
                        .y = {"ns", "ns for a load"}},
              rf_probed(study, "l2_sweep", ""),
              "A pointer chase past L1. The last step is the end of L2, and an earlier one the end "
              "of an SM's own partition of it.");
  plot_streams(study);
  write_tiers(study);
  json_t *tmem = rf_probed(study, "tmem_bw", "");
  rf_add_table(d, "tmem", 0, tmem_columns, tmem, "TMEM, alone and beside loads of shared memory.");
  if (json_array_size(tmem) == 0)
    rf_paragraph(d, 0,
                 "TMEM is missing from this table, because no trustworthy measurement of it was "
                 "found. The model assumes its rate.");
  rf_add_folded_table(d, "all-bandwidths", 0, bandwidth_columns, rf_probed(study, "mem_bw", ""),
                      "Every bandwidth, by the number of SMs and the size of a TMA box.");
  rf_add_folded_table(d, "launches", 0, launch_columns, rf_probed(study, "launch", "blocks=most"),
                      "What an empty kernel costs.");
}
