/* The cpu back end: exact operands, summed in double, and rounded once. A row of either operand's
 * gradient is a weighted sum of the other operand's rows. */
#include <string.h>

#include "formats/codec.h"
#include "gemm/backward/problem.h"
#include "gemm/rows.h"

enum { TILE_ROWS = 32 }; /* Of a gradient, that share the decoding of a row. */

typedef struct range {
  int64_t first, end;
} range;

/* One batch or group. */
typedef struct part {
  const rf_gemm_backward_problem *problem;
  int64_t index;
  range tokens;
  double *row, *sums;
} part;

static double d_out_at(const part *p, int64_t token, int64_t column) {
  const rf_any_matrix *d = &p->problem->d_out;
  return rf_load_double(
      d->data, p->index * d->batch_stride + token * d->row_stride + column * d->column_stride,
      d->dtype);
}

static double d_product_at(const part *p, int64_t token, int64_t column) {
  return d_out_at(p, token, column) * rf_row_scale_at(&p->problem->forward.scale, p->index, column);
}

/* Fills `rows` of a's gradient if `of_a`, and otherwise of b's. `operand` holds the other operand
 * as its weights, and `terms` are its rows. */
static void sum_rows(const part *p, bool of_a, range rows, const rf_gemm_problem *operand,
                     range terms) {
  const rf_dense_matrix *out = of_a ? &p->problem->d_a : &p->problem->d_b;
  const int64_t k = operand->k;
  for (int64_t first = rows.first; first < rows.end && out->dtype && k > 0; first += TILE_ROWS) {
    const int64_t count = rf_min(TILE_ROWS, rows.end - first);
    memset(p->sums, 0, (size_t)(count * k) * sizeof *p->sums);
    for (int64_t term = terms.first; term < terms.end; term++) {
      rf_decode_weight_row(operand, p->index, term, p->row);
      for (int64_t i = 0; i < count; i++) {
        const double factor =
            of_a ? d_product_at(p, first + i, term) : d_product_at(p, term, first + i);
        for (int64_t j = 0; j < k; j++) p->sums[i * k + j] += factor * p->row[j];
      }
    }
    for (int64_t i = 0; i < count; i++) rf_encode_row(out, p->index, first + i, k, &p->sums[i * k]);
  }
}

static void differentiate(const part *p) {
  const rf_gemm_problem *f = &p->problem->forward;
  const rf_gemm_problem a_as_weights = {
      .k = f->k, .b_dense = f->a, .b_scale = {.constant = 1, .groups = 1, .group_rows = 1}};
  const range columns = {0, f->n};
  sum_rows(p, true, p->tokens, f, columns);
  sum_rows(p, false, columns, &a_as_weights, p->tokens);
  const rf_dense_matrix *d_bias = &p->problem->d_bias;
  for (int64_t column = 0; column < f->n && d_bias->dtype; column++) {
    double sum = 0;
    for (int64_t token = p->tokens.first; token < p->tokens.end; token++)
      sum += d_out_at(p, token, column);
    rf_store_double(d_bias->data, p->index * d_bias->row_stride + column, d_bias->dtype, sum);
  }
}

void rf_gemm_backward_reference(rf_pass *pass, const rf_backward_call *call) {
  const rf_gemm_backward_problem *problem = (const rf_gemm_backward_problem *)call;
  const rf_gemm_problem *f = &problem->forward;
  const int64_t row_bytes = f->k * (int64_t)sizeof(double);
  part p = {problem, .row = rf_take(&pass->memory, row_bytes)};
  p.sums = rf_take(&pass->memory, TILE_ROWS * row_bytes);
  if (!rf_pass_step(pass, "the reference", 0)) return;
  for (; p.index < f->batch; p.index++) {
    const int64_t done = p.tokens.end;
    p.tokens = f->groups.grouped
                   ? (range){done, rf_max(done, rf_min(f->groups.ends[p.index], f->m))}
                   : (range){0, f->m};
    differentiate(&p);
  }
  if (f->groups.grouped) sum_rows(&p, true, (range){p.tokens.end, f->m}, f, (range){0, 0});
}
