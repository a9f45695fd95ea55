/* The backward pass: the cases of `rafter check`, known results, views, refusals and plans. */
#include <math.h>
#include <string.h>

#include "fixture.h"
#include "lab/workloads/attention_backward.h"
#include "support/gpus.h"

#define INVALID RAFTER_INVALID_ARGUMENT
#define UNSUPPORTED RAFTER_UNSUPPORTED_ARGUMENT

static rf_backward_call call;

static void make(rf_attention_spec forward) {
  assert_ok(rf_backward_make(&rig, &(rf_backward_spec){.forward = forward}, 1, &call));
}

static void run_both_passes(void) {
  assert_ok(rafter_attention(rig.context, &call.forward, NULL));
  assert_ok(rf_backward_run_afresh(&rig, &call, NULL));
}

static void assert_every_plan_passes(void) {
  rf_outcome outcome = {0};
  assert_ok(rafter_attention(rig.context, &call.forward, NULL));
  assert_ok(rf_backward_check_plans(&rig, &call, &outcome));
  assert_passed("the call", &outcome);
}

static void assert_all_within(const rafter_tensor *tensor, double bound) {
  const rafter_tensor got = fetch(tensor);
  for (int64_t i = 0; i < rf_element_count(&got); i++)
    assert_true(fabs(value_at(&got, i)) <= bound);
}

static void the_suite_passes(void **state) { assert_suite_passes(&rf_attention_backward_suite); }

/* Every true score is -128, so a padded key that scored 0 would weigh e^128 times as much. */
static void padding_is_not_scored_as_zero(void **state) {
  enum { LENGTH = 704, DIM = 64 };
  make((rf_attention_spec){.heads = 1, .qk_dim = DIM, .q_len = LENGTH, .k_len = LENGTH});
  assert_ok(rf_fill_constant(&call.forward.q, 4));
  assert_ok(rf_fill_constant(&call.forward.k, -4));
  run_both_passes();
  assert_all_within(&call.args.dq, 0.1);
  assert_all_within(&call.args.dk, 1);
  const rafter_tensor d_out = fetch(&call.args.d_out);
  const rafter_tensor dv = fetch(&call.args.dv);
  for (int d = 0; d < DIM; d++) {
    double mean = 0;
    for (int64_t i = 0; i < LENGTH; i++) mean += value_at(&d_out, i * DIM + d) / LENGTH;
    for (int64_t j = 0; j < LENGTH; j++)
      assert_true(fabs(value_at(&dv, j * DIM + d) - mean) <= fabs(mean) / 100 + 1e-6);
  }
}

static void a_query_with_one_key_or_none_has_no_gradient(void **state) {
  make((rf_attention_spec){.batch = 3,
                           .heads = 2,
                           .qk_dim = 64,
                           .flags = RAFTER_ATTENTION_CAUSAL,
                           .q_lens = (int[]){76, 34, 146},
                           .k_lens = (int[]){1, 1, 1},
                           .packed_k = true});
  run_both_passes();
  /* Two FP32 sums of the same products, in different orders, need not cancel to the bit. */
  assert_all_within(&call.args.dq, 1e-5);
  const rafter_tensor without_keys = rf_slice(&call.args.dq, 0, 0, 75);
  assert_all_within(&without_keys, 0);
}

static void huge_scores_give_finite_gradients(void **state) {
  make((rf_attention_spec){.heads = 1, .qk_dim = 64, .q_len = 70, .k_len = 200, .deviation = 1e7F});
  run_both_passes();
  assert_all_within(&call.args.dv, 1e3);
  assert_all_within(&call.args.dq, 1e30);
}

static void a_nan_is_not_hidden(void **state) {
  make((rf_attention_spec){.heads = 1, .qk_dim = 64, .q_len = 9, .k_len = 9});
  const rafter_tensor query = rf_slice(&call.forward.q, 1, 4, 1);
  assert_ok(rf_fill_constant(&query, NAN));
  run_both_passes();
  const rafter_tensor dv = fetch(&call.args.dv);
  const rafter_tensor dq = fetch(&call.args.dq);
  assert_true(isnan(value_at(&dv, 0)));
  for (int64_t row = 0; row < 9; row++) assert_true(!isnan(value_at(&dq, row * 64)) == (row != 4));
}

static void expanded_operands_need_no_copy(void **state) {
  for (int dim = 0; dim < 3; dim++) {
    make((rf_attention_spec){
        .batch = 2, .heads = 4, .kv_heads = 2, .qk_dim = 64, .q_len = 40, .k_len = 70});
    call.forward.k.strides[dim] = call.forward.v.strides[dim] = 0;
    call.forward.q.strides[(dim + 1) % 3] = 0;
    assert_every_plan_passes();
  }
}

