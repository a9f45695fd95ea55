#include "gemm/inputs.h"

#include <inttypes.h>

#include "core/tensor.h"
#include "gemm/groups.h"

#define OPERAND_DTYPES (RF_HALF_DTYPES | RF_DTYPE(RAFTER_F8_E4M3) | RF_DTYPE(RAFTER_F4_E2M1))

enum { GPU_ROW_ALIGNMENT = 16 };

static const rf_row_scale unit_scale = {.constant = 1, .groups = 1, .group_rows = 1};

static int row_alignment_of(const rafter_tensor *tensor) {
  return tensor->device.type == RAFTER_DEVICE_CUDA ? GPU_ROW_ALIGNMENT : 1;
}

bool rf_dense_is_aligned(const rf_dense_matrix *matrix) {
  const int64_t stride_bytes =
      (matrix->row_stride | matrix->batch_stride) * (rafter_dtype_bits(matrix->dtype) / 8);
  return ((uintptr_t)matrix->data | (uintptr_t)stride_bytes) % GPU_ROW_ALIGNMENT == 0;
}

rf_dense_matrix rf_dense_matrix_of(const rafter_tensor *tensor) {
  return (rf_dense_matrix){.data = tensor->data,
                           .dtype = tensor->dtype,
                           .row_stride = rf_stride(tensor, 2),
                           .batch_stride = rf_stride(tensor, 3)};
}

static rafter_status check_operand(const char *name, const rafter_tensor *tensor) {
  if (tensor->dtype == RAFTER_F32)
    return RF_UNSUPPORTED("%s has dtype fp32; convert it to fp16 or bf16, or quantise it", name);
  return rf_check_tensor(name, tensor, OPERAND_DTYPES, 2, 3);
}

static rafter_status check_dtypes_agree(const rafter_tensor *a, const rafter_tensor *b) {
  const bool fp4_weights = b->dtype == RAFTER_F4_E2M1;
  if (fp4_weights ? a->dtype != RAFTER_F8_E4M3 : a->dtype == b->dtype) return RAFTER_OK;
  return RF_UNSUPPORTED("a has dtype %s and b has dtype %s; with this b, a must be %s",
                        rafter_dtype_name(a->dtype), rafter_dtype_name(b->dtype),
                        fp4_weights ? "fp16, bf16 or nvfp4" : rafter_dtype_name(b->dtype));
}

static rafter_status read_sizes(const rafter_tensor *a, const rafter_tensor *b,
                                rf_gemm_problem *problem) {
  if (rf_size(a, 1) != rf_size(b, 1))
    return RF_INVALID("a has shape %s and b has shape %s; their last sizes (K) must be equal",
                      rf_shape_text(a).text, rf_shape_text(b).text);
  const int64_t a_batch = rf_size(a, 3), b_batch = rf_size(b, 3);
  if (a_batch != b_batch && a_batch != 1 && b_batch != 1)
    return RF_INVALID("a has shape %s and b has shape %s; their first sizes (L) must be equal, or "
                      "one must be 1 or left out",
                      rf_shape_text(a).text, rf_shape_text(b).text);
  problem->batch = a_batch == 1 ? b_batch : a_batch;
  problem->m = rf_size(a, 2);
  problem->n = rf_size(b, 2);
  problem->k = rf_size(a, 1);
  const int64_t largest =
      rf_max(rf_max(problem->batch, problem->m), rf_max(problem->n, problem->k));
  if (a->device.type == RAFTER_DEVICE_CUDA && largest > INT32_MAX)
    return RF_UNSUPPORTED("a has shape %s and b has shape %s; on a GPU each size must be below "
                          "2^31, so split the call",
                          rf_shape_text(a).text, rf_shape_text(b).text);
  return RAFTER_OK;
}

rafter_status rf_check_dense_memory(const char *name, const rafter_tensor *tensor,
                                    int row_alignment, bool need_data) {
  if (need_data) RF_TRY(rf_check_data(name, tensor));
  return rf_check_rows(name, tensor, row_alignment);
}

