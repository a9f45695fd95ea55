/* A wrong GEMM call gets the right status and a message, and writes nothing. */
#include "tests/gemm/fixture.h"

/* A valid call, and a copy of it to spoil. */
typedef struct trial {
  const rf_rig *rig;
  rafter_gemm_args valid, args;
  rafter_quantization a, b;
} trial;

static void restore(trial *t) {
  t->args = t->valid;
  if (!t->valid.b.quantization) return;
  t->b = *t->valid.b.quantization;
  t->args.b.quantization = &t->b;
  if (!t->valid.a.quantization) return;
  t->a = *t->valid.a.quantization;
  t->args.a.quantization = &t->a;
}

static void begin_with(trial *t, void **state, rf_gemm_spec spec) {
  t->rig = fresh_rig(state);
  spec.batch = 2, spec.m = 6, spec.n = 40, spec.k = 256;
  t->valid = make_call(t->rig, spec);
  restore(t);
}

static void begin(trial *t, void **state, rafter_dtype a_dtype) {
  begin_with(t, state,
             (rf_gemm_spec){.a_dtype = a_dtype,
                            .bias_dtype = RAFTER_F32,
                            .a_global_scale = RF_SCALE_PER_MATRIX,
                            .b_global_scale = RF_SCALE_PER_COLUMN,
                            .scale = RF_SCALE_PER_COLUMN});
}

static void assert_still_poisoned(const trial *t, void *data, int64_t size) {
  const rafter_tensor bytes = rafter_tensor_contiguous(data, RAFTER_U8, t->rig->device, 1, &size);
  const uint8_t *copy = fetch(t->rig, &bytes).data;
  for (int64_t i = 0; i < size; i++)
    if (copy[i] != RF_POISON) fail_msg("a call wrote to memory, and then: %s", rafter_last_error());
}

static void expect_refusal(trial *t, rafter_status status, const char *words, int line) {
  check_status(rafter_gemm(t->rig->context, &t->args, NULL), status, words, __FILE__, line);
  assert_still_poisoned(t, t->valid.out.data, rf_span_bytes(&t->valid.out));
  assert_still_poisoned(t, t->valid.workspace, (int64_t)t->valid.workspace_size);
  restore(t);
}

#define INVALID(change, words)                                                                     \
  ((change), expect_refusal(&t, RAFTER_INVALID_ARGUMENT, words, __LINE__))
#define UNSUPPORTED(change, words)                                                                 \
  ((change), expect_refusal(&t, RAFTER_UNSUPPORTED_ARGUMENT, words, __LINE__))

static void shift(void **data, int bytes) { *data = (char *)*data + bytes; }

static void malformed_structs(void **state) {
  trial t;
  begin(&t, state, RAFTER_BF16);
  INVALID(t.args.struct_size = 0, "struct_size is 0");
  INVALID(t.args.struct_size = offsetof(rafter_gemm_args, backend), "RAFTER_ARGS");
  INVALID(t.args.reserved = 1, "reserved is 1");
  INVALID(t.args.backend = 9, "backend is 9");
  INVALID(t.args.a = (rafter_tensor){0}, "a is missing");
  INVALID(t.args.b = (rafter_tensor){0}, "b is missing");
  INVALID(t.args.out = (rafter_tensor){0}, "out is missing");
  INVALID(t.args.b.quantization = NULL, "b.quantization is NULL");
  INVALID(t.b.struct_size = 0, "b.quantization.struct_size is 0");
  INVALID(t.b.format = 7, "b has format 7");
  INVALID(t.b.scale_layout = 2, "layout 2");
  assert_refused(rafter_gemm(t.rig->context, NULL, NULL), RAFTER_INVALID_ARGUMENT, "args is NULL");
  assert_refused(rafter_gemm(NULL, &t.args, NULL), RAFTER_INVALID_ARGUMENT, "context is NULL");
}

