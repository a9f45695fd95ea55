/* Layers whose results can be worked out by hand. */
#include <math.h>

#include "fixture.h"
#include "gemm/fp8_backends.h"

enum { WIDTH = 16 };

/* Experts whose every projection is the identity, with given ids and weights. */
static rf_moe_layer *make_identities(int tokens, int experts, int top_k,
                                     rafter_activation activation) {
  rf_moe_layer *layer =
      make_layer((rf_moe_spec){SIZES(tokens, experts, top_k, WIDTH, WIDTH), .dtype = RAFTER_F16,
                               .activation = activation, .given_ids = RAFTER_I32});
  set_diagonals(&layer->experts.gate_up, 1);
  set_diagonals(&layer->experts.down, 1);
  return layer;
}

static double first_output(rafter_activation activation, double x, double weight, uint32_t flags) {
  rf_moe_layer *layer = make_identities(1, 1, 1, activation);
  layer->args.flags = flags;
  assert_ok(rf_moe_size_workspace(rig.context, &layer->args, &layer->args.workspace_size));
  assert_ok(rf_arena_take(rig.memory, "the workspace", layer->args.workspace_size,
                          (void *)&layer->args.workspace));
  set_values(&layer->args.x, (double[WIDTH]){x});
  set_values(&layer->args.weights, &weight);
  set_integers(&layer->args.ids, (int32_t[]){0});
  const rafter_tensor out = run(&layer->args);
  return value_at(&out, 0);
}

static void the_weight_scales_the_side_that_was_asked_for(void **state) {
  assert_near(first_output(RAFTER_SWIGLU, 2, 0.5, RAFTER_MOE_WEIGHT_ON_INPUT), 0.7311, 1e-3);
  assert_near(first_output(RAFTER_SWIGLU, 2, 0.5, 0), 1.7616, 2e-3);
}

static void each_activation_has_its_values(void **state) {
  assert_near(first_output(RAFTER_GEGLU, 1, 1, 0), 0.8412, 1e-3);
  assert_near(first_output(RAFTER_CLAMPED_SWIGLU, 1, 1, 0), 1.6916, 2e-3);
  assert_near(first_output(RAFTER_CLAMPED_SWIGLU, 20, 1, 0), 7 * 8, 0);
  assert_near(first_output(RAFTER_RELU2, 3, 1, 0), 9, 0);
  assert_near(first_output(RAFTER_RELU2, -3, 1, 0), 0, 0);
}

static void a_skipped_slot_adds_nothing_whatever_its_weight(void **state) {
  rf_moe_layer *layer = make_identities(3, 2, 2, RAFTER_RELU2);
  rafter_moe_args *args = &layer->args;
  assert_ok(rf_fill_constant(&args->x, 2));
  set_values(&args->weights, (double[]){0.5, NAN, INFINITY, 1, 1, 1});
  args->ids = new_matrix(RAFTER_I64, 3, 2);
  upload(&args->ids, (int64_t[]){0, -1, -1, -1, 2, (int64_t)1 << 32});
  rafter_tensor out = run(args);
  for (int i = 0; i < 3 * WIDTH; i++) assert_near(value_at(&out, i), i < WIDTH ? 2 : 0, 0);

  assert_ok(rf_poison(&args->ids)); /* No expert has a token. */
  out = run(args);
  for (int i = 0; i < 3 * WIDTH; i++) assert_near(value_at(&out, i), 0, 0);
}

/* A token's input spells the bits of its index, and an expert's bias those of its id. Each slot has
 * the weight 1, so every output is a small integer that tells of a lost or misplaced slot. */
static void assert_every_slot_arrives(int tokens, int experts, int top_k) {
  rf_rig_reset(&rig);
  rf_moe_layer *layer = make_identities(tokens, experts, top_k, RAFTER_RELU2);
  const int count = (int)rf_max(tokens, experts) * WIDTH;
  double *bits = NULL;
  assert_ok(rf_arena_take(rig.host, "bits", (size_t)count * sizeof *bits, (void *)&bits));
  for (int i = 0; i < count; i++) bits[i] = i / WIDTH >> i % WIDTH & 1;
  set_values(&layer->args.x, bits);
  for (int i = 0; i < count; i++) bits[i] *= 33;
  layer->experts.down_bias = new_matrix(RAFTER_F32, experts, WIDTH);
  set_values(&layer->experts.down_bias, bits);
  assert_ok(rf_fill_constant(&layer->args.weights, 1));

  const rafter_tensor out = run(&layer->args);
  const int32_t *ids = fetch(&layer->args.ids).data;
  for (int token = 0; token < tokens; token++, ids += top_k)
    for (int bit = 0; bit < WIDTH; bit++) {
      int expected = 0;
      for (int slot = 0; slot < top_k; slot++)
        if (ids[slot] >= 0 && ids[slot] < experts)
          expected += (token >> bit & 1) + 33 * (ids[slot] >> bit & 1);
      assert_near(value_at(&out, (int64_t)token * WIDTH + bit), expected, 0);
    }
  assert_guards_intact();
}

static void no_slot_is_lost_or_misplaced(void **state) {
  assert_every_slot_arrives(32, 1024, 8); /* The most that one block sorts. */
  assert_every_slot_arrives(257, 3, 1);
  assert_every_slot_arrives(100, 1024, 32);
  assert_every_slot_arrives(1025, 33, 3);
  if (rf_is_gpu(rig.device)) assert_every_slot_arrives(40001, 257, 8);
}

static void a_gated_shared_expert_joins_the_sum(void **state) {
  rf_moe_layer *layer =
      make_layer((rf_moe_spec){SIZES(1, 1, 1, WIDTH, WIDTH), .activation = RAFTER_RELU2,
                               .shared = 2 * WIDTH, .shared_gate = true});
  assert_ok(rf_fill_constant(&layer->args.x, 1));
  set_diagonals(&layer->experts.gate_up, 1);
  set_diagonals(&layer->experts.down, 3);
  assert_ok(rf_fill_constant(&layer->shared.gate_up, 1.0F / WIDTH));
  assert_ok(rf_fill_constant(&layer->shared.down, 1));
  assert_ok(rf_fill_constant(&layer->args.shared_gate, 0));
  const rafter_tensor out = run(&layer->args);
  for (int i = 0; i < WIDTH; i++) assert_near(value_at(&out, i), 3 + 0.5 * 2 * WIDTH, 0);
}

static void zeros_pass_through_fp8_experts(void **state) {
  if (!rf_backend_takes_fp8(rig.backend, false)) skip();
  for (rf_expert_format format = RF_EXPERTS_FP8_BLOCKS; format <= RF_EXPERTS_FP8_ROWS; format++) {
    if (!rf_backend_takes_fp8(rig.backend, format == RF_EXPERTS_FP8_BLOCKS)) continue;
    const rf_moe_layer *layer =
        make_layer((rf_moe_spec){SIZES(2, 4, 2, 128, 128), .format = format});
    assert_ok(rf_fill_constant(&layer->args.x, 0));
    const rafter_tensor out = run(&layer->args);
    for (int i = 0; i < 2 * 128; i++) assert_near(value_at(&out, i), 0, 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      backend_test(the_weight_scales_the_side_that_was_asked_for),
      backend_test(each_activation_has_its_values),
      backend_test(a_skipped_slot_adds_nothing_whatever_its_weight),
      backend_test(no_slot_is_lost_or_misplaced),
      backend_test(a_gated_shared_expert_joins_the_sum),
      backend_test(zeros_pass_through_fp8_experts),
  };
  return run_on_each_backend(RF_OP_MOE, tests, RF_COUNT(tests));
}
