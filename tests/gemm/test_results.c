/* The GEMM's results against the reference: listed cases, seeded ones, and inputs of the kinds
 * that have broken other libraries. */
#include "formats/codec.h"
#include "gemm/fp8_backends.h"
#include "tests/gemm/fixture.h"

static const rafter_dtype activation_dtypes[] = {RAFTER_F16, RAFTER_BF16, RAFTER_F4_E2M1};
static const rafter_dtype float_dtypes[] = {RAFTER_F16, RAFTER_BF16, RAFTER_F32};

static void set_bytes(const rafter_tensor *tensor, int byte) {
  assert_ok(rf_fill_bytes(tensor, 0, byte, byte));
}

static void listed_cases_pass(void **state) {
  const rf_rig *rig = fresh_rig(state);
  int failures = 0;
  for (int i = 0; i < rf_gemm_suite.count(); i++) {
    rf_outcome outcome;
    if (rf_run_case(rig, &rf_gemm_suite, i, &outcome)) continue;
    rf_case description;
    rf_gemm_suite.describe(i, &description);
    print_error("%s, plan %s: %s\n", description.name, outcome.plan,
                outcome.comparison.first_failure);
    failures++;
  }
  assert_int_equal(failures, 0);
}

static int below(rf_random *random, int limit) {
  return (int)rf_random_between(random, 0, limit - 1);
}

/* Small sizes are as likely as large ones. */
static int64_t draw_size(rf_random *random, int most_bits) {
  return 1 + below(random, 2 << below(random, most_bits));
}

static rf_padding draw_padding(rf_random *random, int unit) {
  rf_padding padding = {0};
  if (below(random, 3) == 0) padding.start = unit * below(random, 4);
  if (below(random, 2) == 0) padding.row = unit * below(random, 6);
  return padding;
}

static rf_scale_kind draw_scale_kind(rf_random *random, int64_t n) {
  const rf_scale_kind kind = below(random, RF_SCALE_PER_COLUMN + 1);
  return kind == RF_SCALE_PER_HALF && n % 2 ? RF_SCALE_PER_COLUMN : kind;
}

static rf_gemm_spec draw_spec(rf_random *random) {
  rf_gemm_spec spec = {.a_dtype = activation_dtypes[below(random, 3)]};
  const bool is_w4a4 = spec.a_dtype == RAFTER_F4_E2M1;
  spec.format = is_w4a4 || below(random, 2) ? RAFTER_NVFP4 : RAFTER_MXFP4;
  spec.layout = below(random, 2);
  spec.a_in_other_layout = below(random, 4) == 0;
  spec.batch = below(random, 2) ? 0 : 1 + below(random, 4);
  spec.m = draw_size(random, 9);
  spec.n = draw_size(random, 10);
  spec.k = rf_block_size(spec.format) * draw_size(random, 7);
  spec.shared_b = below(random, 2);
  spec.shared_a = !spec.shared_b && below(random, 3) == 0;
  spec.out_dtype = float_dtypes[below(random, 3)];
  if (below(random, 2)) spec.bias_dtype = float_dtypes[below(random, 3)];
  spec.bias_per_matrix = below(random, 4) == 0;
  spec.a_global_scale = below(random, RF_SCALE_PER_MATRIX + 1);
  spec.b_global_scale = draw_scale_kind(random, spec.n);
  if (below(random, 2)) spec.scale = draw_scale_kind(random, spec.n);
  spec.a_padding = draw_padding(random, is_w4a4 ? 8 : 16);
  spec.b_padding = draw_padding(random, 8);
  spec.block_scale_padding = draw_padding(random, 1);
  if (spec.layout == RAFTER_SCALES_TILED || spec.a_in_other_layout)
    spec.block_scale_padding.start *= 4;
  spec.out_padding = draw_padding(random, rafter_dtype_bits(spec.out_dtype) / 8);
  spec.rows_between_matrices = below(random, 3) == 0;
  /* Every finite, positive scale; a NaN among so many blocks would hide all else. */
  if (spec.format == RAFTER_NVFP4 && below(random, 2)) spec.high_scale_byte = RF_E4M3_LARGEST;
  return spec;
}

/* Turns a drawn FP4 call into a dense or an FP8 one. */
static void draw_other_operands(rf_random *random, bool fp8, rf_gemm_spec *spec) {
  spec->k = draw_size(random, 11);
  spec->a_dtype = fp8 ? RAFTER_F8_E4M3 : float_dtypes[below(random, 2)];
  spec->dense = !fp8;
  spec->a_k_strided = !fp8 && below(random, 2);
  spec->b_k_strided = !fp8 && below(random, 2);
  spec->fp8_blocks = fp8 && below(random, 2);
  if (below(random, 2)) spec->a_global_scale = RF_SCALE_PER_COLUMN;
  const int unit = !fp8 && below(random, 4) == 0 ? 2 : 16;
  spec->a_padding = draw_padding(random, unit);
  spec->b_padding = draw_padding(random, unit);
  spec->block_scale_padding = draw_padding(random, 4);
}

