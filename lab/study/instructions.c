/* The section on the tensor cores' instructions. */
#include <math.h>

#include "lab/study/sections.h"

/* clang-format off */
#define FORM_COLUMNS \
    RF_GPU_COLUMN, {"instruction", "instruction", RF_PLAIN}, {"dtype", "type", RF_PLAIN}, \
    {"accumulator", "sums", RF_PLAIN}, {"sparsity", "sparsity", RF_PLAIN}, {"m", "M", RF_PLAIN}, \
    {"n", "N", RF_PLAIN}, {"k", "K", RF_PLAIN}, {"a_source", "A from", RF_PLAIN}, \
    {"cta_group", "SMs in a group", RF_PLAIN}
/* clang-format on */

static const rf_column cycle_columns[] = {
    RF_GPU_COLUMN,
    {"instruction", "instruction", RF_PLAIN},
    {"m", "M", RF_PLAIN},
    {"n", "N", RF_PLAIN},
    {"a_source", "A from", RF_PLAIN},
    {"cta_group", "SMs in a group", RF_PLAIN},
    {"cycles", "cycles", RF_FACT},
    {"predicted_cycles", "predicted", RF_FACT},
    {"error", "error", RF_PERCENT},
    RF_ORIGIN_COLUMN,
    {0},
};

static const rf_column latency_columns[] = {
    FORM_COLUMNS, {"mode", "timed", RF_PLAIN}, {"cycles", "cycles", RF_FACT}, RF_ORIGIN_COLUMN, {0},
};

static const rf_column rate_columns[] = {
    FORM_COLUMNS,
    {"flops_per_sm_clock", "FLOP per SM and clock", RF_FIGURES},
    {"tflops", "TFLOP/s", RF_FIGURES},
    {"clock_mhz", "at MHz", RF_PLAIN},
    RF_ORIGIN_COLUMN,
    {0},
};

/* The rows of all three instructions' probes of one kind, which is "latency" or "throughput". */
static json_t *gather(const rf_study *study, const char *kind) {
  static const char *const names[][2] = {
      {"wgmma", "wgmma"}, {"tcgen05", "tcgen05"}, {"mma", "mma.sync"}};
  json_t *all = rf_keep(study, json_array());
  for (int i = 0; i < RF_COUNT(names); i++) {
    char probe[48];
    snprintf(probe, sizeof probe, "%s_%s", names[i][0], kind);
    json_t *rows = json_object_get(study->probes, probe);
    for (size_t r = 0; r < json_array_size(rows); r++)
      rf_set_text(json_array_get(rows, r), "instruction", "%s", names[i][1]);
    json_array_extend(all, rows);
  }
  return all;
}

static int size_in(const json_t *row, const char *key) {
  return (int)fmin(fmax(rf_get_number(row, key), 1), 1024);
}

static json_t *beside_predictions(const rf_study *study, const json_t *measured) {
  json_t *rows = rf_keep(study, json_array());
  for (size_t i = 0; i < json_array_size(measured); i++) {
    json_t *row = json_copy(json_array_get(measured, i));
    json_array_append_new(rows, row);
    const rf_platform *gpu = NULL;
    if (rf_find_platform(study->platforms, rf_get_text(row, "gpu"), &gpu) != RAFTER_OK) continue;
    const char *source = rf_get_text(row, "a_source");
    const double cycles =
        rf_mma_cycles(&gpu->target, RF_BF16, size_in(row, "m"), size_in(row, "n"),
                      size_in(row, "cta_group"), source && rf_same_name(source, "shared"));
    rf_set_number(row, "predicted_cycles", cycles);
    rf_set_number(row, "error", cycles / rf_get_number(row, "cycles") - 1);
    rf_set_origin(row, rf_origin_of(row) | RF_PREDICTED);
  }
  return rows;
}

/* The tallest instruction of one SM, with both operands in shared memory. */
static void add_curves(json_t *cycles, json_t *shares, const rf_platform *gpu) {
  const rf_target *target = &gpu->target;
  if (target->architecture == RF_MMA_SYNC) return;
  const int m = target->architecture == RF_TCGEN05 ? 128 : 64;
  for (int n = 8; n <= 256; n += 8) {
    const double time = rf_mma_cycles(target, RF_BF16, m, n, 1, true);
    json_t *row = rf_add_row(cycles);
    rf_set_text(row, "gpu", "%s", gpu->name);
    rf_set_integer(row, "n", n);
    rf_set_number(row, "cycles", time);
    rf_set_number(row, "share", 2.0 * m * n * 16 / time / target->tensor_flops_per_clock[RF_BF16]);
    json_array_append(shares, row);
  }
}

