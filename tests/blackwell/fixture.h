/* Problems for Blackwell GPUs that are not there. Their addresses are made up. */
#pragma once

#include "gemm/blackwell/plan.h"
#include "lab/data/random.h"
#include "support/gpus.h"
#include "support/test.h"

typedef struct shape {
  int64_t m, n, k;
} shape;

/* GPU MODE's NVFP4 GEMM contest: the three timed shapes, and then those of its tests. */
enum { TIMED_SHAPES = 3, CONTEST_SHAPES = 13 };
extern const shape contest_shapes[CONTEST_SHAPES];

extern const rf_gpu *const blackwells[4];

/* Both operands have `dtype`. Rows are padded to 16 bytes, and NVFP4's scales are tiled. */
rf_gemm_problem problem_for(const rf_gpu *gpu, rafter_dtype dtype, int64_t batch, shape sizes);

/* Makes the batches groups, as the first product of an expert has them. */
void group_rows(rf_gemm_problem *problem);

/* One that a kernel of CUTLASS's takes. */
rf_gemm_problem draw_problem(const rf_gpu *gpu, rf_random *random);

rf_gemm_plan chosen_plan(const rf_gpu *gpu, const rf_gemm_problem *problem);