static void wrong_dtypes(void **state) {
  trial t;
  begin(&t, state, RAFTER_BF16);
  UNSUPPORTED(t.args.a.dtype = RAFTER_F32, "a has dtype fp32");
  UNSUPPORTED(t.args.a.dtype = RAFTER_F8_E4M3, "a has dtype e4m3");
  INVALID(t.args.a.dtype = RAFTER_I16, "a has dtype int16");
  INVALID(t.args.a.dtype = -1, "a has dtype unknown");
  INVALID(t.args.b.dtype = 99, "b has dtype unknown");
  INVALID(t.args.b.dtype = RAFTER_U8, "b has dtype uint8");
  UNSUPPORTED(t.args.b.dtype = RAFTER_BF16, "b has dtype bf16 and a quantization");
  INVALID(t.args.out.dtype = RAFTER_F64, "out has dtype fp64");
  INVALID(t.args.bias.dtype = RAFTER_I32, "bias has dtype int32");
  INVALID(t.args.bias.dtype = RAFTER_DTYPE_NONE, "bias has dtype none");
  INVALID(t.args.scale.dtype = RAFTER_F16, "scale has dtype fp16");
  INVALID(t.b.global_scale.dtype = RAFTER_BF16, "b.global_scale has dtype bf16");
  INVALID(t.b.block_scales.dtype = RAFTER_F8_E8M0, "b.block_scales has dtype e8m0");
}

static void make_mxfp4(rafter_quantization *quantization) {
  quantization->format = RAFTER_MXFP4;
  quantization->block_scales.dtype = RAFTER_F8_E8M0;
  quantization->block_scales.shape[2] /= 2;
}

static void wrong_quantized_activations(void **state) {
  trial t;
  begin(&t, state, RAFTER_F4_E2M1);
  UNSUPPORTED((t.args.b.dtype = RAFTER_F16, t.args.b.quantization = NULL), "a must be fp16");
  UNSUPPORTED(make_mxfp4(&t.a), "a is mxfp4");
  UNSUPPORTED(make_mxfp4(&t.b), "b is mxfp4");
  UNSUPPORTED(t.a.global_scale.shape[1] = 6, "at most one for each matrix");
  INVALID(t.args.a.quantization = NULL, "a.quantization is NULL");
  INVALID(t.a.block_scales.shape[1] = 5, "a.block_scales has shape [2, 5, 16]");
  INVALID(t.args.out.data = t.a.block_scales.data, "overlaps a");
}

static void wrong_dense_operands(void **state) {
  trial t;
  begin_with(&t, state, (rf_gemm_spec){.dense = true});
  UNSUPPORTED(t.args.a.dtype = RAFTER_F16, "a must be bf16");
  UNSUPPORTED(t.args.b.dtype = RAFTER_F32, "b has dtype fp32");
  UNSUPPORTED(t.args.b.dtype = RAFTER_F8_E4M3, "a must be e4m3");
  UNSUPPORTED(t.args.b.strides[2] = 2, "one of the last two must be 1");
  INVALID(shift(&t.args.b.data, 1), "aligned to 2 bytes");
  INVALID(t.args.b.data = t.args.out.data, "overlaps b");
}

static void wrong_fp8_operands(void **state) {
  trial t;
  begin_with(&t, state, (rf_gemm_spec){.a_dtype = RAFTER_F8_E4M3, .fp8_blocks = true});
  INVALID(t.b.format = RAFTER_NVFP4, "it must be RAFTER_FP8");
  INVALID(t.b.scale_layout = RAFTER_SCALES_TILED, "RAFTER_SCALES_ROW_MAJOR");
  INVALID(t.a.block_scales.dtype = RAFTER_BF16, "a.block_scales has dtype bf16");
  INVALID(t.b.block_scales.shape[1] = 3, "[40, 2] or [1, 2]");
  INVALID(t.a.block_scales.data = NULL, "data is NULL");
  INVALID(t.a.block_scales.data = t.args.out.data, "block_scales");
  UNSUPPORTED((t.args.b.strides[1] = 1, t.args.b.strides[2] = 48), "the last must be 1");
  if (!rf_is_gpu(t.rig->device)) return;
  UNSUPPORTED(shift(&t.args.a.data, 8), "aligned to 16 bytes");
  if (t.rig->backend == RAFTER_BACKEND_SM90)
    UNSUPPORTED(t.a.block_scales = (rafter_tensor){0}, "a has no block scales");
  else if (t.rig->backend == RAFTER_BACKEND_SM100)
    UNSUPPORTED((void)0, "sm100 takes no block scales");
  else
    UNSUPPORTED((void)0, "fp8 needs backend sm90");
}

