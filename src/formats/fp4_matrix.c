#include "formats/fp4_matrix.h"

#include <inttypes.h>
#include <string.h>

#include "core/tensor.h"
#include "formats/codec.h"
#include "rafter/quantize.h"

#define OLDEST_QUANTIZATION_SIZE                                                                   \
  (offsetof(rafter_quantization, input_scale) + sizeof(rafter_tensor))

enum { GPU_CODE_ALIGNMENT = 8, GPU_TILED_SCALE_ALIGNMENT = 4 };

static bool is_layout(int layout) {
  return layout == RAFTER_SCALES_ROW_MAJOR || layout == RAFTER_SCALES_TILED;
}

int rafter_format_block(rafter_format format) {
  return format == RAFTER_NVFP4 || format == RAFTER_MXFP4 ? rf_block_size(format) : 0;
}

int64_t rafter_scales_size(rafter_format format, rafter_scale_layout layout, int64_t rows,
                           int64_t k) {
  const int block = rafter_format_block(format);
  if (!block || !is_layout((int)layout) || rows < 0 || k < 0 || k % block) return -1;
  int64_t blocks = k / block;
  if (layout == RAFTER_SCALES_TILED) {
    if (rows > INT64_MAX - RF_SCALE_TILE_ROWS) return -1;
    rows = rf_round_up(rows, RF_SCALE_TILE_ROWS);
    blocks = rf_round_up(blocks, RF_SCALE_TILE_BLOCKS);
  }
  int64_t size = 0;
  return __builtin_mul_overflow(rows, blocks, &size) ? -1 : size;
}

rafter_dtype rf_scale_dtype(rafter_format format) {
  return format == RAFTER_MXFP4 ? RAFTER_F8_E8M0 : RAFTER_F8_E4M3;
}

rf_text rf_member_name(const char *name, const char *member) {
  /* Every call makes several of these, and snprintf would cost more than all its checks. */
  rf_text text;
  const size_t length = strnlen(name, sizeof text.text / 2);
  memcpy(text.text, name, length);
  text.text[length] = '.';
  memcpy(text.text + length + 1, member, strlen(member) + 1);
  return text;
}

rafter_status rf_read_row_scale(const char *name, const rafter_tensor *tensor, rafter_device device,
                                int64_t batch, int64_t rows, bool need_data, rf_row_scale *scale) {
  *scale = (rf_row_scale){.constant = 1, .groups = 1, .group_rows = rf_max(rows, 1)};
  if (!rf_present(tensor)) return RAFTER_OK;
  RF_TRY(rf_check_tensor(name, tensor, RF_DTYPE(RAFTER_F32), 0, 2));
  const int64_t groups = rf_size(tensor, 1);
  const int64_t matrices = rf_size(tensor, 2);
  if ((matrices != 1 && matrices != batch) || (groups ? rows % groups : rows) != 0)
    return RF_INVALID("%s has shape %s; it must be [], [G] or [%" PRId64 ", G], where G divides "
                      "the %" PRId64 " rows",
                      name, rf_shape_text(tensor).text, batch, rows);
  if (need_data) RF_TRY(rf_check_data(name, tensor));
  if (rf_element_count(tensor) == 1 && tensor->device.type == RAFTER_DEVICE_CPU) {
    if (need_data) scale->constant = *(const float *)tensor->data;
    return RAFTER_OK;
  }
  RF_TRY(rf_check_device(name, tensor, device));
  if (matrices == 0 || groups == 0) return RAFTER_OK;
  scale->values = tensor->data;
  scale->groups = groups;
  scale->group_rows = rf_max(rows / groups, 1);
  scale->group_stride = rf_stride(tensor, 1);
  scale->batch_stride = rf_stride(tensor, 2);
  return RAFTER_OK;
}

static rafter_status read_row_major_scales(const char *name, const rafter_tensor *tensor,
                                           const rafter_tensor *codes, rf_fp4_matrix *matrix) {
  const int64_t shape[] = {matrix->batch, matrix->rows, matrix->k / rf_block_size(matrix->format)};
  RF_TRY(rf_check_shape(name, tensor, codes->rank, shape + RF_COUNT(shape) - codes->rank));
  RF_TRY(rf_check_rows(name, tensor, 1));
  matrix->scale_row_bytes = rf_stride(tensor, 2);
  matrix->scale_batch_bytes = rf_stride(tensor, 3);
  return RAFTER_OK;
}

static rafter_status read_tiled_scales(const char *name, const rafter_tensor *tensor,
                                       const rafter_tensor *codes, rf_fp4_matrix *matrix) {
  const int64_t size = rafter_scales_size(matrix->format, matrix->layout, matrix->rows, matrix->k);
  if (rf_element_count(tensor) != size * matrix->batch)
    return RF_INVALID("%s has shape %s; the tiled scales of %s codes take %" PRId64 " bytes", name,
                      rf_shape_text(tensor).text, rf_shape_text(codes).text, size * matrix->batch);
  if (!rf_is_contiguous(tensor))
    return RF_UNSUPPORTED("%s has shape %s and strides %s; tiled scales must be contiguous", name,
                          rf_shape_text(tensor).text, rf_strides_text(tensor).text);
  if (tensor->device.type == RAFTER_DEVICE_CUDA && size * matrix->batch > 0 &&
      (uintptr_t)tensor->data % GPU_TILED_SCALE_ALIGNMENT)
    return RF_UNSUPPORTED("%s starts at %p; on a GPU, tiled scales must be aligned to %d bytes",
                          name, tensor->data, GPU_TILED_SCALE_ALIGNMENT);
  matrix->scale_row_bytes = 0;
  matrix->scale_batch_bytes = matrix->batch > 1 ? size : 0;
  return RAFTER_OK;
}

