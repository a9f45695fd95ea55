/* Seeded operands for a GEMM. */
#include "lab/workloads/gemm.h"

#include <math.h>

#include "core/tensor.h"
#include "lab/data/memory.h"
#include "lab/data/random.h"
#include "lab/data/sample.h"

/* Tiled scales get a dimension for each term of their address, so that padding is a slice. */
enum { TILED_MATRIX, TILED_ROW_TILE, TILED_BLOCK_TILE, TILED_ROW, TILED_QUARTER, TILED_BLOCK };
enum { QUARTER_ROWS = 32 };

typedef struct maker {
  const rf_rig *rig;
  const rf_gemm_spec *spec;
  rf_random seeds;
} maker;

typedef struct matrix_shape {
  int64_t batch; /* Zero leaves L out. */
  int64_t rows, columns;
  rf_padding padding;
  int rows_between_matrices;
  bool k_strided;
} matrix_shape;

/* Moves a tensor `start` bytes into a buffer of its own, which ends where the tensor does. */
static rafter_status place(const maker *m, const char *name, int start, rafter_tensor *tensor) {
  char *buffer = NULL;
  RF_TRY(rf_arena_take(m->rig->memory, name, (size_t)(start + rf_span_bytes(tensor)), &buffer));
  tensor->data = buffer + start;
  return RAFTER_OK;
}

static rafter_status make_matrix(const maker *m, const char *name, rafter_dtype dtype,
                                 matrix_shape shape, rafter_tensor *tensor) {
  const int rank = shape.batch ? 3 : 2;
  const int64_t sizes[] = {shape.batch, shape.rows, shape.columns};
  *tensor = rafter_tensor_contiguous(NULL, dtype, m->rig->device, rank, sizes + 3 - rank);
  const int64_t row_stride = shape.columns + shape.padding.row * 8 / rafter_dtype_bits(dtype);
  tensor->strides[rank - 2] = row_stride;
  if (shape.batch) tensor->strides[0] = (shape.rows + shape.rows_between_matrices) * row_stride;
  return place(m, name, shape.padding.start, tensor);
}

static rafter_status make_scale(maker *m, const char *name, rf_scale_kind kind, matrix_shape of,
                                rafter_tensor *scale) {
  if (kind == RF_SCALE_ABSENT) return RAFTER_OK;
  rf_arena *arena = kind == RF_SCALE_ON_HOST ? m->rig->host : m->rig->memory;
  const int64_t groups[] = {rf_max(of.batch, 1), kind == RF_SCALE_PER_HALF ? 2 : 1};
  if (kind == RF_SCALE_PER_COLUMN)
    RF_TRY(rf_arena_tensor(arena, name, RAFTER_F32, 1, &of.rows, scale));
  else
    RF_TRY(rf_arena_tensor(arena, name, RAFTER_F32, kind < RF_SCALE_PER_MATRIX ? 0 : 2, groups,
                           scale));
  return rf_fill_normal(scale, rf_random_next(&m->seeds), 0.5F);
}

static rafter_tensor slice_from(const rafter_tensor *tensor, int dim, int64_t start) {
  return rf_slice(tensor, dim, start, tensor->shape[dim] - start);
}

rafter_status rf_gemm_fill_scale_padding(const rafter_tensor *operand, int byte) {
  const rafter_quantization *quantization = operand->quantization;
  const rafter_tensor *scales = &quantization->block_scales;
  const int64_t rows = rf_size(operand, 2);
  const int64_t blocks = rf_size(operand, 1) / rf_block_size(quantization->format);
  if (blocks % RF_SCALE_TILE_BLOCKS) {
    const rafter_tensor last = slice_from(scales, TILED_BLOCK_TILE, blocks / RF_SCALE_TILE_BLOCKS);
    const rafter_tensor padding = slice_from(&last, TILED_BLOCK, blocks % RF_SCALE_TILE_BLOCKS);
    RF_TRY(rf_fill_bytes(&padding, 0, byte, byte));
  }
  if (rows % RF_SCALE_TILE_ROWS == 0) return RAFTER_OK;
  const rafter_tensor last = slice_from(scales, TILED_ROW_TILE, rows / RF_SCALE_TILE_ROWS);
  const int64_t quarter = rows % RF_SCALE_TILE_ROWS / QUARTER_ROWS;
  const rafter_tensor empty_quarters = slice_from(&last, TILED_QUARTER, quarter + 1);
  const rafter_tensor partial_quarter = rf_slice(&last, TILED_QUARTER, quarter, 1);
  const rafter_tensor empty_rows = slice_from(&partial_quarter, TILED_ROW, rows % QUARTER_ROWS);
  RF_TRY(rf_fill_bytes(&empty_quarters, 0, byte, byte));
  return rf_fill_bytes(&empty_rows, 0, byte, byte);
}

