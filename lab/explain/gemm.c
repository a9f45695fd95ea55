#include <inttypes.h>
#include <math.h>

#include "lab/explain/analysis.h"

/* A smaller difference is within the model's error. */
#define WORTHWHILE_GAIN 1.03
#define WASTEFUL_SHARE 0.85

static const rf_column times[] = {
    RF_CASE_COLUMNS,  {.key = "m"},    {.key = "n"}, {.key = "k"},
    {.key = "batch"}, RF_TIME_COLUMNS, {0},
};

static const rf_column tiles[] = {
    RF_CASE_COLUMNS,
    {"product", "multiplies in", RF_PLAIN},
    {"plan", "best tile", RF_PLAIN},
    {.key = "tile_m"},
    {.key = "tile_n"},
    {.key = "k_splits"},
    {"tile_efficiency", "tile use", RF_PERCENT},
    {"waves", "waves", RF_FIGURES},
    {"wave_efficiency", "wave use", RF_PERCENT},
    {"tipping_m", "tipping M", RF_PLAIN},
    {"tipping_instruction_n", "instruction's tipping N", RF_FIGURES},
    {0},
};

static const rf_column swaps[] = {
    RF_CASE_COLUMNS,
    {"swap_ab", "SwapAB", RF_PLAIN},
    {"swapped_us", "with µs", RF_FIGURES},
    {"unswapped_us", "without µs", RF_FIGURES},
    {"swap_gain", "gain", RF_RATIO},
    {"swap_tensor_gain", "in tensor cycles", RF_RATIO},
    {0},
};

static const char *swap_verdict(const rf_gemm_explanation *e) {
  if (isnan(e->swap_gain)) return isnan(e->swapped_us) ? "no such kernel" : "always";
  if (e->swap_gain >= WORTHWHILE_GAIN) return "use it";
  return e->swap_gain > 1 / WORTHWHILE_GAIN ? "no gain" : "avoid it";
}

static void advise_on_limit(json_t *row, const rf_gemm_shape *shape, const rf_gemm_explanation *e) {
  switch (e->prediction.limit) {
  case RF_BY_LATENCY:
    rf_advise(row, "Launch and latency are the limit: fuse it with a neighbour, or batch it.");
    break;
  case RF_BY_MEMORY:
    rf_advise(row, "Memory is the limit: %s.",
              rf_is_fp4(shape->weights) ? "the weights are already as narrow as they get"
                                        : "narrower weights would gain in proportion");
    break;
  case RF_BY_TENSOR: rf_advise(row, "The tensor cores are the limit."); break;
  case RF_BY_L2:
    rf_advise(row, "L2 is the limit: larger tiles, or multicast in a cluster, read it less.");
    break;
  default:
    rf_advise(row,
              "The feed to the tensor cores is the limit: instructions need N of %.0f or more.",
              ceil(e->tipping_instruction_n));
  }
  if (e->tipping_m > shape->m)
    rf_advise(row, "The tensor cores take over from M = %" PRId64 ".", e->tipping_m);
}

static void advise(json_t *row, const rf_gemm_shape *shape, const rf_gemm_explanation *e) {
  advise_on_limit(row, shape, e);
  if (rf_precision_bytes(e->product) > rf_precision_bytes(shape->activations))
    rf_advise(row, "This GPU has no %s product, so it runs at the %s rate.",
              rf_choice_name(rf_precisions, (int)shape->activations),
              rf_choice_name(rf_precisions, (int)e->product));
  if (e->swap_gain >= WORTHWHILE_GAIN)
    rf_advise(row, "SwapAB gains %.2fx.", e->swap_gain);
  else if (e->swap_tensor_gain >= WORTHWHILE_GAIN && !isnan(e->swap_gain))
    rf_advise(row, "SwapAB saves tensor cycles (%.2fx), but no time.", e->swap_tensor_gain);
  if (e->prediction.limit != RF_BY_TENSOR) return;
  if (e->tile_efficiency < WASTEFUL_SHARE)
    rf_advise(row, "%.0f%% of its tiles is padding: make M a multiple of %d and N of %d.",
              100 * (1 - e->tile_efficiency), e->tile.m, e->tile.n);
  if (e->wave_efficiency < WASTEFUL_SHARE)
    rf_advise(row, "Its %.2f waves leave the SMs idle for %.0f%% of the time.", e->waves,
              100 * (1 - e->wave_efficiency));
}

static void set_tile(json_t *row, const rf_gemm_explanation *e) {
  rf_set_text(row, "product", "%s", rf_choice_name(rf_precisions, (int)e->product));
  rf_set_text(row, "plan", "%s", e->plan);
  rf_set_integer(row, "tile_m", e->tile.m);
  rf_set_integer(row, "tile_n", e->tile.n);
  rf_set_integer(row, "k_splits", e->tile.k_splits);
  rf_set_number(row, "tile_efficiency", e->tile_efficiency);
  rf_set_number(row, "waves", e->waves);
  rf_set_number(row, "wave_efficiency", e->wave_efficiency);
  if (e->tipping_m) rf_set_integer(row, "tipping_m", e->tipping_m);
  rf_set_text(row, "swap_ab", "%s", swap_verdict(e));
  rf_set_number(row, "swapped_us", e->swapped_us);
  rf_set_number(row, "unswapped_us", e->unswapped_us);
  rf_set_number(row, "swap_gain", e->swap_gain);
  rf_set_number(row, "swap_tensor_gain", e->swap_tensor_gain);
}

static rafter_status add(const rf_platform *platform, const json_t *record, rf_report *report) {
  rf_shape shape = {.op = RF_GEMM_MODEL};
  rf_gemm_explanation explanation;
  RF_TRY(rf_read_gemm_shape(record, &shape.gemm));
  RF_TRY(rf_explain_gemm(&platform->target, &shape.gemm, &explanation));
  json_t *row = rf_add_shape(report->results, platform, &shape);
  rf_set_integer(row, "m", shape.gemm.m);
  rf_set_integer(row, "n", shape.gemm.n);
  rf_set_integer(row, "k", shape.gemm.k);
  rf_set_integer(row, "batch", shape.gemm.batch);
  rf_set_prediction(row, &explanation.prediction);
  set_tile(row, &explanation);
  /* The N of mma.sync is fixed. */
  if (platform->target.architecture != RF_MMA_SYNC)
    rf_set_number(row, "tipping_instruction_n", explanation.tipping_instruction_n);
  advise(row, &shape.gemm, &explanation);
  rf_note_assumptions(report, platform, RF_GEMM_MODEL);
  return RAFTER_OK;
}

const rf_analysis rf_gemm_analysis = {
    .name = "gemm",
    .about = "A matrix product: its limit, tipping point and best tile, and whether SwapAB pays.",
    .examples = "  rafter predict gemm --gpu h100,b200 --m 16 --n 4096 --k 7168 --dtype nvfp4\n"
                "  rafter predict gemm --gpu h20 --m 1,16,64,256 --n 7168 --k 2048\n",
    .fields = rf_gemm_shape_fields,
    .usual_sizes = "{\"m\": \"16,4096\", \"n\": \"4096\", \"k\": \"7168\"}",
    .tables = (const rf_appendix[]){{"results", times},
                                    {"results", rf_resource_columns},
                                    {"results", tiles},
                                    {"results", swaps},
                                    {0}},
    .add = add,
};
