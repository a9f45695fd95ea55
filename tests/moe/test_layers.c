/* Seeded layers: against the reference, from run to run, and under a captured graph. */
#include <math.h>
#include <stdio.h>

#include "fixture.h"
#include "gemm/fp8_backends.h"
#include "lab/bench/timer.h"

static void the_suite_passes(void **state) { assert_suite_passes(&rf_moe_suite); }

static void drawn_combinations_of_options_pass(void **state) {
  for (int seed = 1; seed <= 32; seed++) {
    rf_rig_reset(&rig);
    const rf_moe_spec spec = rf_moe_random_spec(seed);
    rf_outcome outcome = {0};
    char name[32];
    snprintf(name, sizeof name, "seed %d", seed);
    assert_ok(rf_moe_check(&rig, &spec, seed, false, &outcome));
    assert_passed(name, &outcome);
    assert_guards_intact();
  }
}

static int many_tokens(void) { return rf_is_gpu(rig.device) ? 8192 : 24; }

static void the_bits_repeat_whatever_the_workspace_holds(void **state) {
  const rf_moe_layer *layer = make_layer((rf_moe_spec){SIZES(many_tokens(), 32, 8, 128, 64)});
  for (int64_t tokens = layer->args.x.shape[0]; tokens > 0; tokens /= 16) {
    const rafter_moe_args args = some_tokens(&layer->args, 0, tokens);
    const rafter_tensor first = run(&args);
    for (int byte = 0; byte <= 0xFF; byte += 0x55) {
      assert_ok(rf_set_bytes(rig.device, args.workspace, byte, args.workspace_size));
      const rafter_tensor again = run(&args);
      assert_same_bits(&again, &first);
    }
  }
}

static void the_layer_is_its_routing_and_its_experts(void **state) {
  const rf_moe_layer *layer = make_layer((rf_moe_spec){SIZES(40, 16, 4, 64, 32), .shared = 32});
  rafter_moe_args args = layer->args;
  run(&args);
  args.router = (rafter_tensor){0}; /* The ids and weights that it wrote become inputs. */
  assert_output_is_right(&args, 40);
  run(&args);
  assert_output_is_right(&args, 40);

  args = layer->args;
  const rafter_tensor whole = run(&args);
  args.ids = args.weights = (rafter_tensor){0};
  const rafter_tensor without_outputs = run(&args);
  assert_same_bits(&without_outputs, &whole);
}

static void assert_bad_tokens_stay_apart(rf_moe_spec spec) {
  const rf_moe_layer *layer = make_layer(spec);
  const rafter_moe_args *args = &layer->args;
  const float bad[] = {NAN, INFINITY, -INFINITY};
  const int good = spec.tokens - RF_COUNT(bad);
  const rafter_tensor before = run(args);
  for (int i = 0; i < RF_COUNT(bad); i++) {
    const rafter_tensor row = rf_slice(&args->x, 0, good + i, 1);
    assert_ok(rf_fill_constant(&row, bad[i]));
  }
  const rafter_tensor after = run(args);
  assert_memory_equal(after.data, before.data, (size_t)good * spec.hidden * 2);
  for (int i = good * spec.hidden; i < spec.tokens * spec.hidden; i++)
    assert_true(isnan(value_at(&after, i)));
  assert_guards_intact();
}

static void a_token_that_is_not_finite_reaches_no_other(void **state) {
  for (rf_expert_format format = RF_EXPERTS_DENSE; format <= RF_EXPERTS_MXFP4; format++) {
    const bool fp8 = format == RF_EXPERTS_FP8_BLOCKS || format == RF_EXPERTS_FP8_ROWS;
    if (fp8 && !rf_backend_takes_fp8(rig.backend, format == RF_EXPERTS_FP8_BLOCKS)) continue;
    assert_bad_tokens_stay_apart((rf_moe_spec){SIZES(8, 4, 2, 96, 32), .format = format});
    assert_bad_tokens_stay_apart(
        (rf_moe_spec){SIZES(many_tokens() / 3, 4, 2, 96, 32), .format = format, .shared = 32});
  }
}

static void the_last_tokens_of_a_huge_call_equal_the_same_alone(void **state) {
  if (!rf_is_gpu(rig.device)) skip();
  enum { TOKENS = 40000, LAST = 16 };
  const rf_moe_layer *layer = make_layer((rf_moe_spec){SIZES(TOKENS, 8, 8, 7168, 128)});
  const rafter_moe_args last = some_tokens(&layer->args, TOKENS - LAST, LAST);
  assert_ok(rf_moe_call(rig.context, &layer->args, NULL));
  assert_output_is_right(&last, LAST);
  run(&last);
  assert_output_is_right(&last, LAST);
}

static rafter_status launch(const void *args, int variant, int set, rafter_stream stream) {
  return rafter_moe(rig.context, args, stream);
}

/* Capturing fails if the call allocates or synchronises. */
static void one_graph_serves_any_routing_around_larger_calls(void **state) {
  const rf_moe_layer *layer = make_layer((rf_moe_spec){SIZES(many_tokens(), 64, 6, 128, 64)});
  for (int64_t tokens = 8; tokens < many_tokens(); tokens *= 40) {
    const rafter_moe_args captured = some_tokens(&layer->args, 0, tokens);
    const rf_call call = {.launch = launch, .state = &captured, .sets = 1, .expected_us = 1e6};
    rf_replay replay;
    assert_ok(rf_replay_record(rig.device, call, &replay));
    for (int seed = 2; seed < 5; seed++) {
      run(&layer->args);
      const rafter_tensor canary = new_matrix(RAFTER_U8, 1, 1 << 20), untouched = fetch(&canary);
      assert_ok(rf_fill_normal(&captured.x, seed, 1));
      const rafter_tensor eager = run(&captured);
      assert_ok(rf_poison(&captured.out));
      assert_ok(rf_replay_run(&replay));
      const rafter_tensor replayed = fetch(&captured.out), canary_now = fetch(&canary);
      assert_same_bits(&replayed, &eager);
      assert_same_bits(&canary_now, &untouched);
      assert_output_is_right(&captured, 8);
    }
    rf_replay_destroy(&replay);
  }
  assert_guards_intact();
}

static void no_tokens_need_no_workspace(void **state) {
  rafter_moe_args args =
      some_tokens(&make_layer((rf_moe_spec){SIZES(1, 4, 2, 16, 16)})->args, 0, 0);
  assert_ok(rafter_moe_workspace_size(rig.context, &args, &args.workspace_size));
  assert_int_equal(args.workspace_size, 0);
  args.workspace = NULL;
  assert_ok(rafter_moe(rig.context, &args, NULL));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      backend_test(the_suite_passes),
      backend_test(drawn_combinations_of_options_pass),
      backend_test(the_bits_repeat_whatever_the_workspace_holds),
      backend_test(the_layer_is_its_routing_and_its_experts),
      backend_test(a_token_that_is_not_finite_reaches_no_other),
      backend_test(the_last_tokens_of_a_huge_call_equal_the_same_alone),
      backend_test(one_graph_serves_any_routing_around_larger_calls),
      backend_test(no_tokens_need_no_workspace),
  };
  return run_on_each_backend(RF_OP_MOE, tests, RF_COUNT(tests));
}
