/* The calls of quantize.h: their checks, and the choice of a back end. */
#include "rafter/quantize.h"

#include <inttypes.h>
#include <math.h>

#include "core/kernels.h"
#include "core/range.h"
#include "core/tensor.h"
#include "formats/fp8_convert.h"
#include "formats/problem.h"

/* The size of an argument struct whose first release ended with `field`. */
#define SIZE_THROUGH(type, field) (offsetof(type, field) + sizeof(((type *)0)->field))

enum { VECTOR_BYTES = 16 };

/* Checks the unquantised side of a call against its quantised side. */
static rafter_status read_dense(const char *name, const rafter_tensor *tensor,
                                const rafter_tensor *codes, rf_dense_matrix *matrix) {
  RF_TRY(rf_check_tensor(name, tensor, RF_FLOAT_DTYPES, 2, 3));
  RF_TRY(rf_check_shape(name, tensor, codes->rank, codes->shape));
  RF_TRY(rf_check_device(name, tensor, codes->device));
  RF_TRY(rf_check_data(name, tensor));
  const int element_bytes = rafter_dtype_bits(tensor->dtype) / 8;
  RF_TRY(rf_check_rows(name, tensor, element_bytes));
  *matrix = (rf_dense_matrix){.data = tensor->data,
                              .row_bytes = rf_stride(tensor, 2) * element_bytes,
                              .batch_bytes = rf_stride(tensor, 3) * element_bytes,
                              .dtype = tensor->dtype};
  matrix->aligned = (uintptr_t)matrix->data % VECTOR_BYTES == 0 &&
                    matrix->row_bytes % VECTOR_BYTES == 0 &&
                    matrix->batch_bytes % VECTOR_BYTES == 0;
  return RAFTER_OK;
}

/* The first `output_count` of the call's tensors are written, so they overlap nothing. */
static rafter_status check_quantize_overlaps(const rafter_quantize_args *args) {
  static const rafter_quantization none;
  const rafter_quantization *quantization = args->out.quantization ? args->out.quantization : &none;
  const struct {
    const char *name;
    const rafter_tensor *tensor;
  } all[] = {{"out", &args->out},
             {"out.block_scales", &quantization->block_scales},
             {"out.global_scale", &quantization->global_scale},
             {"input", &args->input}};
  const int output_count = args->compute_global_scale ? 3 : 2;
  for (int i = 0; i < output_count; i++) {
    RF_TRY(rf_check_writable(all[i].name, all[i].tensor));
    for (int j = i + 1; j < RF_COUNT(all); j++)
      RF_TRY(rf_check_disjoint(all[i].name, all[i].tensor, all[j].name, all[j].tensor));
  }
  return RAFTER_OK;
}

static rafter_status check_computed_scale(const rafter_tensor *out) {
  if (!out->quantization || !rf_present(&out->quantization->global_scale))
    return RF_INVALID("compute_global_scale is set, but out.global_scale is missing; give an fp32 "
                      "tensor to receive it");
  return rf_check_device("out.global_scale", &out->quantization->global_scale, out->device);
}

static rafter_status read_computed_scale(const rafter_tensor *out, rf_quantize_problem *problem) {
  if (problem->out.format != RAFTER_NVFP4)
    return RF_INVALID("compute_global_scale is set, but MXFP4 has no global scale; leave it zero");
  RF_TRY(check_computed_scale(out));
  const rafter_tensor *scale = &out->quantization->global_scale;
  if (rf_element_count(scale) == 0) return RAFTER_OK;
  problem->out.global_scale.values = problem->computed_scales = scale->data;
  problem->computed_matrices = rf_size(scale, 2);
  return RAFTER_OK;
}

/* `why_none` says what `out` is, if that rules out a global scale. */
static rafter_status check_given_scale(const rafter_tensor *out, const rf_row_scale *scale,
                                       const char *why_none) {
  if (why_none && (scale->values || scale->constant != 1))
    return RF_UNSUPPORTED("out is %s and has a global_scale; quantise without one", why_none);
  if (scale->values && out->device.type != RAFTER_DEVICE_CPU) return RAFTER_OK;
  const int64_t matrices = scale->batch_stride ? rf_size(out, 3) : 1;
  for (int64_t i = 0; i < matrices * scale->groups; i++) {
    const float value =
        rf_row_scale_at(scale, i / scale->groups, i % scale->groups * scale->group_rows);
    if (value < 0 || !isfinite(value))
      return RF_INVALID("out.global_scale is %g at index %" PRId64
                        "; it must be finite and not negative",
                        (double)value, i);
  }
  return RAFTER_OK;
}

