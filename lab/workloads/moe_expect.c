/* What a layer must give for sampled tokens. Plain code rounds after every operation, as eager
 * PyTorch does, and quantises the input of an FP8 weight; the bound is twice its largest error. */
#include <inttypes.h>

#include "core/tensor.h"
#include "formats/codec.h"
#include "gemm/activation.h"
#include "lab/data/memory.h"
#include "lab/data/product.h"
#include "lab/data/sample.h"
#include "lab/workloads/moe.h"

/* FP32 logits may be this far from exact ones. A token whose experts then differ has no one right
 * answer, and is passed over unless no other is left. */
#define LOGIT_TOLERANCE 1e-4

struct rf_moe_expected {
  int count;
  int64_t *tokens;
  rf_twin *outputs; /* [count, H] */
  double largest_plain_error;
  bool rounds_on_host;
};

typedef struct oracle {
  const rf_rig *rig;
  const rafter_moe_args *args;
  rf_moe_problem problem; /* With the routing's vectors on the host. */
  rf_multiplier multiplier;
  rf_twin *input, *output;
} oracle;

static void round_plain(const oracle *o, rf_twin *value) {
  value->plain = rf_rounded(value->plain, o->problem.x.dtype);
}

/* A row of a matrix, or all of a vector. */
static rafter_status fetch_row(const oracle *o, const rafter_tensor *tensor, int64_t row,
                               rf_dense_matrix *copy) {
  rafter_tensor part = tensor->rank == 2 ? rf_slice(tensor, 0, row, 1) : *tensor;
  RF_TRY(rf_arena_copy(o->rig->host, "a row", &part, &part));
  *copy = (rf_dense_matrix){.data = part.data, .dtype = part.dtype};
  return RAFTER_OK;
}

static rafter_status load_input(const oracle *o, const rafter_tensor *x, int64_t token,
                                double scale) {
  rf_dense_matrix row;
  RF_TRY(fetch_row(o, x, token, &row));
  for (int64_t i = 0; i < x->shape[1]; i++) {
    const double value = scale * rf_load_double(row.data, i, row.dtype);
    o->input[i] = (rf_twin){value, rf_rounded(value, row.dtype)};
  }
  return RAFTER_OK;
}

static void quantize_plain(rf_twin *values, int64_t count, int64_t block) {
  for (int64_t first = 0; first < count; first += block) {
    const int64_t end = rf_min(first + block, count);
    double amax = 0;
    for (int64_t i = first; i < end; i++) amax = fmax(amax, fabs(values[i].plain));
    const double scale = rf_fp8_scale_for((float)amax);
    for (int64_t i = first; i < end; i++)
      values[i].plain = rf_decode_e4m3(rf_encode_e4m3(values[i].plain / scale)) * scale;
  }
}

/* output = weights[expert] * input + bias[expert] */
static rafter_status project(const oracle *o, const rafter_tensor *weights,
                             const rafter_tensor *bias, int expert) {
  const int64_t k = rf_size(weights, 1);
  if (weights->dtype == RAFTER_F8_E4M3)
    quantize_plain(o->input, k,
                   rf_present(&weights->quantization->block_scales) ? RF_FP8_BLOCK : k);
  RF_TRY(rf_multiply(&o->multiplier, weights, expert, o->input, o->output));
  rf_dense_matrix row = {0};
  if (bias) RF_TRY(fetch_row(o, bias, expert, &row));
  for (int64_t i = 0; i < rf_size(weights, 2); i++) {
    const double offset = row.dtype ? rf_load_double(row.data, i, row.dtype) : 0;
    o->output[i].exact += offset;
    o->output[i].plain += offset;
    round_plain(o, &o->output[i]);
  }
  return RAFTER_OK;
}