static void wrong_groups(void **state) {
  trial t;
  begin_with(&t, state, (rf_gemm_spec){.dense = true, .grouping = RF_EVEN_GROUPS});
  INVALID(t.args.group_ends.dtype = RAFTER_I64, "group_ends has dtype int64");
  INVALID(t.args.group_ends.shape[0] = 3, "it must be [2]");
  INVALID(t.args.group_ends.data = NULL, "data is NULL");
  INVALID(t.args.group_ends.data = t.args.out.data, "overlaps group_ends");
  INVALID(t.args.group_ends.device.type ^= 1, "group_ends is on");
  INVALID(t.args.a = t.args.b, "[M, K] and [L, N, K]");
  INVALID(t.args.out = t.args.b, "it must be [6, 40]");
  UNSUPPORTED(t.args.group_ends.strides[0] = 2, "the last must be 1");
  UNSUPPORTED(t.args.group_ends.shape[0] = t.args.b.shape[0] = 1025, "1 to 1024");
  UNSUPPORTED((t.args.a.strides[0] = 1, t.args.a.strides[1] = 8), "the last must be 1");
  begin_with(&t, state, (rf_gemm_spec){.grouping = RF_EVEN_GROUPS});
  UNSUPPORTED(t.args.a =
                  make_call(t.rig, (rf_gemm_spec){.m = 6, .k = 256, .a_dtype = RAFTER_F4_E2M1}).a,
              "a is nvfp4");
}

static void wrong_shapes(void **state) {
  trial t;
  begin(&t, state, RAFTER_BF16);
  INVALID(t.args.a.rank = 1, "a has 1 dimensions");
  INVALID(t.args.b.rank = 4, "b has 4 dimensions");
  INVALID(t.args.a.shape[1] = -6, "negative");
  INVALID(t.args.a.shape[1] = INT64_MAX, "larger than any memory");
  INVALID(t.args.a.shape[2] = 128, "(K) must be equal");
  INVALID(t.args.a.shape[0] = 3, "(L) must be equal");
  INVALID(t.args.a.shape[2] = t.args.b.shape[2] = 232, "multiple of 16");
  INVALID(t.args.out.shape[2] = 39, "it must be [2, 6, 40]");
  INVALID(t.args.out.rank = 2, "it must be [2, 6, 40]");
  INVALID(t.args.bias.shape[0] = 41, "bias has shape [41]; it must be [40]");
  INVALID(t.args.scale.shape[0] = 7, "scale has shape [7]");
  INVALID(t.b.block_scales.shape[2] = 8, "it must be [2, 40, 16]");
  INVALID(t.b.scale_layout = RAFTER_SCALES_TILED, "take 4096 bytes");
}