/* A 16-bit operand in either layout, at any alignment. */
static rafter_status read_dense_operand(const char *name, const rafter_tensor *tensor,
                                        bool need_data, rf_dense_matrix *matrix) {
  if (need_data) RF_TRY(rf_check_data(name, tensor));
  *matrix = rf_dense_matrix_of(tensor);
  if (rf_size(tensor, 1) <= 1 || rf_stride(tensor, 1) == 1) return RAFTER_OK;
  if (rf_size(tensor, 2) > 1 && rf_stride(tensor, 2) != 1)
    return RF_UNSUPPORTED("%s has strides %s; one of the last two must be 1", name,
                          rf_strides_text(tensor).text);
  matrix->k_strided = true;
  matrix->row_stride = rf_stride(tensor, 1);
  return RAFTER_OK;
}

static rafter_status read_fp8_operand(const char *name, const rafter_tensor *tensor, bool need_data,
                                      rf_dense_matrix *matrix, rf_row_scale *scale,
                                      rf_fp8_blocks *blocks) {
  rf_fp8_matrix fp8;
  RF_TRY(rf_read_fp8_matrix(name, tensor, need_data, &fp8));
  *matrix = rf_dense_matrix_of(tensor);
  *scale = fp8.global_scale;
  *blocks = fp8.blocks;
  return rf_check_rows(name, tensor, row_alignment_of(tensor));
}

rafter_status rf_gemm_read_weights(const char *name, const rafter_tensor *b, bool need_data,
                                   rf_gemm_problem *problem) {
  RF_TRY(check_operand(name, b));
  problem->b = (rf_fp4_matrix){.global_scale = unit_scale};
  problem->b_dense = (rf_dense_matrix){0};
  problem->b_scale = unit_scale;
  problem->b_blocks = (rf_fp8_blocks){0};
  if (b->dtype == RAFTER_F4_E2M1) return rf_read_fp4_matrix(name, b, need_data, &problem->b);
  if (b->dtype != RAFTER_F8_E4M3) return read_dense_operand(name, b, need_data, &problem->b_dense);
  RF_TRY(read_fp8_operand(name, b, need_data, &problem->b_dense, &problem->b_scale,
                          &problem->b_blocks));
  if (problem->b_blocks.block_rows && rf_size(b, 2) == 1)
    problem->b_blocks.block_rows = RF_FP8_BLOCK;
  return RAFTER_OK;
}

static rafter_status read_activations(const rafter_tensor *a, bool need_data,
                                      rf_gemm_problem *problem) {
  problem->a_scale = unit_scale;
  if (a->dtype == RAFTER_F8_E4M3)
    return read_fp8_operand("a", a, need_data, &problem->a, &problem->a_scale, &problem->a_blocks);
  if (!rf_gemm_has_fp4_weights(problem)) return read_dense_operand("a", a, need_data, &problem->a);
  if (a->dtype != RAFTER_F4_E2M1) {
    problem->a = rf_dense_matrix_of(a);
    return rf_check_dense_memory("a", a, row_alignment_of(a), need_data);
  }
  problem->a.dtype = RAFTER_F4_E2M1;
  RF_TRY(rf_read_fp4_matrix("a", a, need_data, &problem->a_fp4));
  if (problem->a_fp4.format != RAFTER_NVFP4 || problem->b.format != RAFTER_NVFP4)
    return RF_UNSUPPORTED("%s is mxfp4; when a is quantised, both operands must be nvfp4",
                          problem->a_fp4.format != RAFTER_NVFP4 ? "a" : "b");
  if (problem->a_fp4.global_scale.groups > 1)
    return RF_UNSUPPORTED("a's global_scale has shape %s; a takes at most one for each matrix",
                          rf_shape_text(&a->quantization->global_scale).text);
  return RAFTER_OK;
}

