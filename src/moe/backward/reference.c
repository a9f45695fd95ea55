/* The cpu back end: one expert at a time, in double on the weights' exact values. It computes the
 * preactivations again, and rounds nothing but its outputs. */
#include <string.h>

#include "formats/codec.h"
#include "gemm/rows.h"
#include "moe/backward/derivative.h"
#include "moe/backward/problem.h"

/* One product of the expert at hand, with its gradients so far. */
typedef struct projection {
  const rf_gemm_problem *given;
  double *weights, *bias, *d_weights, *d_bias;
} projection;

typedef struct scratch {
  const rf_moe_backward_problem *problem;
  projection gate_up, down;
  double *input, *preactivations, *middle, *d_output, *d_middle, *d_preactivations, *d_input;
  double *d_x, *d_weights, *d_logits; /* [T, H], [T, k] and [T, E] */
  double *row;                        /* As long as the router's input, or x. */
} scratch;

static double element_or(const rf_dense_matrix *matrix, int64_t row, int64_t column,
                         double if_absent) {
  if (!matrix->dtype) return if_absent;
  return rf_load_double(matrix->data, row * matrix->row_stride + column, matrix->dtype);
}

static void clear(double *values, int64_t count) {
  if (count > 0) memset(values, 0, (size_t)count * sizeof *values);
}

