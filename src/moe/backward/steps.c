/* The backward pass on a GPU. docs/training.md derives it. */
#include <math.h>

#include "moe/backward/problem.h"
#include "moe/plan.h"

typedef struct step_names {
  const char *d_middle, *activation, *d_down, *d_down_bias, *d_gate_up_bias, *d_input, *d_gate_up;
} step_names;

#define STEP_NAMES(of)                                                                             \
  {of "d_middle",       of "activation", of "d_down",   of "d_down_bias",                          \
   of "d_gate_up_bias", of "d_input",    of "d_gate_up"}

/* The routed experts, or the shared one. */
typedef struct mlp_pass {
  step_names names;
  const rf_mlp *mlp;
  const rf_mlp_gradients *d;
  rf_slots slots;
  bool weight_on_input;
  rf_row_groups groups; /* Without ends for the shared expert. */
  uint32_t *tickets;    /* Optional; a counter for each grouped GEMM. */
  rf_dense_matrix d_out, d_preactivations;
} mlp_pass;

static void *take_words(rf_pass *pass, int64_t count) { return rf_take(&pass->memory, count * 4); }

static rf_dispatch add_dispatch(rf_pass *pass, const rf_route_problem *route) {
  const int slots = (int)route->tokens * route->top_k;
  rf_dispatch d = {.route = *route, .slots = slots, .chunks = rf_dispatch_chunks(slots)};
  d.chunk_counts = take_words(pass, (int64_t)d.chunks * route->experts);
  d.ends = take_words(pass, route->experts + 1);
  if (d.chunks) d.tickets = take_words(pass, RF_TICKET_COUNTERS);
  d.rows = take_words(pass, slots);
  d.sources = take_words(pass, slots);
  RF_PASS_LAUNCH(pass, "dispatch", rf_dispatch_launch, &d);
  pass->launches += d.chunks > 0;
  return d;
}

/* out = input * weights, where the forward pass took input * weights^T. */
static void multiply_back(rf_pass *pass, const char *name, const mlp_pass *m, bool is_down,
                          rf_dense_matrix input, rf_dense_matrix out) {
  const rf_gemm_problem *forward = is_down ? &m->mlp->down : &m->mlp->gate_up;
  const size_t mark = pass->memory.used;
  const rf_dense_matrix weights = rf_pass_weights(
      pass, is_down ? &m->d->given_down : &m->d->given_gate_up, forward, input.dtype);
  rf_product product = {m->groups.count, m->groups.rows,         forward->k, forward->n,
                        input,           rf_transposed(weights), .out = out};
  if (m->groups.ends) {
    const double likely = rf_likely_experts((int)m->groups.count, m->slots.top_k, m->slots.tokens);
    product.groups = (rf_gemm_groups){.ends = m->groups.ends,
                                      .grouped = true,
                                      .sources = is_down ? m->groups.sources : NULL,
                                      .source_rows = is_down ? m->slots.tokens : m->groups.rows,
                                      .likely_groups = llround(likely),
                                      .tickets = m->tickets ? &m->tickets[is_down] : NULL};
  }
  rf_pass_multiply(pass, name, product);
  rf_pass_release(pass, mark);
}

static rf_dense_matrix take_d_preactivations(rf_pass *pass, const rf_moe_backward_problem *p,
                                             const mlp_pass *m) {
  const rf_gemm_problem *gate_up = &m->mlp->gate_up;
  const bool too_long = rf_changes_order(gate_up->activation, gate_up->interleaved) &&
                        2 * gate_up->n > RF_MOST_REORDERED_BYTES;
  if (p->in_place && !too_long) return gate_up->preactivations;
  return rf_pass_take_matrix(pass, p->forward.x.dtype, m->groups.rows, gate_up->n);
}

/* The middle is last read before gate_up's gradient is written, so it may lie there. */
static rf_dense_matrix take_middle(rf_pass *pass, const rf_moe_backward_problem *p,
                                   const mlp_pass *m) {
  const rf_gemm_problem *gate_up = &m->mlp->gate_up;
  const rf_dense_matrix *room = &m->d->gate_up;
  const int64_t width = m->mlp->down.k, each = gate_up->n * gate_up->k;
  const bool contiguous = room->row_stride == (room->k_strided ? gate_up->n : gate_up->k) &&
                          (gate_up->batch == 1 || room->batch_stride == each);
  if (p->in_place && room->dtype && contiguous && rf_dense_is_aligned(room) &&
      m->groups.rows * width <= gate_up->batch * each)
    return (rf_dense_matrix){.data = room->data, .dtype = room->dtype, .row_stride = width};
  return rf_pass_take_matrix(pass, p->forward.x.dtype, m->groups.rows, width);
}

