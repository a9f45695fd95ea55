/* The GEMM's plans, for GPUs that need not be there. */
#include <string.h>

#include "gemm/plan_cache.h"
#include "support/gpus.h"
#include "tests/gemm/fixture.h"

static const rafter_device gpu0 = {RAFTER_DEVICE_CUDA, 0};

/* A contiguous call without data. */
typedef struct call {
  rafter_gemm_args args;
  rafter_quantization a, b;
} call;

static rafter_tensor matrices(rafter_dtype dtype, int64_t batch, int64_t rows, int64_t columns) {
  const int64_t shape[] = {batch, rows, columns};
  return rafter_tensor_contiguous(NULL, dtype, gpu0, batch ? 3 : 2, batch ? shape : shape + 1);
}

static rafter_tensor fp4_matrices(const rf_gemm_spec *spec, int64_t batch, int64_t rows,
                                  rafter_quantization *quantization) {
  const rafter_format format = spec->format ? spec->format : RAFTER_NVFP4;
  const int64_t size = rafter_scales_size(format, spec->layout, rows, spec->k);
  *quantization = (rafter_quantization){
      RAFTER_ARGS(rafter_quantization), .format = format, .scale_layout = spec->layout,
      .block_scales = spec->layout == RAFTER_SCALES_TILED
                          ? matrices(RAFTER_U8, batch, 1, size)
                          : matrices(RAFTER_U8, batch, rows, spec->k / rf_block_size(format))};
  rafter_tensor codes = matrices(RAFTER_F4_E2M1, batch, rows, spec->k);
  codes.quantization = quantization;
  return codes;
}

static rafter_tensor halves(int64_t batch, int64_t rows, int64_t k, bool k_strided) {
  rafter_tensor tensor = matrices(RAFTER_BF16, batch, rows, k);
  int64_t *strides = tensor.strides + (batch ? 1 : 0);
  if (k_strided) strides[0] = 1, strides[1] = rows;
  return tensor;
}

static void describe_call(const rf_gemm_spec *spec, call *c) {
  const int64_t out_batch = spec->grouping ? 0 : spec->batch;
  const int64_t a_batch = spec->shared_a ? 0 : out_batch,
                b_batch = spec->shared_b ? 0 : spec->batch;
  c->args = (rafter_gemm_args){
      RAFTER_ARGS(rafter_gemm_args),
      .a = spec->a_dtype == RAFTER_F4_E2M1 ? fp4_matrices(spec, a_batch, spec->m, &c->a)
                                           : halves(a_batch, spec->m, spec->k, spec->a_k_strided),
      .b = spec->dense ? halves(b_batch, spec->n, spec->k, spec->b_k_strided)
                       : fp4_matrices(spec, b_batch, spec->n, &c->b),
      .out = matrices(RAFTER_BF16, out_batch, spec->m, spec->n)};
  if (spec->grouping)
    c->args.group_ends = rafter_tensor_contiguous(NULL, RAFTER_I32, gpu0, 1, &spec->batch);
}

static rafter_status read_call(test_target t, const call *c, rf_gemm_problem *problem) {
  const rafter_context context = {gpu0, t.backend, *t.gpu};
  return rf_gemm_read_args(&context, &c->args, false, problem);
}

static rf_gemm_problem problem_of(test_target t, rf_gemm_spec spec) {
  call c;
  rf_gemm_problem problem;
  describe_call(&spec, &c);
  assert_ok(read_call(t, &c, &problem));
  return problem;
}

static int64_t draw_up_to_bits(rf_random *random, int bits) {
  return rf_random_between(random, 1, (int64_t)1 << rf_random_between(random, 0, bits));
}

static rf_gemm_spec draw_spec(rf_random *random) {
  rf_gemm_spec spec = {.batch = draw_up_to_bits(random, 4) - 1};
  spec.m = draw_up_to_bits(random, 16);
  spec.n = draw_up_to_bits(random, 18);
  spec.k = 32 * draw_up_to_bits(random, 11);
  const uint64_t options = rf_random_next(random);
  spec.a_dtype = options & 1 ? RAFTER_F4_E2M1 : RAFTER_BF16;
  spec.format = (options & 3) == 2 ? RAFTER_MXFP4 : RAFTER_NVFP4;
  spec.layout = options & 4 ? RAFTER_SCALES_TILED : RAFTER_SCALES_ROW_MAJOR;
  spec.shared_b = options & 8;
  spec.shared_a = !spec.shared_b && (options & 48) == 0;
  if (spec.a_dtype == RAFTER_F4_E2M1) return spec;
  if (options & 64) {
    spec.dense = true;
    spec.format = RAFTER_FORMAT_NONE;
    spec.a_k_strided = (options >> 8 & 3) == 0;
    spec.b_k_strided = (options >> 10 & 3) == 0;
  }
  if (options & 128) {
    spec.grouping = RF_RAGGED_GROUPS;
    spec.batch = draw_up_to_bits(random, 10);
    spec.shared_b = spec.a_k_strided = false;
  }
  return spec;
}

enum { DRAWS = 600 };