static void plot_cycles(const rf_study *study, const json_t *pipelined) {
  const rf_axis width = {"n", "N of the instruction", .log_base = 2};
  json_t *cycles = rf_add_plot(
      study->document, "instruction-cycles", RF_PREDICTED,
      (rf_plot){RF_LINES, width, .y = {"cycles", "cycles"}}, NULL,
      "Cycles of a pipelined 16-bit instruction with A in shared memory: M is 64 for wgmma, and "
      "128 for tcgen05. Narrow ones cost their feed, not their arithmetic.");
  json_t *shares = rf_add_plot(
      study->document, "instruction-share", RF_PREDICTED,
      (rf_plot){RF_LINES, width, .y = {"share", "share of the peak", .notation = RF_PERCENT}}, NULL,
      "The share of the peak that those instructions reach. The knee is the tipping point.");
  for (int g = 0; g < study->gpus->count; g++)
    add_curves(cycles, shares, study->gpus->platforms[g]);
  json_t *dots = rf_where(study, pipelined, "a_source=shared instruction=wgmma");
  json_array_extend(dots, rf_where(study, pipelined, "a_source=shared m=128 cta_group=1"));
  for (size_t i = 0; i < json_array_size(dots); i++) {
    json_object_set(json_array_get(dots, i), "is_dot", json_true());
    json_array_append(cycles, json_array_get(dots, i));
  }
}

static void compare_with_peak(const rf_study *study, const json_t *best) {
  const rf_platform *gpu = NULL;
  if (!best || rf_find_platform(study->platforms, rf_get_text(best, "gpu"), &gpu) != RAFTER_OK)
    return;
  const double tflops = rf_get_number(best, "tflops");
  const double share = 1e6 * tflops / rf_peak_flops_per_us(&gpu->target, RF_BF16);
  rf_paragraph(study->document, rf_origin_of(best) | RF_PUBLISHED,
               "On %s, BF16 reaches %.1f%% of its peak per clock, and %.0f%% of its peak per "
               "second: the SMs ran at %.0f MHz, and the peak assumes %.0f.",
               gpu->name,
               100 * rf_get_number(best, "flops_per_sm_clock") /
                   gpu->target.tensor_flops_per_clock[RF_BF16],
               100 * share, rf_get_number(best, "clock_mhz"), gpu->target.rated_clock_hz / 1e6);
  rf_add_finding(
      study, rf_origin_of(best), rf_json_text("%.0f TFLOP/s", tflops),
      rf_json_text("is what bare BF16 instructions reach on %s: %.0f%% of its published peak.",
                   gpu->name, 100 * share));
}

/* The others are of one SM or one pair. Pairs need not reach as many SMs as single blocks do. */
static json_t *on_whole_chip(const rf_study *study, const json_t *rows) {
  json_t *chosen = rf_keep(study, json_array());
  for (size_t i = 0; i < json_array_size(rows); i++)
    if (rf_get_number(json_array_get(rows, i), "sms") > 2)
      json_array_append(chosen, json_array_get(rows, i));
  return chosen;
}

static void write_rates(const rf_study *study) {
  rf_document *d = study->document;
  json_t *all = on_whole_chip(study, gather(study, "throughput"));
  json_t *chip = rf_where(study, all, "sparsity=dense dtype=bf16,fp8,nvfp4,mxfp4");
  json_t *widest = rf_where(study, chip, "n=256 accumulator=fp32");
  json_array_extend(widest, rf_where(study, chip, "instruction=mma.sync k=16,32,64"));
  rf_add_table(d, "instruction-rates", 0, rate_columns, widest,
               "The whole chip's rate on random operands, with the clock that it ran at.");
  compare_with_peak(study, rf_largest(rf_where(study, widest, "dtype=bf16"), "tflops"));
  rf_add_folded_table(d, "all-instruction-rates", 0, rate_columns, all,
                      "Every instruction's rate on the whole chip.");
}

void rf_write_instructions(rf_study *study) {
  rf_document *d = study->document;
  json_t *all = gather(study, "latency");
  json_t *dense = rf_where(study, all, "mode=pipelined sparsity=dense accumulator=fp32");
  json_t *pipelined = rf_where(study, dense, "instruction=wgmma dtype=fp16");
  json_t *tcgen05 = rf_where(study, dense, "instruction=tcgen05 dtype=fp16");
  json_array_extend(pipelined, json_array_size(tcgen05)
                                   ? tcgen05
                                   : rf_where(study, dense, "instruction=tcgen05 dtype=bf16"));
  rf_section(d, "instructions", "Instructions");
  rf_paragraph(d, 0,
               "One rule covers `wgmma` and `tcgen05`: a pipelined instruction costs the larger of "
               "its arithmetic and its feed from shared memory. Operand A costs no feed when it is "
               "in registers or TMEM. `mma.sync` has one small shape and no such choice.");
  plot_cycles(study, pipelined);
  json_t *compared = beside_predictions(study, pipelined);
  rf_add_table(d, "instruction-model", 0, cycle_columns, rf_where(study, compared, "n=16,64,256"),
               "Pipelined 16-bit instructions, timed and predicted.");
  write_rates(study);
  rf_add_folded_table(d, "all-instruction-cycles", 0, latency_columns, all,
                      "Every instruction's cycles, pipelined and from issue to result.");
}
