/* The cpu back end: one token at a time, in double on the weights' exact values. Nothing is rounded
 * before the output, so the input of an FP8 weight is not quantised. */
#include "formats/codec.h"
#include "gemm/activation.h"
#include "gemm/rows.h"
#include "moe/problem.h"

static double element(const rf_dense_matrix *matrix, int64_t row, int64_t column) {
  return rf_load_double(matrix->data, row * matrix->row_stride + column, matrix->dtype);
}

static bool ranks_above(double a, double b) { return isnan(a) ? !isnan(b) : a > b; }

/* The first of the best values that are still open, which it closes. There must be one. */
static int take_best(const double *values, bool *open, int count) {
  int best = 0;
  for (int i = 1; i < count; i++)
    if (open[i] && (!open[best] || ranks_above(values[i], values[best]))) best = i;
  open[best] = false;
  return best;
}

void rf_compute_scores(const rf_route_problem *p, const double *logits, double *scores) {
  double largest = -INFINITY;
  double sum = 0;
  for (int e = 0; e < p->experts; e++) largest = fmax(largest, logits[e]);
  for (int e = 0; e < p->experts; e++) sum += exp(logits[e] - largest);
  for (int e = 0; e < p->experts; e++)
    scores[e] = p->score == RAFTER_SCORE_SIGMOID ? rf_times_sigmoid(1, logits[e])
                                                 : exp(logits[e] - largest) / sum;
}

static void open_best_groups(const rf_route_problem *p, const double *ranks, bool *open) {
  const int size = p->experts / p->groups;
  double group_ranks[RAFTER_MAX_EXPERT_GROUPS] = {0};
  bool left_out[RAFTER_MAX_EXPERT_GROUPS] = {0};
  for (int group = 0, first = 0; group < p->groups; group++, first += size) {
    for (int taken = 0; taken < 2; taken++)
      group_ranks[group] += ranks[first + take_best(&ranks[first], &open[first], size)];
    left_out[group] = true;
  }
  for (int taken = 0; taken < p->top_groups; taken++) take_best(group_ranks, left_out, p->groups);
  for (int e = 0; e < p->experts; e++) open[e] = !left_out[e / size];
}

void rf_route_token(const rf_route_problem *p, const double *logits, int *ids, double *weights) {
  double scores[RAFTER_MAX_EXPERTS] = {0};
  double ranks[RAFTER_MAX_EXPERTS] = {0};
  bool open[RAFTER_MAX_EXPERTS] = {0};
  rf_compute_scores(p, logits, scores);
  for (int e = 0; e < p->experts; e++) {
    const double bias = p->selection_bias.dtype ? element(&p->selection_bias, 0, e) : 0;
    ranks[e] = rf_ranks_by_logit(p) ? logits[e] : scores[e] + bias;
    open[e] = true;
  }
  if (p->groups) open_best_groups(p, ranks, open);
  double sum = RF_LEAST_SCORE_SUM;
  for (int slot = 0; slot < p->top_k; slot++) {
    ids[slot] = take_best(ranks, open, p->experts);
    sum += scores[ids[slot]];
  }
  for (int slot = 0; slot < p->top_k; slot++)
    weights[slot] = scores[ids[slot]] / (p->renormalize ? sum : 1) * p->routed_scale *
                    (p->expert_scales.dtype ? element(&p->expert_scales, 0, ids[slot]) : 1);
}

typedef struct choices {
  int ids[RAFTER_MAX_TOP_K];
  double weights[RAFTER_MAX_TOP_K];
} choices;

static void route_and_store(const rf_route_problem *p, int64_t token, const double *logits,
                            choices *chosen) {
  rf_route_token(p, logits, chosen->ids, chosen->weights);
  for (int slot = 0; slot < p->top_k; slot++) {
    if (p->ids.dtype) rf_store_expert(&p->ids, token, slot, chosen->ids[slot]);
    if (p->weights.dtype)
      rf_store_double(p->weights.data, token * p->weights.row_stride + slot, p->weights.dtype,
                      chosen->weights[slot]);
  }
}

void rf_route_reference(const rf_route_problem *problem) {
  double logits[RAFTER_MAX_EXPERTS] = {0};
  choices chosen;
  for (int64_t token = 0; token < problem->tokens; token++) {
    for (int e = 0; e < problem->experts; e++) logits[e] = element(&problem->logits, token, e);
    route_and_store(problem, token, logits, &chosen);
  }
}

