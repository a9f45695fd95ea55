/* Grouped and FP8 GEMMs on known values, and on inputs that have broken expert layers elsewhere. */
#include "gemm/activation.h"
#include "gemm/fp8_backends.h"
#include "tests/gemm/fixture.h"

static rafter_gemm_args make_groups(const rf_rig *rig, rf_gemm_spec spec, const int32_t *ends) {
  spec.grouping = RF_EVEN_GROUPS;
  const rafter_gemm_args args = make_call(rig, spec);
  if (ends) upload(&args.group_ends, ends);
  return args;
}

/* With a of ones and matrix g of b all g + 1, each row of the output names its group. */
static void assert_rows_fall_in(const rf_rig *rig, int groups, const int32_t *ends,
                                const int *meant) {
  enum { M = 256, N = 24, K = 8 };
  const rafter_gemm_args args = make_groups(
      rig, (rf_gemm_spec){.batch = groups, .m = M, .n = N, .k = K, .dense = true}, ends);
  assert_ok(rf_fill_constant(&args.a, 1));
  for (int g = 0; g < groups; g++) {
    const rafter_tensor matrix = rf_slice(&args.b, 0, g, 1);
    assert_ok(rf_fill_constant(&matrix, (float)g + 1));
  }
  const rafter_tensor out = run_and_fetch(rig, &args);
  for (int row = 0, g = 0; row < M; row++) {
    while (g < groups && row >= meant[g]) g++;
    for (int n = 0; n < N; n++)
      assert_true(element(&out, row * N + n) == (g < groups ? K * (g + 1) : 0));
  }
}

static void rows_past_the_last_group_are_zero(void **state) {
  const rf_rig *rig = fresh_rig(state);
  assert_rows_fall_in(rig, 2, (int32_t[]){64, 192}, (int[]){64, 192});
  assert_rows_fall_in(rig, 2, (int32_t[]){0, 0}, (int[]){0, 0});
}

static void ends_are_clamped_to_rise_within_m(void **state) {
  assert_rows_fall_in(fresh_rig(state), 6, (int32_t[]){INT32_MIN, 70, 3, 71, INT32_MAX, 9},
                      (int[]){0, 70, 70, 71, 256, 256});
}

static void the_weights_of_empty_groups_are_not_used(void **state) {
  const int32_t ends[] = {162, 162, 2739, 3185, 3185, 3268};
  const rf_rig *rig = fresh_rig(state);
  const rafter_gemm_args args = make_groups(
      rig, (rf_gemm_spec){.batch = 6, .m = 3268, .n = 40, .k = 64, .dense = true}, ends);
  const rafter_tensor before = run_and_fetch(rig, &args);
  for (int g = 1; g < 6; g += 3) {
    const rafter_tensor matrix = rf_slice(&args.b, 0, g, 1);
    assert_ok(rf_poison(&matrix));
  }
  const rafter_tensor after = run_and_fetch(rig, &args);
  assert_same_bits(&before, &after);
  assert_every_plan_is_right(rig, &args);
}

static void a_nan_stays_in_its_row(void **state) {
  for (int dense = 0; dense < 2; dense++) {
    const rf_rig *rig = fresh_rig(state);
    const rafter_gemm_args args = make_groups(
        rig, (rf_gemm_spec){.batch = 3, .m = 30, .n = 40, .k = 80, .dense = dense}, NULL);
    const rafter_tensor first_of_a_group = rf_slice(&args.a, 0, 10, 1);
    assert_ok(rf_poison(&first_of_a_group));
    const rafter_tensor out = run_and_fetch(rig, &args);
    for (int i = 0; i < 30 * 40; i++) assert_int_equal(isnan(element(&out, i)) != 0, i / 40 == 10);
  }
}

static void expert_widths_may_be_off_the_tile(void **state) {
  for (int width = 704; width >= 176; width /= 2) {
    const rf_rig *rig = fresh_rig(state);
    const rafter_gemm_args up = make_groups(
        rig, (rf_gemm_spec){.batch = 2, .m = 6, .n = 2 * (int64_t)width, .k = 2816}, NULL);
    assert_every_plan_is_right(rig, &up);
    const rafter_gemm_args down =
        make_groups(rig, (rf_gemm_spec){.batch = 2, .m = 6, .n = 2816, .k = width}, NULL);
    assert_every_plan_is_right(rig, &down);
  }
}

