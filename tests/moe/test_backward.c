/* The layer's backward pass: its results, its refusals, and its workspace. */
#include <math.h>
#include <string.h>

#include "fixture.h"
#include "lab/workloads/moe_backward.h"
#include "support/gpus.h"

static rf_moe_training *make_training(rf_moe_spec spec) {
  rf_moe_training *t = NULL;
  assert_ok(rf_arena_take(rig.host, "a call", sizeof *t, (void *)&t));
  assert_ok(rf_moe_training_make(&rig, &spec, 1, t));
  return t;
}

static rf_moe_training *with_every_part(int tokens) {
  return make_training((rf_moe_spec){SIZES(tokens, 6, 2, 32, 16), .router = RF_ROUTER_GEMMA4,
                                     .biases = true, .shared = 24, .shared_gate = true});
}

static void assert_zeros(rafter_tensor tensor) {
  const rafter_tensor got = fetch(&tensor);
  for (int64_t i = 0; i < rf_element_count(&got); i++) assert_true(value_at(&got, i) == 0);
}

static void the_suite_passes(void **state) { assert_suite_passes(&rf_moe_backward_suite); }

static void empty_experts_and_skipped_tokens_get_zeros(void **state) {
  enum { ROUTED = 3268, TOKENS = ROUTED + 64 };
  static const int sizes[] = {162, 0, 2577, 446, 0, 83};
  rf_moe_training *t = make_training(
      (rf_moe_spec){SIZES(TOKENS, 6, 1, 32, 16), .biases = true, .given_ids = RAFTER_I32});
  int32_t ids[TOKENS];
  memset(ids, -1, sizeof ids);
  for (int expert = 0, token = 0; expert < RF_COUNT(sizes); expert++)
    for (int i = 0; i < sizes[expert]; i++) ids[token++] = expert;
  set_integers(&t->layer.args.ids, ids);
  const rafter_tensor unused = rf_slice(&t->args.d_out, 0, ROUTED, TOKENS - ROUTED);
  assert_ok(rf_poison(&unused));
  assert_ok(rf_poison(&t->layer.args.preactivations));
  assert_ok(rf_moe_call(rig.context, &t->layer.args, NULL));
  assert_ok(rf_moe_backward_call(rig.context, &t->args, NULL));

  for (int i = RF_D_EXPERTS; i < RF_D_SHARED; i++) {
    assert_zeros(rf_slice(rf_moe_gradient_of(t, i), 0, 1, 1));
    assert_zeros(rf_slice(rf_moe_gradient_of(t, i), 0, 4, 1));
    const rafter_tensor got = fetch(rf_moe_gradient_of(t, i));
    for (int64_t j = 0; j < rf_element_count(&got); j++) assert_true(isfinite(value_at(&got, j)));
  }
  assert_zeros(rf_slice(&t->args.d_x, 0, ROUTED, TOKENS - ROUTED));
  assert_zeros(rf_slice(&t->args.d_weights, 0, ROUTED, TOKENS - ROUTED));
  assert_guards_intact();
}

static void without_tokens_every_gradient_is_zero(void **state) {
  rf_moe_training *t = with_every_part(0);
  assert_ok(rf_moe_backward_call(rig.context, &t->args, NULL));
  for (int i = RF_D_ROUTER; i < RF_MOE_GRADIENTS; i++)
    if (rf_present(rf_moe_gradient_of(t, i))) assert_zeros(*rf_moe_gradient_of(t, i));
}

static void a_gradient_alone_has_the_bits_of_all_together(void **state) {
  rf_moe_training *t = with_every_part(rf_is_gpu(rig.device) ? 300 : 10);
  assert_ok(rf_moe_backward_call(rig.context, &t->args, NULL));
  for (int kept = 0; kept < RF_MOE_GRADIENTS; kept++) {
    const rafter_tensor *gradient = rf_moe_gradient_of(t, kept);
    if (!rf_present(gradient)) continue;
    const rafter_tensor together = fetch(gradient);
    rf_moe_training one = *t;
    rf_moe_training_relink(&one);
    for (int i = 0; i < RF_MOE_GRADIENTS; i++)
      if (i != kept) *rf_moe_gradient_of(&one, i) = (rafter_tensor){0};
    assert_ok(rf_poison(gradient));
    assert_ok(rf_set_bytes(rig.device, one.args.workspace, kept, one.args.workspace_size));
    assert_ok(rf_moe_backward_call(rig.context, &one.args, NULL));
    const rafter_tensor alone = fetch(gradient);
    assert_same_bits(&alone, &together);
  }
}

