/* Takes sampled tokens back through a layer. Plain code rounds after every operation, as eager
 * PyTorch does. Activations and routing are differentiated by differences of their forward forms,
 * so no formula is shared with what is checked. */
#include "core/tensor.h"
#include "formats/codec.h"
#include "gemm/activation.h"
#include "lab/data/memory.h"
#include "lab/data/random.h"
#include "lab/data/sample.h"
#include "lab/workloads/moe_terms.h"

#define STEP 1e-7

typedef struct oracle {
  const rf_rig *rig;
  const rafter_moe_args *forward;
  rf_moe_problem problem;
  rf_multiplier multiplier;
  rf_moe_gradients_expected *expected;
  const rf_twin *expert_scales;
  rafter_status status; /* After a failure, every vector is `spare`. */
  rf_twin *spare;
  int64_t token;
  const rf_twin *x, *d_out;
  rf_twin *d_x;
} oracle;

static void note(oracle *o, rafter_status status) {
  if (o->status == RAFTER_OK) o->status = status;
}

static rf_twin *new_vector(oracle *o, int64_t count) {
  rf_twin *vector = NULL;
  note(o, rf_arena_take(o->rig->host, "a vector", (size_t)count * sizeof *vector, &vector));
  if (o->status != RAFTER_OK) return o->spare;
  for (int64_t i = 0; i < count; i++) vector[i] = (rf_twin){0};
  return vector;
}

static rf_twin twin(const oracle *o, double exact, double plain) {
  return (rf_twin){exact, rf_rounded(plain, o->problem.x.dtype)};
}

static rf_twin *scaled(oracle *o, const rf_twin *values, int64_t count, rf_twin factor) {
  rf_twin *result = new_vector(o, count);
  for (int64_t i = 0; i < count; i++)
    result[i] = twin(o, values[i].exact * factor.exact, values[i].plain * factor.plain);
  return result;
}

static void add(const oracle *o, rf_twin *sums, const rf_twin *values, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    sums[i] = twin(o, sums[i].exact + values[i].exact, sums[i].plain + values[i].plain);
}

static rf_twin dot(const oracle *o, const rf_twin *a, const rf_twin *b, int64_t count) {
  rf_twin sum = {0};
  for (int64_t i = 0; i < count; i++) {
    sum.exact += a[i].exact * b[i].exact;
    sum.plain += twin(o, 0, a[i].plain * b[i].plain).plain;
  }
  return twin(o, sum.exact, sum.plain);
}

/* A row of a matrix, or all of a vector. */
static rafter_tensor fetch_row(oracle *o, const rafter_tensor *tensor, int64_t row) {
  rafter_tensor part = tensor->rank == 2 ? rf_slice(tensor, 0, row, 1) : *tensor;
  note(o, rf_arena_copy(o->rig->host, "a row", &part, &part));
  return part;
}

static rf_twin *load_row(oracle *o, const rafter_tensor *tensor, int64_t row) {
  const rafter_tensor fetched = fetch_row(o, tensor, row);
  rf_twin *values = new_vector(o, rf_size(tensor, 1));
  for (int64_t i = 0; i < rf_size(tensor, 1) && o->status == RAFTER_OK; i++)
    values[i].exact = values[i].plain = rf_load_double(fetched.data, i, fetched.dtype);
  return values;
}

static void add_term(oracle *o, int gradient, int64_t matrix, const rf_twin *of_rows,
                     const rf_twin *of_columns) {
  rf_term *term = NULL;
  note(o, rf_arena_take(o->rig->host, "a term", sizeof *term, &term));
  if (o->status != RAFTER_OK) return;
  *term = (rf_term){o->expected->terms[gradient], matrix, of_rows, of_columns};
  o->expected->terms[gradient] = term;
}

/* One of the layer's products, and where its gradients go. */
typedef struct projection {
  const rafter_tensor *weights, *bias; /* The second may be NULL or absent. */
  int expert, d_weights, d_bias;
  const rf_twin *input;
} projection;

