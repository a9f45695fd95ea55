/* Attention's plans and tiles, for GPUs that need not be there. */
#include <math.h>

#include "attention/mask.h"
#include "attention/plan_cache.h"
#include "fixture.h"
#include "support/gpus.h"

enum { SPECS = 1500 };

static const rafter_device gpu0 = {RAFTER_DEVICE_CUDA, 0};

static rafter_tensor integers(int rank, int64_t rows, int64_t columns) {
  return rafter_tensor_contiguous(NULL, RAFTER_I32, gpu0, rank, (int64_t[]){rows, columns});
}

static rafter_tensor heads(rafter_dtype dtype, bool packed, int64_t outer, int64_t tokens,
                           int count, int dim) {
  const int64_t shape[] = {outer, packed ? outer * tokens : tokens, count, dim};
  return rafter_tensor_contiguous(NULL, dtype, gpu0, 4 - packed, shape + packed);
}

/* A call without data. */
static rafter_attention_args call_of(const rf_attention_spec *spec) {
  const rafter_dtype kv_dtype = spec->fp8 ? RAFTER_F8_E4M3 : spec->dtype;
  const rafter_dtype q_dtype = spec->fp8 == RF_FP8_ALL ? RAFTER_F8_E4M3 : spec->dtype;
  const int64_t pages = spec->page_size ? rf_ceil_div(spec->k_len, spec->page_size) : 1;
  const int64_t outer = spec->batch * pages;
  const int tokens = spec->page_size ? spec->page_size : spec->k_len;
  rafter_attention_args args = {
      RAFTER_ARGS(rafter_attention_args),
      .q = heads(q_dtype, spec->ragged_q, spec->batch, spec->q_len, spec->heads, spec->qk_dim),
      .k = heads(kv_dtype, spec->packed_k, outer, tokens, spec->kv_heads, spec->qk_dim),
      .v = heads(kv_dtype, spec->packed_k, outer, tokens, spec->kv_heads, spec->v_dim),
      .out = heads(spec->dtype, spec->ragged_q, spec->batch, spec->q_len, spec->heads, spec->v_dim),
      .softcap = spec->softcap,
      .window_left = spec->window_left,
      .window_right = spec->window_right,
      .max_seqlen_q = spec->max_seqlen_q,
      .max_seqlen_k = spec->max_seqlen_k,
      .flags = spec->flags,
      .splits = spec->splits};
  if (spec->ragged_q) args.cu_seqlens_q = integers(1, spec->batch + 1, 0);
  if (spec->packed_k) args.cu_seqlens_k = integers(1, spec->batch + 1, 0);
  if (spec->ragged_k) args.kv_lens = integers(1, spec->batch, 0);
  if (spec->page_size) args.page_table = integers(2, spec->batch, pages);
  return args;
}

static rf_attention_problem problem_of(const test_target *target, const rf_attention_spec *spec) {
  const rafter_context context = {gpu0, target->backend, *target->gpu};
  const rafter_attention_args args = call_of(spec);
  rf_attention_problem problem;
  assert_ok(rf_attention_read_args(&context, &args, false, &problem));
  return problem;
}

/* The options of a small case, at any size. */
static rf_attention_spec draw_spec(const test_target *target, rf_random *random) {
  rf_attention_spec spec = rf_attention_random_spec(rf_random_next(random));
  const int more_heads = 1 << rf_random_between(random, 0, 4);
  spec.heads *= more_heads;
  spec.kv_heads *= rf_random_next(random) % 4 ? more_heads : 1;
  spec.batch <<= rf_random_between(random, 0, 7);
  spec.q_len <<= rf_random_next(random) % 2 ? rf_random_between(random, 0, 7) : 0;
  spec.k_len <<= rf_random_between(random, 0, 9);
  if (rf_random_next(random) % 8 == 0) spec.splits = (int)rf_random_between(random, 1, 40);
  if (spec.fp8 == RF_FP8_ALL && target->backend == RAFTER_BACKEND_SM80) spec.fp8 = RF_FP8_CACHE;
  return spec;
}

static void assert_kernel_fits(const rf_gpu *gpu, const rf_attention_kernel *kernel,
                               size_t workspace_bytes) {
  if (!kernel->launches) return;
  assert_in_range(kernel->shared_bytes, 0, gpu->block_shared_bytes);
  assert_in_range(kernel->threads, 32, 1024);
  assert_in_range(kernel->blocks, 1, INT32_MAX);
  assert_in_range(kernel->workspace_bytes, 0, workspace_bytes);
  if (kernel->cluster <= 1) return;
  assert_in_range(kernel->cluster, 2, RF_MAX_CLUSTER);
  assert_true(gpu->resident_clusters[kernel->cluster] > 0);
  assert_int_equal(kernel->blocks % kernel->cluster, 0);
}