static void a_loss_on_the_logits_reaches_the_router(void **state) {
  rf_moe_training *t =
      make_training((rf_moe_spec){SIZES(5, 8, 2, 32, 16), .router = RF_ROUTER_GPT_OSS});
  t->args.d_logits = new_matrix(RAFTER_F32, 5, 8);
  assert_ok(rf_fill_constant(&t->args.d_logits, 0.5F));
  assert_ok(rf_fill_constant(&t->args.d_out, 0));
  assert_ok(rafter_moe_backward(rig.context, &t->args, NULL));
  const rafter_tensor d_bias = fetch(&t->args.d_router_bias);
  for (int e = 0; e < 8; e++) assert_true(value_at(&d_bias, e) == 2.5);
}

static void routing_alone_has_a_known_gradient(void **state) {
  const rafter_routing routing = {RAFTER_ARGS(rafter_routing), .top_k = 2, .renormalize = 1};
  const rafter_route_args forward = {RAFTER_ARGS(rafter_route_args),
                                     .logits = new_matrix(RAFTER_F32, 1, 3),
                                     .routing = &routing,
                                     .ids = new_matrix(RAFTER_I32, 1, 2),
                                     .weights = new_matrix(RAFTER_F32, 1, 2),
                                     .backend = rig.backend};
  rafter_route_backward_args args = {RAFTER_ARGS(rafter_route_backward_args), .forward = &forward,
                                     .d_weights = new_matrix(RAFTER_F32, 1, 2),
                                     .d_logits = new_matrix(RAFTER_F32, 1, 3),
                                     .backend = rig.backend};
  set_values(&forward.logits, (double[]){0, -1, log(3)}); /* The weights are 3/4 and 1/4. */
  set_values(&args.d_weights, (double[]){16, 0});
  assert_ok(rafter_route(rig.context, &forward, NULL));
  assert_ok(rafter_route_backward_workspace_size(rig.context, &args, &args.workspace_size));
  assert_ok(rf_arena_take(rig.memory, "the workspace", args.workspace_size, &args.workspace));
  assert_ok(rafter_route_backward(rig.context, &args, NULL));
  const rafter_tensor d_logits = fetch(&args.d_logits);
  for (int e = 0; e < 3; e++) assert_near(value_at(&d_logits, e), 3 * (e - 1), 1e-5);
}

/* `change` is a statement on `t`, its `args` or their `forward`. */
#define assert_change_refused(change, status, words)                                               \
  do {                                                                                             \
    rf_moe_training *t = with_every_part(4);                                                       \
    rafter_moe_backward_args *args = &t->args;                                                     \
    rafter_moe_args *forward = &t->layer.args;                                                     \
    const rafter_tensor d_x = args->d_x, before = fetch(&d_x);                                     \
    (void)forward;                                                                                 \
    change;                                                                                        \
    assert_refused(rafter_moe_backward(rig.context, args, NULL), RAFTER_##status##_ARGUMENT,       \
                   words);                                                                         \
    const rafter_tensor after = fetch(&d_x);                                                       \
    assert_same_bits(&after, &before);                                                             \
  } while (0)

