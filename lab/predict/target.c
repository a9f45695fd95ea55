#include "lab/predict/target.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* What stands in for a missing fact. The rates are an H100's, for each SM. */
#define USUAL_CLOCK_HZ 2e9
#define USUAL_MEMORY_SHARE 0.94
#define USUAL_L2_BYTES_PER_SM_CLOCK 32.0
#define USUAL_L2_BYTES_PER_SM (400.0 * 1024)
#define USUAL_EXP_PER_CLOCK 16.0

enum { RESERVED_SHARED_BYTES = 1024, MOST_GROUP_SMS = 18, MOST_SMS = 4096 };

const rf_choice rf_precisions[] = {
    {"bf16", RF_BF16},   {"bfloat16", RF_BF16}, {"fp16", RF_FP16},   {"float16", RF_FP16},
    {"half", RF_FP16},   {"fp8", RF_FP8},       {"e4m3", RF_FP8},    {"float8_e4m3fn", RF_FP8},
    {"nvfp4", RF_NVFP4}, {"fp4", RF_NVFP4},     {"mxfp4", RF_MXFP4}, {0},
};

static double figure_or(rf_target *target, rf_metric metric, double usual) {
  const double figure = rf_figure(target->sheet, metric);
  if (figure > 0) return figure;
  rf_list_name(&target->assumed, rf_metrics[metric].name);
  return usual;
}

static rafter_status require_facts(const rf_sheet *sheet) {
  static const rf_topic needed[] = {{.metric = RF_CAPABILITY},
                                    {.metric = RF_TENSOR_PEAK, .dtype = RF_RATE_BF16},
                                    {.metric = RF_MEMORY_BANDWIDTH}};
  rf_name_list missing = {""};
  for (int i = 0; i < RF_COUNT(needed); i++)
    if (!(rf_value(sheet, needed[i]) > 0)) rf_list_name(&missing, rf_topic_text(needed[i]).text);
  if (missing.text[0])
    return RF_INVALID("a prediction for %s needs facts that it lacks: %s; add them with --facts",
                      sheet->name, missing.text);
  if (rf_figure(sheet, RF_CAPABILITY) >= 8) return RAFTER_OK;
  return RF_UNSUPPORTED("%s has compute capability %.1f; the models need 8.0 or later", sheet->name,
                        rf_figure(sheet, RF_CAPABILITY));
}

/* peak = SMs * FLOPs in a clock * clock, with whichever factors the facts leave open assumed. */
static void factor_peak(rf_target *target) {
  const rf_sheet *sheet = target->sheet;
  const double peak = rf_rate(sheet, RF_TENSOR_PEAK, RF_RATE_BF16, false);
  double per_clock = rf_rate(sheet, RF_TENSOR_FLOPS_PER_CLOCK, RF_RATE_BF16, false);
  if (!(per_clock > 0)) {
    per_clock = rf_tensor_flops_per_clock(&target->gpu);
    rf_list_name(&target->assumed, rf_metrics[RF_TENSOR_FLOPS_PER_CLOCK].name);
  }
  const double stated_clock = rf_figure(sheet, RF_CLOCK);
  const double pairs = peak / per_clock / (stated_clock > 0 ? stated_clock : USUAL_CLOCK_HZ) / 2;
  const double sms = figure_or(target, RF_SM_COUNT, 2 * round(pairs));
  target->gpu.sm_count = (int)fmin(fmax(sms, 2), MOST_SMS);
  target->rated_clock_hz = figure_or(target, RF_CLOCK, peak / per_clock / target->gpu.sm_count);
  target->tensor_flops_per_clock[RF_BF16] = target->tensor_flops_per_clock[RF_FP16] = per_clock;
}

static double narrow_rate(rf_target *target, rf_rate_dtype dtype, int since, double gain) {
  const double peak = rf_rate(target->sheet, RF_TENSOR_PEAK, dtype, false);
  const double stated = rf_rate(target->sheet, RF_TENSOR_FLOPS_PER_CLOCK, dtype, false);
  if (peak == 0 || target->gpu.capability < since) return 0;
  if (stated > 0) return stated;
  if (peak > 0) return peak / target->gpu.sm_count / target->rated_clock_hz;
  rf_list_name(&target->assumed, rf_topic_text((rf_topic){RF_TENSOR_PEAK, dtype, false}).text);
  return gain * target->tensor_flops_per_clock[RF_BF16];
}