static void draw_groups(rf_random *random, rf_gemm_spec *spec) {
  spec->batch = draw_size(random, 6);
  spec->n = rf_min(spec->n, 300 - spec->n % 2);
  spec->grouping = 1 + below(random, RF_DISORDERLY_GROUPS);
  spec->shared_b = spec->a_k_strided = false;
}

static void seeded_dense_fp8_and_grouped_calls_pass(void **state) {
  rf_random random = {.seed = 3};
  for (int i = 0; i < 120; i++) {
    const rf_rig *rig = fresh_rig(state);
    rf_gemm_spec spec = draw_spec(&random);
    const bool keeps_fp4 = i % 4 == 0 && spec.a_dtype != RAFTER_F4_E2M1, fp8 = i % 4 == 1;
    if (!keeps_fp4) draw_other_operands(&random, fp8, &spec);
    if (keeps_fp4 || below(&random, 3) == 0) draw_groups(&random, &spec);
    if (fp8 && !rf_backend_takes_fp8(rig->backend, spec.fp8_blocks)) continue;
    const rafter_gemm_args args = make_call(rig, spec);
    assert_every_plan_is_right(rig, &args);
  }
}

static void seeded_shapes_and_strides_pass(void **state) {
  rf_random random = {.seed = 2};
  for (int i = 0; i < 120; i++) {
    const rf_rig *rig = fresh_rig(state);
    const rafter_gemm_args args = make_call(rig, draw_spec(&random));
    assert_every_plan_is_right(rig, &args);
  }
}

/* One block under each scale byte and an identity for a, so that every weight shows exactly. */
static void assert_weights_are_exact(const rf_rig *rig, rafter_dtype dtype, rafter_format format,
                                     int low_byte, int high_byte) {
  enum { BYTES = 256, MOST_K = 32 };
  const int k = rf_block_size(format);
  const rafter_gemm_args args = make_call(
      rig,
      (rf_gemm_spec){
          .m = k, .n = BYTES, .k = k, .a_dtype = dtype, .out_dtype = RAFTER_F32, .format = format});
  uint16_t identity[MOST_K * MOST_K] = {0};
  uint8_t scales[BYTES], codes[BYTES * MOST_K / 2];
  for (int i = 0; i < k; i++) rf_store_double(identity, i * k + i, dtype, 1);
  for (int i = 0; i < BYTES; i++) scales[i] = (uint8_t)i;
  for (int i = 0; i < RF_COUNT(codes); i++) codes[i] = (uint8_t)(0x10 + 0x22 * (i % 8));
  upload(&args.a, identity);
  upload(&args.b, codes);
  upload(&args.b.quantization->block_scales, scales);
  const rafter_tensor out = run_and_fetch(rig, &args);
  for (int byte = 0; byte < BYTES; byte++)
    for (int i = 0; i < k; i++) {
      const double weight =
          (double)rf_decode_e2m1((uint8_t)i) * rf_decode_block_scale(format, (uint8_t)byte);
      const double got = element(&out, i * BYTES + byte);
      if (isnan(weight) ? !isnan(got) : byte >= low_byte && byte <= high_byte && got != weight)
        fail_msg("%s: code %d under scale byte %d is %a, not %a", rafter_dtype_name(dtype), i % 16,
                 byte, got, weight);
    }
}

static void every_code_under_every_scale_is_exact(void **state) {
  const rf_rig *rig = fresh_rig(state);
  assert_weights_are_exact(rig, RAFTER_F16, RAFTER_NVFP4, 0, 255);
  assert_weights_are_exact(rig, RAFTER_BF16, RAFTER_NVFP4, 0, 255);
  assert_weights_are_exact(rig, RAFTER_F16, RAFTER_MXFP4, 104, 140);
  assert_weights_are_exact(rig, RAFTER_BF16, RAFTER_MXFP4, 0, 252);
}

static void nan_and_infinity_stay_in_their_rows(void **state) {
  const rf_rig *rig = fresh_rig(state);
  const rafter_gemm_args args = make_call(rig, (rf_gemm_spec){.m = 11, .n = 70, .k = 592});
  const float specials[] = {NAN, INFINITY, -INFINITY};
  for (int i = 0; i < RF_COUNT(specials); i++) {
    const rafter_tensor row = rf_slice(&args.a, 0, 3 * i + 1, 1);
    const rafter_tensor one = rf_slice(&row, 1, 290 * i, 1);
    assert_ok(rf_fill_constant(&one, specials[i]));
  }
  assert_every_plan_is_right(rig, &args);
}

