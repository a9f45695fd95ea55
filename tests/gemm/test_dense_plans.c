/* The plans of the Hopper GEMM for FP16, BF16 and FP8 operands, which need no GPU. */
#include "gemm/sm90/layout.h"
#include "support/gpus.h"
#include "tests/gemm/fixture.h"

static rf_gemm_problem dense_problem(rafter_dtype dtype, int64_t m, int64_t n, int64_t k) {
  const rf_dense_matrix operand = {.dtype = dtype, .row_stride = rf_round_up(k, 16)};
  return (rf_gemm_problem){.batch = 1,
                           .m = m,
                           .n = n,
                           .k = k,
                           .a = operand,
                           .b_dense = operand,
                           .out = {.dtype = RAFTER_BF16, .row_stride = n},
                           .backend = RAFTER_BACKEND_SM90};
}

static void make_grouped(rf_gemm_problem *problem, int64_t groups) {
  problem->batch = groups;
  problem->groups = (rf_gemm_groups){
      .grouped = true, .source_rows = problem->m, .likely_groups = rf_min(groups, problem->m)};
}

static void give_block_scales(rf_gemm_problem *problem) {
  problem->a_blocks.block_rows = 1;
  problem->b_blocks.block_rows = RF_FP8_BLOCK;
}

static int64_t draw_size(rf_random *random, int bits) {
  return rf_random_between(random, 1, (int64_t)1 << rf_random_between(random, 0, bits));
}

static rf_gemm_problem draw_problem(rf_random *random) {
  const uint64_t options = rf_random_next(random);
  const bool fp8 = options & 1, grouped = options & 2, gated = grouped && options & 4;
  const int64_t m = draw_size(random, 16), n = draw_size(random, 12) * (gated ? 16 : 1);
  rf_gemm_problem problem =
      dense_problem(fp8 ? RAFTER_F8_E4M3 : RAFTER_BF16, m, n, draw_size(random, 14));
  if (grouped) make_grouped(&problem, draw_size(random, 10));
  if (gated) problem.activation = RF_ACTIVATION_SWIGLU;
  if (fp8 && options & 8) give_block_scales(&problem);
  problem.a.k_strided = !fp8 && !grouped && options & 16;
  problem.b_dense.k_strided = !fp8 && !gated && options & 32;
  if (options & 64) problem.out.dtype = RAFTER_F32;
  return problem;
}

static rf_gemm_plan chosen_plan(const rf_gemm_problem *problem) {
  rf_gemm_plan plan;
  assert_ok(rf_gemm_choose(&test_h100, problem, &plan));
  return plan;
}

static void every_plan_fits_and_has_its_own_name(void **state) {
  rf_random random = {.seed = 1};
  for (int i = 0; i < 2000; i++) {
    const rf_gemm_problem problem = draw_problem(&random);
    rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
    char names[RF_GEMM_MAX_PLANS][64];
    const int count = rf_gemm_sm90_dense_candidates(&test_h100, &problem, plans);
    assert_true(count > 0);
    for (int p = 0; p < count; p++) {
      const rf_gemm_plan *plan = &plans[p];
      const rf_shell_layout layout =
          rf_shell_layout_of(&problem, plan, rf_dense_stage_bytes(&problem, plan));
      assert_in_range(plan->shared_bytes, layout.bytes, test_h100.block_shared_bytes);
      assert_int_equal((layout.stage_bytes | layout.staging) % 1024, 0);
      assert_in_range(plan->stages, 3, RF_SHELL_MOST_STAGES);
      assert_int_equal(plan->blocks % plan->cluster, 0);
      assert_in_range(plan->blocks / plan->cluster, 1, 65535);
      assert_true(plan->predicted_us > 0 && plan->predicted_us < 1e12);
      rf_gemm_plan_name(plan, names[p], sizeof names[p]);
      for (int q = 0; q < p; q++) assert_string_not_equal(names[p], names[q]);
    }
  }
}