/* A cluster stays within a group of SMs. The groups are taken to be as even as pairs allow. */
static void count_clusters(rf_gpu *gpu) {
  const int groups = (int)rf_ceil_div(gpu->sm_count, MOST_GROUP_SMS);
  gpu->resident_clusters[1] = gpu->sm_count;
  for (int size = 2; size <= RF_MAX_CLUSTER; size++)
    for (int group = 0; group < groups; group++)
      gpu->resident_clusters[size] += (gpu->sm_count / 2 + group) / groups * 2 / size;
}

static void describe_memories(rf_target *target) {
  rf_gpu *gpu = &target->gpu;
  const bool large_sms = target->architecture != RF_MMA_SYNC;
  gpu->memory_bytes_per_second = rf_figure(target->sheet, RF_MEMORY_BANDWIDTH);
  const double measured = rf_figure(target->sheet, RF_MEMORY_BANDWIDTH_MEASURED);
  target->memory_share =
      measured > 0 ? fmin(measured / gpu->memory_bytes_per_second, 1) : USUAL_MEMORY_SHARE;
  gpu->l2_bytes = (int64_t)figure_or(target, RF_L2_SIZE, USUAL_L2_BYTES_PER_SM * gpu->sm_count);
  target->l2_bytes_per_clock =
      figure_or(target, RF_L2_BANDWIDTH, USUAL_L2_BYTES_PER_SM_CLOCK * gpu->sm_count);
  gpu->sm_shared_bytes = (int)figure_or(target, RF_SHARED_SIZE, (large_sms ? 228 : 100) * 1024);
  gpu->block_shared_bytes = gpu->sm_shared_bytes - RESERVED_SHARED_BYTES;
  if (target->architecture != RF_TCGEN05) return;
  const double clock = target->rated_clock_hz;
  target->tmem_bytes = figure_or(target, RF_TMEM_SIZE, 256 * 1024);
  /* Nobody has measured it well, so it counts as no faster than shared memory. */
  target->tmem_bytes_per_clock =
      figure_or(target, RF_TMEM_BANDWIDTH, RF_SHARED_BYTES_PER_CLOCK * clock) / clock;
}

rafter_status rf_use_constants(const json_t *rows, rf_target *target) {
  RF_TRY(rf_apply_constants(rows, target->architecture, target->family, target->constants));
  if (target->family == RF_VENDOR_KERNELS)
    target->constants[RF_MOE_MODEL].fitted = target->constants[RF_GEMM_MODEL].fitted;
  return RAFTER_OK;
}

static rafter_status take_built_in_constants(rf_target *target) {
  for (rf_model model = 0; model < RF_FITTED_MODELS; model++)
    rf_assume_constants(model, target->family, &target->constants[model]);
  json_t *rows = json_array();
  rafter_status status = rf_read_constants(NULL, rows);
  if (status == RAFTER_OK) status = rf_use_constants(rows, target);
  json_decref(rows);
  /* Later GPUs with Ampere's instruction borrow its constants. */
  if (target->architecture == RF_MMA_SYNC && target->gpu.capability != 80)
    for (rf_model model = 0; model < RF_FITTED_MODELS; model++)
      target->constants[model].fitted = false;
  return status;
}

rafter_status rf_make_target(const rf_sheet *sheet, rf_family family, rf_target *target) {
  *target = (rf_target){.sheet = sheet->gpu ? sheet->gpu : sheet, .family = family};
  RF_TRY(require_facts(target->sheet));
  rf_gpu *gpu = &target->gpu;
  snprintf(gpu->name, sizeof gpu->name, "%s", target->sheet->name);
  gpu->capability = (int)lround(10 * rf_figure(target->sheet, RF_CAPABILITY));
  const int major = gpu->capability / 10;
  target->architecture = major == 9                   ? RF_WGMMA
                         : major == 10 || major == 11 ? RF_TCGEN05
                                                      : RF_MMA_SYNC;
  factor_peak(target);
  gpu->clock_hz = fmax(rf_figure(target->sheet, RF_CLOCK_MAX), target->rated_clock_hz);
  target->tensor_flops_per_clock[RF_FP8] = narrow_rate(target, RF_RATE_FP8, 89, 2);
  target->tensor_flops_per_clock[RF_NVFP4] = narrow_rate(target, RF_RATE_FP4, 100, 4);
  target->tensor_flops_per_clock[RF_MXFP4] = target->tensor_flops_per_clock[RF_NVFP4];
  target->exp_per_clock = figure_or(target, RF_EXP_PER_CLOCK, USUAL_EXP_PER_CLOCK);
  describe_memories(target);
  if (target->architecture != RF_MMA_SYNC) count_clusters(gpu);
  return take_built_in_constants(target);
}

