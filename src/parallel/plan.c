#include "parallel/plan.h"

#include <math.h>

#include "gemm/workspace.h"
#include "parallel/clock.h"

static rf_dense_matrix matrix_at(void *data, rafter_dtype dtype, int64_t row_bytes) {
  return (rf_dense_matrix){
      .data = data, .dtype = dtype, .row_stride = row_bytes * 8 / rafter_dtype_bits(dtype)};
}

static void *take_words(rf_workspace *memory, int64_t count) { return rf_take(memory, count * 4); }

/* The ids and weights go where the caller wants them, or else to the workspace. */
static rf_route_problem take_choices(rf_workspace *memory, rf_route_problem route) {
  const rf_dense_matrix ids = rf_take_matrix(memory, RAFTER_I32, route.tokens, route.top_k);
  const rf_dense_matrix weights = rf_take_matrix(memory, RAFTER_F32, route.tokens, route.top_k);
  if (!route.ids.dtype) route.ids = ids;
  if (!route.weights.dtype) route.weights = weights;
  return route;
}

/* The layer's own sort, with destinations for its experts. */
static rf_dispatch take_sort(rf_workspace *memory, const rf_partition *p, int64_t tokens) {
  const int slots = (int)tokens * p->top_k, destinations = p->chunks * p->ranks;
  rf_dispatch d = {.route = {.tokens = tokens, .experts = destinations, .top_k = p->top_k},
                   .slots = slots,
                   .chunks = rf_dispatch_chunks(slots)};
  d.route.ids = rf_take_matrix(memory, RAFTER_I32, tokens, p->top_k);
  d.chunk_counts = take_words(memory, (int64_t)d.chunks * destinations);
  d.ends = take_words(memory, destinations + 1);
  d.rows = take_words(memory, slots);
  d.sources = take_words(memory, slots);
  return d;
}

static void take_traffic(rf_workspace *memory, const rafter_parallel *parallel, rf_exchange *e) {
  const rf_partition *p = &e->partition;
  const int64_t tokens = e->route.tokens;
  const int turns = (int)rf_min(RF_TURNS, p->chunks);
  e->received = rf_take(memory, p->ranks * (int64_t)sizeof(rf_greeting));
  for (int turn = 0; turn < turns; turn++)
    e->results[turn] = rf_take(memory, rf_inbox_rows(p) * rf_row_bytes(p));
  if (!parallel->communicator) {
    e->admitted_ids = take_words(memory, rf_inbox_rows(p) * p->top_k);
    e->returns = parallel->buffer + rf_returns_offset(p);
    return;
  }
  e->sent = rf_take(memory, p->ranks * (int64_t)sizeof(rf_greeting));
  e->outbox = rf_take(memory, rf_chunk_tokens(p, tokens) * rf_fan_out(p) * rf_record_bytes(p));
  e->returns = rf_take(memory, tokens * rf_fan_out(p) * rf_row_bytes(p));
  for (int turn = 0; turn < turns; turn++)
    e->inboxes[turn] = rf_take(memory, rf_inbox_rows(p) * rf_record_bytes(p));
}

static rf_exchange take_exchange(rf_workspace *memory, const rafter_parallel *parallel,
                                 const rf_moe_problem *layer) {
  const rf_partition *p = &parallel->partition;
  rf_exchange e = {.partition = *p,
                   .terms = {[RF_TERM_PROTOCOL] = RF_PROTOCOL_VERSION,
                             [RF_TERM_RANKS] = p->ranks,
                             [RF_TERM_EXPERTS] = p->experts,
                             [RF_TERM_TOP_K] = p->top_k,
                             [RF_TERM_HIDDEN] = p->hidden,
                             [RF_TERM_MAX_TOKENS] = p->max_tokens,
                             [RF_TERM_CHUNKS] = p->chunks,
                             [RF_TERM_DTYPE] = layer->x.dtype,
                             [RF_TERM_INTERMEDIATE] = (int32_t)layer->experts.down.k,
                             [RF_TERM_ACTIVATION] = layer->experts.gate_up.activation,
                             [RF_TERM_WEIGHT_ON_INPUT] = layer->weight_on_input},
                   .x = layer->x,
                   .state = parallel->state,
                   .board = parallel->board,
                   .timeout_ns = (int64_t)parallel->timeout_ms * RF_NS_PER_MS,
                   .copy_blocks = parallel->reserved_sms ? parallel->reserved_sms
                                                         : parallel->context.gpu.sm_count};
  e.route = take_choices(memory, layer->route);
  e.sorted = take_sort(memory, p, layer->route.tokens);
  take_traffic(memory, parallel, &e);
  return e;
}