static void many_groups_may_have_few_rows_each(void **state) {
  if (!rf_is_gpu(fresh_rig(state)->device)) skip(); /* The weights take 800 MB. */
  for (int64_t rows = 8; rows <= 32; rows *= 2) {
    const rf_rig *rig = fresh_rig(state);
    const rafter_gemm_args args = make_groups(
        rig, (rf_gemm_spec){.batch = 128, .m = 128 * rows, .n = 768, .k = 4096, .dense = true},
        NULL);
    assert_every_plan_is_right(rig, &args);
  }
}

static void one_graph_serves_any_group_sizes(void **state) {
  const rf_rig *rig = fresh_rig(state);
  const rf_gemm_spec spec = {.batch = 4, .m = 300, .n = 72, .k = 128, .dense = true};
  const bound_call call = {rig, make_groups(rig, spec, NULL), RAFTER_OK};
  rf_replay replay;
  record_call(&call, &replay);
  upload(&call.args.group_ends, (int32_t[]){1, 1, 280, 290});
  assert_replay_matches_call(&call, &replay);
}

/* Against each one's usual formula, which is not the form that the library computes. */
static void activations_follow_their_definitions(void **state) {
  for (int step = -40; step <= 40; step++) {
    const double g = step / 4.0, u = 1.5 - g;
    const double gelu = g / 2 * (1 + tanh(sqrt(2 / acos(-1)) * (g + 0.044715 * g * g * g)));
    const double low_g = fmin(g, 7), near_u = fmax(fmin(u, 7), -7);
    const double expected[] = {[RF_ACTIVATION_NONE] = u,
                               [RF_ACTIVATION_RELU2] = pow(fmax(u, 0), 2),
                               [RF_ACTIVATION_SWIGLU] = g * (1 + tanh(g / 2)) / 2 * u,
                               [RF_ACTIVATION_GEGLU] = gelu * u,
                               [RF_ACTIVATION_CLAMPED_SWIGLU] =
                                   low_g * (1 + tanh(0.851 * low_g)) / 2 * (near_u + 1)};
    for (int activation = 0; activation < RF_COUNT(expected); activation++) {
      assert_true(fabs(rf_activate(activation, g, u) - expected[activation]) < 1e-12);
      assert_true(isnan(rf_activate(activation, NAN, NAN)));
    }
  }
}

static void fp8_block_scales_cover_128_columns_and_rows(void **state) {
  enum { M = 2, N = 136, K = 144 };
  const rf_rig *rig = fresh_rig(state);
  if (!rf_backend_takes_fp8(rig->backend, true)) skip();
  const rafter_gemm_args args = make_call(rig, (rf_gemm_spec){.m = M,
                                                              .n = N,
                                                              .k = K,
                                                              .a_dtype = RAFTER_F8_E4M3,
                                                              .out_dtype = RAFTER_F32,
                                                              .fp8_blocks = true});
  const float of_a[M][2] = {{1, 2}, {3, 5}}, of_b[2][2] = {{7, 11}, {13, 17}};
  assert_ok(rf_fill_constant(&args.a, 1));
  assert_ok(rf_fill_constant(&args.b, 1));
  upload(&args.a.quantization->block_scales, of_a);
  upload(&args.b.quantization->block_scales, of_b);
  const rafter_tensor out = run_and_fetch(rig, &args);
  for (int m = 0; m < M; m++)
    for (int n = 0; n < N; n++)
      assert_true(element(&out, m * N + n) ==
                  128 * of_a[m][0] * of_b[n / 128][0] + 16 * of_a[m][1] * of_b[n / 128][1]);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(rows_past_the_last_group_are_zero),
      cmocka_unit_test(ends_are_clamped_to_rise_within_m),
      cmocka_unit_test(the_weights_of_empty_groups_are_not_used),
      cmocka_unit_test(a_nan_stays_in_its_row),
      cmocka_unit_test(expert_widths_may_be_off_the_tile),
      cmocka_unit_test(many_groups_may_have_few_rows_each),
      cmocka_unit_test(one_graph_serves_any_group_sizes),
      cmocka_unit_test(activations_follow_their_definitions),
      cmocka_unit_test(fp8_block_scales_cover_128_columns_and_rows),
  };
  return run_on_every_backend(tests, RF_COUNT(tests));
}