static void scale_padding_is_never_used(void **state) {
  const int64_t shapes[][3] = {
      {1, 256, 512}, {7, 256, 512}, {32, 256, 512}, {129, 256, 512}, {7, 200, 464}};
  for (int i = 0; i < RF_COUNT(shapes); i++) {
    const rf_rig *rig = fresh_rig(state);
    const rafter_gemm_args args = make_call(rig, (rf_gemm_spec){.m = shapes[i][0],
                                                                .n = shapes[i][1],
                                                                .k = shapes[i][2],
                                                                .a_dtype = RAFTER_F4_E2M1,
                                                                .layout = RAFTER_SCALES_TILED});
    const rafter_tensor poisoned = run_and_fetch(rig, &args);
    assert_ok(rf_gemm_fill_scale_padding(&args.a, 0));
    assert_ok(rf_gemm_fill_scale_padding(&args.b, 0));
    const rafter_tensor zeroed = run_and_fetch(rig, &args);
    assert_same_bits(&poisoned, &zeroed);
    const rafter_tensor scales = fetch(rig, &args.a.quantization->block_scales);
    assert_null(memchr(scales.data, RF_POISON, (size_t)rf_span_bytes(&scales)));
  }
}

static void ragged_sizes_are_not_refused(void **state) {
  const int64_t shapes[][3] = {{5, 128, 464}, {5, 464, 464}, {5, 128, 2880}};
  for (int i = 0; i < RF_COUNT(shapes); i++)
    for (int j = 0; j < RF_COUNT(activation_dtypes); j++) {
      const rf_rig *rig = fresh_rig(state);
      const rafter_gemm_args args = make_call(rig, (rf_gemm_spec){.m = shapes[i][0],
                                                                  .n = shapes[i][1],
                                                                  .k = shapes[i][2],
                                                                  .a_dtype = activation_dtypes[j]});
      assert_every_plan_is_right(rig, &args);
    }
}

static void the_sum_is_scaled_before_it_is_narrowed(void **state) {
  const rf_rig *rig = fresh_rig(state);
  const rafter_gemm_args args =
      make_call(rig, (rf_gemm_spec){.m = 1,
                                    .n = 64,
                                    .k = 4096,
                                    .a_dtype = RAFTER_F16,
                                    .b_global_scale = RF_SCALE_PER_TENSOR});
  assert_ok(rf_fill_constant(&args.a, 1));
  set_bytes(&args.b, 0x77);
  set_bytes(&args.b.quantization->block_scales, RF_E4M3_LARGEST);
  assert_ok(rf_fill_constant(&args.b.quantization->global_scale, 0x1p-14F));
  const rafter_tensor out = run_and_fetch(rig, &args);
  for (int n = 0; n < 64; n++) assert_true(element(&out, n) == 672);
  assert_every_plan_is_right(rig, &args);
}

static void zero_activations_give_the_bias(void **state) {
  const rf_rig *rig = fresh_rig(state);
  const rafter_gemm_args args = make_call(rig, (rf_gemm_spec){.m = 3,
                                                              .n = 40,
                                                              .k = 256,
                                                              .a_dtype = RAFTER_F4_E2M1,
                                                              .a_global_scale = RF_SCALE_PER_TENSOR,
                                                              .bias_dtype = RAFTER_F16});
  rafter_quantize_args quantize = {RAFTER_ARGS(rafter_quantize_args), .out = args.a,
                                   .compute_global_scale = 1, .backend = rig->backend};
  assert_ok(rf_arena_tensor(rig->memory, "x", RAFTER_BF16, 2, args.a.shape, &quantize.input));
  assert_ok(rf_fill_constant(&quantize.input, 0));
  assert_ok(rafter_quantize(rig->context, &quantize, NULL));
  const rafter_tensor out = run_and_fetch(rig, &args), bias = fetch(rig, &args.bias);
  for (int i = 0; i < 3 * 40; i++) assert_true(element(&out, i) == element(&bias, i % 40));
}

static void fused_layers_keep_their_own_global_scales(void **state) {
  enum { M = 4, HALF = 72 };
  const rf_rig *rig = fresh_rig(state);
  const rafter_gemm_args args = make_call(
      rig, (rf_gemm_spec){.m = M, .n = 2 * HALF, .k = 512, .b_global_scale = RF_SCALE_PER_HALF});
  for (int half = 0; half < 2; half++) {
    const rafter_tensor codes = rf_slice(&args.b, 0, half * HALF, HALF);
    const rafter_tensor scales = rf_slice(&args.b.quantization->block_scales, 0, half * HALF, HALF);
    assert_ok(rf_fill_bytes(&codes, 1, 0, 255));
    assert_ok(rf_fill_bytes(&scales, 2, 1, RF_E4M3_LARGEST));
  }
  upload(&args.b.quantization->global_scale, (const float[]){0.001F, 0.002F});
  const rafter_tensor out = run_and_fetch(rig, &args);
  for (int row = 0; row < M; row++)
    for (int n = 0; n < HALF; n++) {
      const double gate = element(&out, row * 2 * HALF + n);
      assert_true(gate != 0 && element(&out, row * 2 * HALF + HALF + n) == 2 * gate);
    }
}