static bool has_word(const char *name, const char *word) {
  const size_t length = strlen(word);
  for (const char *at = name; *at; at++)
    if (strncasecmp(at, word, length) == 0 && (at == name || !isalnum((unsigned char)at[-1])) &&
        !isalnum((unsigned char)at[length]))
      return true;
  return false;
}

/* How many words the sheet's name has, if the device's has them all; otherwise zero. */
static int shared_words(const char *device, const char *sheet) {
  json_t *words = rf_split(sheet, '-');
  int count = (int)json_array_size(words);
  for (int i = count - 1; i >= 0; i--)
    if (!has_word(device, json_string_value(json_array_get(words, (size_t)i)))) count = 0;
  json_decref(words);
  return count;
}

/* A device's name adds its memory and form, as in "NVIDIA A100-SXM4-80GB". Some such words name
 * another product, which must not pass for the table's. */
static const rf_sheet *find_device(const rf_facts *facts, const char *device) {
  static const char *const other_products[] = {"pcie",   "nvl", "mig", "40gb", "max-q",
                                               "laptop", "ada", "ti",  "d",    "super"};
  const rf_sheet *best = NULL;
  int most_words = 0;
  for (const rf_sheet *sheet = facts->sheets; sheet < facts->sheets + facts->count; sheet++) {
    const int words = shared_words(device, sheet->name);
    if (words > most_words) best = sheet;
    most_words = (int)rf_max(most_words, words);
  }
  for (int i = 0; best && i < RF_COUNT(other_products); i++)
    if (has_word(device, other_products[i]) && !has_word(best->name, other_products[i]))
      return NULL;
  return best;
}

rafter_status rf_find_target(const rf_facts *facts, const char *name, rf_family family,
                             rf_target *target) {
  const rf_sheet *sheet = NULL;
  const rafter_status status = rf_find_sheet(facts, name, &sheet);
  if (status != RAFTER_OK) sheet = find_device(facts, name);
  return sheet ? rf_make_target(sheet, family, target) : status;
}

rf_precision rf_product_precision(const rf_target *target, rf_precision a, rf_precision b) {
  const rf_precision wider = a < b ? a : b;
  return target->tensor_flops_per_clock[wider] > 0 ? wider : RF_BF16;
}

double rf_peak_flops_per_us(const rf_target *target, rf_precision product) {
  return target->tensor_flops_per_clock[product] * target->gpu.sm_count * target->rated_clock_hz *
         1e-6;
}

double rf_stream_bytes_per_us(const rf_target *target) {
  return target->gpu.memory_bytes_per_second * target->memory_share * 1e-6;
}

rf_mma rf_price_mma(const rf_target *target, rf_precision product, int m, int n, int sms,
                    bool a_in_shared) {
  const double column = 2.0 * rf_mma_depth(product) * n / target->tensor_flops_per_clock[product];
  const double line = 32.0 / RF_SHARED_BYTES_PER_CLOCK;
  rf_mma mma;
  if (target->architecture == RF_MMA_SYNC) {
    /* Each warp loads its own operands, for up to 64 x 64 sums. */
    mma.compute_cycles = (double)rf_round_up(m, 16) * column;
    const int64_t a_lines = a_in_shared ? m * rf_ceil_div(n, 64) : 0;
    mma.feed_cycles = (double)(a_lines + n * rf_ceil_div(m, 64)) * line;
    mma.cycles = fmax(mma.compute_cycles, mma.feed_cycles);
  } else if (target->architecture == RF_WGMMA) {
    const double instructions = (double)rf_ceil_div(m, 64);
    const rf_calibration calibration = {target->tensor_flops_per_clock[RF_BF16], 0, 0};
    const rf_gpu gpu = {.calibration = &calibration};
    mma.compute_cycles = instructions * 64 * column;
    mma.feed_cycles = instructions * ((a_in_shared ? 64 : 0) + n) * line;
    mma.cycles = instructions * rf_wgmma_cycles(&gpu, n, !a_in_shared);
  } else {
    const double instructions = (double)rf_ceil_div(m, 128 * (int64_t)sms);
    const int rows = m <= 64 * sms ? 64 : 128;
    /* A B300 multiplies FP4 faster than the instruction's depth says. */
    const double speed = fmax(n / 256.0 / column, 1);
    mma.compute_cycles = instructions * (sms == 1 ? 128 : rows) * column;
    mma.feed_cycles = instructions * ((a_in_shared ? rows : 0) + (double)n / sms) * line;
    mma.cycles = fmax(instructions * rf_tcgen05_cycles(rows * sms, n, sms, a_in_shared) / speed,
                      fmax(mma.compute_cycles, mma.feed_cycles));
  }
  return mma;
}