/* Every row of these has the same values. */
static rf_dense_matrix trust_of(rf_rank_state *state) {
  return matrix_at(state->trust, RAFTER_F32, 0);
}

/* A layer of one expert that every token takes. A gate is that layer's router. */
static rf_moe_problem shared_layer(const rf_moe_problem *layer, rf_rank_state *state) {
  rf_moe_problem shared = {.hidden = layer->hidden,
                           .x = layer->x,
                           .out = layer->out,
                           .router = layer->shared_gate,
                           .route = {.tokens = layer->has_shared ? layer->route.tokens : 0,
                                     .experts = 1,
                                     .top_k = 1,
                                     .score = RAFTER_SCORE_SIGMOID,
                                     .routed_scale = 1},
                           .experts = layer->shared,
                           .backend = layer->backend};
  if (!shared.router.outputs) {
    shared.route.ids = matrix_at(&state->zero, RAFTER_I32, 0);
    shared.route.weights = trust_of(state);
  }
  return shared;
}

rf_moe_problem rf_shard_layer(const rf_rank_plan *plan, int chunk, const rf_arrivals *arrivals) {
  const rf_partition *p = &plan->exchange.partition;
  const rafter_dtype dtype = plan->exchange.x.dtype;
  const int64_t pitch = rf_record_bytes(p);
  rf_moe_problem shard = plan->shard;
  shard.x = matrix_at(arrivals->records, dtype, pitch);
  shard.out = matrix_at(plan->exchange.results[chunk % RF_TURNS], dtype, rf_row_bytes(p));
  shard.route.tokens = arrivals->rows;
  shard.route.ids = arrivals->ids
                        ? matrix_at(arrivals->ids, RAFTER_I32, 4 * p->top_k)
                        : matrix_at(arrivals->records + rf_ids_offset(p), RAFTER_I32, pitch);
  shard.route.weights = matrix_at(arrivals->records + rf_weights_offset(p), RAFTER_F32, pitch);
  if (arrivals->rows)
    shard.skipped_share = fmax(0, 1 - arrivals->likely_slots / (double)(arrivals->rows * p->top_k));
  return shard;
}

void rf_plan_rank(const rafter_parallel *parallel, const rf_moe_problem *layer,
                  rf_rank_plan *plan) {
  const rf_partition *p = &parallel->partition;
  const rf_exchange *e = &plan->exchange;
  rf_workspace memory = {layer->workspace, 0};
  plan->exchange = take_exchange(&memory, parallel, layer);

  plan->routing = (rf_moe_problem){.hidden = layer->hidden,
                                   .x = layer->x,
                                   .router = layer->router,
                                   .route = e->route,
                                   .backend = layer->backend};
  if (!layer->router.outputs) plan->routing.route.tokens = 0;
  plan->shared = shared_layer(layer, parallel->state);
  plan->shard = (rf_moe_problem){.hidden = layer->hidden,
                                 .route = {.experts = rf_own_experts(p), .top_k = p->top_k},
                                 .experts = layer->experts,
                                 .weight_on_input = layer->weight_on_input,
                                 .backend = layer->backend};
  /* Any address serves for planning. */
  const rf_arrivals full = {.rows = rf_inbox_rows(p),
                            .likely_slots = (double)rf_peer_rows(p) * p->top_k,
                            .records = rf_next_address(&memory)};
  plan->shard = rf_shard_layer(plan, 0, &full);
  plan->sum = (rf_combine){.tokens = layer->route.tokens,
                           .hidden = layer->hidden,
                           .top_k = p->top_k,
                           .rows = e->sorted.rows,
                           .weights = trust_of(parallel->state),
                           .routed = matrix_at(e->returns, layer->x.dtype, rf_row_bytes(p)),
                           .out = layer->out};
  if (layer->has_shared) plan->sum.addends[0] = layer->out;

  rf_moe_problem *const layers[] = {&plan->routing, &plan->shared, &plan->shard};
  int64_t scratch = 0;
  for (int i = 0; i < RF_COUNT(layers); i++) {
    layers[i]->workspace = rf_next_address(&memory);
    scratch = rf_max(scratch, (int64_t)rf_moe_workspace_bytes(&parallel->context.gpu, layers[i]));
  }
  plan->workspace_bytes = memory.used + (size_t)scratch;
}