static rf_twin *project(oracle *o, const projection *p) {
  const int64_t n = rf_size(p->weights, 2);
  rf_twin *output = new_vector(o, n);
  note(o, rf_multiply(&o->multiplier, p->weights, p->expert, p->input, output));
  add(o, output,
      p->bias && rf_present(p->bias) ? load_row(o, p->bias, p->expert) : new_vector(o, n), n);
  return output;
}

static rf_twin *project_back(oracle *o, const projection *p, const rf_twin *d_output) {
  const int64_t k = rf_size(p->weights, 1);
  add_term(o, p->d_weights, p->expert, d_output, p->input);
  if (p->bias) add_term(o, p->d_bias, p->expert, NULL, d_output);
  rf_twin *d_input = new_vector(o, k);
  note(o, rf_multiply_transposed(&o->multiplier, p->weights, p->expert, d_output, d_input));
  for (int64_t i = 0; i < k; i++) d_input[i] = twin(o, d_input[i].exact, d_input[i].plain);
  return d_input;
}

/* The step is towards zero, so a value at a clamp's limit counts as within it. */
static double slope(rf_activation activation, double gate, double up, bool by_gate) {
  const double step = copysign(STEP, by_gate ? gate : up);
  return (rf_activate(activation, gate, up) -
          rf_activate(activation, by_gate ? gate - step : gate, by_gate ? up : up - step)) /
         step;
}

/* Adds the token's pass through one expert, and returns its weight's gradient. */
static rf_twin add_expert(oracle *o, bool shared, int expert, rf_twin weight) {
  const rafter_expert_weights *mlp = shared ? o->forward->shared : o->forward->experts;
  const rf_gemm_problem *first = shared ? &o->problem.shared.gate_up : &o->problem.experts.gate_up;
  const int gradients = shared ? RF_D_SHARED : RF_D_EXPERTS;
  const int64_t hidden = first->k, width = rf_size(&mlp->down, 1);
  const int64_t gate_to_up = mlp->interleaved ? 1 : first->n - width, pitch = 1 + mlp->interleaved;
  const bool on_input = !shared && o->problem.weight_on_input;

  const projection gate_up = {&mlp->gate_up, &mlp->gate_up_bias,
                              expert,        gradients,
                              gradients + 2, on_input ? scaled(o, o->x, hidden, weight) : o->x};
  const rf_twin *given = project(o, &gate_up);
  rf_twin *middle = new_vector(o, width);
  for (int64_t i = 0; i < width; i++) {
    const rf_twin gate = given[pitch * i], up = given[pitch * i + gate_to_up];
    middle[i] = twin(o, rf_activate(first->activation, gate.exact, up.exact),
                     rf_activate(first->activation, gate.plain, up.plain));
  }
  const projection down = {&mlp->down,    &mlp->down_bias, expert,
                           gradients + 1, gradients + 3,   middle};
  const rf_twin *d_middle =
      project_back(o, &down, on_input ? o->d_out : scaled(o, o->d_out, hidden, weight));
  rf_twin *d_given = new_vector(o, first->n);
  for (int64_t i = 0; i < width; i++) {
    const rf_twin gate = given[pitch * i], up = given[pitch * i + gate_to_up];
    for (int side = 0; side < 2; side++) /* Without a gate, the second takes the first's place. */
      d_given[pitch * i + side * gate_to_up] =
          twin(o, d_middle[i].exact * slope(first->activation, gate.exact, up.exact, side == 0),
               d_middle[i].plain * slope(first->activation, gate.plain, up.plain, side == 0));
  }
  const rf_twin *d_input = project_back(o, &gate_up, d_given);
  add(o, o->d_x, on_input ? scaled(o, d_input, hidden, weight) : d_input, hidden);
  return on_input ? dot(o, d_input, o->x, hidden) : dot(o, o->d_out, project(o, &down), hidden);
}

