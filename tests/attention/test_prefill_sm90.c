/* What the Hopper prefill kernel's planner works out, which needs no GPU. */
#include "attention/prefill_sm90/shapes.h"
#include "support/gpus.h"
#include "support/test.h"

static const int32_t unread[1];

static rf_attention_problem dense_problem(int batch, int heads, int length, int dim) {
  const rf_head_tensor tensor = {.dtype = RAFTER_BF16,
                                 .batch_stride = (int64_t)length * heads * dim,
                                 .token_stride = (int64_t)heads * dim,
                                 .head_stride = dim};
  return (rf_attention_problem){.batch = batch,
                                .heads = heads,
                                .kv_heads = heads,
                                .qk_dim = dim,
                                .v_dim = dim,
                                .q_capacity = length,
                                .k_capacity = length,
                                .max_seqlen_q = length,
                                .max_seqlen_k = length,
                                .q = tensor,
                                .k = tensor,
                                .v = tensor,
                                .out = tensor,
                                .window_left = RF_NO_WINDOW,
                                .window_right = RF_NO_WINDOW,
                                .backend = RAFTER_BACKEND_SM90};
}

static rf_attention_kernel first_candidate(const rf_attention_problem *problem) {
  rf_attention_kernel kernels[RF_ATTENTION_MAX_KERNELS];
  assert_true(rf_prefill_sm90_candidates(&test_h100, problem, kernels) > 0);
  return kernels[0];
}

static void a_box_stays_within_a_page(void **state) {
  rf_attention_problem problem = dense_problem(1, 1, 1024, 128);
  assert_int_equal(rf_prefill_box_rows(&problem, 128, 2), 64);
  problem.page_table = unread;
  const int cases[][3] = {{1, 128, 1}, {16, 128, 16}, {24, 128, 8}, {256, 80, 16}, {512, 128, 128}};
  for (int i = 0; i < RF_COUNT(cases); i++) {
    problem.page_size = cases[i][0];
    assert_int_equal(rf_prefill_box_rows(&problem, cases[i][1], 1), cases[i][2]);
  }
}

static void planes_reach_every_head_of_every_sequence(void **state) {
  const int64_t strides[][2] = {{128, 4096}, {4096, 128}, {72, 1000}, {0, 64}, {64, 0}, {0, 0}};
  const rf_rows_extent extent = {.heads = 3, .batch = 5};
  for (int i = 0; i < RF_COUNT(strides); i++) {
    const rf_head_tensor tensor = {.head_stride = strides[i][0], .batch_stride = strides[i][1]};
    const rf_rows_planes planes = rf_rows_planes_of(&tensor, &extent);
    assert_int_equal(planes.per_head * planes.stride, tensor.head_stride);
    assert_int_equal(planes.per_batch * planes.stride, tensor.batch_stride);
    assert_int_equal(planes.count, 2 * planes.per_head + 4 * planes.per_batch + 1);
  }
}

static void a_view_beyond_a_tensor_map_has_no_candidate(void **state) {
  rf_attention_problem problem = dense_problem(1, 1, 2, 128);
  problem.k.token_stride = RF_ROWS_TOKEN_BYTES_LIMIT / 2;
  rf_attention_kernel kernels[RF_ATTENTION_MAX_KERNELS];
  assert_int_equal(rf_prefill_sm90_candidates(&test_h100, &problem, kernels), 0);
}

static void only_uneven_tasks_draw_tickets(void **state) {
  rf_attention_problem problem = dense_problem(4, 16, 4096, 128);
  assert_int_equal(first_candidate(&problem).launches, 1);
  problem.window_right = 0;
  assert_int_equal(first_candidate(&problem).launches, 2);
}

static void a_packed_batch_gets_every_sm_whatever_its_hints(void **state) {
  rf_attention_problem problem = dense_problem(1, 1, 64, 128);
  assert_int_equal(first_candidate(&problem).blocks, 1);
  problem.cu_seqlens_q = unread;
  problem.max_seqlen_q = 1;
  assert_int_equal(first_candidate(&problem).blocks, test_h100.sm_count);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_box_stays_within_a_page),
      cmocka_unit_test(planes_reach_every_head_of_every_sequence),
      cmocka_unit_test(a_view_beyond_a_tensor_map_has_no_candidate),
      cmocka_unit_test(only_uneven_tasks_draw_tickets),
      cmocka_unit_test(a_packed_batch_gets_every_sm_whatever_its_hints),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