static void assert_plans_fit(const test_target *target, const rf_attention_spec *spec) {
  const rf_attention_problem problem = problem_of(target, spec);
  const size_t workspace_bytes = rf_attention_workspace_bytes(target->gpu, &problem);
  rf_attention_plan plans[RF_ATTENTION_MAX_PLANS];
  char names[RF_ATTENTION_MAX_PLANS][96];
  const int count = rf_attention_candidates(target->gpu, &problem, plans);
  assert_in_range(count, 1, RF_ATTENTION_MAX_PLANS);
  for (int i = 0; i < count; i++) {
    assert_kernel_fits(target->gpu, &plans[i].prefill, workspace_bytes);
    assert_kernel_fits(target->gpu, &plans[i].decode, workspace_bytes);
    assert_true(isfinite(plans[i].predicted_us) && plans[i].predicted_us > 0);
    rf_attention_plan_name(&plans[i], names[i], sizeof names[i]);
    for (int j = 0; j < i; j++) assert_string_not_equal(names[i], names[j]);
  }
}

static void every_plan_fits_its_gpu(void **state) {
  for (int t = 0; t < test_target_count; t++) {
    rf_random random = {.seed = t};
    for (int i = 0; i < SPECS; i++) {
      const rf_attention_spec spec = draw_spec(&test_targets[t], &random);
      assert_plans_fit(&test_targets[t], &spec);
    }
  }
}

static void a_recalled_plan_is_the_one_that_would_be_chosen(void **state) {
  rf_random order = {.seed = 4};
  for (int i = 0; i < SPECS; i++) {
    /* Few enough kinds of call that some are remembered, and enough that some are forgotten. */
    const int device = (int)rf_random_between(&order, 0, test_target_count - 1);
    const test_target *target = &test_targets[device];
    rf_random shape = {.seed = rf_random_next(&order) % 3};
    const rf_attention_spec spec = draw_spec(target, &shape);
    const rf_attention_problem problem = problem_of(target, &spec);
    const rafter_context context = {{RAFTER_DEVICE_CUDA, device}, target->backend, *target->gpu};
    rf_attention_plan recalled, chosen;
    assert_ok(rf_attention_choose_or_recall(&context, &problem, &recalled));
    assert_ok(rf_attention_choose(target->gpu, &problem, &chosen));
    assert_int_equal(recalled.prefill.blocks, chosen.prefill.blocks);
    assert_int_equal(recalled.decode.blocks, chosen.decode.blocks);
    assert_true(recalled.predicted_us == chosen.predicted_us);
  }
}

static void extreme_sizes_have_plans(void **state) {
  const rf_attention_spec specs[] = {
      {.batch = 1, .heads = 1, .q_len = 1, .k_len = 1000000000},
      {.batch = 1, .heads = 1, .q_len = 1000000000, .k_len = 1000000000},
      {.batch = 100000000, .heads = 1, .q_len = 1, .k_len = 1},
      {.batch = 1000000, .heads = 8, .q_len = 3, .k_len = 9, .ragged_q = true, .page_size = 1},
      {.batch = 2, .heads = 65535, .q_len = 2, .k_len = 100},
  };
  for (int t = 0; t < test_target_count; t++)
    for (int s = 0; s < RF_COUNT(specs); s++) {
      rf_attention_spec spec = specs[s];
      spec.kv_heads = 1;
      spec.qk_dim = spec.v_dim = 256;
      spec.dtype = RAFTER_BF16;
      assert_plans_fit(&test_targets[t], &spec);
    }
}

static size_t workspace_of(const test_target *target, const rf_attention_spec *spec) {
  const rf_attention_problem problem = problem_of(target, spec);
  return rf_attention_workspace_bytes(target->gpu, &problem);
}

