#include "tests/blackwell/fixture.h"

const shape contest_shapes[CONTEST_SHAPES] = {
    {128, 7168, 16384}, {128, 4096, 7168}, {128, 7168, 2048}, {128, 256, 256},    {128, 1536, 7168},
    {128, 3072, 1536},  {256, 7168, 256},  {256, 7168, 2048}, {2304, 4608, 7168}, {384, 7168, 2304},
    {512, 512, 7168},   {512, 4096, 512},  {512, 1536, 7168}};

static const rf_gpu b300 = {"B300", 103, 160, 232448, 233472, 126 << 20, 2.03e9, 8e12, {0}, NULL};
static const rf_gpu gb10 = {"GB10", 121, 48, 101376, 102400, 24 << 20, 2.5e9, 0.273e12, {0}, NULL};
const rf_gpu *const blackwells[4] = {&test_b200, &b300, &test_rtx5090, &gb10};

static const rf_row_scale unit = {.constant = 1, .groups = 1, .group_rows = 1};

static void *address(int number) {
  return (void *)((uintptr_t)number << 40); /* NOLINT(*-no-int-to-ptr) */
}

static rf_fp4_matrix fp4_matrix(int number, int64_t batch, int64_t rows, int64_t k) {
  rf_fp4_matrix matrix = {.codes = address(number),
                          .scales = address(number + 1),
                          .batch = batch,
                          .rows = rows,
                          .k = k,
                          .code_row_bytes = k / 2,
                          .code_batch_bytes = batch > 1 ? rows * k / 2 : 0,
                          .format = RAFTER_NVFP4,
                          .layout = RAFTER_SCALES_TILED,
                          .global_scale = unit};
  if (batch > 1)
    matrix.scale_batch_bytes = rafter_scales_size(RAFTER_NVFP4, RAFTER_SCALES_TILED, rows, k);
  return matrix;
}

static rf_dense_matrix dense_matrix(int number, rafter_dtype dtype, int64_t batch, int64_t rows,
                                    int64_t columns) {
  const int64_t pitch = rf_round_up(columns, 128 / rafter_dtype_bits(dtype));
  return (rf_dense_matrix){address(number), dtype, pitch, batch > 1 ? rows * pitch : 0, false};
}

rf_gemm_problem problem_for(const rf_gpu *gpu, rafter_dtype dtype, int64_t batch, shape sizes) {
  rf_gemm_problem problem = {.batch = batch,
                             .m = sizes.m,
                             .n = sizes.n,
                             .k = sizes.k,
                             .a = {.dtype = dtype},
                             .b = {.global_scale = unit},
                             .a_scale = unit,
                             .b_scale = unit,
                             .out = dense_matrix(5, RAFTER_F16, batch, sizes.m, sizes.n),
                             .scale = unit,
                             .backend = gpu->capability < 120 ? RAFTER_BACKEND_SM100
                                                              : RAFTER_BACKEND_SM120,
                             .workspace = (char *)address(6) + 16};
  if (dtype == RAFTER_F4_E2M1) {
    problem.a_fp4 = fp4_matrix(1, batch, sizes.m, sizes.k);
    problem.b = fp4_matrix(3, batch, sizes.n, sizes.k);
  } else {
    problem.a = dense_matrix(1, dtype, batch, sizes.m, sizes.k);
    problem.b_dense = dense_matrix(3, dtype, batch, sizes.n, sizes.k);
  }
  return problem;
}

void group_rows(rf_gemm_problem *problem) {
  problem->a.batch_stride = problem->out.batch_stride = 0;
  problem->activation = RF_ACTIVATION_RELU2;
  problem->groups = (rf_gemm_groups){.ends = address(7),
                                     .grouped = true,
                                     .sources = address(8),
                                     .source_rows = problem->m,
                                     .likely_groups = rf_min(problem->batch, problem->m)};
}

static int64_t draw_up_to_bits(rf_random *random, int bits) {
  return rf_random_between(random, 1, (int64_t)1 << rf_random_between(random, 0, bits));
}

rf_gemm_problem draw_problem(const rf_gpu *gpu, rf_random *random) {
  static const rafter_dtype dtypes[] = {RAFTER_F4_E2M1, RAFTER_F16, RAFTER_BF16, RAFTER_F8_E4M3};
  const rafter_dtype dtype = dtypes[rf_random_between(random, 0, gpu->capability < 120 ? 3 : 0)];
  shape sizes = {.m = draw_up_to_bits(random, 15)};
  sizes.n = draw_up_to_bits(random, 16);
  sizes.k = draw_up_to_bits(random, 11) * (dtype == RAFTER_F4_E2M1 ? 32 : 7);
  rf_gemm_problem problem = problem_for(gpu, dtype, draw_up_to_bits(random, 3), sizes);
  if (dtype != RAFTER_F4_E2M1 && rf_random_between(random, 0, 2) == 0) group_rows(&problem);
  return problem;
}

rf_gemm_plan chosen_plan(const rf_gpu *gpu, const rf_gemm_problem *problem) {
  rf_gemm_plan plan;
  assert_ok(rf_gemm_choose(gpu, problem, &plan));
  return plan;
}