static rafter_status read_groups(const rafter_gemm_args *args, bool need_data,
                                 rf_gemm_problem *problem) {
  const rafter_tensor *ends = &args->group_ends;
  if (!rf_present(ends)) return RAFTER_OK;
  RF_TRY(rf_check_tensor("group_ends", ends, RF_DTYPE(RAFTER_I32), 1, 1));
  RF_TRY(rf_check_device("group_ends", ends, args->a.device));
  if (args->a.rank != 2 || args->b.rank != 3)
    return RF_INVALID("a has shape %s and b has shape %s; with group_ends they must be [M, K] and "
                      "[L, N, K]",
                      rf_shape_text(&args->a).text, rf_shape_text(&args->b).text);
  RF_TRY(rf_check_shape("group_ends", ends, 1, &problem->batch));
  if (problem->batch < 1 || problem->batch > RF_MOST_GROUPS)
    return RF_UNSUPPORTED("group_ends has %" PRId64 " groups; it must have 1 to %d", problem->batch,
                          RF_MOST_GROUPS);
  if (rf_gemm_is_w4a4(problem))
    return RF_UNSUPPORTED("a is nvfp4; with group_ends it must be fp16, bf16 or e4m3");
  if (problem->a.k_strided)
    return RF_UNSUPPORTED("a has strides %s; with group_ends the last must be 1",
                          rf_strides_text(&args->a).text);
  problem->groups =
      (rf_gemm_groups){.ends = ends->data,
                       .grouped = true,
                       .zero_rest = true,
                       .source_rows = problem->m,
                       .likely_groups = rf_max(rf_min(problem->batch, problem->m), 1)};
  return rf_check_dense_memory("group_ends", ends, 1, need_data);
}

rafter_status rf_gemm_check_inputs_disjoint(const char *name, const rafter_tensor *written,
                                            const rafter_gemm_args *args) {
  const rafter_quantization *a = args->a.quantization, *b = args->b.quantization;
  const struct {
    const char *name;
    const rafter_tensor *tensor;
  } inputs[] = {
      {"a", &args->a},
      {"a's block_scales", a ? &a->block_scales : NULL},
      {"a's global_scale", a ? &a->global_scale : NULL},
      {"b", &args->b},
      {"b's block_scales", b ? &b->block_scales : NULL},
      {"b's global_scale", b ? &b->global_scale : NULL},
      {"scale", &args->scale},
      {"bias", &args->bias},
      {"group_ends", &args->group_ends},
  };
  for (int i = 0; i < RF_COUNT(inputs); i++)
    if (inputs[i].tensor && rf_present(inputs[i].tensor))
      RF_TRY(rf_check_disjoint(name, written, inputs[i].name, inputs[i].tensor));
  return RAFTER_OK;
}

rafter_status rf_gemm_read_inputs(const char *name, const rafter_gemm_args *args, bool need_data,
                                  bool need_a, rafter_gemm_args *call, rf_gemm_problem *problem) {
  RF_TRY(rf_read_struct(name, args, RF_OLDEST_GEMM_ARGS_SIZE, call, sizeof *call));
  if (call->reserved) return RF_INVALID("reserved is %d; it must be 0", call->reserved);
  *problem =
      (rf_gemm_problem){.workspace = call->workspace, .workspace_size = call->workspace_size};

  RF_TRY(check_operand("a", &call->a));
  RF_TRY(check_operand("b", &call->b));
  if (need_a) RF_TRY(check_dtypes_agree(&call->a, &call->b));
  const rafter_device device = call->a.device;
  RF_TRY(rf_check_device("b", &call->b, device));
  RF_TRY(read_sizes(&call->a, &call->b, problem));
  RF_TRY(rf_gemm_read_weights("b", &call->b, need_data, problem));
  if (need_a) RF_TRY(read_activations(&call->a, need_data, problem));
  RF_TRY(read_groups(call, need_data, problem));
  return rf_read_row_scale("scale", &call->scale, device, problem->batch, problem->n, need_data,
                           &problem->scale);
}