/* Adds `weight` times the expert's result for o->input to `sums`. */
static rafter_status add_expert(const oracle *o, const rafter_expert_weights *mlp,
                                rf_activation activation, int expert, double weight,
                                rf_twin *sums) {
  const int64_t width = rf_size(&mlp->down, 1);
  RF_TRY(project(o, &mlp->gate_up, &mlp->gate_up_bias, expert));
  const int64_t gate_to_up = mlp->interleaved ? 1 : rf_size(&mlp->gate_up, 2) - width;
  for (int64_t i = 0; i < width; i++) {
    const rf_twin *gate = &o->output[mlp->interleaved ? 2 * i : i], *up = gate + gate_to_up;
    o->input[i] = (rf_twin){rf_activate(activation, gate->exact, up->exact),
                            rf_activate(activation, gate->plain, up->plain)};
    round_plain(o, &o->input[i]);
  }
  RF_TRY(project(o, &mlp->down, &mlp->down_bias, expert));
  for (int64_t i = 0; i < o->problem.hidden; i++) {
    sums[i].exact += weight * o->output[i].exact;
    sums[i].plain += rf_rounded(weight * o->output[i].plain, o->problem.x.dtype);
    round_plain(o, &sums[i]);
  }
  return RAFTER_OK;
}

typedef struct choices {
  int ids[RAFTER_MAX_TOP_K];
  double weights[RAFTER_MAX_TOP_K];
  bool certain;
} choices;

static rafter_status fetch_choices(const oracle *o, int64_t token, choices *chosen) {
  rf_dense_matrix ids, weights;
  RF_TRY(fetch_row(o, &o->args->ids, token, &ids));
  RF_TRY(fetch_row(o, &o->args->weights, token, &weights));
  for (int slot = 0; slot < o->problem.route.top_k; slot++) {
    chosen->ids[slot] = rf_expert_at(&ids, o->problem.route.experts, 0, slot);
    chosen->weights[slot] = rf_load_double(weights.data, slot, weights.dtype);
  }
  chosen->certain = true;
  return RAFTER_OK;
}

static rafter_status route(const oracle *o, int64_t token, choices *chosen) {
  const rafter_moe_args *args = o->args;
  const rf_route_problem *p = &o->problem.route;
  RF_TRY(load_input(o, rf_present(&args->router_input) ? &args->router_input : &args->x, token, 1));
  RF_TRY(project(o, &args->router, &args->router_bias, 0));
  double logits[RAFTER_MAX_EXPERTS];
  for (int e = 0; e < p->experts; e++) logits[e] = o->output[e].exact;
  rf_route_token(p, logits, chosen->ids, chosen->weights);

  bool is_chosen[RAFTER_MAX_EXPERTS] = {0};
  for (int slot = 0; slot < p->top_k; slot++) is_chosen[chosen->ids[slot]] = true;
  for (int e = 0; e < p->experts; e++)
    logits[e] += is_chosen[e] ? -LOGIT_TOLERANCE : LOGIT_TOLERANCE;
  choices other;
  rf_route_token(p, logits, other.ids, other.weights);
  chosen->certain = true;
  for (int slot = 0; slot < p->top_k; slot++) chosen->certain &= is_chosen[other.ids[slot]];
  return RAFTER_OK;
}

static rafter_status compute_token(const oracle *o, int64_t token, const choices *chosen,
                                   rf_twin *sums) {
  const rafter_moe_args *args = o->args;
  const rf_moe_problem *p = &o->problem;
  for (int64_t i = 0; i < p->hidden; i++) sums[i] = (rf_twin){0};
  for (int slot = 0; slot < p->route.top_k; slot++) {
    if (chosen->ids[slot] < 0) continue;
    RF_TRY(load_input(o, &args->x, token, p->weight_on_input ? chosen->weights[slot] : 1));
    RF_TRY(add_expert(o, args->experts, p->experts.gate_up.activation, chosen->ids[slot],
                      p->weight_on_input ? 1 : chosen->weights[slot], sums));
  }
  if (!args->shared) return RAFTER_OK;
  RF_TRY(load_input(o, &args->x, token, 1));
  if (p->shared_gate.outputs) RF_TRY(project(o, &args->shared_gate, NULL, 0));
  const double gate = p->shared_gate.outputs ? rf_times_sigmoid(1, o->output[0].exact) : 1;
  return add_expert(o, args->shared, p->shared.gate_up.activation, 0, gate, sums);
}