static void bad_calls_are_refused(void **state) {
  const rafter_tensor absent = {0};
  assert_change_refused(args->forward = NULL, INVALID, "forward is NULL");
  assert_change_refused(forward->logits = absent, INVALID, "forward has no logits");
  assert_change_refused(args->flags = 2, INVALID, "flags is 0x2");
  assert_change_refused(args->d_out = absent, INVALID, "d_out");
  assert_change_refused(args->d_out.shape[0] = 3, INVALID, "d_out has shape [3, 32]");
  assert_change_refused(args->d_x = args->d_out, INVALID, "overlaps");
  assert_change_refused(t->d_experts.down = t->layer.experts.down, INVALID, "overlaps");
  assert_change_refused(t->d_experts.down.dtype = RAFTER_F32, INVALID, "d_experts.down has dtype");
  assert_change_refused(t->d_shared.gate_up.shape[0] = 8, INVALID, "d_shared.gate_up has shape");
  assert_change_refused(t->layer.experts.down_bias = absent, INVALID,
                        "d_experts.down_bias is given");
  assert_change_refused(args->d_router_input = args->d_x, INVALID, "d_router_input is given");
  assert_change_refused(args->workspace_size--, INVALID, "workspace");
  if (rf_is_gpu(rig.device))
    assert_change_refused(forward->preactivations = absent, INVALID, "no preactivations");
}

static void quantised_weights_have_no_gradient(void **state) {
  rf_moe_training t;
  size_t size = 0;
  rf_moe_spec spec = {SIZES(4, 4, 2, 128, 128), .format = RF_EXPERTS_NVFP4};
  rf_moe_training_outline(rig.device, &spec, &t);
  t.d_experts.down = t.args.d_x;
  assert_refused(rafter_moe_backward_workspace_size(rig.context, &t.args, &size),
                 RAFTER_UNSUPPORTED_ARGUMENT,
                 "d_experts.down is given, but the weights are quantised");
  spec.format = RF_EXPERTS_FP8_BLOCKS;
  rf_moe_training_outline(rig.device, &spec, &t);
  t.layer.args.preactivations = (rafter_tensor){0};
  assert_refused(rafter_moe_backward_workspace_size(rig.context, &t.args, &size),
                 RAFTER_UNSUPPORTED_ARGUMENT, "fp8 experts");
}

/* Plans the call for a GPU that need not be there, and returns its workspace's size. */
static size_t plan_for(int target, rf_moe_spec spec, uint32_t flags) {
  const rafter_context context = {.device = {RAFTER_DEVICE_CUDA, target},
                                  .gpu = *test_targets[target].gpu};
  rf_moe_training t;
  rf_moe_training_outline(context.device, &spec, &t);
  t.args.backend = test_targets[target].backend;
  t.args.flags = flags;
  char text[1024];
  size_t size = 0;
  assert_ok(rafter_moe_backward_describe(&context, &t.args, text, sizeof text));
  assert_non_null(strstr(text, t.args.backend == RAFTER_BACKEND_SM90 ? "d_gate_up by sm90"
                                                                     : "d_gate_up by sm80"));
  assert_ok(rafter_moe_backward_workspace_size(&context, &t.args, &size));
  return size;
}

static void the_workspace_grows_with_the_tokens_and_shrinks_in_place(void **state) {
  const rf_moe_spec models[] = {{SIZES(0, 8, 2, 4096, 14336)},
                                {SIZES(0, 128, 8, 2048, 768), .shared = 512, .shared_gate = true}};
  for (int target = 0; target < test_target_count; target++)
    for (int i = 0; i < RF_COUNT(models); i++) {
      size_t before[2] = {0};
      for (rf_moe_spec spec = models[i]; spec.tokens < 1 << 18;) {
        spec.tokens = 3 * spec.tokens + 1;
        for (uint32_t flags = 0; flags <= RAFTER_MOE_BACKWARD_IN_PLACE; flags++) {
          const size_t size = plan_for(target, spec, flags);
          assert_true(size >= before[flags]);
          before[flags] = size;
        }
        assert_true(before[RAFTER_MOE_BACKWARD_IN_PLACE] < before[0]);
      }
    }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      backend_test(the_suite_passes),
      backend_test(empty_experts_and_skipped_tokens_get_zeros),
      backend_test(without_tokens_every_gradient_is_zero),
      backend_test(a_gradient_alone_has_the_bits_of_all_together),
      backend_test(a_loss_on_the_logits_reaches_the_router),
      backend_test(routing_alone_has_a_known_gradient),
      backend_test(bad_calls_are_refused),
      backend_test(quantised_weights_have_no_gradient),
      backend_test(the_workspace_grows_with_the_tokens_and_shrinks_in_place),
  };
  return run_on_each_backend(RF_OP_MOE_BACKWARD, tests, RF_COUNT(tests));
}