static rafter_status make_block_scales(maker *m, matrix_shape codes, rafter_quantization *to) {
  const rf_gemm_spec *spec = m->spec;
  const rafter_dtype dtype = rf_scale_dtype(to->format);
  const int64_t blocks = codes.columns / rf_block_size(to->format);
  if (to->scale_layout == RAFTER_SCALES_TILED) {
    const int64_t shape[] = {[TILED_MATRIX] = rf_max(codes.batch, 1),
                             [TILED_ROW_TILE] = rf_ceil_div(codes.rows, RF_SCALE_TILE_ROWS),
                             [TILED_BLOCK_TILE] = rf_ceil_div(blocks, RF_SCALE_TILE_BLOCKS),
                             [TILED_ROW] = QUARTER_ROWS,
                             [TILED_QUARTER] = RF_SCALE_TILE_ROWS / QUARTER_ROWS,
                             [TILED_BLOCK] = RF_SCALE_TILE_BLOCKS};
    to->block_scales =
        rafter_tensor_contiguous(NULL, dtype, m->rig->device, RF_COUNT(shape), shape);
    RF_TRY(place(m, "block_scales", spec->block_scale_padding.start, &to->block_scales));
  } else {
    codes.columns = blocks;
    codes.padding = spec->block_scale_padding;
    RF_TRY(make_matrix(m, "block_scales", dtype, codes, &to->block_scales));
  }
  const uint64_t seed = rf_random_next(&m->seeds);
  if (spec->high_scale_byte)
    return rf_fill_bytes(&to->block_scales, seed, spec->low_scale_byte, spec->high_scale_byte);
  return to->format == RAFTER_MXFP4 /* From 1/4 to 2 in either format. */
             ? rf_fill_bytes(&to->block_scales, seed, 125, 128)
             : rf_fill_bytes(&to->block_scales, seed, 0x28, 0x40);
}

static rafter_status make_quantization(const maker *m, rafter_format format,
                                       rafter_quantization **quantization) {
  RF_TRY(rf_arena_take(m->rig->host, "quantization", sizeof **quantization, quantization));
  **quantization = (rafter_quantization){RAFTER_ARGS(rafter_quantization), .format = format};
  return RAFTER_OK;
}

static rafter_status make_fp4(maker *m, const char *name, matrix_shape shape, rafter_format format,
                              bool tiled, rf_scale_kind global_scale, rafter_tensor *tensor) {
  rafter_quantization *quantization = NULL;
  RF_TRY(make_quantization(m, format, &quantization));
  if (tiled) quantization->scale_layout = RAFTER_SCALES_TILED;
  RF_TRY(make_matrix(m, name, RAFTER_F4_E2M1, shape, tensor));
  RF_TRY(rf_fill_bytes(tensor, rf_random_next(&m->seeds), 0, 255));
  RF_TRY(make_block_scales(m, shape, quantization));
  RF_TRY(make_scale(m, "global_scale", global_scale, shape, &quantization->global_scale));
  tensor->quantization = quantization;
  return tiled ? rf_gemm_fill_scale_padding(tensor, RF_POISON) : RAFTER_OK;
}

static rafter_status make_values(maker *m, const char *name, rafter_dtype dtype, matrix_shape shape,
                                 float deviation, rafter_tensor *tensor) {
  matrix_shape stored = shape;
  if (shape.k_strided) stored.rows = shape.columns, stored.columns = shape.rows;
  stored.padding.row += (int)(-stored.columns * (rafter_dtype_bits(dtype) / 8) & 15);
  RF_TRY(make_matrix(m, name, dtype, stored, tensor));
  RF_TRY(rf_fill_normal(tensor, rf_random_next(&m->seeds), deviation));
  if (!shape.k_strided) return RAFTER_OK;
  const int row = shape.batch ? 1 : 0, column = row + 1;
  tensor->shape[row] = shape.rows;
  tensor->shape[column] = shape.columns;
  tensor->strides[column] = tensor->strides[row];
  tensor->strides[row] = 1;
  return RAFTER_OK;
}