rafter_status rf_read_block_scales(const char *name, const rafter_tensor *tensor,
                                   const rafter_tensor *codes, bool need_data,
                                   rf_fp4_matrix *matrix) {
  if (!is_layout((int)matrix->layout))
    return RF_INVALID("%s has layout %d; it must be RAFTER_SCALES_ROW_MAJOR or RAFTER_SCALES_TILED",
                      name, (int)matrix->layout);
  const uint32_t dtypes = RF_DTYPE(rf_scale_dtype(matrix->format)) | RF_DTYPE(RAFTER_U8);
  RF_TRY(rf_check_tensor(name, tensor, dtypes, 1, RAFTER_MAX_RANK));
  RF_TRY(rf_check_device(name, tensor, codes->device));
  RF_TRY(matrix->layout == RAFTER_SCALES_TILED
             ? read_tiled_scales(name, tensor, codes, matrix)
             : read_row_major_scales(name, tensor, codes, matrix));
  if (need_data) RF_TRY(rf_check_data(name, tensor));
  matrix->scales = tensor->data;
  return RAFTER_OK;
}

rafter_status rf_read_quantization(const char *name, const rafter_tensor *tensor,
                                   rafter_quantization *quantization) {
  if (!tensor->quantization)
    return RF_INVALID("%s.quantization is NULL; e2m1 codes need a format and block scales", name);
  return rf_read_struct(rf_member_name(name, "quantization").text, tensor->quantization,
                        OLDEST_QUANTIZATION_SIZE, quantization, sizeof *quantization);
}

rafter_status rf_read_fp4_matrix(const char *name, const rafter_tensor *tensor, bool need_data,
                                 rf_fp4_matrix *matrix) {
  RF_TRY(rf_check_tensor(name, tensor, RF_DTYPE(RAFTER_F4_E2M1), 2, 3));
  rafter_quantization quantization;
  RF_TRY(rf_read_quantization(name, tensor, &quantization));
  const int block = rafter_format_block(quantization.format);
  if (!block)
    return RF_INVALID("%s has format %d; it must be RAFTER_NVFP4 or RAFTER_MXFP4", name,
                      quantization.format);
  if (rf_size(tensor, 1) % block)
    return RF_INVALID("%s has shape %s; its K must be a multiple of %d, the format's block", name,
                      rf_shape_text(tensor).text, block);
  const bool on_gpu = tensor->device.type == RAFTER_DEVICE_CUDA;
  RF_TRY(rf_check_rows(name, tensor, on_gpu ? GPU_CODE_ALIGNMENT : 1));
  if (need_data) RF_TRY(rf_check_data(name, tensor));
  *matrix = (rf_fp4_matrix){
      .codes = tensor->data,
      .batch = rf_size(tensor, 3),
      .rows = rf_size(tensor, 2),
      .k = rf_size(tensor, 1),
      .code_row_bytes = rf_stride(tensor, 2) / 2,
      .code_batch_bytes = rf_stride(tensor, 3) / 2,
      .format = quantization.format,
      .layout = quantization.scale_layout,
  };
  RF_TRY(rf_read_block_scales(rf_member_name(name, "block_scales").text, &quantization.block_scales,
                              tensor, need_data, matrix));
  return rf_read_row_scale(rf_member_name(name, "global_scale").text, &quantization.global_scale,
                           tensor->device, matrix->batch, matrix->rows, need_data,
                           &matrix->global_scale);
}

/* The member's name is put together only for a message. */
static rafter_status check_disjoint_member(const char *output_name, const rafter_tensor *output,
                                           const char *name, const char *member,
                                           const rafter_tensor *tensor) {
  if (rf_check_disjoint(output_name, output, member, tensor) == RAFTER_OK) return RAFTER_OK;
  return rf_check_disjoint(output_name, output, rf_member_name(name, member).text, tensor);
}

rafter_status rf_check_disjoint_fp4(const char *output_name, const rafter_tensor *output,
                                    const char *name, const rafter_tensor *tensor) {
  /* Both scales are in the first release's struct, so the caller's version has them. */
  const rafter_quantization *quantization = tensor->quantization;
  RF_TRY(rf_check_disjoint(output_name, output, name, tensor));
  if (!quantization) return RAFTER_OK;
  RF_TRY(check_disjoint_member(output_name, output, name, "block_scales",
                               &quantization->block_scales));
  return check_disjoint_member(output_name, output, name, "global_scale",
                               &quantization->global_scale);
}

void rf_decode_fp4_block(const rf_fp4_matrix *matrix, int64_t batch, int64_t row, int64_t block,
                         double *values) {
  const int size = rf_block_size(matrix->format);
  const uint8_t *codes = matrix->codes + rf_code_offset(matrix, batch, row) + block * (size / 2);
  const uint8_t scale_byte = matrix->scales[rf_scale_offset(matrix, batch, row, block)];
  const double scale = (double)rf_decode_block_scale(matrix->format, scale_byte) *
                       rf_row_scale_at(&matrix->global_scale, batch, row);
  for (int i = 0; i < size; i += 2) {
    values[i] = rf_decode_e2m1(codes[i / 2]) * scale;
    values[i + 1] = rf_decode_e2m1(codes[i / 2] >> 4) * scale;
  }
}

void rf_decode_fp4_row(const rf_fp4_matrix *matrix, int64_t batch, int64_t row, double *values) {
  const int size = rf_block_size(matrix->format);
  for (int64_t block = 0; block < matrix->k / size; block++)
    rf_decode_fp4_block(matrix, batch, row, block, values + block * size);
}
