/* Compares sampled rows of a layer's gradients with their terms. */
#include <inttypes.h>

#include "core/tensor.h"
#include "formats/codec.h"
#include "lab/data/memory.h"
#include "lab/data/sample.h"
#include "lab/workloads/moe_terms.h"

/* Of each gradient: its matrices with terms, those that may have none, and the rows of each. */
enum { TERM_MATRICES = 28, OTHER_MATRICES = 4, ROWS = 5 };

/* FP32's noise where terms of about 1 cancel, as when a single weight is renormalised. */
#define LEAST_BOUND 1e-4

static const char *const names[RF_MOE_GRADIENTS] = {"d_x",
                                                    "d_router_input",
                                                    "d_weights",
                                                    "d_router",
                                                    "d_router_bias",
                                                    "d_expert_scales",
                                                    "d_shared_gate",
                                                    "d_experts.gate_up",
                                                    "d_experts.down",
                                                    "d_experts.gate_up_bias",
                                                    "d_experts.down_bias",
                                                    "d_shared.gate_up",
                                                    "d_shared.down",
                                                    "d_shared.gate_up_bias",
                                                    "d_shared.down_bias"};

typedef struct sample {
  const rf_term *terms;
  rafter_dtype plain_dtype;
  int64_t matrices[TERM_MATRICES + OTHER_MATRICES], rows[ROWS];
  int64_t matrix_count, row_count, columns;
} sample;

typedef struct element {
  int64_t matrix, row, column;
  double exact, plain_error;
} element;

static rafter_tensor as_matrices(const rafter_tensor *tensor, bool single_rows) {
  if (tensor->rank == 3) return *tensor;
  rafter_tensor view = *tensor;
  view.rank = 3;
  for (int d = 0; d < 3; d++) {
    const int from_last = d == 2 ? 1 : d == !single_rows ? 2 : 3;
    view.shape[d] = rf_size(tensor, from_last);
    view.strides[d] = rf_stride(tensor, from_last);
  }
  return view;
}

/* Plain code's error in a sum of few terms may be small by chance, so it counts as at least the
 * root of its terms' squared errors. */
static element element_at(const sample *s, int64_t index) {
  element e = {s->matrices[index / s->columns / s->row_count],
               s->rows[index / s->columns % s->row_count], index % s->columns, 0, 0};
  double plain = 0, squares = 0;
  for (const rf_term *term = s->terms; term; term = term->next) {
    if (term->matrix != e.matrix) continue;
    const rf_twin left = term->of_rows ? term->of_rows[e.row] : (rf_twin){1, 1};
    const rf_twin right = term->of_columns[e.column];
    const rf_twin product = {left.exact * right.exact, left.plain * right.plain};
    e.exact += product.exact;
    plain += product.plain;
    squares += (product.plain - product.exact) * (product.plain - product.exact);
  }
  e.plain_error = fmax(fabs(rf_rounded(plain, s->plain_dtype) - e.exact), sqrt(squares));
  return e;
}

static void choose_matrices(sample *s) {
  for (const rf_term *term = s->terms; term && s->matrix_count < TERM_MATRICES; term = term->next) {
    bool known = false;
    for (int64_t i = 0; i < s->matrix_count; i++) known |= s->matrices[i] == term->matrix;
    if (!known) s->matrices[s->matrix_count++] = term->matrix;
  }
}

static rafter_status compare_gradient(const rf_rig *rig, const rf_moe_gradients_expected *expected,
                                      const rafter_tensor *tensor, int gradient,
                                      bool others_are_zero, rf_comparison *comparison) {
  if (!rf_present(tensor)) return RAFTER_OK;
  sample s = {expected->terms[gradient], expected->d_out.dtype, .columns = rf_size(tensor, 1)};
  const rafter_tensor view = as_matrices(tensor, !s.terms || !s.terms->of_rows);
  choose_matrices(&s);
  if (others_are_zero && view.shape[0] > s.matrix_count)
    s.matrix_count +=
        rf_sample_indices(view.shape[0], OTHER_MATRICES, ~rig->seed, &s.matrices[s.matrix_count]);
  s.row_count = rf_sample_indices(view.shape[1], ROWS, rig->seed, s.rows);

  const int64_t each = s.row_count * s.columns;
  double largest = 0, largest_error = 0;
  for (int64_t i = 0; i < s.matrix_count * each; i++) {
    const element e = element_at(&s, i);
    largest = fmax(largest, fabs(e.exact));
    largest_error = fmax(largest_error, e.plain_error);
  }
  double bound = 2 * largest_error + rf_ulp(s.plain_dtype, largest) + LEAST_BOUND;
  if (!rf_is_gpu(rig->device)) bound /= 16; /* The reference rounds only once. */
  for (int64_t m = 0; m < s.matrix_count; m++) {
    rafter_tensor got = rf_slice(&view, 0, s.matrices[m], 1);
    RF_TRY(rf_fetch_indices(rig->host, &got, 1, s.rows, s.row_count, &got));
    for (int64_t i = 0; i < each; i++) {
      const element e = element_at(&s, m * each + i);
      rf_compare(comparison, rf_load_double(got.data, i, got.dtype), e.exact,
                 fmax(bound, rf_ulp(got.dtype, e.exact)),
                 "%s[%" PRId64 ", %" PRId64 ", %" PRId64 "]", names[gradient], e.matrix, e.row,
                 e.column);
    }
  }
  return RAFTER_OK;
}

rafter_status rf_moe_compare_tokens(const rf_rig *rig, const rf_moe_gradients_expected *expected,
                                    const rf_moe_training *t, rf_comparison *comparison) {
  rf_moe_training call = *t;
  for (int i = RF_D_X; i <= RF_D_WEIGHTS; i++)
    RF_TRY(compare_gradient(rig, expected, rf_moe_gradient_of(&call, i), i, false, comparison));
  return RAFTER_OK;
}

rafter_status rf_moe_check_gradients(const rf_rig *rig, const rf_moe_gradients_expected *expected,
                                     const rf_moe_training *t, uint32_t flags,
                                     rf_comparison *comparison) {
  rf_moe_training call = *t;
  call.args.d_out = expected->d_out;
  call.args.flags = flags;
  for (int i = 0; i < RF_MOE_GRADIENTS; i++)
    if (rf_present(rf_moe_gradient_of(&call, i))) RF_TRY(rf_poison(rf_moe_gradient_of(&call, i)));
  RF_TRY(rf_set_bytes(rig->device, call.args.workspace, RF_POISON, call.args.workspace_size));
  RF_TRY(rf_moe_backward_call(rig->context, &call.args, NULL));
  for (int i = 0; i < RF_MOE_GRADIENTS; i++)
    RF_TRY(compare_gradient(rig, expected, rf_moe_gradient_of(&call, i), i, true, comparison));
  return RAFTER_OK;
}
