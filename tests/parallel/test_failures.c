/* Bad arguments, ranks that disagree, and ranks that never come. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fixture.h"
#include "parallel/clock.h"
#include "parallel/nccl.h"

enum { IMPATIENT_MS = 1000, SLACK_MS = 5000 };

static world *small_world(int ranks) {
  return make_world((world_spec){
      ranks,
      {6, 6, 6},
      .chunks = 2,
      .layer = {.experts = 6, .top_k = 2, .hidden = 32, .intermediate = 16, .shared = 16}});
}

static void assert_failed(const rank_call *rank, const char *words) {
  assert_int_equal(rank->status, RAFTER_PEER_ERROR);
  if (!strstr(rank->message, words)) fail_msg("\"%s\" lacks \"%s\"", rank->message, words);
  const rafter_tensor out = fetch(&rank->args.out);
  for (int64_t i = 0; i < rf_element_count(&out); i++) assert_true(isnan(value_at(&out, i)));
  assert_refused(call_rank(rank), RAFTER_PEER_ERROR, words);
}

static void assert_all_fail(world *w, const char *words) {
  open_world(w);
  run_world(w);
  for (int r = 0; r < w->size; r++) assert_failed(&w->ranks[r], words);
  close_world(w);
}

static void test_disagreements(void **state) {
  world *w = small_world(3);
  w->ranks[1].config.max_tokens = 10;
  assert_all_fail(w, "max_tokens is");

  w = small_world(2);
  w->ranks[0].config.chunks = 3;
  assert_all_fail(w, "chunks is");

  w = small_world(2);
  w->ranks[1].shard.activation = RAFTER_GEGLU;
  assert_all_fail(w, "geglu on rank 1");

  w = small_world(3);
  w->ranks[2].shard.gate_up.shape[1] = 16;
  w->ranks[2].shard.down.shape[2] = 8;
  assert_all_fail(w, "8 on rank 2");
}

static void test_a_rank_that_stops_calling(void **state) {
  world *w = small_world(3);
  for (int r = 0; r < 3; r++) w->ranks[r].config.timeout_ms = IMPATIENT_MS;
  open_world(w);
  w->ranks[1].absent = true;
  const int64_t start = rf_now_ns();
  run_world(w);
  assert_in_range((rf_now_ns() - start) / RF_NS_PER_MS, IMPATIENT_MS, IMPATIENT_MS + SLACK_MS);
  assert_failed(&w->ranks[0], "rank 0 waited 1000 ms for rank 1");
  assert_failed(&w->ranks[2], "rank 2 waited 1000 ms for rank 1");

  /* It finds their greetings when it comes after all, and then nothing more. */
  for (int r = 0; r < 3; r++) w->ranks[r].absent = r != 1;
  run_world(w);
  assert_failed(&w->ranks[1], "rank 1 waited 1000 ms");
  close_world(w);
}

static void test_a_refused_call_does_not_count(void **state) {
  world *w = small_world(2);
  open_world(w);
  const rank_call *good = &w->ranks[1];
  rank_call bad = *good;
  bad.args.experts = &w->whole.experts;
  assert_refused(call_rank(&bad), RAFTER_INVALID_ARGUMENT,
                 "holds 6 experts; rank 1 of 2 must hold 3, from expert 3 on");
  bad.args = w->whole.args;
  bad.args.experts = &good->shard;
  assert_refused(call_rank(&bad), RAFTER_INVALID_ARGUMENT, "max_tokens 6");
  bad = *good;
  bad.args.workspace_size--;
  assert_refused(call_rank(&bad), RAFTER_INVALID_ARGUMENT, "workspace");
  bad = *good;
  bad.args.router.shape[0] = 3;
  assert_refused(call_rank(&bad), RAFTER_INVALID_ARGUMENT, "router");
  bad = *good;
  bad.args.preactivations = new_matrix(RAFTER_BF16, 12, 32);
  assert_refused(call_rank(&bad), RAFTER_UNSUPPORTED_ARGUMENT, "no backward pass");
  assert_refused(rafter_parallel_moe(good->handle, NULL, NULL), RAFTER_INVALID_ARGUMENT, "args");
  assert_refused(rafter_parallel_moe(NULL, &good->args, NULL), RAFTER_INVALID_ARGUMENT, "parallel");
  assert_world_is_right(w);
  close_world(w);
}

#define assert_config_refused(change, words)                                                       \
  do {                                                                                             \
    rafter_parallel_config c = w->ranks[0].config;                                                 \
    rafter_parallel *handle = NULL;                                                                \
    (change);                                                                                      \
    assert_refused(rafter_parallel_create(rig.context, &c, &handle), RAFTER_INVALID_ARGUMENT,      \
                   words);                                                                         \
    assert_null(handle);                                                                           \
  } while (0)

static void test_bad_configurations(void **state) {
  world *w = small_world(2);
  open_world(w);
  void *same[] = {w->buffers[0], w->buffers[0]};
  void *unaligned[] = {w->buffers[0], (char *)w->buffers[1] + 4};
  assert_config_refused(c.rank = 2, "rank is 2; it must be from 0 to 1");
  assert_config_refused(c.ranks = 0, "ranks is 0");
  assert_config_refused(c.experts = 1, "experts is 1; it must be from 2");
  assert_config_refused(c.max_tokens = INT32_MAX, "max_tokens");
  assert_config_refused(c.chunks = RAFTER_MAX_CHUNKS + 1, "chunks");
  assert_config_refused(c.reserved_sms = -1, "reserved_sms");
  assert_config_refused(c.timeout_ms = -1, "timeout_ms");
  assert_config_refused(c.buffer_size--, "buffer_size");
  assert_config_refused(c.buffers = NULL, "both NULL");
  assert_config_refused(c.communicator = w, "both given");
  assert_config_refused(c.buffers = same, "overlaps");
  assert_config_refused(c.buffers = unaligned, "multiple of 16");
  close_world(w);
}

static void test_a_missing_nccl_is_named(void **state) {
  setenv("RAFTER_NCCL", "./no-such-nccl.so", 1);
  assert_refused(rf_nccl_check(&rig, 0, 1, 0), RAFTER_FILE_ERROR, "no-such-nccl.so");
}

int main(void) {
  let_ranks_share_the_process();
  const struct CMUnitTest tests[] = {
      backend_test(test_disagreements),
      backend_test(test_a_rank_that_stops_calling),
      backend_test(test_a_refused_call_does_not_count),
      backend_test(test_bad_configurations),
      backend_test(test_a_missing_nccl_is_named),
  };
  return run_on_each_backend(RF_OP_MOE, tests, RF_COUNT(tests));
}