static rafter_status add_fp8_scales(maker *m, matrix_shape shape, int block_rows,
                                    rf_scale_kind global_scale, rafter_tensor *tensor) {
  rafter_quantization *quantization = NULL;
  RF_TRY(make_quantization(m, RAFTER_FP8, &quantization));
  tensor->quantization = quantization;
  RF_TRY(make_scale(m, "global_scale", global_scale, shape, &quantization->global_scale));
  if (!m->spec->fp8_blocks) return RAFTER_OK;
  const matrix_shape blocks = {.batch = shape.batch,
                               .rows = rf_ceil_div(shape.rows, block_rows),
                               .columns = rf_ceil_div(shape.columns, RF_FP8_BLOCK),
                               .padding = m->spec->block_scale_padding};
  RF_TRY(make_matrix(m, "block_scales", RAFTER_F32, blocks, &quantization->block_scales));
  return rf_fill_normal(&quantization->block_scales, rf_random_next(&m->seeds), 1);
}

static rafter_status make_activations(maker *m, rafter_dtype dtype, rafter_tensor *a) {
  const rf_gemm_spec *spec = m->spec;
  const matrix_shape shape = {spec->shared_a || spec->grouping ? 0 : spec->batch,
                              spec->m,
                              spec->k,
                              spec->a_padding,
                              spec->rows_between_matrices,
                              spec->a_k_strided};
  if (dtype == RAFTER_F4_E2M1) {
    const bool tiled = (spec->layout == RAFTER_SCALES_TILED) != spec->a_in_other_layout;
    return make_fp4(m, "a", shape, RAFTER_NVFP4, tiled, spec->a_global_scale, a);
  }
  /* An activation bends only where its input is near 1. */
  const float deviation = spec->activation ? 4 / sqrtf((float)spec->k + 1) : 1;
  RF_TRY(make_values(m, "a", dtype, shape, deviation, a));
  return dtype == RAFTER_F8_E4M3 ? add_fp8_scales(m, shape, 1, spec->a_global_scale, a) : RAFTER_OK;
}

static rafter_status make_weights(maker *m, rafter_dtype a_dtype, rafter_tensor *b) {
  const rf_gemm_spec *spec = m->spec;
  const matrix_shape shape = {
      spec->shared_b ? 0 : spec->batch, spec->n, spec->k, spec->b_padding, 0, spec->b_k_strided};
  if (rf_spec_has_fp4_weights(spec))
    return make_fp4(m, "b", shape, spec->format ? spec->format : RAFTER_NVFP4,
                    spec->layout == RAFTER_SCALES_TILED, spec->b_global_scale, b);
  RF_TRY(make_values(m, "b", a_dtype, shape, 1, b));
  if (a_dtype != RAFTER_F8_E4M3) return RAFTER_OK;
  return add_fp8_scales(m, shape, RF_FP8_BLOCK, spec->b_global_scale, b);
}

static rafter_status make_bias(maker *m, rafter_tensor *bias) {
  const rf_gemm_spec *spec = m->spec;
  if (!spec->bias_dtype) return RAFTER_OK;
  const int rank = spec->bias_per_matrix ? 2 : 1;
  const int64_t shape[] = {rf_max(spec->batch, 1), spec->n};
  RF_TRY(rf_arena_tensor(m->rig->memory, "bias", spec->bias_dtype, rank, shape + 2 - rank, bias));
  return rf_fill_normal(bias, rf_random_next(&m->seeds), spec->activation ? 1 : 16);
}

static void draw_ragged_ends(rf_random *random, int64_t groups, int64_t rows, int32_t *ends) {
  int32_t total = 0;
  for (int64_t g = 0; g < groups; g++) {
    const int32_t size = (int32_t)rf_random_between(random, 1, 100);
    total += g > 0 && rf_random_next(random) % 4 == 0 ? 0 : size * size;
    ends[g] = total;
  }
  for (int64_t g = 0; g < groups; g++) ends[g] = (int32_t)(ends[g] * rows / rf_max(total, 1));
}

static rafter_status make_group_ends(maker *m, rafter_tensor *tensor) {
  const rf_grouping grouping = m->spec->grouping;
  const int64_t groups = m->spec->batch, rows = m->spec->m;
  if (grouping == RF_UNGROUPED) return RAFTER_OK;
  RF_TRY(rf_arena_tensor(m->rig->host, "group_ends", RAFTER_I32, 1, &groups, tensor));
  int32_t *ends = tensor->data;
  draw_ragged_ends(&m->seeds, groups, grouping == RF_SHORT_GROUPS ? rows * 3 / 4 : rows, ends);
  for (int64_t g = 0; g < groups; g++) {
    if (grouping == RF_EVEN_GROUPS) ends[g] = (int32_t)((g + 1) * rows / groups);
    if (grouping == RF_ONE_GROUP) ends[g] = g < groups / 2 ? 0 : (int32_t)rows;
    if (grouping == RF_DISORDERLY_GROUPS) ends[g] = g % 3 ? 2 * ends[g] : ends[g] / 2 - 9;
  }
  return rf_arena_copy(m->rig->memory, "group_ends", tensor, tensor);
}