static void a_workspace_covers_every_smaller_shape(void **state) {
  for (int t = 0; t < test_target_count; t++) {
    rf_random random = {.seed = t};
    for (int i = 0; i < SPECS; i++) {
      const rf_attention_spec large = draw_spec(&test_targets[t], &random);
      rf_attention_spec small = large;
      int *const sizes[] = {&small.batch, &small.q_len, &small.k_len, &small.kv_heads};
      for (int s = 0; s < RF_COUNT(sizes); s++)
        if (rf_random_next(&random) % 2) *sizes[s] = (int)rf_random_between(&random, 1, *sizes[s]);
      small.heads = small.kv_heads * (large.heads / large.kv_heads);
      small.max_seqlen_q = (int)rf_random_between(&random, 0, small.q_len);
      small.max_seqlen_k = (int)rf_random_between(&random, 0, small.k_len);
      assert_in_range(workspace_of(&test_targets[t], &small), 0,
                      workspace_of(&test_targets[t], &large));
    }
  }
}

static void the_workspace_is_no_larger_than_the_tensors_warrant(void **state) {
  const rf_attention_spec spec = {.batch = 1,
                                  .heads = 32,
                                  .kv_heads = 8,
                                  .qk_dim = 128,
                                  .v_dim = 128,
                                  .q_len = 1 << 20,
                                  .k_len = 1 << 20,
                                  .dtype = RAFTER_BF16};
  for (int t = 0; t < test_target_count; t++)
    assert_in_range(workspace_of(&test_targets[t], &spec), 0, 128 << 20);
}

/* How many pairs of a tile's queries and keys are visible, and how many there are. */
static void count_pairs(const rf_attention_problem *problem, const rf_sequence *sequence,
                        int first_query, int tile_q, int first_key, int tile_k, int counts[2]) {
  for (int query = first_query; query < rf_min(first_query + tile_q, sequence->q_len); query++)
    for (int key = first_key; key < first_key + tile_k; key++) {
      const int ahead = key - query - sequence->diagonal;
      counts[0] +=
          key < sequence->k_len && ahead <= problem->window_right && -ahead <= problem->window_left;
      counts[1]++;
    }
}

static void a_tile_is_visited_if_seen_and_masked_unless_wholly_seen(void **state) {
  rf_random random = {.seed = 1};
  for (int i = 0; i < 5000; i++) {
    const int tile_q = (int)rf_random_between(&random, 1, 8);
    const int tile_k = (int)rf_random_between(&random, 1, 8);
    const rf_attention_problem problem = {
        .q_capacity = (int)rf_random_between(&random, 1, 40),
        .k_capacity = (int)rf_random_between(&random, 0, 40),
        .window_left = i % 2 ? RF_NO_WINDOW : (int)rf_random_between(&random, 0, 20),
        .window_right = i % 3 ? (int)rf_random_between(&random, 0, 9) : RF_NO_WINDOW,
        .top_left = i % 5 == 0};
    const rf_sequence sequence = rf_sequence_at(&problem, 0);
    const int first_query = (int)rf_random_between(&random, 0, sequence.q_len - 1);
    const rf_key_tiles tiles = rf_visible_tiles(&problem, &sequence, first_query, tile_q, tile_k);
    for (int tile = 0; tile * tile_k < 50; tile++) {
      int counts[2] = {0};
      count_pairs(&problem, &sequence, first_query, tile_q, tile * tile_k, tile_k, counts);
      assert_int_equal(tile >= tiles.begin && tile < tiles.end, counts[0] > 0);
      assert_int_equal(rf_tile_needs_mask(&tiles, tile), counts[0] < counts[1]);
    }
  }
}

static void a_long_causal_prefill_with_fewer_keys_is_no_decode(void **state) {
  const rf_attention_spec spec = {.batch = 8,
                                  .heads = 32,
                                  .kv_heads = 8,
                                  .qk_dim = 128,
                                  .v_dim = 128,
                                  .q_len = 8192,
                                  .k_len = 4000,
                                  .dtype = RAFTER_BF16,
                                  .flags = RAFTER_ATTENTION_CAUSAL};
  for (const test_target *t = test_targets; t < test_targets + test_target_count; t++) {
    const rf_attention_problem problem = problem_of(t, &spec);
    rf_attention_plan plan;
    assert_ok(rf_attention_choose(t->gpu, &problem, &plan));
    assert_int_equal(plan.decode.launches, 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_plan_fits_its_gpu),
      cmocka_unit_test(a_recalled_plan_is_the_one_that_would_be_chosen),
      cmocka_unit_test(extreme_sizes_have_plans),
      cmocka_unit_test(a_long_causal_prefill_with_fewer_keys_is_no_decode),
      cmocka_unit_test(a_workspace_covers_every_smaller_shape),
      cmocka_unit_test(the_workspace_is_no_larger_than_the_tensors_warrant),
      cmocka_unit_test(a_tile_is_visited_if_seen_and_masked_unless_wholly_seen),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
