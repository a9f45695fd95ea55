/* The latency and throughput of wgmma and mma.sync. */
#include <string.h>

#include "lab/data/random.h"
#include "lab/probes/blackwell.h"
#include "lab/probes/sample.h"

/* A kind of instruction: the threads that issue one, and those that keep an SM's cores busy. */
typedef struct family {
  rafter_status (*list)(const rf_gpu *gpu, const rf_mma **list, int *count);
  int issuing_threads, busy_threads;
  int largest_n;
} family;

static rafter_status list_wgmma(const rf_gpu *gpu, const rf_mma **list, int *count) {
  if (gpu->capability == 90) return RF_WITH_CUDA(rf_list_wgmma(list, count));
  return RF_FAIL(RAFTER_UNSUPPORTED_HARDWARE,
                 "wgmma exists only at compute capability 9.0, and %s has %d.%d", gpu->name,
                 gpu->capability / 10, gpu->capability % 10);
}

static rafter_status list_mma_sync(const rf_gpu *gpu, const rf_mma **list, int *count) {
  (void)gpu;
  return RF_WITH_CUDA(rf_list_mma_sync(list, count));
}

static rafter_status list_block_scaled(const rf_gpu *gpu, const rf_mma **list, int *count) {
  /* Only these chips have it, and a build without their kernels leaves it out. */
  if (gpu->capability / 10 == 12) (void)RF_WITH_BLACKWELL(rf_list_block_scaled_mma(list, count));
  return RAFTER_OK;
}

static const family block_scaled = {list_block_scaled, 32, 512, 8};
static const family wgmma = {list_wgmma, 128, 256, 256};
static const family mma_sync = {list_mma_sync, 32, 512, 8};

/* Random values: zeros would take less power, and so run at a higher clock. */
static rafter_status make_operands(const rf_rig *rig, const rf_mma *mma, rf_loop *loop) {
  static const struct {
    const char *name;
    rafter_dtype dtype;
    int bytes;
  } types[] = {{"fp16", RAFTER_F16, 2},
               {"bf16", RAFTER_BF16, 2},
               {"tf32", RAFTER_F32, 4},
               {"fp8", RAFTER_F8_E4M3, 1},
               {"int8", RAFTER_U8, 1}}; /* Also for the 4-bit types. */
  int i = 0;
  while (i + 1 < RF_COUNT(types) && strcmp(types[i].name, mma->dtype) != 0) i++;
  const int64_t count = RF_OPERAND_BYTES / types[i].bytes;
  rafter_tensor operands;
  RF_TRY(rf_arena_tensor(rig->memory, "operands", types[i].dtype, 1, &count, &operands));
  loop->data = operands.data;
  return types[i].dtype == RAFTER_U8 ? rf_fill_bytes(&operands, rig->seed, 0, UINT8_MAX)
                                     : rf_fill_normal(&operands, rig->seed, 0.25F);
}

static json_t *add_row(rf_probing *probing, const rf_mma *mma, const rf_sample *sample) {
  json_t *row = rf_add_sample_row(probing, sample);
  json_object_update_new(
      row, json_pack("{ss ss ss si si si ss}", "dtype", mma->dtype, "accumulator", mma->accumulator,
                     "sparsity", mma->sparse ? "sparse" : "dense", "m", mma->m, "n", mma->n, "k",
                     mma->k, "a_source", mma->a_in_registers ? "registers" : "shared"));
  return row;
}

static json_t *title(const rf_mma *mma, const char *what) {
  return rf_json_text("m%dn%dk%d %s%s, %s", mma->m, mma->n, mma->k, mma->sparse ? "sparse " : "",
                      mma->dtype, what);
}

/* Headlines are of each type's fastest form. */
static bool is_fastest_form(const family *f, const rf_mma *mma, const char *dtype, int dense_k) {
  return mma->n == f->largest_n && mma->a_in_registers && strcmp(mma->dtype, dtype) == 0 &&
         strcmp(mma->accumulator, "fp16") != 0 && mma->k == (mma->sparse ? 2 : 1) * dense_k;
}

