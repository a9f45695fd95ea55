/* The sections on hardware and on rooflines. */
#include <math.h>

#include "lab/facts/derive.h"
#include "lab/facts/roofline.h"
#include "lab/report/fact_rows.h"
#include "lab/study/sections.h"

static const struct {
  const char *key, *title;
  rf_metric metric;
} figures[] = {
    {"compute_capability", "compute capability", RF_CAPABILITY},
    {"sms", "SMs", RF_SM_COUNT},
    {"clock_mhz", "rated MHz", RF_CLOCK},
    {"power_w", "W", RF_POWER},
    {"memory_gib", "memory GiB", RF_MEMORY_SIZE},
    {"memory_gb_per_s", "memory GB/s", RF_MEMORY_BANDWIDTH},
    {"l2_mib", "L2 MiB", RF_L2_SIZE},
    {"shared_kib", "shared KiB per SM", RF_SHARED_SIZE},
    {"tmem_kib", "TMEM KiB per SM", RF_TMEM_SIZE},
    {"nvlink_gb_per_s", "NVLink GB/s", RF_NVLINK_BANDWIDTH},
};

const char *rf_instruction_of(const rf_target *target) {
  static const char *const names[RF_ARCHITECTURES] = {
      [RF_MMA_SYNC] = "mma.sync", [RF_WGMMA] = "wgmma", [RF_TCGEN05] = "tcgen05"};
  return names[target->architecture];
}

void rf_write_hardware(rf_study *study) {
  rf_document *d = study->document;
  rf_section(d, "hardware", "Hardware");
  rf_paragraph(d, 0,
               "Blackwell is two architectures. Data-centre chips (compute capability 10) have "
               "`tcgen05` and TMEM. GB10 and the RTX 50 cards (12) have neither, and multiply "
               "with `mma.sync` from registers, as an A100 does.");
  json_t *rows = rf_keep(study, json_array());
  rf_column *columns =
      rf_add_open_table(d, "hardware", RF_PUBLISHED, 2 + RF_COUNT(figures), rows,
                        "One GPU of each kind. NVLink is one way, and zero is none. Many figures "
                        "are second-hand: the last section has each one's source.");
  if (!columns) return;
  columns[0] = (rf_column)RF_GPU_COLUMN;
  columns[1] = (rf_column){"instruction", "instruction", RF_PLAIN};
  for (int i = 0; i < RF_COUNT(figures); i++)
    columns[2 + i] = (rf_column){figures[i].key, figures[i].title, RF_FACT};
  for (int g = 0; g < study->gpus->count; g++) {
    const rf_platform *gpu = study->gpus->platforms[g];
    json_t *row = rf_add_row(rows);
    rf_set_text(row, "gpu", "%s", gpu->name);
    rf_set_text(row, "instruction", "%s", rf_instruction_of(&gpu->target));
    for (int i = 0; i < RF_COUNT(figures); i++)
      rf_set_number(row, figures[i].key,
                    rf_figure(gpu->target.sheet, figures[i].metric) /
                        rf_metrics[figures[i].metric].units[0].scale);
  }
}

static void add_roof(json_t *rows, const rf_platform *gpu, rf_rate_dtype dtype) {
  const rf_sheet *sheet = gpu->target.sheet;
  const double peak = rf_rate(sheet, RF_TENSOR_PEAK, dtype, false);
  const double bandwidth = rf_tier_bandwidth(sheet, RF_TIER_MEMORY);
  if (!(peak > 0 && bandwidth > 0)) return;
  const double intensities[] = {10, fmax(10, peak / bandwidth), fmax(1e4, peak / bandwidth)};
  for (int i = 0; i < RF_COUNT(intensities); i++) {
    json_t *row = rf_add_row(rows);
    rf_set_text(row, "gpu", "%s", gpu->name);
    rf_set_number(row, "flops_per_byte", intensities[i]);
    rf_set_number(row, "tflops", fmin(peak, intensities[i] * bandwidth) / 1e12);
  }
}

