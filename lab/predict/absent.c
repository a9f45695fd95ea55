#include "lab/predict/absent.h"

#include "formats/fp4_matrix.h"

#define MOST_ELEMENTS 1e15

static const rafter_device device = {RAFTER_DEVICE_CUDA, 0};

void rf_make_absent_gpu(const rf_target *target, double clock_share, double memory_share,
                        rf_absent_gpu *gpu) {
  gpu->calibration = (rf_calibration){target->tensor_flops_per_clock[RF_BF16],
                                      target->rated_clock_hz * clock_share, memory_share};
  gpu->context = (rafter_context){.device = device, .gpu = target->gpu};
  gpu->context.gpu.calibration = &gpu->calibration;
}

rafter_status rf_make_absent_operand(rf_precision precision, int rank, const int64_t *shape,
                                     rf_absent_operand *operand) {
  static const rafter_dtype dtypes[] = {RAFTER_BF16, RAFTER_F16, RAFTER_F8_E4M3, RAFTER_F4_E2M1,
                                        RAFTER_F4_E2M1};
  double elements = 1;
  for (int i = 0; i < rank; i++) elements *= (double)shape[i];
  if (elements > MOST_ELEMENTS)
    return RF_UNSUPPORTED("an operand has %.3g elements, which no GPU holds; use smaller sizes",
                          elements);
  operand->tensor = rafter_tensor_contiguous(NULL, dtypes[precision], device, rank, shape);
  return RAFTER_OK;
}

rafter_status rf_make_absent_matrices(const rf_target *target, rf_precision precision,
                                      bool fp8_blocks, const int64_t shape[3],
                                      rf_absent_operand *operand) {
  const int skipped = shape[0] == 0 ? 1 : 0, rank = 3 - skipped;
  RF_TRY(rf_make_absent_operand(precision, rank, shape + skipped, operand));
  if (precision < RF_FP8) return RAFTER_OK;
  rafter_quantization *q = &operand->quantization;
  *q = (rafter_quantization){.struct_size = sizeof *q, .format = RAFTER_FP8};
  operand->tensor.quantization = q;
  if (precision == RF_FP8) {
    const int64_t blocks[] = {shape[0], rf_ceil_div(shape[1], 128), rf_ceil_div(shape[2], 128)};
    if (fp8_blocks)
      q->block_scales = rafter_tensor_contiguous(NULL, RAFTER_F32, device, rank, blocks + skipped);
    return RAFTER_OK;
  }
  q->format = precision == RF_NVFP4 ? RAFTER_NVFP4 : RAFTER_MXFP4;
  int64_t scales[] = {shape[0], shape[1], shape[2] / rf_block_size(q->format)};
  if (target->tensor_flops_per_clock[precision] > 0) {
    q->scale_layout = RAFTER_SCALES_TILED;
    scales[1] = rf_round_up(scales[1], RF_SCALE_TILE_ROWS);
    scales[2] = rf_round_up(scales[2], RF_SCALE_TILE_BLOCKS);
  }
  q->block_scales = rafter_tensor_contiguous(NULL, RAFTER_U8, device, rank, scales + skipped);
  return RAFTER_OK;
}