static void add_shared_expert(oracle *o) {
  if (!o->problem.shared_gate.outputs) {
    add_expert(o, true, 0, (rf_twin){1, 1});
    return;
  }
  const projection gate = {&o->forward->shared_gate, .d_weights = RF_D_SHARED_GATE, .input = o->x};
  const rf_twin logit = *project(o, &gate);
  const rf_twin weight =
      twin(o, rf_times_sigmoid(1, logit.exact), rf_times_sigmoid(1, logit.plain));
  const rf_twin d_weight = add_expert(o, true, 0, weight);
  const rf_twin growth = {weight.exact * (1 - weight.exact), weight.plain * (1 - weight.plain)};
  add(o, o->d_x, project_back(o, &gate, scaled(o, &d_weight, 1, growth)), o->problem.hidden);
}

/* The weights of the chosen experts, before their own scales. */
static void weigh(const oracle *o, const int *ids, const double *logits, double *weights) {
  const rf_route_problem *route = &o->problem.route;
  double scores[RAFTER_MAX_EXPERTS];
  double sum = 0;
  rf_compute_scores(route, logits, scores);
  for (int slot = 0; slot < route->top_k; slot++) sum += scores[ids[slot]];
  for (int slot = 0; slot < route->top_k; slot++)
    weights[slot] = scores[ids[slot]] / (route->renormalize ? sum : 1) * route->routed_scale;
}

static double *side_of(rf_twin *value, bool plain) { return plain ? &value->plain : &value->exact; }

/* One token's routing. Its vectors are as long as the experts are many, or the slots. */
typedef struct routing {
  int ids[RAFTER_MAX_TOP_K];
  rf_twin *logits, *weights, *d_weights, *d_logits, *d_scales;
} routing;

/* Fills one side of the weights, and of the gradients that follow from d_weights. */
static void route(const oracle *o, const routing *r, bool plain) {
  const rf_route_problem *p = &o->problem.route;
  double logits[RAFTER_MAX_EXPERTS] = {0};
  double weights[RAFTER_MAX_TOP_K] = {0};
  double moved[RAFTER_MAX_TOP_K] = {0};
  double scales[RAFTER_MAX_TOP_K] = {0};
  bool chosen[RAFTER_MAX_EXPERTS] = {0};
  for (int e = 0; e < p->experts; e++) logits[e] = *side_of(&r->logits[e], plain);
  weigh(o, r->ids, logits, weights);
  for (int slot = 0; slot < p->top_k; slot++) {
    scales[slot] = o->expert_scales ? o->expert_scales[r->ids[slot]].exact : 1;
    *side_of(&r->weights[slot], plain) = weights[slot] * scales[slot];
    *side_of(&r->d_scales[r->ids[slot]], plain) =
        weights[slot] * *side_of(&r->d_weights[slot], plain);
    chosen[r->ids[slot]] = true;
  }
  for (int e = 0; e < p->experts; e++) {
    if (!chosen[e] && p->renormalize) continue;
    logits[e] += STEP;
    weigh(o, r->ids, logits, moved);
    logits[e] -= STEP;
    double change = 0;
    for (int slot = 0; slot < p->top_k; slot++)
      change += (moved[slot] - weights[slot]) * scales[slot] * *side_of(&r->d_weights[slot], plain);
    *side_of(&r->d_logits[e], plain) = plain ? twin(o, 0, change / STEP).plain : change / STEP;
  }
}

static void add_routed_experts(oracle *o, const routing *r) {
  for (int slot = 0; slot < o->problem.route.top_k; slot++)
    if (r->ids[slot] >= 0)
      r->d_weights[slot] = add_expert(o, false, r->ids[slot], r->weights[slot]);
}

static void add_router_and_experts(oracle *o, routing *r) {
  const rafter_moe_args *f = o->forward;
  const rf_route_problem *p = &o->problem.route;
  const bool sees_x = !rf_present(&f->router_input);
  const projection router = {
      &f->router,  &f->router_bias,  0,
      RF_D_ROUTER, RF_D_ROUTER_BIAS, sees_x ? o->x : load_row(o, &f->router_input, o->token)};
  r->logits = project(o, &router);
  r->weights = new_vector(o, p->top_k);
  r->d_logits = new_vector(o, p->experts);
  r->d_scales = new_vector(o, p->experts);
  for (int plain = 0; plain < 2; plain++) route(o, r, plain);
  add_routed_experts(o, r);
  for (int plain = 0; plain < 2; plain++) route(o, r, plain);
  add_term(o, RF_D_EXPERT_SCALES, 0, NULL, r->d_scales);
  const rf_twin *d_input = project_back(o, &router, r->d_logits);
  if (sees_x)
    add(o, o->d_x, d_input, o->problem.hidden);
  else
    add_term(o, RF_D_ROUTER_INPUT, o->token, NULL, d_input);
}