/* From d_out to d_preactivations, with the gradients of `down` on the way. */
static void add_down(rf_pass *pass, const rf_moe_backward_problem *p, const mlp_pass *m) {
  const rf_gemm_problem *gate_up = &m->mlp->gate_up, *down = &m->mlp->down;
  const size_t mark = pass->memory.used;
  rf_activation_gradient activation = {.slots = m->slots,
                                       .width = down->k,
                                       .hidden = down->n,
                                       .activation = gate_up->activation,
                                       .interleaved = gate_up->interleaved,
                                       .preactivations = gate_up->preactivations,
                                       .middle = take_middle(pass, p, m),
                                       .d_preactivations = m->d_preactivations,
                                       .d_out = m->d_out};
  if (m->weight_on_input)
    activation.slots.weights = activation.slots.d_weights = (rf_dense_matrix){0};
  if (activation.slots.d_weights.dtype) activation.down_bias = down->bias;
  if (m->d->down_bias.dtype) activation.row_weights = take_words(pass, m->groups.rows);
  multiply_back(pass, m->names.d_middle, m, true, m->d_out, activation.middle);
  if (m->groups.rows > 0)
    RF_PASS_LAUNCH(pass, m->names.activation, rf_activation_gradient_launch, &activation);
  rf_pass_outer(pass, m->names.d_down,
                (rf_outer_product){m->groups, down->k, down->n, activation.middle, m->d_out,
                                   rf_transposed(m->d->down)});
  rf_pass_sum_rows(pass, m->names.d_down_bias,
                   (rf_row_sums){m->groups, down->n, rf_as_any_matrix(m->d_out),
                                 activation.row_weights, m->d->down_bias});
  rf_pass_release(pass, mark);
}

/* Returns the gradient of each row's input, if d_x or a weight on the input needs it. */
static rf_dense_matrix add_mlp(rf_pass *pass, const rf_moe_backward_problem *p, mlp_pass m) {
  const rf_gemm_problem *gate_up = &m.mlp->gate_up;
  const rf_dense_matrix *x = &p->forward.x;
  m.d_preactivations = take_d_preactivations(pass, p, &m);
  add_down(pass, p, &m);

  const rf_row_groups sorted = {m.groups.count, m.groups.rows, m.groups.ends, NULL};
  rf_pass_sum_rows(pass, m.names.d_gate_up_bias,
                   (rf_row_sums){sorted, gate_up->n, rf_as_any_matrix(m.d_preactivations),
                                 .out = m.d->gate_up_bias});
  rf_dense_matrix d_input = {0};
  if (p->d_x.dtype || m.weight_on_input) {
    d_input = rf_pass_take_matrix(pass, x->dtype, m.groups.rows, gate_up->k);
    multiply_back(pass, m.names.d_input, &m, false, m.d_preactivations, d_input);
  }
  if (m.weight_on_input && m.groups.rows > 0) {
    const rf_input_weight_gradient weights = {m.slots, gate_up->k, gate_up->n,
                                              *x,      d_input,    m.d_preactivations};
    RF_PASS_LAUNCH(pass, "d_weights", rf_input_weight_gradient_launch, &weights);
  }
  rf_pass_outer(
      pass, m.names.d_gate_up,
      (rf_outer_product){m.groups, gate_up->n, gate_up->k, m.d_preactivations, *x, m.d->gate_up});
  return d_input;
}

/* The gradients of a router or of a shared expert's gate, from those of its 16-bit logits. */
static void add_logits(rf_pass *pass, const char *const names[3], const rf_logits_problem *f,
                       rf_dense_matrix d_logits, rf_dense_matrix d_weights, rf_dense_matrix d_x) {
  const rf_row_groups all = {.count = 1, .rows = f->tokens};
  rf_pass_outer(pass, names[0],
                (rf_outer_product){all, f->outputs, f->k, d_logits, f->x, d_weights});
  if (!d_x.dtype) return;
  const rf_dense_matrix weights = rf_pass_operand(
      pass, names[1],
      (rf_scaled_copy){1, f->outputs, f->k, rf_as_any_matrix(f->weights), .to.dtype = d_x.dtype});
  rf_pass_multiply(
      pass, names[2],
      (rf_product){1, f->tokens, f->k, f->outputs, d_logits, rf_transposed(weights), .out = d_x});
}