static void a_view_gives_what_its_copy_gives(void **state) {
  const rf_rig *rig = fresh_rig(state);
  rafter_gemm_args args =
      make_call(rig, (rf_gemm_spec){.batch = 4, .m = 512, .n = 24, .k = 3072, .shared_b = true});
  assert_ok(rf_fill_normal(&args.a, 3, 1));
  rf_gemm_expected of_the_copy;
  assert_ok(rf_gemm_expect(rig, &args, &of_the_copy));
  rafter_tensor y;
  assert_ok(rf_arena_tensor(rig->memory, "y", RAFTER_BF16, 3, (int64_t[]){4, 1024, 3072}, &y));
  args.a = rf_slice(&y, 1, 512, 512);
  assert_ok(rf_fill_normal(&args.a, 3, 1));
  assert_ok(rafter_gemm(rig->context, &args, NULL));
  assert_output_matches(rig, &of_the_copy, &args);
}

/* What torch.expand gives. */
static void operands_may_repeat_rows_and_matrices(void **state) {
  for (int dim = 0; dim < 2; dim++)
    for (int j = 0; j < RF_COUNT(activation_dtypes); j++) {
      const rf_rig *rig = fresh_rig(state);
      const rf_gemm_spec spec = {
          .batch = 2, .m = 20, .n = 72, .k = 256, .a_dtype = activation_dtypes[j]};
      for (int is_b = 0; is_b < 2; is_b++) {
        rafter_gemm_args args = make_call(rig, spec);
        rafter_tensor *operand = is_b ? &args.b : &args.a;
        operand->strides[dim] = 0;
        if (operand->quantization) quantization_of(operand)->block_scales.strides[dim] = 0;
        assert_every_plan_is_right(rig, &args);
      }
    }
}

static void offsets_pass_32_bits(void **state) {
  const rf_gemm_spec specs[] = {
      {.m = 66, .n = 72, .k = 512, .a_padding = {0, 1 << 26}},
      {.m = 8, .n = 66, .k = 512, .b_padding = {0, 1 << 26}},
      {.m = 66, .n = 72, .k = 512, .out_padding = {0, 1 << 26}},
      {.m = 8, .n = 66, .k = 512, .dense = true, .b_padding = {0, 1 << 26}},
      {.m = 72, .n = 72, .k = 66, .dense = true, .a_k_strided = true, .a_padding = {0, 1 << 26}},
      {.batch = 6,
       .m = 66,
       .n = 11,
       .k = 64,
       .dense = true,
       .grouping = RF_EVEN_GROUPS,
       .b_padding = {0, 1 << 26}},
      {.batch = 3,
       .m = 66,
       .n = 72,
       .k = 64,
       .grouping = RF_EVEN_GROUPS,
       .out_padding = {0, 1 << 26}},
  };
  if (!rf_is_gpu(fresh_rig(state)->device)) skip(); /* Each takes over 4 GB. */
  for (int i = 0; i < RF_COUNT(specs); i++) {
    const rf_rig *rig = fresh_rig(state);
    const rafter_gemm_args args = make_call(rig, specs[i]);
    rf_gemm_expected expected;
    assert_ok(rf_gemm_expect(rig, &args, &expected));
    rf_gemm_problem problem;
    rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
    const int count = list_plans(rig, &args, &problem, plans);
    for (int p = 0; p < count; p++) {
      assert_ok(rf_fill_constant(&args.out, NAN));
      assert_ok(rf_gemm_run(rig->context, &problem, &plans[p], NULL));
      assert_output_matches(rig, &expected, &args);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(listed_cases_pass),
      cmocka_unit_test(seeded_shapes_and_strides_pass),
      cmocka_unit_test(seeded_dense_fp8_and_grouped_calls_pass),
      cmocka_unit_test(every_code_under_every_scale_is_exact),
      cmocka_unit_test(nan_and_infinity_stay_in_their_rows),
      cmocka_unit_test(scale_padding_is_never_used),
      cmocka_unit_test(ragged_sizes_are_not_refused),
      cmocka_unit_test(the_sum_is_scaled_before_it_is_narrowed),
      cmocka_unit_test(zero_activations_give_the_bias),
      cmocka_unit_test(fused_layers_keep_their_own_global_scales),
      cmocka_unit_test(a_view_gives_what_its_copy_gives),
      cmocka_unit_test(operands_may_repeat_rows_and_matrices),
      cmocka_unit_test(offsets_pass_32_bits),
  };
  return run_on_every_backend(tests, RF_COUNT(tests));
}