static rafter_status open_oracle(oracle *o) {
  rf_moe_problem *p = &o->problem;
  RF_TRY(rf_moe_read_call(o->rig->context, o->args, true, p));
  if (p->router.outputs) {
    RF_TRY(fetch_row(o, &o->args->routing->selection_bias, 0, &p->route.selection_bias));
    RF_TRY(fetch_row(o, &o->args->routing->expert_scales, 0, &p->route.expert_scales));
  }
  const int64_t rows = rf_max(p->experts.gate_up.n, p->shared.gate_up.n);
  const int64_t longest = rf_max(rf_max(rows, p->hidden), rf_max(p->router.k, p->route.experts));
  RF_TRY(rf_arena_take(o->rig->host, "a vector", (size_t)longest * sizeof(rf_twin), &o->input));
  RF_TRY(rf_arena_take(o->rig->host, "a vector", (size_t)longest * sizeof(rf_twin), &o->output));
  return rf_multiplier_open(
      o->rig, longest, o->args->experts->down.quantization ? rows * p->hidden : 0, &o->multiplier);
}

rafter_status rf_moe_expect(const rf_rig *rig, const rafter_moe_args *args, int most_tokens,
                            rf_moe_expected **expected) {
  oracle o = {.rig = rig, .args = args};
  RF_TRY(open_oracle(&o));
  const int64_t hidden = o.problem.hidden;
  RF_TRY(rf_arena_take(rig->host, "the expectation", sizeof **expected, expected));
  rf_moe_expected *e = *expected;
  *e = (rf_moe_expected){0};
  RF_TRY(rf_arena_take(rig->host, "tokens", (size_t)most_tokens * sizeof *e->tokens, &e->tokens));
  RF_TRY(rf_arena_take(rig->host, "outputs", (size_t)(most_tokens * hidden) * sizeof(rf_twin),
                       &e->outputs));
  const int64_t sampled =
      rf_sample_indices(o.problem.route.tokens, most_tokens, rig->seed, e->tokens);
  for (int64_t i = 0; i < sampled; i++) {
    const int64_t token = e->tokens[i];
    choices chosen = {0};
    RF_TRY(o.problem.router.outputs ? route(&o, token, &chosen)
                                    : fetch_choices(&o, token, &chosen));
    if (!chosen.certain && (e->count > 0 || i + 1 < sampled)) continue;
    rf_twin *sums = &e->outputs[e->count * hidden];
    e->tokens[e->count++] = token;
    RF_TRY(compute_token(&o, token, &chosen, sums));
    for (int64_t j = 0; j < hidden; j++)
      e->largest_plain_error = fmax(e->largest_plain_error, fabs(sums[j].plain - sums[j].exact));
  }
  return RAFTER_OK;
}

void rf_moe_allow_rounding(rf_moe_expected *expected) { expected->rounds_on_host = true; }

rafter_status rf_moe_compare(const rf_rig *rig, const rf_moe_expected *expected,
                             const rafter_tensor *out, rf_comparison *comparison) {
  const int64_t hidden = out->shape[1];
  rafter_tensor got;
  RF_TRY(rf_fetch_indices(rig->host, out, 0, expected->tokens, expected->count, &got));
  for (int64_t i = 0; i < expected->count * hidden; i++) {
    const double exact = expected->outputs[i].exact;
    /* The reference rounds only once. */
    const double slack = rf_is_gpu(out->device) || expected->rounds_on_host
                             ? 2 * expected->largest_plain_error
                             : expected->largest_plain_error / 256;
    rf_compare(comparison, rf_load_double(got.data, i, got.dtype), exact,
               fmax(slack, rf_ulp(got.dtype, exact)), "out[%" PRId64 ", %" PRId64 "]",
               expected->tokens[i / hidden], i % hidden);
  }
  return RAFTER_OK;
}
