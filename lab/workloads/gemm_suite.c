/* The GEMM's cases for `rafter check`. Each runs every candidate plan, and together they reach
 * every compiled tile and every load path. */
#include <stdio.h>

#include "gemm/blackwell/plan.h"
#include "gemm/fp8_backends.h"
#include "lab/workloads/gemm.h"

/* A kernel is compiled for each mode, so every layout of a family is run in all of its modes. */
typedef struct mode {
  const char *name;
  rafter_dtype a_dtype;
  rafter_format format; /* Of b; none if it is dense. */
  bool a_k_strided, b_k_strided, fp8_blocks;
  rf_scale_kind fp8_scales;
} mode;

#define W4A16_MODES                                                                                \
  {"bf16-nvfp4", RAFTER_BF16, .format = RAFTER_NVFP4},                                             \
      {"fp16-nvfp4", RAFTER_F16, .format = RAFTER_NVFP4},                                          \
      {"bf16-mxfp4", RAFTER_BF16, .format = RAFTER_MXFP4}, {                                       \
    "fp16-mxfp4", RAFTER_F16, .format = RAFTER_MXFP4                                               \
  }

#define DENSE_MODES                                                                                \
  {"bf16", .a_dtype = RAFTER_BF16}, {"fp16", .a_dtype = RAFTER_F16},                               \
      {"bf16-tt", RAFTER_BF16, .b_k_strided = true},                                               \
      {"fp8-row", RAFTER_F8_E4M3, RAFTER_FP8, .fp8_scales = RF_SCALE_PER_COLUMN}, {                \
    "fp8-block", RAFTER_F8_E4M3, RAFTER_FP8, .fp8_blocks = true                                    \
  }

static const mode fp4_modes[] = {W4A16_MODES,
                                 {"nvfp4-nvfp4", RAFTER_F4_E2M1, .format = RAFTER_NVFP4}};
static const mode grouped_modes[] = {W4A16_MODES, DENSE_MODES};
static const mode dense_modes[] = {
    DENSE_MODES,
    {"bf16-nn", RAFTER_BF16, .a_k_strided = true},
    {"fp16-nt", RAFTER_F16, .a_k_strided = true, .b_k_strided = true},
    {"fp8-tensor", RAFTER_F8_E4M3, RAFTER_FP8, .fp8_scales = RF_SCALE_PER_TENSOR},
};

enum { QUICK = 1, GPU_ONLY = 2, ALL_SCALES = 4, UNALIGNED = 8 };

#define TILED .layout = RAFTER_SCALES_TILED

/* K is given for NVFP4 and doubled for MXFP4, which keeps the length of a row of scales. */
typedef struct layout {
  const char *name;
  int flags;
  rf_gemm_spec spec;
} layout;

