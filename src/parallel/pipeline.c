/* The order of a call on its two streams. With three chunks:
 *
 *   caller's    route, sort | shared expert     | compute 0  | compute 1            | compute 2 |
 *   transfers               | greet, dispatch 0 | dispatch 1 | return 0, dispatch 2 | return 1  |
 *
 * and then the last chunk returns, the call settles, and the caller's stream sums. */
#include "parallel/plan.h"

typedef struct pipeline {
  const rafter_parallel *parallel;
  const rf_rank_plan *plan;
  /* They are the same where nothing could overlap. */
  rafter_stream computing, transfers;
} pipeline;

static bool overlaps(const pipeline *p) { return p->computing != p->transfers; }

/* What is queued on `to` from now on comes after what `from` holds now. */
static rafter_status hand_over(const pipeline *p, rf_event event, rafter_stream from,
                               rafter_stream to) {
  if (!overlaps(p)) return RAFTER_OK;
  RF_TRY(RF_WITH_CUDA(rf_record(&p->parallel->streams, event, from)));
  return RF_WITH_CUDA(rf_follow(&p->parallel->streams, event, to));
}

static rafter_status run_layer(const pipeline *p, const rf_moe_problem *layer) {
  rf_moe_plan plan;
  RF_TRY(rf_moe_choose(&p->parallel->context, layer, &plan));
  return rf_moe_run(&p->parallel->context, layer, &plan, p->computing);
}

/* On Hopper a GEMM lets the next kernel start early, and its blocks would sit waiting on the very
 * SMs that the GEMM left free. */
static rafter_status run_layer_beside_transfers(const pipeline *p, const rf_moe_problem *layer) {
  if (!overlaps(p) || !p->parallel->reserved_sms || layer->backend != RAFTER_BACKEND_SM90)
    return run_layer(p, layer);
  rf_moe_plan plan, one;
  RF_TRY(rf_moe_choose(&p->parallel->context, layer, &plan));
  one.step_count = 1;
  for (int i = 0; i < plan.step_count; i++) {
    one.steps[0] = plan.steps[i];
    RF_TRY(rf_moe_run(&p->parallel->context, layer, &one, p->computing));
    if (plan.steps[i].kind == RF_STEP_GEMM) RF_TRY(RF_WITH_CUDA(rf_queue_separator(p->computing)));
  }
  return RAFTER_OK;
}

static rafter_status sort(const pipeline *p) {
  const rf_exchange *e = &p->plan->exchange;
  if (e->route.tokens == 0) return RAFTER_OK;
  if (rf_on_host(p->parallel)) {
    rf_sort_on_host(e);
    return RAFTER_OK;
  }
  RF_TRY(RF_WITH_CUDA(rf_address_launch(e, p->computing)));
  const bool chained = p->plan->shard.backend == RAFTER_BACKEND_SM90;
  return RF_WITH_CUDA(rf_dispatch_launch(&e->sorted, chained, p->computing));
}

static rafter_status sum(const pipeline *p) {
  if (p->plan->sum.tokens == 0) return RAFTER_OK;
  if (!rf_on_host(p->parallel))
    return RF_WITH_CUDA(rf_combine_launch(&p->plan->sum, false, p->computing));
  rf_sum_on_host(&p->plan->sum);
  return RAFTER_OK;
}

static rafter_status run_chunk(const pipeline *p, int chunk) {
  const rf_transport *transport = p->parallel->transport;
  const rf_exchange *e = &p->plan->exchange;
  RF_TRY(hand_over(p, RF_EVENT_ARRIVED, p->transfers, p->computing));
  if (chunk > 0) RF_TRY(transport->give_back(p->parallel, e, chunk - 1, p->transfers));
  if (chunk + 1 < e->partition.chunks)
    RF_TRY(transport->dispatch(p->parallel, e, chunk + 1, p->transfers));
  rf_arrivals arrivals;
  RF_TRY(transport->admit(p->parallel, e, chunk, &arrivals, p->computing));
  const rf_moe_problem shard = rf_shard_layer(p->plan, chunk, &arrivals);
  RF_TRY(run_layer_beside_transfers(p, &shard));
  return hand_over(p, RF_EVENT_COMPUTED, p->computing, p->transfers);
}

static rafter_status exchange(const pipeline *p) {
  const rf_transport *transport = p->parallel->transport;
  const rf_exchange *e = &p->plan->exchange;
  RF_TRY(run_layer_beside_transfers(p, &p->plan->shared));
  RF_TRY(transport->greet(p->parallel, e, p->transfers));
  RF_TRY(transport->dispatch(p->parallel, e, 0, p->transfers));
  for (int chunk = 0; chunk < e->partition.chunks; chunk++) RF_TRY(run_chunk(p, chunk));
  RF_TRY(transport->give_back(p->parallel, e, e->partition.chunks - 1, p->transfers));
  return transport->settle(p->parallel, e, p->transfers);
}

static rafter_status run(const pipeline *p) {
  RF_TRY(run_layer(p, &p->plan->routing));
  RF_TRY(sort(p));
  RF_TRY(hand_over(p, RF_EVENT_SORTED, p->computing, p->transfers));
  const rafter_status status = exchange(p);
  /* Also after a failure, since the caller will reuse the workspace in its stream's order. */
  RF_TRY(hand_over(p, RF_EVENT_SETTLED, p->transfers, p->computing));
  return status == RAFTER_OK ? sum(p) : status;
}

static rafter_status run_on_gpu(rafter_parallel *parallel, const rf_rank_plan *plan,
                                rafter_stream stream) {
  const rf_streams *streams = &parallel->streams;
  bool capturing = false;
  RF_TRY(RF_WITH_CUDA(rf_is_capturing(stream, &capturing)));
  if (capturing && parallel->communicator)
    return RF_UNSUPPORTED("the stream is being captured, but the NCCL transport reads counts on "
                          "the host; the symmetric transport can be captured");
  if (!capturing) RF_TRY(RF_WITH_CUDA(rf_follow(streams, RF_EVENT_FINISHED, stream)));
  const bool has_overlap = parallel->partition.chunks > 1 || plan->shared.route.tokens;
  rafter_status status =
      run(&(pipeline){parallel, plan, stream, has_overlap ? streams->transfers : stream});
  if (status != RAFTER_OK) status = rf_break(parallel, status);
  if (!capturing) RF_TRY(RF_WITH_CUDA(rf_record(streams, RF_EVENT_FINISHED, stream)));
  return status;
}

rafter_status rf_run_rank(rafter_parallel *parallel, const rf_rank_plan *plan,
                          rafter_stream stream) {
  if (rf_on_host(parallel)) {
    RF_TRY(run(&(pipeline){parallel, plan, NULL, NULL}));
    return rafter_parallel_status(parallel);
  }
  int previous = 0;
  RF_TRY(rf_gpu_enter(parallel->context.device.index, &previous));
  const rafter_status status = run_on_gpu(parallel, plan, stream);
  rf_gpu_leave(parallel->context.device.index, previous);
  return status;
}