static void gradients_may_be_slices_of_one_buffer(void **state) {
  make((rf_attention_spec){
      .batch = 2, .heads = 4, .kv_heads = 2, .qk_dim = 128, .q_len = 30, .k_len = 30});
  run_both_passes();
  const rafter_tensor apart = fetch(&call.args.dv);
  rafter_tensor fused;
  assert_ok(
      rf_arena_tensor(rig.memory, "dqkv", RAFTER_BF16, 4, (int64_t[]){2, 30, 8, 128}, &fused));
  call.args.dq = rf_slice(&fused, 2, 0, 4);
  call.args.dk = rf_slice(&fused, 2, 4, 2);
  call.args.dv = rf_slice(&fused, 2, 6, 2);
  run_both_passes();
  assert_all_within(&fused, 100);
  const rafter_tensor joined = fetch(&call.args.dv);
  for (int64_t i = 0; i < rf_element_count(&apart); i++)
    assert_true(fabs(value_at(&joined, i) - value_at(&apart, i)) <=
                fabs(value_at(&apart, i)) / 100);
}

static void bad_lengths_stay_inside_the_buffers(void **state) {
  make((rf_attention_spec){.batch = 3,
                           .heads = 2,
                           .qk_dim = 64,
                           .q_len = 100,
                           .k_len = 90,
                           .packed_q = true,
                           .packed_k = true});
  static const int32_t offsets[][4] = {
      {200, 0, 300, 7}, {INT32_MIN, INT32_MAX, -1, 50}, {0, 300, 0, 300}};
  for (int i = 0; i < RF_COUNT(offsets); i++) {
    set_integers(&call.forward.cu_seqlens_q, offsets[i]);
    set_integers(&call.forward.cu_seqlens_k, offsets[(i + 1) % RF_COUNT(offsets)]);
    for (call.args.flags = 0; call.args.flags < 2; call.args.flags++) {
      rafter_attention_backward_args *args = &call.args;
      assert_ok(rafter_attention_backward_workspace_size(rig.context, args, &args->workspace_size));
      assert_ok(rf_arena_take(rig.memory, "workspace", args->workspace_size, &args->workspace));
      run_both_passes();
    }
    assert_guards_intact();
  }
}

static void the_comparison_finds_one_wrong_element(void **state) {
  make((rf_attention_spec){.heads = 2, .qk_dim = 64, .q_len = 40, .k_len = 50});
  rf_backward_expected *expected = NULL;
  assert_ok(rf_backward_expect(&rig, &call, &expected));
  const rafter_tensor *const gradients[] = {&call.args.dq, &call.args.dk, &call.args.dv};
  for (int i = 0; i < RF_COUNT(gradients); i++) {
    run_both_passes();
    const int64_t place[] = {0, 5, 1, 33};
    rafter_tensor element = *gradients[i];
    for (int d = 0; d < 4; d++) element = rf_slice(&element, d, place[d], 1);
    const rafter_tensor right = fetch(&element);
    assert_ok(rf_fill_constant(&element, (float)value_at(&right, 0) + 0.02F));
    rf_comparison comparison = {0};
    assert_ok(rf_backward_compare(&rig, expected, &call, &comparison));
    assert_int_equal(comparison.failures, 1);
    assert_non_null(strstr(comparison.first_failure, "head 1, row 5, column 33"));
  }
}

#define REFUSES(change, status, words)                                                             \
  (call = good, (change),                                                                          \
   assert_refused(rafter_attention_backward(rig.context, &call.args, NULL), status, words))

static void bad_calls_are_refused_and_write_nothing(void **state) {
  make((rf_attention_spec){.batch = 2, .heads = 2, .qk_dim = 64, .q_len = 5, .k_len = 9});
  const rf_backward_call good = call;
  const rafter_tensor absent = {0};
  REFUSES(call.args.struct_size = 8, INVALID, "struct_size is 8");
  REFUSES(call.args.forward = NULL, INVALID, "forward is NULL");
  REFUSES(call.args.flags = 4, UNSUPPORTED, "flags is 0x4");
  REFUSES(call.args.backend = 77, INVALID, "backend is 77");
  REFUSES(call.forward.lse = absent, INVALID, "lse is missing");
  REFUSES(call.forward.k.dtype = RAFTER_F8_E4M3, UNSUPPORTED, "k has dtype e4m3");
  REFUSES(call.forward.page_table = call.forward.lse, UNSUPPORTED, "page_table is given");
  REFUSES(call.args.d_out = absent, INVALID, "d_out is missing");
  REFUSES(call.args.d_out.dtype = RAFTER_F16, INVALID, "d_out has dtype fp16");
  REFUSES(call.args.d_out.data = NULL, INVALID, "its data is NULL");
  REFUSES(call.args.dk.shape[1] = 8, INVALID, "dk has shape [2, 8, 2, 64]");
  REFUSES(call.args.dq.strides[1] = 0, INVALID, "its elements overlap");
  REFUSES(call.args.dv = call.args.dk, INVALID, "overlaps dv");
  REFUSES(call.args.dq = call.args.d_out, INVALID, "overlaps d_out");
  REFUSES(call.args.d_lse = call.forward.q, INVALID, "d_lse has dtype bf16");
  REFUSES(call.args.d_sinks = call.forward.lse, INVALID, "has no sinks");
  if (rf_is_gpu(rig.device)) REFUSES(call.args.workspace_size--, INVALID, "workspace_size is");
  const rafter_tensor dq = fetch(&good.args.dq);
  for (int64_t i = 0; i < rf_element_count(&dq); i++) assert_true(isnan(value_at(&dq, i)));
}