/* Evaluates `launch`, a call into a .cu file, with the context's GPU as the current one. */
#define RETURN_FROM_GPU(context, launch)                                                           \
  do {                                                                                             \
    int previous = 0;                                                                              \
    RF_TRY(rf_gpu_enter((context)->device.index, &previous));                                      \
    const rafter_status status = RF_WITH_CUDA(launch);                                             \
    rf_gpu_leave((context)->device.index, previous);                                               \
    return status;                                                                                 \
  } while (0)

static rafter_status read_fp8_sides(const char *fp8_name, const rafter_tensor *fp8,
                                    const char *name, const rafter_tensor *values,
                                    rf_fp8_conversion *conversion) {
  rf_dense_matrix checked;
  *conversion = (rf_fp8_conversion){.values = values->data, .dtype = values->dtype};
  RF_TRY(rf_read_fp8_matrix(fp8_name, fp8, true, &conversion->fp8));
  RF_TRY(read_dense(name, values, fp8, &checked));
  conversion->row_stride = rf_stride(values, 2);
  conversion->batch_stride = rf_stride(values, 3);
  return RAFTER_OK;
}

static rafter_status read_computed_fp8_scale(const rafter_tensor *out, rf_fp8_matrix *fp8) {
  if (fp8->blocks.block_rows)
    return RF_INVALID("compute_global_scale is set, but out has block scales, which do all of the "
                      "scaling; leave it zero");
  RF_TRY(check_computed_scale(out));
  const rafter_tensor *scale = &out->quantization->global_scale;
  if (rf_element_count(out) == 0 && rf_element_count(scale) > 0)
    return RF_INVALID("compute_global_scale is set, but input has shape %s, so there is nothing to "
                      "compute it from; give the scale",
                      rf_shape_text(out).text);
  fp8->global_scale.values = scale->data;
  return RAFTER_OK;
}

static rafter_status quantize_fp8(const rafter_context *context, const rafter_quantize_args *call,
                                  rafter_stream stream) {
  rf_fp8_conversion c;
  RF_TRY(read_fp8_sides("out", &call->out, "input", &call->input, &c));
  c.computes_scales = c.fp8.blocks.block_rows || call->compute_global_scale;
  RF_TRY(call->compute_global_scale
             ? read_computed_fp8_scale(&call->out, &c.fp8)
             : check_given_scale(&call->out, &c.fp8.global_scale,
                                 c.computes_scales ? "FP8 in blocks" : NULL));
  RF_TRY(check_quantize_overlaps(call));
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(context, RF_OP_QUANTIZE, call->backend, call->out.device, &backend));
  if (rf_element_count(&call->out) == 0) return RAFTER_OK;
  /* A launch that may overlap the previous kernel also costs the host less. */
  if (backend != RAFTER_BACKEND_CPU)
    RETURN_FROM_GPU(context, rf_fp8_quantize_sm80(&c, context->gpu.capability == 90, stream));
  rf_fp8_quantize_cpu(&c);
  return RAFTER_OK;
}

static rafter_status dequantize_fp8(const rafter_context *context,
                                    const rafter_dequantize_args *call, rafter_stream stream) {
  rf_fp8_conversion c;
  RF_TRY(read_fp8_sides("input", &call->input, "out", &call->out, &c));
  RF_TRY(rf_check_writable("out", &call->out));
  RF_TRY(rf_check_disjoint_fp4("out", &call->out, "input", &call->input));
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(context, RF_OP_QUANTIZE, call->backend, call->out.device, &backend));
  if (rf_element_count(&call->out) == 0) return RAFTER_OK;
  if (backend != RAFTER_BACKEND_CPU) RETURN_FROM_GPU(context, rf_fp8_dequantize_sm80(&c, stream));
  rf_fp8_dequantize_cpu(&c);
  return RAFTER_OK;
}