static rafter_status add_token(oracle *o, const rafter_tensor *d_out) {
  const rf_route_problem *p = &o->problem.route;
  o->x = load_row(o, &o->forward->x, o->token);
  o->d_out = load_row(o, d_out, o->token);
  o->d_x = new_vector(o, o->problem.hidden);
  routing r = {.d_weights = new_vector(o, p->top_k)};
  const rafter_tensor fetched = fetch_row(o, &o->forward->ids, o->token);
  RF_TRY(o->status);
  const rf_dense_matrix ids = {.data = fetched.data, .dtype = fetched.dtype};
  for (int slot = 0; slot < p->top_k; slot++) {
    r.ids[slot] = rf_expert_at(&ids, p->experts, 0, slot);
    if (r.ids[slot] < 0 && o->problem.router.outputs)
      return RF_INVALID("the forward pass gave an id out of range");
  }
  if (o->problem.router.outputs) {
    add_router_and_experts(o, &r);
  } else {
    r.weights = load_row(o, &o->forward->weights, o->token);
    add_routed_experts(o, &r);
    add_term(o, RF_D_WEIGHTS, o->token, NULL, r.d_weights);
  }
  if (o->forward->shared) add_shared_expert(o);
  add_term(o, RF_D_X, o->token, NULL, o->d_x);
  RF_TRY(o->status);
  return rf_copy(d_out->device, rf_slice(&o->expected->d_out, 0, o->token, 1).data, d_out->device,
                 rf_slice(d_out, 0, o->token, 1).data, 2 * (size_t)o->problem.hidden);
}

static rafter_status open_oracle(oracle *o) {
  rf_moe_problem *p = &o->problem;
  RF_TRY(rf_moe_read_call(o->rig->context, o->forward, true, p));
  const int64_t rows = rf_max(p->experts.gate_up.n, p->shared.gate_up.n);
  const int64_t longest = rf_max(rf_max(rf_max(rows, p->hidden), p->router.k), RAFTER_MAX_EXPERTS);
  RF_TRY(rf_arena_take(o->rig->host, "a vector", (size_t)longest * sizeof *o->spare, &o->spare));
  if (p->route.expert_scales.dtype)
    o->expert_scales = load_row(o, &o->forward->routing->expert_scales, 0);
  const bool quantised = o->forward->experts->down.quantization;
  return rf_multiplier_open(o->rig, longest, quantised ? rows * p->hidden : 0, &o->multiplier);
}

rafter_status rf_moe_gradients_expect(const rf_rig *rig, const rf_moe_training *t, int most_tokens,
                                      rf_moe_gradients_expected **expected) {
  RF_TRY(rf_arena_take(rig->host, "the expectation", sizeof **expected, expected));
  rf_moe_gradients_expected *e = *expected;
  *e = (rf_moe_gradients_expected){.d_out = t->args.d_out};
  oracle o = {.rig = rig, .forward = &t->layer.args, .expected = e};
  RF_TRY(open_oracle(&o));
  RF_TRY(rf_arena_place(rig->memory, "d_out", &e->d_out));
  RF_TRY(rf_fill_constant(&e->d_out, 0));
  RF_TRY(rf_arena_take(rig->host, "tokens", (size_t)most_tokens * sizeof *e->tokens, &e->tokens));
  e->count = rf_sample_indices(o.problem.route.tokens, most_tokens, rig->seed, e->tokens);
  for (int64_t i = 0; i < e->count; i++) {
    o.token = e->tokens[i];
    RF_TRY(add_token(&o, &t->args.d_out));
  }
  return RAFTER_OK;
}