/* A cluster that splits K cannot take a second tile. */
static void a_split_has_a_cluster_for_every_tile_of_any_grouping(void **state) {
  rf_gemm_problem problem = dense_problem(RAFTER_BF16, 40, 256, 4096);
  make_grouped(&problem, 3);
  rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
  const int count = rf_gemm_sm90_dense_candidates(&test_h100, &problem, plans);
  int splits = 0;
  for (const rf_gemm_plan *plan = plans; plan < plans + count; plan++) {
    if (plan->k_splits == 1) continue;
    splits++;
    for (int first = 0; first <= problem.m; first++)
      for (int second = first; second <= problem.m; second++) {
        const int64_t token_tiles = rf_ceil_div(first, plan->tile_m) +
                                    rf_ceil_div(second - first, plan->tile_m) +
                                    rf_ceil_div(problem.m - second, plan->tile_m);
        assert_true(token_tiles * problem.n / plan->tile_n <= plan->blocks / plan->cluster);
      }
  }
  assert_true(splits > 0);
}

static void few_weight_rows_split_k(void **state) {
  const rf_gemm_problem problem = dense_problem(RAFTER_BF16, 8, 1024, 16384);
  assert_true(chosen_plan(&problem).k_splits > 1);
}

/* The mean is 16 tokens, but a group that needs a second tile reads its weights twice. */
static void the_tile_holds_the_largest_of_many_groups(void **state) {
  rf_gemm_problem problem = dense_problem(RAFTER_BF16, 4096, 4096, 7168);
  make_grouped(&problem, 256);
  const int32_t sources[1] = {0};
  problem.groups.sources = sources;
  problem.activation = RF_ACTIVATION_SWIGLU;
  assert_true(chosen_plan(&problem).tile_m > RF_SHELL_NARROW_TOKENS);
}

static void experts_of_128_tokens_keep_five_stages(void **state) {
  rf_gemm_problem problem = dense_problem(RAFTER_BF16, 32768, 7168, 2048);
  make_grouped(&problem, 256);
  uint32_t tickets = 0;
  problem.groups.tickets = &tickets;
  const rf_gemm_plan plan = chosen_plan(&problem);
  assert_true(plan.tile_m > 128 && plan.stages >= 5);
}

static void fp8_swaps_the_operands_for_few_tokens_only(void **state) {
  for (int64_t m = 8; m <= 4096; m *= 512) {
    rf_gemm_problem problem = dense_problem(RAFTER_F8_E4M3, m, 5120, 8192);
    give_block_scales(&problem);
    assert_int_equal(chosen_plan(&problem).swap_ab, m == 8);
  }
}

static void both_operand_orders_are_candidates_for_16_bits(void **state) {
  for (int64_t m = 1; m <= 4096; m *= 4) {
    const rf_gemm_problem problem = dense_problem(RAFTER_F16, m, 4096, 4096);
    rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
    const int count = rf_gemm_sm90_dense_candidates(&test_h100, &problem, plans);
    int swapped = 0;
    for (int i = 0; i < count; i++) swapped += plans[i].swap_ab;
    assert_in_range(swapped, 1, count - 1);
    if (m <= 16) assert_true(chosen_plan(&problem).swap_ab);
  }
}

/* Tiles of 256 by 128 would leave 20 of the 132 SMs idle. */
static void a_narrower_tile_fills_the_only_wave(void **state) {
  const rafter_dtype dtypes[] = {RAFTER_BF16, RAFTER_F8_E4M3};
  for (int i = 0; i < RF_COUNT(dtypes); i++) {
    const rf_gemm_problem problem = dense_problem(dtypes[i], 512, 7168, 16384);
    const rf_gemm_plan plan = chosen_plan(&problem);
    assert_false(plan.swap_ab);
    assert_int_equal(plan.blocks, 128);
  }
}

static void a_pair_that_gathers_shares_its_weights(void **state) {
  rf_gemm_problem problem = dense_problem(RAFTER_BF16, 32768, 28672, 4096);
  make_grouped(&problem, 8);
  const int32_t sources[1] = {0};
  problem.groups.sources = sources;
  const rf_gemm_plan plan = chosen_plan(&problem);
  assert_true(rf_shell_shares_weights(&problem, &plan));
}

/* The unswapped kernel takes one scale for all of a tile's ups. */
static void ups_that_straddle_blocks_are_swapped(void **state) {
  rf_gemm_problem problem = dense_problem(RAFTER_F8_E4M3, 8192, 2 * (int64_t)1056, 4096);
  make_grouped(&problem, 4);
  give_block_scales(&problem);
  problem.activation = RF_ACTIVATION_SWIGLU;
  assert_true(chosen_plan(&problem).swap_ab);
  problem.interleaved = true;
  assert_false(chosen_plan(&problem).swap_ab);
}