static void describe_names_the_plan_without_data(void **state) {
  make((rf_attention_spec){.heads = 2, .qk_dim = 64, .q_len = 5, .k_len = 9});
  call.forward.q.data = call.args.dq.data = call.args.d_out.data = NULL;
  char text[200];
  assert_ok(rafter_attention_backward_describe(rig.context, &call.args, text, sizeof text));
  assert_non_null(strstr(text, rf_is_gpu(rig.device) ? "us predicted" : "cpu: the reference"));
}

static rf_backward_problem problem_of(rafter_backend backend, int dim, int length) {
  return (rf_backward_problem){.forward = {.batch = 2,
                                           .heads = 8,
                                           .kv_heads = 2,
                                           .qk_dim = dim,
                                           .v_dim = dim,
                                           .q_capacity = length,
                                           .k_capacity = length,
                                           .max_seqlen_q = length,
                                           .max_seqlen_k = length,
                                           .q.dtype = RAFTER_BF16,
                                           .k.dtype = RAFTER_BF16,
                                           .v.dtype = RAFTER_BF16,
                                           .window_left = RF_NO_WINDOW,
                                           .backend = backend},
                               .given_d_out.dtype = RAFTER_BF16};
}

static void plans_fit_every_gpu_in_memory_linear_in_length(void **state) {
  for (const test_target *t = test_targets; t < test_targets + test_target_count; t++)
    for (int dim = 8; dim <= RF_MAX_HEAD_DIM; dim += 8) {
      const rf_backward_problem problem = problem_of(t->backend, dim, 1 << 14);
      const rf_backward_problem longer = problem_of(t->backend, dim, 1 << 20);
      rf_backward_plan plans[RF_ATTENTION_MAX_KERNELS];
      const int count = rf_backward_candidates(t->gpu, &problem, plans);
      assert_true(count > 0);
      for (int i = 0; i < count; i++) {
        assert_true(plans[i].kernel.shared_bytes <= t->gpu->block_shared_bytes);
        assert_true(plans[i].kernel.workspace_bytes <
                    rf_backward_workspace_bytes(t->gpu, &problem));
      }
      assert_true(rf_backward_workspace_bytes(t->gpu, &longer) <=
                  64 * rf_backward_workspace_bytes(t->gpu, &problem));
    }
}

static void few_keys_with_many_heads_are_split(void **state) {
  for (const test_target *t = test_targets; t < test_targets + test_target_count; t++) {
    rf_backward_problem problem = problem_of(t->backend, 128, 4096);
    problem.forward.batch = problem.forward.kv_heads = 1;
    rf_backward_plan plan;
    assert_ok(rf_backward_choose(t->gpu, &problem, &plan));
    assert_int_equal(plan.kernel.splits > 1, t->backend == RAFTER_BACKEND_SM90);
    assert_true(plan.kernel.workspace_bytes < rf_backward_workspace_bytes(t->gpu, &problem));
  }
}

static void short_sequences_need_little_workspace(void **state) {
  for (const test_target *t = test_targets; t < test_targets + test_target_count; t++) {
    rf_backward_problem problem = problem_of(t->backend, 128, 16);
    problem.forward.batch = 8192;
    const size_t q_bytes = (size_t)8192 * 16 * 8 * 128 * 2;
    assert_true(rf_backward_workspace_bytes(t->gpu, &problem) < 5 * q_bytes);
    rf_backward_plan plans[RF_ATTENTION_MAX_KERNELS];
    for (int i = rf_backward_candidates(t->gpu, &problem, plans); i-- > 0;)
      assert_true(plans[i].kernel.workspace_bytes < q_bytes);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      backend_test(the_suite_passes),
      backend_test(padding_is_not_scored_as_zero),
      backend_test(a_query_with_one_key_or_none_has_no_gradient),
      backend_test(huge_scores_give_finite_gradients),
      backend_test(a_nan_is_not_hidden),
      backend_test(expanded_operands_need_no_copy),
      backend_test(gradients_may_be_slices_of_one_buffer),
      backend_test(bad_lengths_stay_inside_the_buffers),
      backend_test(the_comparison_finds_one_wrong_element),
      backend_test(bad_calls_are_refused_and_write_nothing),
      backend_test(describe_names_the_plan_without_data),
      cmocka_unit_test(plans_fit_every_gpu_in_memory_linear_in_length),
      cmocka_unit_test(few_keys_with_many_heads_are_split),
      cmocka_unit_test(short_sequences_need_little_workspace),
  };
  return run_on_each_backend(RF_OP_ATTENTION_BACKWARD, tests, RF_COUNT(tests));
}