rafter_dtype rf_usual_out_dtype(rafter_dtype a_dtype) {
  return a_dtype == RAFTER_F4_E2M1 || a_dtype == RAFTER_F16 ? RAFTER_F16 : RAFTER_BF16;
}

rafter_status rf_gemm_make(const rf_rig *rig, const rf_gemm_spec *spec, uint64_t seed,
                           rafter_gemm_args *args) {
  maker m = {rig, spec, {.seed = seed}};
  *args = (rafter_gemm_args){RAFTER_ARGS(rafter_gemm_args), .backend = rig->backend};
  const rafter_dtype a_dtype = spec->a_dtype ? spec->a_dtype : RAFTER_BF16;
  const matrix_shape out = {spec->grouping ? 0 : spec->batch, spec->m, spec->n, spec->out_padding,
                            spec->rows_between_matrices,      false};
  RF_TRY(make_activations(&m, a_dtype, &args->a));
  RF_TRY(make_weights(&m, a_dtype, &args->b));
  RF_TRY(make_scale(&m, "scale", spec->scale, (matrix_shape){.batch = spec->batch, .rows = spec->n},
                    &args->scale));
  RF_TRY(make_bias(&m, &args->bias));
  RF_TRY(make_group_ends(&m, &args->group_ends));
  return make_matrix(&m, "out", spec->out_dtype ? spec->out_dtype : rf_usual_out_dtype(a_dtype),
                     out, &args->out);
}

rafter_status rf_gemm_fetch_ends(const rf_rig *rig, const rafter_gemm_args *args, int32_t **ends) {
  rafter_tensor copy;
  RF_TRY(rf_fetch(rig->host, &args->group_ends, &copy));
  int32_t *end = *ends = copy.data;
  for (int64_t g = 0; g < copy.shape[0]; g++)
    end[g] = (int32_t)rf_max(g ? end[g - 1] : 0, rf_min(end[g], rf_size(&args->out, 2)));
  return RAFTER_OK;
}

rafter_status rf_gemm_make_fusion(const rf_rig *rig, const rf_gemm_spec *spec,
                                  const rafter_gemm_args *args, rf_gemm_fusion *fusion) {
  *fusion = (rf_gemm_fusion){.source_rows = spec->gather ? rf_ceil_div(spec->m, 2) : spec->m,
                             .keep_rest = spec->keep_rest,
                             .interleaved = spec->interleaved,
                             .activation = spec->activation};
  int32_t *ends = NULL;
  RF_TRY(rf_gemm_fetch_ends(rig, args, &ends));
  const int64_t used = ends[spec->batch - 1];
  if (spec->row_scales) {
    RF_TRY(
        rf_arena_tensor(rig->memory, "row_scales", RAFTER_F32, 1, &spec->m, &fusion->row_scales));
    const rafter_tensor defined = rf_slice(&fusion->row_scales, 0, 0, used);
    RF_TRY(rf_fill_normal(&defined, rig->seed, 1));
  }
  if (!spec->gather) return RAFTER_OK;
  RF_TRY(rf_arena_tensor(rig->host, "sources", RAFTER_I32, 1, &spec->m, &fusion->sources));
  int32_t *sources = fusion->sources.data;
  for (int64_t i = 0; i < spec->m; i++)
    sources[i] =
        i < used ? (int32_t)(rf_random_bits(rig->seed, (uint64_t)i) % (uint64_t)fusion->source_rows)
                 : INT32_MAX;
  return rf_arena_copy(rig->memory, "sources", &fusion->sources, &fusion->sources);
}

rafter_status rf_gemm_read_fused(const rf_rig *rig, const rafter_gemm_args *args,
                                 const rf_gemm_fusion *fusion, rf_gemm_problem *problem) {
  RF_TRY(rf_gemm_read_args(rig->context, args, true, problem));
  if (!fusion) return RAFTER_OK;
  problem->groups.sources = fusion->sources.data;
  problem->groups.row_scales = fusion->row_scales.data;
  problem->groups.source_rows = fusion->source_rows;
  problem->groups.zero_rest = !fusion->keep_rest;
  problem->activation = fusion->activation;
  problem->interleaved = fusion->interleaved;
  return RAFTER_OK;
}

rafter_status rf_gemm_add_workspace(const rf_rig *rig, rafter_gemm_args *args) {
  RF_TRY(rafter_gemm_workspace_size(rig->context, args, &args->workspace_size));
  return rf_arena_take(rig->memory, "workspace", args->workspace_size, &args->workspace);
}
