/* Shards, destinations, layouts and plans, for worlds of any size and GPUs that are not there. */
#include "lab/workloads/moe.h"
#include "parallel/plan.h"
#include "support/gpus.h"
#include "support/test.h"

static void test_every_expert_has_one_owner(void **state) {
  const int counts[] = {1, 2, 7, 8, 60, 128, 256, 257, RAFTER_MAX_EXPERTS};
  for (int i = 0; i < RF_COUNT(counts); i++)
    for (int ranks = 1; ranks <= rf_min(counts[i], RAFTER_MAX_RANKS); ranks++) {
      rf_partition p = {.ranks = ranks, .experts = counts[i]};
      int expert = 0;
      for (p.rank = 0; p.rank < ranks; p.rank++) {
        assert_int_equal(rafter_parallel_first_expert(p.experts, ranks, p.rank), expert);
        assert_in_range(rf_own_experts(&p), p.experts / ranks, rf_ceil_div(p.experts, ranks));
        for (int id = 0; id < rf_own_experts(&p); id++, expert++) {
          assert_int_equal(rf_id_on_rank(&p, expert, p.rank), id);
          assert_int_equal(rf_id_on_rank(&p, expert, p.rank + 1), -1);
        }
      }
      assert_int_equal(expert, p.experts);
    }
  assert_int_equal(rafter_parallel_first_expert(4, 8, 0), -1);
  assert_int_equal(rafter_parallel_first_expert(8, 4, 5), -1);
}

static void test_a_token_travels_once_to_each_rank(void **state) {
  /* Rank 0 holds experts 0 and 1, rank 1 holds 2 and 3, and rank 2 holds 4 to 6. */
  int32_t ids[][3] = {{6, 0, 1}, {4, 5, 6}, {-1, 7, 2}, {3, 3, 0}, {9, 9, 9}};
  int32_t destinations[15], ends[7], rows[15], sources[15];
  const rf_exchange e = {.partition = {.ranks = 3, .experts = 7, .top_k = 3, .chunks = 2},
                         .route = {.tokens = 5, .ids = {ids, RAFTER_I32, 3}},
                         .sorted = {.route = {.experts = 6, .ids = {destinations, RAFTER_I32, 3}},
                                    .slots = 15,
                                    .ends = ends,
                                    .rows = rows,
                                    .sources = sources}};
  rf_sort_on_host(&e);
  const int32_t expected_ends[] = {1, 2, 4, 5, 6, 6}, expected_sources[] = {0, 2, 0, 1, 3, 3};
  const int32_t expected_rows[] = {2, 0, -1, 3, -1, -1, -1, -1, 1, 5, -1, 4, -1, -1, -1};
  assert_memory_equal(ends, expected_ends, sizeof expected_ends);
  assert_memory_equal(sources, expected_sources, sizeof expected_sources);
  assert_memory_equal(rows, expected_rows, sizeof expected_rows);
  assert_int_equal(rf_rows_for(&e, 0, 2).first, 2);
  assert_int_equal(rf_rows_for(&e, 0, 2).count, 2);
  assert_int_equal(rf_rows_for(&e, 1, 2).count, 0);
}

static rf_partition deepseek_on(int ranks, int max_tokens, int reserved_sms) {
  const rafter_parallel_config config = {.ranks = ranks,
                                         .experts = 256,
                                         .top_k = 8,
                                         .hidden = 7168,
                                         .max_tokens = max_tokens,
                                         .reserved_sms = reserved_sms};
  rf_partition p;
  assert_ok(rf_read_partition(&config, &p));
  return p;
}

static void test_chunks_are_picked_only_where_they_pay(void **state) {
  assert_int_equal(deepseek_on(8, 128, 16).chunks, 1);
  assert_int_equal(deepseek_on(8, 4096, 16).chunks, 2);
  assert_int_equal(deepseek_on(72, 4096, 16).chunks, 4);
  assert_int_equal(deepseek_on(72, 4096, 0).chunks, 1);
  assert_int_equal(deepseek_on(1, 65536, 16).chunks, 1);
}

static void test_a_buffer_may_pass_4_gib(void **state) {
  const rf_partition p = deepseek_on(72, 8192, 16);
  assert_int_equal(rf_record_bytes(&p), 14336 + 128);
  assert_int_equal(rf_returns_offset(&p) - rf_inbox_offset(&p, 0, 0), 72LL * 8192 * 14464);
  assert_int_equal(rf_buffer_bytes(&p) - rf_returns_offset(&p), 8LL * 8192 * 14336);
}

/* Over NCCL, a rank computes however many rows arrive, in a workspace that was sized before. */
static void check_plans(const test_target *target, rf_expert_format format, int ranks) {
  const rafter_device gpu = {RAFTER_DEVICE_CUDA, 0};
  rf_rank_state memory;
  rafter_parallel parallel = {.context = {gpu, target->backend, *target->gpu},
                              .partition = deepseek_on(ranks, 1024, 8),
                              .communicator = &memory,
                              .state = &memory};
  rf_reserve_sms(&parallel.context.gpu, 8);
  rf_moe_layer layer;
  rf_moe_outline(gpu,
                 &(rf_moe_spec){1024, rf_own_experts(&parallel.partition), 8, 7168, 2048,
                                .format = format, .given_ids = RAFTER_I32},
                 &layer);
  const rafter_experts_args args = rf_experts_args_of(&layer.args);
  rf_moe_problem problem;
  assert_ok(rf_moe_read_rank(&parallel.context, NULL, &args, 256, false, &problem));
  rf_rank_plan plan;
  rf_plan_rank(&parallel, &problem, &plan);
  const size_t room = rf_moe_workspace_bytes(&parallel.context.gpu, &plan.shard);
  for (int64_t rows = plan.shard.route.tokens; rows > 0; rows = rows * 2 / 5) {
    const rf_arrivals arrivals = {rows, 1.5 * (double)rows, plan.exchange.inboxes[0], NULL};
    const rf_moe_problem shard = rf_shard_layer(&plan, 0, &arrivals);
    assert_true(rf_moe_workspace_bytes(&parallel.context.gpu, &shard) <= room);
    rf_moe_plan steps;
    assert_ok(rf_moe_choose(&parallel.context, &shard, &steps));
    for (int i = 0; i < steps.step_count && target->backend == RAFTER_BACKEND_SM90; i++)
      if (steps.steps[i].kind == RF_STEP_GEMM && steps.steps[i].gemm_plan.k_splits == 1)
        assert_in_range(steps.steps[i].gemm_plan.blocks, 1, target->gpu->sm_count - 8);
  }
}

static void test_plans_fit_the_workspace_and_leave_sms_free(void **state) {
  for (int i = 0; i < test_target_count; i++)
    for (int ranks = 8; ranks <= 72; ranks += 64) {
      check_plans(&test_targets[i], RF_EXPERTS_DENSE, ranks);
      check_plans(&test_targets[i], RF_EXPERTS_NVFP4, ranks);
    }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(test_every_expert_has_one_owner),
      cmocka_unit_test(test_a_token_travels_once_to_each_rank),
      cmocka_unit_test(test_chunks_are_picked_only_where_they_pay),
      cmocka_unit_test(test_a_buffer_may_pass_4_gib),
      cmocka_unit_test(test_plans_fit_the_workspace_and_leave_sms_free),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