static void assert_within_limits(test_target t, const rf_gemm_plan *plan) {
  const bool is_portable = plan->backend == RAFTER_BACKEND_SM80; /* It can stand in for sm90. */
  assert_true(is_portable || plan->backend == t.backend);
  assert_in_range(plan->shared_bytes, 1, t.gpu->block_shared_bytes);
  if (is_portable) assert_in_range(plan->shared_bytes, 1, 101376);
  assert_in_range(plan->threads, 32, 1024);
  assert_in_range(plan->blocks, 1, INT32_MAX);
  assert_in_range(plan->cluster, 1, is_portable ? 1 : RF_MAX_CLUSTER);
  assert_int_equal(plan->blocks % plan->cluster, 0);
  assert_true(plan->predicted_us > 0 && plan->predicted_us < 1e12);
}

static void every_plan_fits_its_gpu_and_has_its_own_name(void **state) {
  rf_random random = {.seed = 1};
  for (int i = 0; i < DRAWS * test_target_count; i++) {
    const test_target t = test_targets[i % test_target_count];
    const rf_gemm_problem problem = problem_of(t, draw_spec(&random));
    rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
    char names[RF_GEMM_MAX_PLANS][64];
    const int count = rf_gemm_candidates(t.gpu, &problem, plans);
    if (count == 0)
      fail_msg("%s on %s has no plan for L %d, M %d, N %d, K %d", rafter_backend_name(t.backend),
               t.gpu->name, (int)problem.batch, (int)problem.m, (int)problem.n, (int)problem.k);
    for (int p = 0; p < count; p++) {
      assert_within_limits(t, &plans[p]);
      rf_gemm_plan_name(&plans[p], names[p], sizeof names[p]);
      for (int q = 0; q < p; q++) assert_string_not_equal(names[p], names[q]);
    }
  }
}

static void a_workspace_covers_every_plan_of_every_smaller_shape(void **state) {
  rf_random random = {.seed = 2};
  for (int i = 0; i < DRAWS * test_target_count; i++) {
    const test_target t = test_targets[i % test_target_count];
    rf_gemm_spec spec = draw_spec(&random);
    size_t larger = SIZE_MAX;
    for (int shrunk = 0; shrunk < 5; shrunk++) {
      const rf_gemm_problem problem = problem_of(t, spec);
      const size_t size = rf_gemm_workspace_bytes(t.gpu, &problem);
      if (size > larger)
        fail_msg("%s: L %d, M %d, N %d, K %d takes %zu bytes, and a larger shape %zu",
                 rafter_backend_name(t.backend), (int)spec.batch, (int)spec.m, (int)spec.n,
                 (int)spec.k, size, larger);
      larger = size;
      rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
      const int count = rf_gemm_candidates(t.gpu, &problem, plans);
      for (int p = 0; p < count; p++) assert_true(plans[p].workspace_bytes <= size);
      int64_t *sizes[] = {&spec.batch, &spec.m, &spec.n, &spec.k};
      int64_t *shrinking = sizes[rf_random_between(&random, 0, 3)];
      const int64_t unit = shrinking == &spec.k ? 32 : 1;
      if (*shrinking > unit)
        *shrinking -= unit * rf_min(draw_up_to_bits(&random, 8), *shrinking / unit - 1);
    }
  }
}

static void a_workspace_does_not_grow_with_the_weights(void **state) {
  const rf_gemm_spec spec = {.m = 16, .n = 65536, .k = 65536, .a_dtype = RAFTER_F4_E2M1};
  for (int i = 0; i < test_target_count; i++) {
    const rf_gemm_problem problem = problem_of(test_targets[i], spec);
    assert_true(rf_gemm_workspace_bytes(test_targets[i].gpu, &problem) <=
                (size_t)(64 * spec.m * (spec.n + spec.k)));
  }
}

/* Kernels that follow a pass over the activations are told apart by tile, and by having tails. */
static int variant_number(const rf_gemm_plan *plan) {
  char name[64];
  rf_gemm_plan_name(plan, name, sizeof name);
  if (plan->backend == RAFTER_BACKEND_SM80) assert_null(strstr(name, "-tail"));
  if (plan->backend == RAFTER_BACKEND_SM80 || !plan->pack_activations) return plan->variant;
  return 24 + plan->tile_m / 32 * 4 + (plan->tile_n > 64) * 2 + (plan->tail_steps > 0);
}

static uint64_t variants_of(test_target t, rf_gemm_spec spec) {
  const rf_gemm_problem problem = problem_of(t, spec);
  rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
  const int count = rf_gemm_candidates(t.gpu, &problem, plans);
  uint64_t variants = 0;
  for (int p = 0; p < count; p++)
    if (plans[p].backend == t.backend) variants |= (uint64_t)1 << variant_number(&plans[p]);
  return variants;
}