static const layout fp4_layouts[] = {
    {"one-token", 0, {.m = 1, .n = 384, .k = 2048, .b_global_scale = RF_SCALE_ON_HOST}},
    {"scale-rows-16", 0, {.m = 16, .n = 256, .k = 1280, .b_global_scale = RF_SCALE_PER_TENSOR}},
    {"scale-rows-4", QUICK, {.m = 70, .n = 136, .k = 576, .bias_dtype = RAFTER_BF16}},
    {"scale-rows-2", 0, {.m = 24, .n = 200, .k = 1440, .scale = RF_SCALE_PER_COLUMN}},
    {"scale-rows-1", QUICK, {.m = 5, .n = 131, .k = 464, .out_dtype = RAFTER_F32}},
    {"padded-rows",
     QUICK,
     {.m = 40, .n = 96, .k = 464, .b_padding = {0, 8}, .block_scale_padding = {0, 3}}},
    {"odd-scale-start", 0, {.m = 130, .n = 72, .k = 512, .block_scale_padding = {1, 0}}},
    {"code-rows-8", 0, {.m = 33, .n = 160, .k = 768, .b_padding = {0, 8}}},
    {"code-start-8", 0, {.m = 140, .n = 64, .k = 512, TILED, .b_padding = {8, 16}}},
    {"tiled", 0, {.m = 128, .n = 256, .k = 1024, TILED}},
    {"tiled-ragged", QUICK, {.m = 7, .n = 150, .k = 336, TILED, .bias_dtype = RAFTER_F32}},
    {"tiled-start-4", 0, {.m = 9, .n = 130, .k = 320, TILED, .block_scale_padding = {4, 0}}},
    {"one-block", 0, {.m = 3, .n = 1, .k = 16}},
    {"short-k", 0, {.m = 260, .n = 250, .k = 80, .a_in_other_layout = true}},
    {"long-k", 0, {.m = 12, .n = 72, .k = 8208, .out_dtype = RAFTER_F32}},
    {"no-k", 0, {.m = 20, .n = 40, .bias_dtype = RAFTER_F16}},
    {"unaligned-out",
     0,
     {.m = 65, .n = 129, .k = 256, .out_dtype = RAFTER_BF16, .out_padding = {2, 4}}},
    {"views",
     0,
     {.m = 48,
      .n = 192,
      .k = 512,
      .out_dtype = RAFTER_F32,
      .a_padding = {16, 48},
      .b_padding = {16, 32},
      .block_scale_padding = {16, 16},
      .out_padding = {16, 32}}},
    {"own-weights",
     0,
     {.batch = 3,
      .m = 18,
      .n = 140,
      .k = 512,
      .bias_dtype = RAFTER_F16,
      .bias_per_matrix = true,
      .a_global_scale = RF_SCALE_PER_MATRIX,
      .b_global_scale = RF_SCALE_PER_HALF,
      .scale = RF_SCALE_PER_MATRIX}},
    {"own-weights-tiled", 0, {.batch = 2, .m = 130, .n = 136, .k = 272, TILED}},
    {"shared-weights-folded",
     0,
     {.batch = 4,
      .m = 9,
      .n = 128,
      .k = 512,
      .shared_b = true,
      .a_global_scale = RF_SCALE_PER_TENSOR,
      .b_global_scale = RF_SCALE_PER_COLUMN}},
    {"shared-weights-apart",
     0,
     {.batch = 3, .m = 20, .n = 72, .k = 512, TILED, .shared_b = true, .rows_between_matrices = 5}},
    {"shared-activations",
     0,
     {.batch = 2,
      .m = 30,
      .n = 128,
      .k = 768,
      .shared_a = true,
      .a_global_scale = RF_SCALE_ON_HOST,
      .scale = RF_SCALE_ON_HOST}},
    {"every-scale", ALL_SCALES, {.m = 40, .n = 520, .k = 256, .out_dtype = RAFTER_F32}},
    {"every-scale-tiled", ALL_SCALES, {.m = 8, .n = 1100, .k = 32, TILED}},
    {"spare-blocks-40", GPU_ONLY, {.m = 40, .n = 260, .k = 4352, .bias_dtype = RAFTER_F32}},
    {"spare-blocks-150", GPU_ONLY, {.m = 150, .n = 3000, .k = 8208, TILED}},
    {"spare-blocks-batch", GPU_ONLY, {.batch = 2, .m = 140, .n = 200, .k = 4096}},
    {"many-row-tiles", GPU_ONLY, {.m = 4, .n = 40000, .k = 512}},
    {"many-tiles", GPU_ONLY, {.batch = 36, .m = 270, .n = 136, .k = 272, TILED}},
    {"many-token-tiles", GPU_ONLY, {.m = 2400, .n = 392, .k = 768}},
};

