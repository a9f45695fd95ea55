/* Whole layers across ranks, over the symmetric transport. */
#include <math.h>

#include "fixture.h"

#define SHAPE(e, k, h, i) .experts = (e), .top_k = (k), .hidden = (h), .intermediate = (i)

static void check(world_spec spec) {
  rf_rig_reset(&rig);
  world *w = make_world(spec);
  open_world(w);
  assert_world_is_right(w);
  close_world(w);
}

static void test_token_counts(void **state) {
  const rf_moe_spec layer = {SHAPE(8, 2, 64, 32)};
  check((world_spec){1, {9}, .layer = layer});
  check((world_spec){2, {12, 12}, .layer = layer});
  check((world_spec){4, {17, 0, 1, 9}, .chunks = 3, .layer = layer});
  check((world_spec){4, {0, 0, 0, 1}, .chunks = RAFTER_MAX_CHUNKS, .layer = layer});
}

static void test_shards_of_unequal_size(void **state) {
  check((world_spec){3, {7, 9, 4}, .chunks = 2, .layer = {SHAPE(10, 6, 40, 24), .biases = true}});
  check((world_spec){5, {3, 4, 5, 6, 7}, .layer = {SHAPE(5, 5, 32, 16)}});
}

static void test_all_tokens_bound_for_one_rank(void **state) {
  world *w = make_world((world_spec){
      4, {9, 9, 9, 9}, .chunks = 3, .layer = {SHAPE(8, 2, 64, 32), .given_ids = RAFTER_I32}});
  open_world(w);
  for (int rank = 0; rank < 4; rank += 3) {
    int32_t ids[36 * 2];
    for (int i = 0; i < RF_COUNT(ids); i++) ids[i] = 2 * rank + i % 2;
    set_integers(&w->whole.args.ids, ids);
    assert_world_is_right(w);
  }
  close_world(w);
}

static void test_every_option_of_the_layer(void **state) {
  const rf_moe_spec layers[] = {
      {SHAPE(16, 4, 64, 32), .router = RF_ROUTER_DEEPSEEK_V3, .shared = 32, .load = RF_LOAD_SKEWED},
      {SHAPE(8, 2, 64, 32), .shared = 48, .shared_gate = true, .biases = true, .padded = true},
      {SHAPE(8, 1, 64, 32), .router = RF_ROUTER_LLAMA4, .shared = 32, .dtype = RAFTER_F16},
      {SHAPE(8, 4, 64, 32), .router = RF_ROUTER_GPT_OSS, .format = RF_EXPERTS_MXFP4,
       .activation = RAFTER_CLAMPED_SWIGLU, .interleaved = true, .biases = true},
      {SHAPE(32, 22, 32, 16), .router = RF_ROUTER_NEMOTRON, .activation = RAFTER_RELU2,
       .router_width = 48},
      {SHAPE(8, 3, 64, 32), .format = RF_EXPERTS_NVFP4, .given_ids = RAFTER_I64, .padded = true,
       .shared = 32},
      {SHAPE(8, 2, 64, 32), .format = RF_EXPERTS_FP8_BLOCKS},
  };
  for (int i = 0; i < RF_COUNT(layers); i++)
    if (layers[i].format != RF_EXPERTS_FP8_BLOCKS || rig.backend != RAFTER_BACKEND_SM80)
      check((world_spec){2, {15, 6}, .chunks = 1 + i % 3, .reserved_sms = 8, .layer = layers[i]});
}

/* Each expert's result is rounded as on one rank; then each rank's sum is, and then the whole. */
static void assert_close_to_one_rank(const world *w) {
  const rafter_tensor sharded = fetch(&w->whole.args.out);
  assert_ok(rf_moe_call(rig.context, &w->whole.args, NULL));
  const rafter_tensor whole = fetch(&w->whole.args.out);
  const int64_t hidden = whole.shape[1];
  for (int64_t first = 0; first < rf_element_count(&whole); first += hidden) {
    double largest = 0;
    for (int64_t i = 0; i < hidden; i++) largest = fmax(largest, fabs(value_at(&whole, first + i)));
    for (int64_t i = first; i < first + hidden; i++)
      assert_true(fabs(value_at(&sharded, i) - value_at(&whole, i)) <=
                  3 * rf_ulp(whole.dtype, largest));
  }
}

static void test_calls_repeat_with_the_same_bits(void **state) {
  const bool large = rf_is_gpu(rig.device);
  const int n = large ? 700 : 10;
  world *w = make_world((world_spec){
      4,
      {n, n / 2, n - 1, 3},
      .chunks = 4,
      .reserved_sms = 16,
      .layer = {SHAPE(16, 4, large ? 1288 : 48, large ? 256 : 16), .given_ids = RAFTER_I32}});
  open_world(w);
  assert_world_is_right(w);
  const rafter_tensor first = fetch(&w->whole.args.out);
  for (int call = 0; call < 3; call++) {
    run_world(w);
    const rafter_tensor again = fetch(&w->whole.args.out);
    assert_same_bits(&first, &again);
  }
  assert_close_to_one_rank(w);
  close_world(w);
}

/* Kernels then walk only the rows in use, and more of them than they have blocks. */
static void test_an_inbox_that_is_half_empty(void **state) {
  const rf_expert_format formats[] = {RF_EXPERTS_NVFP4, RF_EXPERTS_FP8_BLOCKS, RF_EXPERTS_FP8_ROWS};
  const bool large = rf_is_gpu(rig.device);
  const int n = large ? 4501 : 5;
  for (int i = 0; i < (rig.backend == RAFTER_BACKEND_SM80 ? 1 : RF_COUNT(formats)); i++) {
    world *w = make_world((world_spec){
        2,
        {n, n - 2},
        .layer = {SHAPE(8, 4, large ? 1296 : 32, large ? 1040 : 16), .format = formats[i]}});
    open_world(w);
    assert_world_is_right(w);
    close_world(w);
  }
}

/* The earlier call's records still lie in the inbox. */
static void test_a_smaller_call_follows_a_larger(void **state) {
  world *w = make_world((world_spec){2, {12, 12}, .chunks = 2, .layer = {SHAPE(4, 2, 32, 16)}});
  open_world(w);
  assert_world_is_right(w);
  rafter_moe_args *const shrunk[] = {&w->ranks[1].args, &w->whole.args};
  for (int i = 0; i < RF_COUNT(shrunk); i++) {
    rafter_moe_args *a = shrunk[i];
    a->x.shape[0] = a->out.shape[0] = a->ids.shape[0] = a->weights.shape[0] -= 9;
  }
  assert_world_is_right(w);
  close_world(w);
}

int main(void) {
  let_ranks_share_the_process();
  const struct CMUnitTest tests[] = {
      backend_test(test_token_counts),
      backend_test(test_shards_of_unequal_size),
      backend_test(test_all_tokens_bound_for_one_rank),
      backend_test(test_every_option_of_the_layer),
      backend_test(test_calls_repeat_with_the_same_bits),
      backend_test(test_an_inbox_that_is_half_empty),
      backend_test(test_a_smaller_call_follows_a_larger),
  };
  return run_on_each_backend(RF_OP_MOE, tests, RF_COUNT(tests));
}
