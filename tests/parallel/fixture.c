#include "fixture.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#if RAFTER_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

enum { CHECKED_TOKENS = 48, PATIENT_MS = 20000 };

/* Made before any rank waits, and kept: making or ending a stream may wait for running kernels. */
static rafter_stream stream_for(int rank) {
  static rafter_stream streams[MOST_RANKS];
#if RAFTER_WITH_CUDA
  if (rf_is_gpu(rig.device) && !streams[rank])
    assert_int_equal(
        cudaStreamCreateWithFlags((cudaStream_t *)&streams[rank], cudaStreamNonBlocking), 0);
#endif
  return streams[rank];
}

static void narrow(rafter_tensor *tensor, int first, int count) {
  if (rf_present(tensor)) *tensor = rf_slice(tensor, 0, first, count);
}

static void narrow_weights(rafter_tensor *weights, rafter_quantization *own, int first, int count) {
  narrow(weights, first, count);
  if (!weights->quantization) return;
  *own = *weights->quantization;
  weights->quantization = own;
  narrow(&own->block_scales, first, count);
  narrow(&own->global_scale, first, count);
}

static void take_shard(const world *w, rank_call *rank) {
  const rafter_parallel_config *c = &rank->config;
  const int first = rafter_parallel_first_expert(c->experts, c->ranks, c->rank);
  const int count = rafter_parallel_first_expert(c->experts, c->ranks, c->rank + 1) - first;
  rank->shard = w->whole.experts;
  rank->args.experts = &rank->shard;
  narrow_weights(&rank->shard.gate_up, &rank->quantizations[0], first, count);
  narrow_weights(&rank->shard.down, &rank->quantizations[1], first, count);
  narrow(&rank->shard.gate_up_bias, first, count);
  narrow(&rank->shard.down_bias, first, count);
}

world *make_world(world_spec spec) {
  world *w = NULL;
  assert_ok(rf_arena_take(rig.host, "a world", sizeof *w, (void *)&w));
  *w = (world){.size = spec.ranks};
  int most = 1;
  for (int r = 0; r < spec.ranks; r++) {
    spec.layer.tokens += spec.tokens[r];
    most = (int)rf_max(most, spec.tokens[r]);
  }
  assert_ok(rf_moe_make(&rig, &spec.layer, 1, &w->whole));
  for (int r = 0, first = 0; r < spec.ranks; first += spec.tokens[r++]) {
    rank_call *rank = &w->ranks[r];
    rank->config = (rafter_parallel_config){RAFTER_ARGS(rafter_parallel_config),
                                            .buffers = w->buffers,
                                            .rank = r,
                                            .ranks = spec.ranks,
                                            .experts = spec.layer.experts,
                                            .top_k = spec.layer.top_k,
                                            .hidden = spec.layer.hidden,
                                            .max_tokens = most,
                                            .chunks = spec.chunks,
                                            .reserved_sms = spec.reserved_sms,
                                            .timeout_ms = PATIENT_MS};
    rafter_moe_args *args = &rank->args;
    *args = w->whole.args;
    rafter_tensor *const own[] = {&args->x, &args->router_input, &args->out, &args->ids,
                                  &args->weights};
    for (int i = 0; i < RF_COUNT(own); i++) narrow(own[i], first, spec.tokens[r]);
    take_shard(w, rank);
    rank->stream = stream_for(r);
  }
  return w;
}

static void take_workspace(rank_call *rank) {
  rafter_moe_args *args = &rank->args;
  const rafter_experts_args experts = rf_experts_args_of(args);
  assert_ok(
      rf_present(&args->router)
          ? rafter_parallel_moe_workspace_size(rank->handle, args, &args->workspace_size)
          : rafter_parallel_experts_workspace_size(rank->handle, &experts, &args->workspace_size));
  assert_ok(rf_arena_take(rig.memory, "a workspace", args->workspace_size, &args->workspace));
}

void open_world(world *w) {
  for (int r = 0; r < w->size; r++) {
    size_t *size = &w->ranks[r].config.buffer_size;
    assert_ok(rafter_parallel_buffer_size(&w->ranks[r].config, size));
    /* Twice the size keeps ranks that disagree apart, and a test looks at the second half. */
    assert_ok(rf_arena_take(rig.memory, "a symmetric buffer", 2 * *size, &w->buffers[r]));
  }
  for (int r = 0; r < w->size; r++) {
    assert_ok(rafter_parallel_create(rig.context, &w->ranks[r].config, &w->ranks[r].handle));
    take_workspace(&w->ranks[r]);
  }
}

static void assert_buffer_held_all(const world *w, int rank) {
  const int64_t size = (int64_t)w->ranks[rank].config.buffer_size;
  const rafter_tensor beyond =
      rafter_tensor_contiguous((char *)w->buffers[rank] + size, RAFTER_U8, rig.device, 1, &size);
  const uint8_t *bytes = fetch(&beyond).data;
  for (int64_t i = 0; i < size; i++)
    if (bytes[i] != RF_POISON) fail_msg("rank %d's buffer was overrun", rank);
}

void close_world(const world *w) {
  for (int r = 0; r < w->size; r++) rafter_parallel_destroy(w->ranks[r].handle);
  for (int r = 0; r < w->size; r++) assert_buffer_held_all(w, r);
  assert_guards_intact();
}

rafter_status call_rank(const rank_call *rank) {
  if (rf_present(&rank->args.router))
    return rafter_parallel_moe(rank->handle, &rank->args, rank->stream);
  const rafter_experts_args experts = rf_experts_args_of(&rank->args);
  return rafter_parallel_experts(rank->handle, &experts, rank->stream);
}

static void note(rank_call *rank, rafter_status status) {
  rank->status = status;
  snprintf(rank->message, sizeof rank->message, "%s", status ? rafter_last_error() : "");
}

static void *run_rank(void *argument) {
  rank_call *rank = argument;
  note(rank, rank->absent ? RAFTER_OK : call_rank(rank));
  return NULL;
}

void run_world(world *w) {
  /* Not NaN, which is what a failed call must write. */
  assert_ok(rf_fill_constant(&w->whole.args.out, 1000));
  assert_ok(rf_synchronize(rig.device));
  pthread_t threads[MOST_RANKS];
  for (int r = 0; r < w->size; r++)
    assert_int_equal(pthread_create(&threads[r], NULL, run_rank, &w->ranks[r]), 0);
  for (int r = 0; r < w->size; r++) pthread_join(threads[r], NULL);
  assert_ok(rf_synchronize(rig.device));
  for (int r = 0; r < w->size; r++)
    if (w->ranks[r].status == RAFTER_OK)
      note(&w->ranks[r], rafter_parallel_status(w->ranks[r].handle));
}

void assert_world_is_right(world *w) {
  run_world(w);
  for (int r = 0; r < w->size; r++)
    if (w->ranks[r].status != RAFTER_OK) fail_msg("rank %d: %s", r, w->ranks[r].message);
  rf_moe_expected *expected = NULL;
  rf_outcome outcome = {.plan = "across ranks"};
  assert_ok(rf_moe_expect(&rig, &w->whole.args, CHECKED_TOKENS, &expected));
  rf_moe_allow_rounding(expected);
  assert_ok(rf_moe_compare(&rig, expected, &w->whole.args.out, &outcome.comparison));
  assert_true(outcome.comparison.count > 0);
  assert_passed("the layer", &outcome);
}

void let_ranks_share_the_process(void) {
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
}