static const layout dense_layouts[] = {
    {"one-token", 0, {.m = 1, .n = 384, .k = 2048}},
    {"few-tokens", 0, {.m = 16, .n = 200, .k = 1280, .bias_dtype = RAFTER_BF16}},
    {"ragged", QUICK, {.m = 70, .n = 137, .k = 333, .bias_dtype = RAFTER_F32}},
    {"ragged-few-tokens", QUICK, {.m = 5, .n = 75, .k = 1100, .out_dtype = RAFTER_F32}},
    {"whole-tiles", 0, {.m = 256, .n = 256, .k = 512, .scale = RF_SCALE_PER_COLUMN}},
    {"long-k", 0, {.m = 28, .n = 72, .k = 8208, .out_dtype = RAFTER_F32}},
    {"tiny", 0, {.m = 3, .n = 1, .k = 1}},
    {"no-k", 0, {.m = 20, .n = 40, .bias_dtype = RAFTER_F16}},
    {"views",
     0,
     {.m = 48,
      .n = 129,
      .k = 256,
      .a_padding = {16, 48},
      .b_padding = {16, 32},
      .block_scale_padding = {4, 8},
      .out_padding = {2, 4}}},
    {"unaligned",
     QUICK | UNALIGNED,
     {.m = 37, .n = 70, .k = 205, .a_padding = {2, 0}, .b_padding = {0, 6}}},
    {"own-weights",
     0,
     {.batch = 3,
      .m = 130,
      .n = 140,
      .k = 192,
      .bias_dtype = RAFTER_F16,
      .bias_per_matrix = true,
      .scale = RF_SCALE_PER_MATRIX}},
    {"shared-weights", 0, {.batch = 4, .m = 9, .n = 128, .k = 384, .shared_b = true}},
    {"shared-activations", 0, {.batch = 2, .m = 40, .n = 96, .k = 256, .shared_a = true}},
    {"many-tiles", GPU_ONLY, {.m = 1700, .n = 2600, .k = 144}},
};

#define GROUPS(count, kind) .batch = (count), .grouping = RF_##kind
#define EXPERT_BIAS .bias_dtype = RAFTER_BF16, .bias_per_matrix = true

static const layout grouped_layouts[] = {
    {"ragged-groups", 0, {GROUPS(6, RAGGED_GROUPS), .m = 700, .n = 136, .k = 336, EXPERT_BIAS}},
    {"few-rows", 0, {GROUPS(40, RAGGED_GROUPS), .m = 24, .n = 96, .k = 1040}},
    {"rows-past-the-groups",
     0,
     {GROUPS(5, SHORT_GROUPS), .m = 150, .n = 75, .k = 128, EXPERT_BIAS, .out_padding = {2, 2}}},
    {"one-full-group", 0, {GROUPS(33, ONE_GROUP), .m = 300, .n = 64, .k = 176, TILED}},
    {"disorderly-ends", 0, {GROUPS(70, DISORDERLY_GROUPS), .m = 400, .n = 40, .k = 64}},
    {"most-groups", GPU_ONLY, {GROUPS(1024, SHORT_GROUPS), .m = 9000, .n = 136, .k = 64}},
    {"swiglu",
     QUICK,
     {GROUPS(4, SHORT_GROUPS), .m = 90, .n = 352, .k = 272, .b_global_scale = RF_SCALE_PER_HALF,
      .gather = true, .keep_rest = true, .activation = RF_ACTIVATION_SWIGLU}},
    {"swiglu-few-rows",
     0,
     {GROUPS(8, RAGGED_GROUPS), .m = 20, .n = 208, .k = 768, TILED, .gather = true,
      .row_scales = true, .activation = RF_ACTIVATION_SWIGLU}},
    {"geglu",
     0,
     {GROUPS(3, EVEN_GROUPS), .m = 600, .n = 512, .k = 128, .gather = true,
      .activation = RF_ACTIVATION_GEGLU}},
    {"geglu-narrow",
     QUICK,
     {GROUPS(3, SHORT_GROUPS), .m = 40, .n = 22, .k = 128, .activation = RF_ACTIVATION_GEGLU}},
    {"clamped-swiglu",
     0,
     {GROUPS(4, RAGGED_GROUPS), .m = 200, .n = 176, .k = 1440, EXPERT_BIAS, .gather = true,
      .interleaved = true, .activation = RF_ACTIVATION_CLAMPED_SWIGLU}},
    {"relu2",
     0,
     {GROUPS(5, SHORT_GROUPS), .m = 260, .n = 88, .k = 256, EXPERT_BIAS, .row_scales = true,
      .activation = RF_ACTIVATION_RELU2}},
};

#define LIST(array) array, RF_COUNT(array)

static const struct {
  const mode *modes;
  int mode_count;
  const layout *layouts;
  int layout_count;
} families[] = {
    {LIST(fp4_modes), LIST(fp4_layouts)},
    {LIST(dense_modes), LIST(dense_layouts)},
    {LIST(grouped_modes), LIST(grouped_layouts)},
};

typedef struct listed_case {
  const mode *mode;
  const layout *layout;
} listed_case;

static int family_size(int family) {
  return families[family].mode_count * families[family].layout_count;
}