static void unaligned_rows_go_to_the_portable_kernel(void **state) {
  rf_gemm_problem problem = dense_problem(RAFTER_BF16, 64, 64, 100);
  assert_int_equal(chosen_plan(&problem).backend, RAFTER_BACKEND_SM90);
  problem.a.row_stride = 100;
  assert_int_equal(chosen_plan(&problem).backend, RAFTER_BACKEND_SM80);
}

static void assert_no_plan(const rf_gemm_problem *problem, const char *words) {
  rf_gemm_plan plan;
  assert_refused(rf_gemm_choose(&test_h100, problem, &plan), RAFTER_UNSUPPORTED_ARGUMENT, words);
}

static void an_fp8_product_without_a_plan_is_told_why(void **state) {
  rf_gemm_problem valid = dense_problem(RAFTER_F8_E4M3, 40, 48, 128);
  make_grouped(&valid, 3);
  give_block_scales(&valid);
  valid.activation = RF_ACTIVATION_GEGLU;
  assert_int_equal(chosen_plan(&valid).backend, RAFTER_BACKEND_SM90);

  rf_gemm_problem problem = valid;
  problem.n = 22;
  assert_no_plan(&problem, "N = 22, K = 128: with a gated activation, N must be a multiple of 16");
  problem = valid;
  problem.a.row_stride = 136;
  assert_no_plan(&problem, "rows of a must start on multiples of 16 bytes");
  problem = valid;
  problem.b_dense.batch_stride = 6152;
  assert_no_plan(&problem, "rows of b must start on multiples of 16 bytes");
  problem = valid;
  problem.a.k_strided = true;
  assert_no_plan(&problem, "a's last stride must be 1");
  problem = valid;
  problem.b_dense.k_strided = true;
  assert_no_plan(&problem, "b's last stride must be 1");
  problem = valid;
  problem.a_blocks.row_stride = (int64_t)1 << 32;
  assert_no_plan(&problem, "block scales are 2^32 or more elements apart");
  problem = valid;
  problem.groups.source_rows = (int64_t)1 << 29;
  assert_no_plan(&problem, "span 64 GiB or more");
  problem = valid;
  problem.a_blocks.block_rows = 0;
  assert_no_plan(&problem, "a has no block scales and b has 128 x 128 ones");
}

static void every_fp8_case_of_the_check_suite_has_a_plan(void **state) {
  int gated = 0;
  for (int c = 0; c < rf_gemm_suite.count(); c++) {
    const rf_gemm_spec spec = rf_gemm_case_spec(c);
    if (spec.a_dtype != RAFTER_F8_E4M3) continue;
    rf_gemm_problem problem = dense_problem(spec.a_dtype, spec.m, spec.n, spec.k);
    if (spec.grouping) make_grouped(&problem, spec.batch);
    if (spec.fp8_blocks) give_block_scales(&problem);
    problem.activation = spec.activation;
    gated += rf_gemm_is_gated(&problem);
    rf_gemm_plan plan;
    assert_ok(rf_gemm_choose(&test_h100, &problem, &plan));
  }
  assert_true(gated > 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_plan_fits_and_has_its_own_name),
      cmocka_unit_test(a_split_has_a_cluster_for_every_tile_of_any_grouping),
      cmocka_unit_test(few_weight_rows_split_k),
      cmocka_unit_test(the_tile_holds_the_largest_of_many_groups),
      cmocka_unit_test(experts_of_128_tokens_keep_five_stages),
      cmocka_unit_test(fp8_swaps_the_operands_for_few_tokens_only),
      cmocka_unit_test(both_operand_orders_are_candidates_for_16_bits),
      cmocka_unit_test(a_narrower_tile_fills_the_only_wave),
      cmocka_unit_test(a_pair_that_gathers_shares_its_weights),
      cmocka_unit_test(ups_that_straddle_blocks_are_swapped),
      cmocka_unit_test(unaligned_rows_go_to_the_portable_kernel),
      cmocka_unit_test(an_fp8_product_without_a_plan_is_told_why),
      cmocka_unit_test(every_fp8_case_of_the_check_suite_has_a_plan),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
