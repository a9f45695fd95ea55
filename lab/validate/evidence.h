/* How far the models can be trusted, from the measurements that come with Rafter.
 *
 * Each table is a JSON array of rows, whose keys are those of its columns. Errors are shares of the
 * measured value, and a bias above zero means that the prediction is too high. */
#pragma once

#include "lab/report/report.h"
#include "lab/validate/sample.h"

/* The tables by key, ending with a NULL one:
 *
 *   "errors"  source, family, gpu, op, regime, rows, mape, unseen_rows, error, fitted_error, bias,
 *             roofline_error, bar, goal. `error` and `bias` are of the rows that no fit saw. The
 *             regime is "all", which alone has a bar, or the predicted limit of some of the rows.
 *             Vendors' timings do not come with Rafter: their rows were computed earlier.
 *   "points"  gpu, op, group, shape, precision, measured_us, predicted_us, error, limit, unseen.
 *             Rafter's own kernels. A group that ends in "-trend" is a sweep, over `size`.
 *   "picks"   gpu, shape, precision, plans, picked, picked_us, best, best_us, loss.
 *   "swaps"   gpu, shape, precision, swapped_us, unswapped_us, measured_gain, predicted_gain.
 *   "tiles"   gpu, shape, precision, tile, tile_m, measured_us, predicted_us: a sweep over tiles.
 *   "probes"  gpu, model, figure, unit, rows, measured, predicted, error. `measured` and
 *             `predicted` are null where a row sums up many.
 *   "limits"  gpu, op, shape, precision, predicted_limit, profiled_limit, and Nsight Compute's
 *             tensor_share, memory_share and l2_share. */
extern const rf_appendix rf_evidence_tables[];

/* Sets those keys of `evidence`, a JSON object. A table without measurements is empty. */
rafter_status rf_gather_evidence(const rf_facts *facts, json_t *evidence);

/* The same with a sampler's constants. Without `by_limit`, only the regime "all" has errors. */
rafter_status rf_gather_evidence_with(rf_sampler *sampler, bool by_limit, json_t *evidence);

/* Adds to "errors", "picks", "swaps" and "tiles" what a user's timings show. `untimed` grows by the
 * rows that have no time. */
rafter_status rf_validate_file(rf_sampler *sampler, const char *path, bool by_limit,
                               json_t *evidence, int64_t *untimed);