static int case_count(void) {
  int count = 0;
  for (int family = 0; family < RF_COUNT(families); family++) count += family_size(family);
  return count;
}

static listed_case case_at(int index) {
  int f = 0;
  while (f + 1 < RF_COUNT(families) && index >= family_size(f)) index -= family_size(f++);
  return (listed_case){&families[f].modes[index % families[f].mode_count],
                       &families[f].layouts[index / families[f].mode_count]};
}

/* Any byte for NVFP4. For MXFP4, those whose values a's dtype holds and whose sums FP32 does. */
static void widen_scales(rf_gemm_spec *spec) {
  const bool is_nvfp4 = spec->format == RAFTER_NVFP4, is_f16 = spec->a_dtype == RAFTER_F16;
  spec->low_scale_byte = !is_nvfp4 && is_f16 ? 104 : 0;
  spec->high_scale_byte = is_nvfp4 ? 255 : is_f16 ? 140 : 240;
}

rf_gemm_spec rf_gemm_case_spec(int index) {
  const listed_case c = case_at(index);
  rf_gemm_spec spec = c.layout->spec;
  spec.a_dtype = c.mode->a_dtype;
  spec.format = c.mode->format;
  spec.dense = c.mode->format == RAFTER_FORMAT_NONE;
  spec.a_k_strided = c.mode->a_k_strided;
  spec.b_k_strided = c.mode->b_k_strided;
  spec.fp8_blocks = c.mode->fp8_blocks;
  if (c.mode->fp8_scales) spec.a_global_scale = c.mode->fp8_scales;
  if (!spec.b_global_scale) spec.b_global_scale = c.mode->fp8_scales;
  if (spec.format == RAFTER_MXFP4) spec.k *= 2;
  /* No FP8 kernel takes a gated product of another width. */
  if (spec.a_dtype == RAFTER_F8_E4M3 && spec.activation >= RF_ACTIVATION_SWIGLU)
    spec.n = rf_round_up(spec.n, 16);
  if (c.layout->flags & ALL_SCALES) widen_scales(&spec);
  if (c.layout->flags & UNALIGNED && !spec.dense) spec.a_padding = spec.b_padding = (rf_padding){0};
  return spec;
}

static void describe_case(int index, rf_case *description) {
  const listed_case c = case_at(index);
  *description =
      (rf_case){.quick = c.layout->flags & QUICK, .gpu_only = c.layout->flags & GPU_ONLY};
  snprintf(description->name, sizeof description->name, "%s%s-%s",
           c.layout->spec.grouping ? "grouped-"
           : !c.mode->format       ? "dense-"
                                   : "",
           c.mode->name, c.layout->name);
}

static rafter_status run_case(const rf_rig *rig, int index, rf_outcome *outcome) {
  rf_gemm_spec spec = rf_gemm_case_spec(index);
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(rig->context, RF_OP_GEMM, rig->backend, rig->device, &backend));
  if (spec.format == RAFTER_FP8 && !rf_backend_takes_fp8(backend, spec.fp8_blocks)) {
    snprintf(outcome->skipped, sizeof outcome->skipped, "%s has no FP8 GEMM%s",
             rafter_backend_name(backend), spec.fp8_blocks ? " with block scales" : "");
    return RAFTER_OK;
  }
  /* NVFP4's scales are not negative, and Blackwell's tensor cores read no sign in them. */
  if (spec.a_dtype == RAFTER_F4_E2M1 && rf_is_blackwell(backend))
    spec.high_scale_byte = (int)rf_min(spec.high_scale_byte, 0x7F);
  rafter_gemm_args args;
  rf_gemm_fusion fusion;
  const bool is_fused = spec.activation || spec.gather || spec.row_scales || spec.keep_rest;
  RF_TRY(rf_gemm_make(rig, &spec, rig->seed + (uint64_t)index, &args));
  RF_TRY(rf_gemm_add_workspace(rig, &args));
  if (is_fused) RF_TRY(rf_gemm_make_fusion(rig, &spec, &args, &fusion));
  return rf_gemm_check_every_plan(rig, &args, is_fused ? &fusion : NULL, outcome);
}

const rf_suite rf_gemm_suite = {case_count, describe_case, run_case};