static void wrong_strides_and_pointers(void **state) {
  trial t;
  begin(&t, state, RAFTER_BF16);
  UNSUPPORTED(t.args.a.strides[2] = 2, "a has strides");
  UNSUPPORTED(t.args.b.strides[2] = 2, "b has strides");
  UNSUPPORTED(t.args.b.strides[1] = 257, "b has strides");
  UNSUPPORTED(t.args.a.strides[1] = -256, "negative");
  UNSUPPORTED(t.args.bias.strides[0] = 2, "bias has strides");
  UNSUPPORTED((t.args.out.strides[1] = 1, t.args.out.strides[2] = 6), "the last must be 1");
  INVALID(t.args.out.strides[1] = 39, "elements overlap");
  INVALID(t.args.out.strides[0] = 0, "elements overlap");
  INVALID(t.args.a.data = NULL, "data is NULL");
  INVALID(t.args.b.data = NULL, "data is NULL");
  INVALID(t.args.out.data = NULL, "data is NULL");
  INVALID(t.args.bias.data = NULL, "data is NULL");
  INVALID(t.args.scale.data = NULL, "data is NULL");
  INVALID(t.b.block_scales.data = NULL, "data is NULL");
  INVALID(shift(&t.args.out.data, 1), "aligned to 2 bytes");
  INVALID(shift(&t.args.bias.data, 2), "aligned to 4 bytes");
  if (!rf_is_gpu(t.rig->device)) return;
  UNSUPPORTED(shift(&t.args.a.data, 8), "aligned to 16 bytes");
  UNSUPPORTED(t.args.a.strides[1] = 260, "aligned to 16 bytes");
  UNSUPPORTED(shift(&t.args.b.data, 4), "aligned to 8 bytes");
  UNSUPPORTED(t.args.b.strides[1] = 264, "aligned to 8 bytes");
  begin_with(&t, state, (rf_gemm_spec){.layout = RAFTER_SCALES_TILED});
  UNSUPPORTED(shift(&t.b.block_scales.data, 2), "aligned to 4 bytes");
}

static void outputs_over_inputs(void **state) {
  trial t;
  begin(&t, state, RAFTER_BF16);
  INVALID(t.args.a.data = t.args.out.data, "overlaps a");
  INVALID(t.args.b.data = t.args.out.data, "overlaps b");
  INVALID(t.b.block_scales.data = t.args.out.data, "block_scales");
  INVALID(t.b.global_scale.data = t.args.out.data, "global_scale");
  INVALID(t.args.scale.data = t.args.out.data, "overlaps scale");
  INVALID(t.args.bias.data = (char *)t.args.out.data + rf_span_bytes(&t.args.out) - 4,
          "overlaps bias");
}

static void wrong_devices(void **state) {
  trial t;
  begin(&t, state, RAFTER_BF16);
  const bool on_gpu = rf_is_gpu(t.rig->device);
  const rafter_device other = on_gpu ? rf_host : (rafter_device){RAFTER_DEVICE_CUDA, 0};
  INVALID(t.args.b.device = other, "b is on");
  INVALID(t.args.out.device = other, "out is on");
  INVALID(t.args.bias.device = other, "bias is on");
  INVALID(t.args.scale.device = other, "scale is on");
  INVALID(t.b.block_scales.device = other, "b.block_scales is on");
  INVALID(t.b.global_scale.device = other, "b.global_scale is on");
  INVALID(t.args.a.device.type = 5, "device type 5");
  INVALID(t.args.backend = on_gpu ? RAFTER_BACKEND_CPU : RAFTER_BACKEND_SM80, "the tensors are on");
  if (on_gpu) INVALID(t.args.out.device.index++, "out is on cuda:");
}

static void wrong_workspaces(void **state) {
  trial t;
  begin(&t, state, RAFTER_F4_E2M1);
  if (!rf_is_gpu(t.rig->device)) {
    assert_int_equal(t.args.workspace_size, 0);
    return;
  }
  INVALID(t.args.workspace_size--, "workspace_size is");
  INVALID(t.args.workspace = NULL, "workspace is NULL");
  INVALID(shift(&t.args.workspace, 8), "aligned to 16 bytes");
  INVALID(t.args.out.data = t.args.workspace, "overlaps workspace");
  INVALID(t.args.bias.data = t.args.workspace, "overlaps bias");
  INVALID(t.args.a.data = t.args.workspace, "overlaps a");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(malformed_structs),
      cmocka_unit_test(wrong_dtypes),
      cmocka_unit_test(wrong_quantized_activations),
      cmocka_unit_test(wrong_dense_operands),
      cmocka_unit_test(wrong_fp8_operands),
      cmocka_unit_test(wrong_groups),
      cmocka_unit_test(wrong_shapes),
      cmocka_unit_test(wrong_strides_and_pointers),
      cmocka_unit_test(outputs_over_inputs),
      cmocka_unit_test(wrong_devices),
      cmocka_unit_test(wrong_workspaces),
  };
  return run_on_every_backend(tests, RF_COUNT(tests));
}
