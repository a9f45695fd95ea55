#include "lab/data/product.h"

#include "core/tensor.h"
#include "formats/codec.h"
#include "lab/data/memory.h"
#include "lab/data/sample.h"
#include "rafter/quantize.h"

double rf_rounded(double value, rafter_dtype dtype) {
  return dtype == RAFTER_F16 ? rf_decode_f16(rf_encode_f16(value))
                             : rf_decode_bf16(rf_encode_bf16(value));
}

rafter_status rf_multiplier_open(const rf_rig *rig, int64_t longest, int64_t most_decoded,
                                 rf_multiplier *multiplier) {
  const size_t vector_bytes = (size_t)longest * sizeof(rf_twin);
  multiplier->rig = rig;
  RF_TRY(rf_arena_take(rig->memory, "a vector", vector_bytes, &multiplier->input));
  RF_TRY(rf_arena_take(rig->memory, "a vector", vector_bytes, &multiplier->output));
  return rf_arena_take(rig->memory, "a decoded matrix", (size_t)most_decoded * sizeof(float),
                       &multiplier->decoded);
}

/* Index `index` of the first dimension, if the tensor has more than `rank`. */
static rafter_tensor part_of(const rafter_tensor *tensor, int rank, int64_t index) {
  if (tensor->rank <= rank) return *tensor;
  rafter_tensor part = rf_slice(tensor, 0, index, 1);
  part.rank = rank;
  memcpy(part.shape, &tensor->shape[1], (size_t)rank * sizeof *part.shape);
  memcpy(part.strides, &tensor->strides[1], (size_t)rank * sizeof *part.strides);
  return part;
}

static rafter_status decode(const rf_multiplier *multiplier, int64_t index, rafter_tensor *matrix) {
  rafter_quantization quantization = *matrix->quantization;
  quantization.block_scales = part_of(&quantization.block_scales, 2, index);
  quantization.global_scale = part_of(&quantization.global_scale, 1, index);
  rafter_dequantize_args args = {RAFTER_ARGS(rafter_dequantize_args), .input = *matrix,
                                 .out = rafter_tensor_contiguous(multiplier->decoded, RAFTER_F32,
                                                                 matrix->device, 2, matrix->shape),
                                 .backend = multiplier->rig->backend};
  args.input.quantization = &quantization;
  *matrix = args.out;
  return rafter_dequantize(multiplier->rig->context, &args, NULL);
}

static void multiply_on_host(const rafter_tensor *matrix, const rf_twin *input, rf_twin *output) {
  for (int64_t row = 0; row < matrix->shape[0]; row++) {
    rf_twin sum = {0};
    for (int64_t i = 0; i < matrix->shape[1]; i++) {
      const double weight = rf_load_double(
          matrix->data, row * matrix->strides[0] + i * matrix->strides[1], matrix->dtype);
      sum.exact += weight * input[i].exact;
      sum.plain += weight * input[i].plain;
    }
    output[row] = sum;
  }
}

static rafter_status multiply(const rf_multiplier *multiplier, const rafter_tensor *weights,
                              int64_t index, bool transposed, const rf_twin *input,
                              rf_twin *output) {
  const rf_rig *rig = multiplier->rig;
  rafter_tensor matrix = part_of(weights, 2, index);
  if (matrix.quantization) RF_TRY(decode(multiplier, index, &matrix));
  const rafter_tensor given = matrix;
  for (int d = 0; d < 2 && transposed; d++) {
    matrix.shape[d] = given.shape[1 - d];
    matrix.strides[d] = given.strides[1 - d];
  }
  if (!rf_is_gpu(rig->device)) {
    multiply_on_host(&matrix, input, output);
    return RAFTER_OK;
  }
  RF_TRY(rf_copy(rig->device, multiplier->input, rf_host, input,
                 (size_t)matrix.shape[1] * sizeof *input));
  RF_TRY(RF_WITH_CUDA(rf_gpu_multiply(&matrix, multiplier->input, multiplier->output)));
  return rf_copy(rf_host, output, rig->device, multiplier->output,
                 (size_t)matrix.shape[0] * sizeof *output);
}

rafter_status rf_multiply(const rf_multiplier *multiplier, const rafter_tensor *weights,
                          int64_t index, const rf_twin *input, rf_twin *output) {
  return multiply(multiplier, weights, index, false, input, output);
}

rafter_status rf_multiply_transposed(const rf_multiplier *multiplier, const rafter_tensor *weights,
                                     int64_t index, const rf_twin *input, rf_twin *output) {
  return multiply(multiplier, weights, index, true, input, output);
}