static double dot(const double *a, const double *b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

static void add_scaled(double *sums, double factor, const double *values, int64_t count) {
  for (int64_t i = 0; i < count; i++) sums[i] += factor * values[i];
}

static void load_row(const rf_dense_matrix *matrix, int64_t row, int64_t count, double *values) {
  for (int64_t i = 0; i < count; i++) values[i] = element_or(matrix, row, i, 0);
}

static void store_rows(const rf_dense_matrix *matrix, int64_t batch, int64_t rows, int64_t columns,
                       const double *values) {
  for (int64_t row = 0; row < rows && matrix->dtype; row++)
    rf_encode_row(matrix, batch, row, columns, &values[row * columns]);
}

static void begin_projection(projection *p, const rf_gemm_problem *given, int expert) {
  p->given = given;
  const rf_dense_matrix biases = {given->bias.data, given->bias.dtype,
                                  .row_stride = given->bias.batch_stride};
  for (int64_t row = 0; row < given->n; row++)
    rf_decode_weight_row(given, expert, row, &p->weights[row * given->k]);
  load_row(&biases, expert, given->n, p->bias);
  clear(p->d_weights, given->n * given->k);
  clear(p->d_bias, given->n);
}

/* Gives the input's gradient, and adds `factor` times this token's share to the others. */
static void project_back(const projection *p, const double *input, const double *d_output,
                         double factor, double *d_input) {
  const int64_t k = p->given->k;
  clear(d_input, k);
  for (int64_t row = 0; row < p->given->n; row++) {
    add_scaled(d_input, d_output[row], &p->weights[row * k], k);
    add_scaled(&p->d_weights[row * k], factor * d_output[row], input, k);
    p->d_bias[row] += factor * d_output[row];
  }
}

static void end_projection(const projection *p, int expert, const rf_dense_matrix *d_weights,
                           const rf_dense_matrix *d_bias) {
  store_rows(d_weights, expert, p->given->n, p->given->k, p->d_weights);
  if (d_bias->dtype) rf_encode_row(d_bias, 0, expert, p->given->n, p->d_bias);
}

static void activate(const scratch *s, const double *d_middle) {
  const rf_gemm_problem *first = s->gate_up.given;
  const bool gated = rf_gemm_is_gated(first);
  for (int64_t i = 0; i < s->down.given->k; i++) {
    const int64_t gate = gated ? rf_paired_weight_row(first, 2 * i) : i;
    const int64_t up = gated ? rf_paired_weight_row(first, 2 * i + 1) : i;
    const rf_activated at =
        rf_differentiate(first->activation, s->preactivations[gate], s->preactivations[up]);
    s->middle[i] = at.value;
    if (!d_middle) continue;
    s->d_preactivations[gate] = d_middle[i] * at.by_gate;
    s->d_preactivations[up] = d_middle[i] * at.by_up;
  }
}

/* Adds a token's pass through the expert at hand, and returns its weight's gradient. */
static double add_slot(const scratch *s, int64_t token, double weight, bool on_input) {
  const rf_moe_problem *f = &s->problem->forward;
  const rf_any_matrix *d_out = &s->problem->d_out;
  const int64_t hidden = f->hidden, width = s->down.given->k;
  const double on_output = on_input ? 1 : weight;
  load_row(&f->x, token, hidden, s->row);
  for (int64_t i = 0; i < hidden; i++) {
    s->input[i] = (on_input ? weight : 1) * s->row[i];
    s->d_output[i] = rf_load_double(
        d_out->data, token * d_out->row_stride + i * d_out->column_stride, d_out->dtype);
  }
  for (int64_t i = 0; i < s->gate_up.given->n; i++)
    s->preactivations[i] =
        dot(&s->gate_up.weights[i * hidden], s->input, hidden) + s->gate_up.bias[i];
  activate(s, NULL);
  project_back(&s->down, s->middle, s->d_output, on_output, s->d_middle);
  activate(s, s->d_middle);
  project_back(&s->gate_up, s->input, s->d_preactivations, on_output, s->d_input);
  add_scaled(&s->d_x[token * hidden], weight, s->d_input, hidden);
  if (on_input) return dot(s->d_input, s->row, hidden);
  return dot(s->d_middle, s->middle, width) + dot(s->d_output, s->down.bias, hidden);
}

static void begin_expert(scratch *s, const rf_mlp *mlp, int expert) {
  begin_projection(&s->gate_up, &mlp->gate_up, expert);
  begin_projection(&s->down, &mlp->down, expert);
}

static void end_expert(const scratch *s, const rf_mlp_gradients *d, int expert) {
  end_projection(&s->gate_up, expert, &d->gate_up, &d->gate_up_bias);
  end_projection(&s->down, expert, &d->down, &d->down_bias);
}

static void add_routed_experts(scratch *s) {
  const rf_moe_problem *f = &s->problem->forward;
  const rf_route_problem *route = &f->route;
  for (int expert = 0; expert < route->experts; expert++) {
    begin_expert(s, &f->experts, expert);
    for (int64_t token = 0; token < route->tokens; token++)
      for (int slot = 0; slot < route->top_k; slot++)
        if (rf_expert_at(&route->ids, route->experts, token, slot) == expert)
          s->d_weights[token * route->top_k + slot] =
              add_slot(s, token, element_or(&route->weights, token, slot, 0), f->weight_on_input);
    end_expert(s, &s->problem->experts, expert);
  }
}

/* From s->d_logits to the weights of a router or a gate. */
static void store_d_logit_weights(const scratch *s, const rf_logits_problem *f,
                                  const rf_dense_matrix *gradient) {
  for (int output = 0; output < f->outputs && gradient->dtype; output++) {
    clear(s->row, f->k);
    for (int64_t token = 0; token < f->tokens; token++)
      for (int64_t i = 0; i < f->k; i++)
        s->row[i] += s->d_logits[token * f->outputs + output] * element_or(&f->x, token, i, 0);
    rf_encode_row(gradient, 0, output, f->k, s->row);
  }
}

static void add_d_logit_input(const scratch *s, const rf_logits_problem *f, int64_t token,
                              double *sums) {
  for (int output = 0; output < f->outputs; output++)
    for (int64_t i = 0; i < f->k; i++)
      sums[i] += s->d_logits[token * f->outputs + output] * element_or(&f->weights, output, i, 0);
}

static void add_shared_expert(scratch *s) {
  const rf_moe_problem *f = &s->problem->forward;
  const rf_logits_problem *gate = &f->shared_gate;
  begin_expert(s, &f->shared, 0);
  for (int64_t token = 0; token < f->route.tokens; token++) {
    double logit = 0;
    for (int64_t i = 0; i < gate->k; i++)
      logit += element_or(&gate->x, token, i, 0) * element_or(&gate->weights, 0, i, 0);
    const double weight = gate->outputs ? rf_times_sigmoid(1, logit) : 1;
    s->d_logits[token] = add_slot(s, token, weight, false) * weight * (1 - weight);
    add_d_logit_input(s, gate, token, &s->d_x[token * f->hidden]);
  }
  end_expert(s, &s->problem->shared, 0);
  store_d_logit_weights(s, gate, &s->problem->d_shared_gate);
}

/* One token's way from its weights back through its scores to its logits. */
static void route_back(const scratch *s, int64_t token, double *d_scales) {
  const rf_route_problem *route = &s->problem->forward.route;
  double scores[RAFTER_MAX_EXPERTS] = {0};
  double d_scores[RAFTER_MAX_EXPERTS] = {0};
  double *d_logits = &s->d_logits[token * route->experts];
  load_row(&route->logits, token, route->experts, d_logits);
  rf_compute_scores(route, d_logits, scores);

  int ids[RAFTER_MAX_TOP_K];
  double sum = route->renormalize ? RF_LEAST_SCORE_SUM : 1;
  for (int slot = 0; slot < route->top_k; slot++) {
    ids[slot] = rf_expert_at(&route->ids, route->experts, token, slot);
    if (ids[slot] >= 0 && route->renormalize) sum += scores[ids[slot]];
  }
  double d_sum = 0;
  for (int slot = 0; slot < route->top_k; slot++) {
    if (ids[slot] < 0) continue;
    const double d_weight =
        route->routed_scale * (s->d_weights[token * route->top_k + slot] +
                               element_or(&s->problem->more_d_weights, token, slot, 0));
    const double d_share = d_weight * element_or(&route->expert_scales, 0, ids[slot], 1);
    d_scales[ids[slot]] += d_weight * scores[ids[slot]] / sum;
    d_scores[ids[slot]] += d_share / sum;
    d_sum -= d_share * scores[ids[slot]] / (sum * sum);
  }
  for (int slot = 0; slot < route->top_k && route->renormalize; slot++)
    if (ids[slot] >= 0) d_scores[ids[slot]] += d_sum;

  /* Renormalising cancels a softmax's own denominator. */
  const double mean = route->renormalize ? 0 : dot(d_scores, scores, route->experts);
  for (int e = 0; e < route->experts; e++)
    d_logits[e] = scores[e] * (route->score == RAFTER_SCORE_SIGMOID ? d_scores[e] * (1 - scores[e])
                                                                    : d_scores[e] - mean) +
                  element_or(&s->problem->more_d_logits, token, e, 0);
}

static void add_route(const scratch *s) {
  const rf_moe_backward_problem *p = s->problem;
  const rf_route_problem *route = &p->forward.route;
  double d_scales[RAFTER_MAX_EXPERTS] = {0};
  double d_bias[RAFTER_MAX_EXPERTS] = {0};
  for (int64_t token = 0; token < route->tokens; token++) {
    route_back(s, token, d_scales);
    add_scaled(d_bias, 1, &s->d_logits[token * route->experts], route->experts);
  }
  store_rows(&p->d_logits, 0, route->tokens, route->experts, s->d_logits);
  store_rows(&p->d_expert_scales, 0, 1, route->experts, d_scales);
  store_rows(&p->d_router_bias, 0, 1, route->experts, d_bias);
}

static void add_router(const scratch *s) {
  const rf_moe_backward_problem *p = s->problem;
  const rf_logits_problem *router = &p->forward.router;
  add_route(s);
  store_d_logit_weights(s, router, &p->d_router);
  for (int64_t token = 0; token < router->tokens && p->d_router_input.dtype; token++) {
    clear(s->row, router->k);
    add_d_logit_input(s, router, token, p->router_sees_x ? &s->d_x[token * router->k] : s->row);
    if (!p->router_sees_x) rf_encode_row(&p->d_router_input, 0, token, router->k, s->row);
  }
}

static double *take_doubles(rf_pass *pass, int64_t count) {
  return rf_take(&pass->memory, count * (int64_t)sizeof(double));
}

static void take_projection(rf_pass *pass, int64_t rows, int64_t columns, projection *p) {
  p->weights = take_doubles(pass, rows * columns);
  p->d_weights = take_doubles(pass, rows * columns);
  p->bias = take_doubles(pass, rows);
  p->d_bias = take_doubles(pass, rows);
}

static scratch take_scratch(rf_pass *pass, const rf_moe_backward_problem *p) {
  const rf_moe_problem *f = &p->forward;
  const int64_t tokens = f->route.tokens, width = rf_max(f->experts.down.k, f->shared.down.k);
  scratch s = {.problem = p};
  take_projection(pass, 2 * width, f->hidden, &s.gate_up);
  take_projection(pass, f->hidden, width, &s.down);
  double **const vectors[] = {&s.input,    &s.preactivations,   &s.middle,  &s.d_output,
                              &s.d_middle, &s.d_preactivations, &s.d_input, &s.row};
  for (int i = 0; i < RF_COUNT(vectors); i++)
    *vectors[i] = take_doubles(pass, rf_max(2 * width, rf_max(f->hidden, f->router.k)));
  s.d_x = take_doubles(pass, tokens * f->hidden);
  s.d_weights = take_doubles(pass, tokens * f->route.top_k);
  s.d_logits = take_doubles(pass, tokens * f->route.experts);
  return s;
}

void rf_moe_backward_reference(rf_pass *pass, const rf_backward_call *call) {
  const rf_moe_backward_problem *p = (const rf_moe_backward_problem *)call;
  const rf_moe_problem *f = &p->forward;
  const int64_t tokens = f->route.tokens, top_k = f->route.top_k;
  scratch s = take_scratch(pass, p);
  if (!rf_pass_step(pass, "the reference", 0)) return;
  if (!f->x.dtype) {
    for (int64_t token = 0; token < tokens; token++)
      load_row(&p->d_weights, token, top_k, &s.d_weights[token * top_k]);
    add_route(&s);
    return;
  }
  clear(s.d_x, tokens * f->hidden);
  clear(s.d_weights, tokens * top_k);
  add_routed_experts(&s);
  store_rows(&p->d_weights, 0, tokens, top_k, s.d_weights);
  if (f->has_shared) add_shared_expert(&s);
  if (f->router.outputs) add_router(&s);
  store_rows(&p->d_x, 0, tokens, f->hidden, s.d_x);
}
