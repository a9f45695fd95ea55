/* Blackwell's plans, and what goes to the portable kernel there. */
#include "tests/blackwell/fixture.h"

static const rf_gpu *const b200 = &test_b200;
static const shape layer = {128, 4096, 4096};

static void the_contest_is_one_launch(void **state) {
  for (int g = 0; g < RF_COUNT(blackwells); g++)
    for (int i = 0; i < CONTEST_SHAPES; i++) {
      const rf_gemm_problem problem =
          problem_for(blackwells[g], RAFTER_F4_E2M1, 1, contest_shapes[i]);
      const rf_gemm_plan plan = chosen_plan(blackwells[g], &problem);
      assert_int_equal(plan.backend, problem.backend);
      assert_int_equal(plan.launches, 1);
      const rf_blackwell_job job = rf_blackwell_job_of(blackwells[g], &problem, &plan);
      assert_ptr_equal(job.call.a.scales, problem.a_fp4.scales);
      assert_ptr_equal(job.call.b.scales, problem.b.scales);
    }
}

static void the_timed_shapes_keep_three_quarters_of_a_b200_reading(void **state) {
  static const double bound_us[TIMED_SHAPES] = {8.994, 2.354, 1.333};
  for (int i = 0; i < TIMED_SHAPES; i++) {
    const rf_gemm_problem problem = problem_for(b200, RAFTER_F4_E2M1, 1, contest_shapes[i]);
    const rf_gemm_plan plan = chosen_plan(b200, &problem);
    char name[64];
    rf_gemm_plan_name(&plan, name, sizeof name);
    print_message("%s: %d blocks, %.1f us predicted\n", name, (int)plan.blocks, plan.predicted_us);
    assert_in_range(plan.blocks, b200->sm_count * 3 / 4, b200->sm_count);
    assert_true(plan.predicted_us > bound_us[i]);
  }
}

static void large_products_pair_their_sms(void **state) {
  const rafter_dtype dtypes[] = {RAFTER_F4_E2M1, RAFTER_F8_E4M3, RAFTER_BF16};
  for (int i = 0; i < RF_COUNT(dtypes); i++) {
    const rf_gemm_problem problem = problem_for(b200, dtypes[i], 1, (shape){8192, 8192, 8192});
    const rf_gemm_plan plan = chosen_plan(b200, &problem);
    assert_int_equal(plan.tile_m, 256);
    assert_int_equal(plan.tile_n, 256);
  }
}

static void assert_inside(const rf_gemm_problem *problem, size_t size, const void *buffer,
                          int64_t bytes) {
  if (!buffer) return;
  const uintptr_t start = (uintptr_t)problem->workspace;
  assert_in_range((uintptr_t)buffer, start, start + size - (size_t)bytes);
  assert_int_equal((uintptr_t)buffer % 128, 0);
}

static void assert_fits(const rf_gpu *gpu, const rf_gemm_problem *p, const rf_gemm_plan *plan) {
  const size_t size = rf_gemm_workspace_bytes(gpu, p);
  assert_in_range(plan->workspace_bytes, 0, size);
  assert_in_range(plan->shared_bytes, 1, gpu->block_shared_bytes);
  assert_in_range(plan->cluster, 1, gpu->capability < 120 ? 4 : 1);
  assert_true(plan->predicted_us > 0 && plan->predicted_us < 1e12);
  if (plan->backend == RAFTER_BACKEND_SM80) return;
  const rf_blackwell_job job = rf_blackwell_job_of(gpu, p, plan);
  const int64_t patches =
      p->batch * rf_ceil_div(p->m, RF_PATCH_ROWS) * rf_ceil_div(p->n, RF_PATCH_COLUMNS);
  assert_int_equal(job.call.out.flags != NULL, plan->k_splits == 2);
  assert_inside(p, size, job.call.out.halves, patches * 2 * RF_PATCH_ROWS * RF_PATCH_COLUMNS * 4);
  assert_inside(p, size, job.tiled[1].scales, p->batch * job.tiled[1].scale_batch_bytes);
  assert_inside(p, size, job.call.groups.tensor_maps, (int64_t)gpu->sm_count * RF_GROUP_MAP_BYTES);
  assert_inside(p, size, job.sums, p->m * p->n * 4);
}

