/* Comparing a GEMM's output with what is expected of it. */
#include <float.h>
#include <inttypes.h>

#include "core/tensor.h"
#include "formats/codec.h"
#include "lab/data/memory.h"
#include "lab/data/sample.h"
#include "lab/workloads/gemm.h"

/* Whether a value, give or take its bound, is too large for the dtype. */
static bool may_overflow(rafter_dtype dtype, double value, double bound) {
  const double most = fabs(value) + bound;
  if (dtype == RAFTER_F16) return isinf(rf_decode_f16(rf_encode_f16(most)));
  return dtype == RAFTER_BF16 ? isinf(rf_decode_bf16(rf_encode_bf16(most))) : most > FLT_MAX;
}

/* `out` is on the host, and has either all rows or only the sampled ones. */
static void compare_samples(const rf_gemm_expected *e, const rafter_tensor *out,
                            rf_comparison *comparison) {
  const bool has_all_rows = rf_size(out, 2) != e->row_count;
  int64_t at = 0;
  for (int64_t l = 0; l < e->batch; l++)
    for (int64_t i = 0; i < e->row_count; i++) {
      const int64_t row =
          l * rf_stride(out, 3) + (has_all_rows ? e->rows[i] : i) * rf_stride(out, 2);
      for (int64_t j = 0; j < e->column_count; j++, at++) {
        const double got = rf_load_double(out->data, row + e->columns[j], out->dtype);
        double value = e->values[at];
        if (isinf(got) && !isnan(value) && may_overflow(out->dtype, value, e->bounds[at]))
          value = copysign(INFINITY, value);
        rf_compare(comparison, got, value, e->bounds[at],
                   "out[%" PRId64 ", %" PRId64 ", %" PRId64 "]", l, e->rows[i], e->columns[j]);
      }
    }
}

rafter_status rf_gemm_compare(const rf_rig *rig, const rf_gemm_expected *expected,
                              const rafter_gemm_args *args, rf_comparison *comparison) {
  rafter_tensor out;
  RF_TRY(rf_fetch_indices(rig->host, &args->out, args->out.rank - 2, expected->rows,
                          expected->row_count, &out));
  compare_samples(expected, &out, comparison);
  return RAFTER_OK;
}

static int64_t count_poisoned(const rafter_tensor *tensor, int64_t first, int64_t count) {
  int64_t poisoned = 0;
  if (tensor->dtype == RAFTER_F32)
    for (int64_t i = 0; i < count; i++)
      poisoned += ((const uint32_t *)tensor->data)[first + i] == UINT32_MAX;
  else
    for (int64_t i = 0; i < count; i++)
      poisoned += ((const uint16_t *)tensor->data)[first + i] == UINT16_MAX;
  return poisoned;
}

/* No computed NaN has poison's bits, so this covers the elements that the samples leave out. */
static void require_exact_cover(const rf_gemm_expected *e, const rafter_tensor *out,
                                rf_comparison *comparison) {
  int64_t unwritten = 0;
  for (int64_t l = 0; l < rf_size(out, 3); l++)
    for (int64_t row = 0; row < e->written_rows; row++)
      unwritten +=
          count_poisoned(out, l * rf_stride(out, 3) + row * rf_stride(out, 2), e->written_columns);
  rf_require(comparison, unwritten == 0, "%" PRId64 " elements of out were not written", unwritten);
  const int64_t span = rf_span_bytes(out) * 8 / rafter_dtype_bits(out->dtype);
  const int64_t gaps = span - e->batch * e->written_rows * e->written_columns;
  const int64_t overwritten = gaps ? gaps + unwritten - count_poisoned(out, 0, span) : 0;
  rf_require(comparison, overwritten == 0, "%" PRId64 " elements beside the result were written",
             overwritten);
}

rafter_status rf_gemm_check_every_plan(const rf_rig *rig, const rafter_gemm_args *args,
                                       const rf_gemm_fusion *fusion, rf_outcome *outcome) {
  rf_gemm_problem problem;
  rf_gemm_expected expected;
  rf_gemm_plan chosen, plans[RF_GEMM_MAX_PLANS];
  RF_TRY(rf_gemm_read_fused(rig, args, fusion, &problem));
  if (fusion) { /* Its passes may need more than the public call does. */
    problem.workspace_size = rf_gemm_workspace_bytes(&rig->context->gpu, &problem);
    RF_TRY(rf_arena_take(rig->memory, "workspace", problem.workspace_size, &problem.workspace));
  }
  RF_TRY(rf_gemm_choose(&rig->context->gpu, &problem, &chosen));
  RF_TRY(rf_gemm_expect_fused(rig, args, fusion, &expected));
  const int count = rf_gemm_candidates(&rig->context->gpu, &problem, plans);
  rafter_tensor out = args->out;
  RF_TRY(rf_arena_place(rig->host, "fetched out", &out));

  /* Round 0 is the public call. A fusion has none, and it is all there is without a choice. */
  const int rounds = count > 1 || fusion ? count + 1 : 1;
  for (int round = fusion ? 1 : 0; round < rounds; round++) {
    const rf_gemm_plan *plan = round ? &plans[round - 1] : &chosen;
    rf_gemm_plan_name(plan, outcome->plan, sizeof outcome->plan);
    RF_TRY(rf_poison(&args->out));
    RF_TRY(rf_set_bytes(rig->device, problem.workspace, RF_POISON, plan->workspace_bytes));
    RF_TRY(round ? rf_gemm_run(rig->context, &problem, plan, NULL)
                 : rafter_gemm(rig->context, args, NULL));
    RF_TRY(rf_copy(rf_host, out.data, rig->device, args->out.data, (size_t)rf_span_bytes(&out)));
    compare_samples(&expected, &out, &outcome->comparison);
    require_exact_cover(&expected, &out, &outcome->comparison);
    if (outcome->comparison.failures) return RAFTER_OK;
  }
  rf_gemm_plan_name(&chosen, outcome->plan, sizeof outcome->plan);
  return RAFTER_OK;
}