static rafter_status time_latency(rf_probing *probing, const family *f, const rf_mma *mma,
                                  rf_loop loop) {
  loop.blocks = 1;
  loop.threads = f->issuing_threads;
  for (int pipelined = 0; pipelined <= 1; pipelined++) {
    rf_sample sample;
    RF_TRY(rf_sample_loop(probing, pipelined ? mma->pipelined : mma->one_at_a_time, loop, &sample));
    json_t *row = add_row(probing, mma, &sample);
    rf_set_text(row, "mode", "%s", pipelined ? "pipelined" : "issue_to_result");
    rf_set_number(row, "cycles", sample.cycles);
    rf_set_number(row, "ns", sample.ns);
    if (is_fastest_form(f, mma, "fp16", 16) && !mma->sparse)
      rf_add_headline(probing, row, "cycles", "cycles",
                      title(mma, pipelined ? "pipelined" : "issue to result"));
  }
  return RAFTER_OK;
}

static rafter_status time_throughput(rf_probing *probing, const family *f, const rf_mma *mma,
                                     rf_loop loop) {
  const int issuers = f->busy_threads / f->issuing_threads;
  const double flops = 2.0 * mma->m * mma->n * mma->k * issuers;
  loop.threads = f->busy_threads;
  for (int chip = 0; chip <= 1; chip++) {
    loop.blocks = chip ? probing->gpu->sm_count : 1;
    rf_sample sample;
    RF_TRY(rf_sample_loop(probing, mma->pipelined, loop, &sample));
    json_t *row = add_row(probing, mma, &sample);
    rf_set_integer(row, "sms", loop.blocks);
    rf_set_number(row, "cycles", sample.cycles / issuers);
    rf_set_number(row, "flops_per_sm_clock", flops / sample.cycles);
    rf_set_number(row, "tflops", flops * loop.blocks / sample.ns / 1e3);
    const bool is_16_bit = is_fastest_form(f, mma, "bf16", 16);
    if (chip && is_16_bit && !mma->sparse)
      rf_add_headline(probing, row, "flops_per_sm_clock", "FLOP/clock", title(mma, "each SM"));
    if (chip && (is_16_bit || is_fastest_form(f, mma, "fp8", 32) || f == &block_scaled))
      rf_add_headline(probing, row, "tflops", "TFLOP/s", title(mma, "whole chip"));
  }
  return RAFTER_OK;
}

static rafter_status time_each(rf_probing *probing, const family *f,
                               rafter_status (*time)(rf_probing *, const family *, const rf_mma *,
                                                     rf_loop)) {
  const rf_mma *list = NULL;
  int count = 0;
  RF_TRY(f->list(probing->gpu, &list, &count));
  for (int i = 0; i < count; i++) {
    rf_show_progress(probing, i, count);
    rf_loop loop = {0};
    RF_TRY(make_operands(probing->rig, &list[i], &loop));
    RF_TRY(time(probing, f, &list[i], loop));
  }
  return RAFTER_OK;
}

static rafter_status wgmma_latency(rf_probing *p) { return time_each(p, &wgmma, time_latency); }
static rafter_status wgmma_rate(rf_probing *p) { return time_each(p, &wgmma, time_throughput); }

static rafter_status mma_latency(rf_probing *p) {
  RF_TRY(time_each(p, &mma_sync, time_latency));
  return time_each(p, &block_scaled, time_latency);
}

static rafter_status mma_rate(rf_probing *p) {
  RF_TRY(time_each(p, &mma_sync, time_throughput));
  return time_each(p, &block_scaled, time_throughput);
}

static const rf_column form_columns[] = {
    {.key = "dtype"}, {.key = "accumulator"}, {.key = "sparsity"}, {.key = "m"},
    {.key = "n"},     {.key = "k"},           {.key = "a_source"}, {0}};
static const rf_column latency_columns[] = {{.key = "mode"}, {.key = "cycles"}, {.key = "ns"}, {0}};
static const rf_column throughput_columns[] = {
    {.key = "sms"}, {.key = "cycles"}, {.key = "flops_per_sm_clock"}, {.key = "tflops"}, {0}};

const rf_probe rf_wgmma_latency_probe = {"wgmma_latency",
                                         "a chain of wgmma from one warpgroup",
                                         {form_columns, latency_columns, rf_sample_columns},
                                         wgmma_latency};
const rf_probe rf_wgmma_throughput_probe = {"wgmma_throughput",
                                            "wgmma's rate on one SM and on all",
                                            {form_columns, throughput_columns, rf_sample_columns},
                                            wgmma_rate};
const rf_probe rf_mma_latency_probe = {"mma_latency",
                                       "a chain of mma.sync from one warp",
                                       {form_columns, latency_columns, rf_sample_columns},
                                       mma_latency};
const rf_probe rf_mma_throughput_probe = {"mma_throughput",
                                          "mma.sync's rate on one SM and on all",
                                          {form_columns, throughput_columns, rf_sample_columns},
                                          mma_rate};