static double logit(const rf_logits_problem *p, int64_t token, int output) {
  double sum = p->bias.dtype ? element(&p->bias, 0, output) : 0;
  for (int64_t i = 0; i < p->k; i++)
    sum += element(&p->x, token, i) * element(&p->weights, output, i);
  return sum;
}

static void choose_experts(const rf_moe_problem *p, int64_t token, choices *chosen) {
  const rf_route_problem *route = &p->route;
  if (p->router.outputs) {
    double logits[RAFTER_MAX_EXPERTS] = {0};
    for (int e = 0; e < route->experts; e++) logits[e] = logit(&p->router, token, e);
    const rf_dense_matrix *kept = &p->router.logits;
    for (int e = 0; e < route->experts && kept->dtype; e++)
      rf_store_double(kept->data, token * kept->row_stride + e, kept->dtype, logits[e]);
    route_and_store(route, token, logits, chosen);
    return;
  }
  for (int slot = 0; slot < route->top_k; slot++) {
    chosen->ids[slot] = rf_expert_at(&route->ids, route->experts, token, slot);
    chosen->weights[slot] = element(&route->weights, token, slot);
  }
}

/* One token's vectors. Each is as long as the longest that the layer has. */
typedef struct vectors {
  double *input, *middle, *sums, *weight_row;
} vectors;

static int64_t longest_vector(const rf_moe_problem *p) {
  return rf_max(p->hidden, rf_max(p->experts.down.k, p->shared.down.k));
}

size_t rf_moe_reference_workspace_bytes(const rf_moe_problem *problem) {
  return sizeof(vectors) / sizeof(double *) * (size_t)longest_vector(problem) * sizeof(double);
}

/* One row of an expert's weights times `input`, plus its bias. */
static double project(const rf_gemm_problem *w, int expert, int64_t row, const double *input,
                      const vectors *v) {
  rf_decode_weight_row(w, expert, row, v->weight_row);
  double sum = 0;
  for (int64_t i = 0; i < w->k; i++) sum += v->weight_row[i] * input[i];
  if (!w->bias.dtype) return sum;
  return sum + rf_load_double(w->bias.data, expert * w->bias.batch_stride + row, w->bias.dtype);
}

static void add_expert(const rf_mlp *mlp, int expert, double weight, const vectors *v) {
  const rf_gemm_problem *first = &mlp->gate_up;
  const bool gated = rf_gemm_is_gated(first);
  for (int64_t i = 0; i < mlp->down.k; i++) {
    const int64_t up_row = gated ? rf_paired_weight_row(first, 2 * i + 1) : i;
    const double gate =
        gated ? project(first, expert, rf_paired_weight_row(first, 2 * i), v->input, v) : 0;
    v->middle[i] =
        rf_activate(first->activation, gate, project(first, expert, up_row, v->input, v));
  }
  for (int64_t i = 0; i < mlp->down.n; i++)
    v->sums[i] += weight * project(&mlp->down, expert, i, v->middle, v);
}

static void load_input(const rf_moe_problem *p, int64_t token, double scale, const vectors *v) {
  for (int64_t i = 0; i < p->hidden; i++) v->input[i] = scale * element(&p->x, token, i);
}

static void compute_token(const rf_moe_problem *p, int64_t token, const vectors *v) {
  choices chosen = {0};
  choose_experts(p, token, &chosen);
  if (!p->out.dtype) return;
  for (int64_t i = 0; i < p->hidden; i++) v->sums[i] = 0;
  for (int slot = 0; slot < p->route.top_k; slot++) {
    if (chosen.ids[slot] < 0) continue;
    load_input(p, token, p->weight_on_input ? chosen.weights[slot] : 1, v);
    add_expert(&p->experts, chosen.ids[slot], p->weight_on_input ? 1 : chosen.weights[slot], v);
  }
  if (p->has_shared) {
    load_input(p, token, 1, v);
    add_expert(&p->shared, 0,
               p->shared_gate.outputs ? rf_times_sigmoid(1, logit(&p->shared_gate, token, 0)) : 1,
               v);
  }
  for (int64_t i = 0; i < p->hidden; i++)
    rf_store_double(p->out.data, token * p->out.row_stride + i, p->out.dtype, v->sums[i]);
}

void rf_moe_reference(const rf_moe_problem *problem) {
  double *const memory = problem->workspace;
  const int64_t length = longest_vector(problem);
  const vectors v = {memory, memory + length, memory + 2 * length, memory + 3 * length};
  for (int64_t token = 0; token < problem->route.tokens; token++) compute_token(problem, token, &v);
}