static void plot_roofs(const rf_study *study) {
  const rf_plot plot = {RF_LINES,
                        {"flops_per_byte", "FLOPs for each byte of device memory", .log_base = 10},
                        .y = {"tflops", "TFLOP/s", .log_base = 10}};
  json_t *wide = rf_add_plot(study->document, "roofline-bf16", RF_PUBLISHED, plot, NULL,
                             "Rooflines for dense BF16. Each knee is a ridge point.");
  json_t *narrow = rf_add_plot(study->document, "roofline-fp4", RF_PUBLISHED, plot, NULL,
                               "Rooflines for dense FP4. A GPU without FP4 instructions unpacks "
                               "it, and keeps its 16-bit roof.");
  for (int g = 0; g < study->gpus->count; g++) {
    const rf_platform *gpu = study->gpus->platforms[g];
    add_roof(wide, gpu, RF_RATE_BF16);
    add_roof(narrow, gpu,
             gpu->target.tensor_flops_per_clock[RF_NVFP4] > 0 ? RF_RATE_FP4 : RF_RATE_BF16);
  }
}

static const rf_column peak_columns[] = {
    RF_GPU_COLUMN,
    {"dtype", "type", RF_PLAIN},
    {"peak_tflops", "TFLOP/s", RF_FACT},
    {"sms", "= SMs", RF_FACT},
    {"flops_per_sm_clk", "× FLOP/clock", RF_FACT},
    {"clock_mhz", "× MHz", RF_FACT},
    {"solved", "solved for", RF_PLAIN},
    {"ridge_memory", "ridge: memory", RF_FACT},
    {"ridge_l2", "L2", RF_FACT},
    {"ridge_shared", "shared", RF_FACT},
    {"standing", "peak's source", RF_PLAIN},
    {0},
};

void rf_write_rooflines(rf_study *study) {
  rf_document *d = study->document;
  rf_report peaks = rf_report_start("roofline");
  json_t *contradictions = rf_keep(study, json_array());
  rf_keep(study, peaks.document);
  for (int g = 0; g < study->gpus->count; g++) {
    rf_add_roofline(&peaks, study->gpus->platforms[g]->target.sheet, &(rf_fact_filter){0});
    rf_find_contradictions(study->gpus->platforms[g]->target.sheet, contradictions);
  }
  json_t *main_peaks =
      rf_where(study, peaks.results, "sparsity=dense dtype=bf16,fp8,fp4 peak_tflops=[1-9]*");
  rf_section(d, "roofline", "Roofline and peak decomposition");
  rf_paragraph(
      d, 0,
      "Left of a ridge point an operator waits for memory, and only fewer bytes make it "
      "faster. With 16-bit weights a product does about as many FLOPs for each byte as "
      "it has tokens, so the ridge point is roughly the batch that fills the tensor cores.");
  plot_roofs(study);
  rf_add_table(d, "peaks", RF_PUBLISHED, peak_columns, main_peaks,
               "Dense peaks as a product of three factors, and ridge points in FLOPs for each "
               "byte. A factor that no source gives is solved for.");
  for (size_t i = 0; i < json_array_size(contradictions); i++)
    rf_item(d, RF_PUBLISHED, "The sources disagree on %s",
            json_string_value(json_array_get(contradictions, i)));
  rf_add_folded_table(d, "all-peaks", RF_PUBLISHED, rf_roofline_columns, peaks.results,
                      "Every type, sparse peaks, and the ridge points that rival sources give.");
  rf_add_folded_table(d, "tiers", RF_PUBLISHED, rf_tier_columns, peaks.summary,
                      "The bandwidths behind those ridge points.");
  const json_t *highest = rf_largest(main_peaks, "ridge_memory");
  if (highest)
    rf_add_finding(study, RF_PUBLISHED,
                   rf_json_text("%.0f FLOP/byte", rf_get_number(highest, "ridge_memory")),
                   rf_json_text("is the highest ridge point here, for %s on %s. Below it, memory "
                                "is the limit.",
                                rf_get_text(highest, "dtype"), rf_get_text(highest, "gpu")));
}