static void every_plan_fits_and_has_its_own_name(void **state) {
  rf_random random = {.seed = 1};
  bool is_chosen[RF_CUTLASS_VARIANTS] = {0};
  for (int i = 0; i < 6000; i++) {
    const rf_gpu *gpu = blackwells[i % RF_COUNT(blackwells)];
    const rf_gemm_problem problem = draw_problem(gpu, &random);
    rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
    char names[RF_GEMM_MAX_PLANS][64];
    const int count = rf_gemm_candidates(gpu, &problem, plans);
    assert_true(count > 0 && plans[0].backend == problem.backend);
    for (int p = 0; p < count; p++) {
      assert_fits(gpu, &problem, &plans[p]);
      rf_gemm_plan_name(&plans[p], names[p], sizeof names[p]);
      for (int q = 0; q < p; q++) assert_string_not_equal(names[p], names[q]);
    }
    const rf_gemm_plan plan = chosen_plan(gpu, &problem);
    if (plan.backend == problem.backend) is_chosen[plan.variant] = true;
  }
  for (int i = 0; i < RF_CUTLASS_VARIANTS; i++)
    if (!is_chosen[i]) fail_msg("configuration %d is compiled, but never chosen", i);
}

static void a_workspace_covers_every_smaller_shape(void **state) {
  rf_random random = {.seed = 2};
  for (int i = 0; i < 2000; i++) {
    const rf_gpu *gpu = blackwells[i % RF_COUNT(blackwells)];
    const rf_gemm_problem large = draw_problem(gpu, &random);
    shape sizes = {.m = rf_random_between(&random, 1, large.m)};
    sizes.n = rf_random_between(&random, 1, large.n);
    sizes.k = rf_random_between(&random, 0, large.k) / 16 * 16;
    rf_gemm_problem small = problem_for(gpu, large.a.dtype, large.batch, sizes);
    if (large.groups.grouped) group_rows(&small);
    assert_in_range(rf_gemm_workspace_bytes(gpu, &small), 0, rf_gemm_workspace_bytes(gpu, &large));
  }
}

static void scales_that_the_tensor_cores_cannot_read_are_tiled_first(void **state) {
  rf_gemm_problem problem = problem_for(b200, RAFTER_F4_E2M1, 1, layer);
  problem.a_fp4.layout = RAFTER_SCALES_ROW_MAJOR;
  assert_int_equal(chosen_plan(b200, &problem).launches, 2);
  problem.b.scales += 4;
  assert_int_equal(chosen_plan(b200, &problem).launches, 3);
  /* Half of the last tile is padding, which may hold NaN. */
  problem = problem_for(b200, RAFTER_F4_E2M1, 1, (shape){128, 128, 96});
  assert_int_equal(chosen_plan(b200, &problem).launches, 3);
}

static void the_rest_runs_on_the_portable_kernel(void **state) {
  rf_gemm_problem w4a16 = problem_for(b200, RAFTER_F4_E2M1, 1, layer);
  rf_gemm_problem transposed = problem_for(b200, RAFTER_BF16, 1, layer);
  w4a16.a = transposed.a;
  transposed.b_dense.k_strided = true;
  const rf_gemm_problem problems[] = {w4a16, transposed,
                                      problem_for(b200, RAFTER_F4_E2M1, 1, (shape){5, 128, 464}),
                                      problem_for(b200, RAFTER_F8_E4M3, 1, (shape){5, 128, 0})};
  for (int i = 0; i < RF_COUNT(problems); i++)
    assert_int_equal(chosen_plan(b200, &problems[i]).backend, RAFTER_BACKEND_SM80);
  const rf_gemm_problem dense = problem_for(&test_rtx5090, RAFTER_BF16, 1, layer);
  assert_int_equal(chosen_plan(&test_rtx5090, &dense).backend, RAFTER_BACKEND_SM80);
}

static void fp8_without_a_kernel_is_refused(void **state) {
  rf_gemm_plan plan;
  rf_gemm_problem problem = problem_for(&test_rtx5090, RAFTER_F8_E4M3, 1, layer);
  assert_refused(rf_gemm_choose(&test_rtx5090, &problem, &plan), RAFTER_UNSUPPORTED_ARGUMENT,
                 "fp8 needs backend sm90 or sm100");
  problem = problem_for(b200, RAFTER_F8_E4M3, 1, layer);
  problem.a_blocks.block_rows = 1;
  problem.b_blocks.block_rows = 128;
  assert_refused(rf_gemm_choose(b200, &problem, &plan), RAFTER_UNSUPPORTED_ARGUMENT,
                 "scale fp8 by tensor or by row");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(the_contest_is_one_launch),
      cmocka_unit_test(the_timed_shapes_keep_three_quarters_of_a_b200_reading),
      cmocka_unit_test(large_products_pair_their_sms),
      cmocka_unit_test(every_plan_fits_and_has_its_own_name),
      cmocka_unit_test(a_workspace_covers_every_smaller_shape),
      cmocka_unit_test(scales_that_the_tensor_cores_cannot_read_are_tiled_first),
      cmocka_unit_test(the_rest_runs_on_the_portable_kernel),
      cmocka_unit_test(fp8_without_a_kernel_is_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