static void the_check_suite_reaches_every_tile_in_every_mode(void **state) {
  for (rafter_backend backend = RAFTER_BACKEND_SM80; backend <= RAFTER_BACKEND_SM90; backend++) {
    const test_target t = {&test_h100, backend};
    rf_random random = {.seed = 3};
    for (int i = 0; i < DRAWS; i++) {
      const rf_gemm_spec spec = draw_spec(&random);
      uint64_t missing = variants_of(t, spec);
      for (int c = 0; c < rf_gemm_suite.count() && missing; c++) {
        const rf_gemm_spec listed = rf_gemm_case_spec(c);
        if (listed.a_dtype == spec.a_dtype && listed.format == spec.format &&
            !listed.grouping == !spec.grouping)
          missing &= ~variants_of(t, listed);
      }
      assert_int_equal(missing, 0);
    }
  }
}

static void sm80_swaps_the_operands_for_few_tokens_only(void **state) {
  for (int i = 0; i < test_target_count; i++)
    for (int64_t m = 8; m <= 4096 && test_targets[i].backend == RAFTER_BACKEND_SM80; m *= 512) {
      const rf_gemm_problem problem =
          problem_of(test_targets[i], (rf_gemm_spec){.m = m, .n = 5120, .k = 8192});
      rf_gemm_plan chosen, plans[RF_GEMM_MAX_PLANS];
      assert_ok(rf_gemm_choose(test_targets[i].gpu, &problem, &chosen));
      assert_int_equal(chosen.swap_ab, m == 8);
      const int count = rf_gemm_candidates(test_targets[i].gpu, &problem, plans);
      int in_other_order = 0;
      for (int p = 0; p < count; p++) in_other_order += plans[p].swap_ab != chosen.swap_ab;
      assert_true(in_other_order > 0);
    }
}

static void a_recalled_plan_is_the_one_that_would_be_chosen(void **state) {
  rf_random order = {.seed = 4};
  for (int i = 0; i < DRAWS; i++) {
    /* Few enough kinds of call that some are remembered, and enough that some are forgotten. */
    const int device = (int)rf_random_between(&order, 0, test_target_count - 1);
    const test_target t = test_targets[device];
    rf_random shape = {.seed = rf_random_next(&order) % 5};
    const rf_gemm_problem problem = problem_of(t, draw_spec(&shape));
    const rafter_context context = {{RAFTER_DEVICE_CUDA, device}, t.backend, *t.gpu};
    rf_gemm_plan recalled, chosen;
    assert_ok(rf_gemm_choose_or_recall(&context, &problem, &recalled));
    assert_ok(rf_gemm_choose(t.gpu, &problem, &chosen));
    assert_int_equal(recalled.variant, chosen.variant);
    assert_int_equal(recalled.blocks, chosen.blocks);
    assert_true(recalled.predicted_us == chosen.predicted_us);
  }
}

static void shared_weights_fold_the_batch_into_the_tokens(void **state) {
  const test_target t = test_targets[0];
  rf_gemm_spec spec = {.batch = 6, .m = 5, .n = 64, .k = 64, .shared_b = true};
  assert_int_equal(problem_of(t, spec).m, 30);
  spec.a_dtype = RAFTER_F4_E2M1;
  assert_int_equal(problem_of(t, spec).m, 30);
  spec.layout = RAFTER_SCALES_TILED; /* Each matrix's scales are padded to 128 rows. */
  assert_int_equal(problem_of(t, spec).batch, 6);
  spec.m = 128;
  assert_int_equal(problem_of(t, spec).m, 768);
  spec.shared_b = false;
  assert_int_equal(problem_of(t, spec).batch, 6);
}

static void what_a_gpu_cannot_run_is_refused(void **state) {
  call c;
  rf_gemm_problem problem;
  describe_call(&(rf_gemm_spec){.m = 1, .n = 8, .k = 16}, &c);
  assert_refused(read_call((test_target){&test_a100, RAFTER_BACKEND_SM90}, &c, &problem),
                 RAFTER_UNSUPPORTED_HARDWARE, "A100");
  describe_call(&(rf_gemm_spec){.m = (int64_t)1 << 31, .n = 8, .k = 16}, &c);
  assert_refused(read_call(test_targets[0], &c, &problem), RAFTER_UNSUPPORTED_ARGUMENT, "2^31");
  for (int i = 0; i < test_target_count; i++) {
    problem = problem_of(test_targets[i], (rf_gemm_spec){.m = 1 << 26, .n = 1 << 26, .k = 16});
    rf_gemm_plan plan;
    assert_refused(rf_gemm_choose(test_targets[i].gpu, &problem, &plan),
                   RAFTER_UNSUPPORTED_ARGUMENT, "split the call");
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_plan_fits_its_gpu_and_has_its_own_name),
      cmocka_unit_test(a_workspace_covers_every_plan_of_every_smaller_shape),
      cmocka_unit_test(a_workspace_does_not_grow_with_the_weights),
      cmocka_unit_test(the_check_suite_reaches_every_tile_in_every_mode),
      cmocka_unit_test(sm80_swaps_the_operands_for_few_tokens_only),
      cmocka_unit_test(a_recalled_plan_is_the_one_that_would_be_chosen),
      cmocka_unit_test(shared_weights_fold_the_batch_into_the_tokens),
      cmocka_unit_test(what_a_gpu_cannot_run_is_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