static void add_shared(rf_pass *pass, const rf_moe_backward_problem *p, rf_dense_matrix d_out,
                       rf_combine *combine) {
  const rf_moe_problem *f = &p->forward;
  const int64_t tokens = f->route.tokens;
  mlp_pass m = {STEP_NAMES("shared."),
                &f->shared,
                &p->shared,
                .slots = {.tokens = tokens, .top_k = 1},
                .groups = {.count = 1, .rows = tokens},
                .d_out = d_out};
  rf_logits_problem gate = f->shared_gate;
  if (gate.outputs) {
    m.slots.weights = gate.logits = rf_take_matrix(&pass->memory, RAFTER_F32, tokens, 1);
    m.slots.weights_are_logits = true;
    m.slots.d_weights = rf_pass_take_matrix(pass, f->x.dtype, tokens, 1);
    if (tokens > 0) RF_PASS_LAUNCH(pass, "shared_gate", rf_logits_launch, &gate);
  }
  combine->shared = add_mlp(pass, p, m);
  if (!gate.outputs) return;
  if (p->d_x.dtype) combine->addends[0] = rf_pass_take_matrix(pass, f->x.dtype, tokens, f->hidden);
  add_logits(pass, (const char *[]){"d_shared_gate", "shared_gate.round", "shared_gate.d_input"},
             &gate, m.slots.d_weights, p->d_shared_gate, combine->addends[0]);
}

static void add_route(rf_pass *pass, const rf_moe_backward_problem *p, rf_dense_matrix d_weights,
                      rf_dense_matrix d_logits) {
  const rf_route_problem *route = &p->forward.route;
  rf_route_gradient gradient = {*route, d_weights, p->more_d_weights, p->more_d_logits,
                                .d_logits = d_logits};
  if (p->d_expert_scales.dtype)
    gradient.d_scales = rf_pass_take_matrix(pass, RAFTER_F32, route->tokens, route->experts);
  if (route->tokens > 0) RF_PASS_LAUNCH(pass, "route", rf_route_gradient_launch, &gradient);
  const rf_row_groups all = {.count = 1, .rows = route->tokens};
  rf_pass_sum_rows(pass, "d_expert_scales",
                   (rf_row_sums){all, route->experts, rf_as_any_matrix(gradient.d_scales),
                                 .out = p->d_expert_scales});
}

static void add_router(rf_pass *pass, const rf_moe_backward_problem *p, rf_dense_matrix d_weights) {
  const rf_logits_problem *router = &p->forward.router;
  const rf_dense_matrix d_logits =
      rf_pass_take_matrix(pass, router->x.dtype, router->tokens, router->outputs);
  add_route(pass, p, d_weights, d_logits);
  const rf_row_groups all = {.count = 1, .rows = router->tokens};
  rf_pass_sum_rows(
      pass, "d_router_bias",
      (rf_row_sums){all, router->outputs, rf_as_any_matrix(d_logits), .out = p->d_router_bias});
  add_logits(pass, (const char *[]){"d_router", "router.round", "router.d_input"}, router, d_logits,
             p->d_router, p->d_router_input);
}

void rf_moe_backward_steps(rf_pass *pass, const rf_backward_call *call) {
  const rf_moe_backward_problem *p = (const rf_moe_backward_problem *)call;
  const rf_moe_problem *f = &p->forward;
  const rf_route_problem *route = &f->route;
  if (!f->x.dtype) {
    add_route(pass, p, p->d_weights, p->d_logits);
    return;
  }
  const rf_dense_matrix d_out = rf_pass_operand(
      pass, "d_out",
      (rf_scaled_copy){1, route->tokens, f->hidden, p->d_out, .to.dtype = f->x.dtype});
  const rf_dispatch d = add_dispatch(pass, route);
  const rf_dense_matrix d_weights =
      f->router.outputs ? rf_take_matrix(&pass->memory, RAFTER_F32, route->tokens, route->top_k)
                        : p->d_weights;
  const mlp_pass routed = {
      STEP_NAMES(""),
      &f->experts,
      &p->experts,
      {route->tokens, route->top_k, route->ids, d.rows, route->weights, .d_weights = d_weights},
      f->weight_on_input,
      {route->experts, d.slots, d.ends, d.sources},
      d.tickets,
      .d_out = d_out};
  rf_combine combine = {route->tokens, f->hidden, route->top_k, d.rows, .out = p->d_x};
  combine.routed = add_mlp(pass, p, routed);
  if (f->weight_on_input) combine.weights = route->weights;
  if (f->has_shared) add_shared(pass, p, d_out, &combine);
  if (f->router.outputs) add_router(pass, p, d_weights);
  if (p->router_sees_x) combine.addends[1] = p->d_x;
  if (p->d_x.dtype && route->tokens > 0)
    RF_PASS_LAUNCH(pass, "combine", rf_combine_launch, &combine);
}