rafter_status rafter_quantize(const rafter_context *context, const rafter_quantize_args *args,
                              rafter_stream stream) {
  RF_RANGE(__func__);
  rafter_quantize_args call;
  RF_TRY(rf_read_struct("args", args, SIZE_THROUGH(rafter_quantize_args, backend), &call,
                        sizeof call));
  if (call.out.dtype == RAFTER_F8_E4M3) return quantize_fp8(context, &call, stream);
  rf_quantize_problem problem = {0};
  RF_TRY(rf_read_fp4_matrix("out", &call.out, true, &problem.out));
  RF_TRY(read_dense("input", &call.input, &call.out, &problem.input));
  RF_TRY(call.compute_global_scale
             ? read_computed_scale(&call.out, &problem)
             : check_given_scale(&call.out, &problem.out.global_scale,
                                 problem.out.format == RAFTER_MXFP4 ? "MXFP4" : NULL));
  RF_TRY(check_quantize_overlaps(&call));
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(context, RF_OP_QUANTIZE, call.backend, call.out.device, &backend));
  if (backend != RAFTER_BACKEND_CPU)
    RETURN_FROM_GPU(context, rf_quantize_sm80(&context->gpu, &problem, stream));
  rf_quantize_cpu(&problem);
  return RAFTER_OK;
}

rafter_status rafter_dequantize(const rafter_context *context, const rafter_dequantize_args *args,
                                rafter_stream stream) {
  RF_RANGE(__func__);
  rafter_dequantize_args call;
  RF_TRY(rf_read_struct("args", args, SIZE_THROUGH(rafter_dequantize_args, reserved), &call,
                        sizeof call));
  if (call.reserved) return RF_INVALID("args.reserved is %d; it must be zero", call.reserved);
  if (call.input.dtype == RAFTER_F8_E4M3) return dequantize_fp8(context, &call, stream);
  rf_fp4_matrix input;
  rf_dense_matrix out;
  RF_TRY(rf_read_fp4_matrix("input", &call.input, true, &input));
  RF_TRY(read_dense("out", &call.out, &call.input, &out));
  RF_TRY(rf_check_writable("out", &call.out));
  RF_TRY(rf_check_disjoint_fp4("out", &call.out, "input", &call.input));
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(context, RF_OP_QUANTIZE, call.backend, call.out.device, &backend));
  if (rf_is_empty(&input)) return RAFTER_OK;
  if (backend != RAFTER_BACKEND_CPU)
    RETURN_FROM_GPU(context, rf_dequantize_sm80(&context->gpu, &input, &out, stream));
  rf_dequantize_cpu(&input, &out);
  return RAFTER_OK;
}

rafter_status rafter_convert_scales(const rafter_context *context,
                                    const rafter_convert_scales_args *args, rafter_stream stream) {
  RF_RANGE(__func__);
  rafter_convert_scales_args call;
  RF_TRY(rf_read_struct("args", args, SIZE_THROUGH(rafter_convert_scales_args, backend), &call,
                        sizeof call));
  rf_fp4_matrix input;
  RF_TRY(rf_read_fp4_matrix("input", &call.input, false, &input));
  RF_TRY(rf_check_data("input.block_scales", &call.input.quantization->block_scales));
  rf_fp4_matrix out = input;
  out.layout = call.out_layout;
  RF_TRY(rf_read_block_scales("out", &call.out, &call.input, true, &out));
  RF_TRY(rf_check_writable("out", &call.out));
  RF_TRY(rf_check_disjoint("out", &call.out, "input.block_scales",
                           &call.input.quantization->block_scales));
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  RF_TRY(rf_select_backend(context, RF_OP_QUANTIZE, call.backend, call.out.device, &backend));
  if (rf_is_empty(&input)) return RAFTER_OK;
  if (backend != RAFTER_BACKEND_CPU)
    RETURN_FROM_GPU(context, rf_convert_scales_sm80(&context->gpu, &input, &out, stream));
  rf_convert_scales_cpu(&input, &out);
  return RAFTER_OK;
}
