/* All that CUTLASS does on the host, run for real: its checks, its grids, and the tensor maps that
 * it asks of the driver. */
#include <string.h>

#include "tests/blackwell/fixture.h"
#include "tests/blackwell/layouts.h"

/* CUtensorMapDataType */
enum { MAP_U8 = 0, MAP_U16 = 1, MAP_BF16 = 9, MAP_PACKED_U4 = 13 };
enum { SWIZZLE_NONE = 0, MOST_MAPS = 8, TENSOR_MEMORY_COLUMNS = 512 };

typedef struct rehearsal {
  rf_cutlass_launch launch;
  rf_map_request maps[MOST_MAPS];
  int map_count;
} rehearsal;

static void record_map(void *state, const rf_map_request *request, void *map) {
  rehearsal *r = state;
  assert_in_range(r->map_count, 0, MOST_MAPS - 1);
  r->maps[r->map_count++] = *request;
}

static int map_bits(const rf_map_request *map) {
  return map->type == MAP_PACKED_U4 ? 4 : map->type == MAP_U8 ? 8 : 16;
}

/* The conditions that cuda.h gives for cuTensorMapEncodeTiled. */
static void assert_driver_would_accept(const rf_map_request *map) {
  assert_in_range(map->rank, 1, 5);
  assert_int_equal((uintptr_t)map->address % 16, 0);
  for (int i = 0; i < map->rank; i++) {
    assert_in_range(map->sizes[i], 1, 1ULL << 32);
    assert_in_range(map->box[i], 1, 256);
    if (i > 0)
      assert_true(map->stride_bytes[i - 1] % 16 == 0 && map->stride_bytes[i - 1] >> 40 == 0);
  }
  const unsigned row_bytes = map->box[0] * (unsigned)map_bits(map) / 8;
  assert_int_equal(row_bytes % 16, 0);
  if (map->swizzle != SWIZZLE_NONE) assert_int_equal(row_bytes, 16U << map->swizzle);
  if (map->type == MAP_PACKED_U4) assert_int_equal(map->sizes[0] % 2, 0);
}

static void assert_maps_matrix(const rf_map_request *map, const rf_gemm_problem *p, int64_t rows,
                               const rf_fp4_matrix *fp4, const rf_dense_matrix *dense) {
  const int bits = rafter_dtype_bits(p->a.dtype);
  assert_int_equal(map->type, bits == 4 ? MAP_PACKED_U4 : bits == 8 ? MAP_U8 : MAP_BF16);
  assert_ptr_equal(map->address, bits == 4 ? fp4->codes : dense->data);
  assert_int_equal(map->rank, 3);
  assert_int_equal(map->sizes[0], p->k);
  assert_int_equal(map->sizes[1], rows);
  assert_int_equal(map->sizes[2], p->batch);
  assert_int_equal(map->stride_bytes[0],
                   bits == 4 ? fp4->code_row_bytes : dense->row_stride * bits / 8);
  assert_int_equal(map->stride_bytes[1],
                   bits == 4 ? fp4->code_batch_bytes : dense->batch_stride * bits / 8);
}

/* Tiles of 512 bytes, along K, along the rows and through the batches, in any order. */
static void assert_maps_scales(const rf_map_request *map, const rf_fp4_matrix *given,
                               const rf_fp4_matrix *tiled) {
  assert_ptr_equal(map->address, tiled->scales ? tiled->scales : given->scales);
  assert_int_equal(map->type, MAP_U16);
  assert_int_equal(map->rank, 4);
  assert_int_equal(map->sizes[0] * 2, RF_SCALE_TILE_BYTES);
  const int64_t ours[3][2] = {
      {rf_ceil_div(given->k, 64), rf_scale_offset(tiled, 0, 0, RF_SCALE_TILE_BLOCKS)},
      {rf_ceil_div(given->rows, 128), rf_scale_offset(tiled, 0, RF_SCALE_TILE_ROWS, 0)},
      {given->batch, rf_scale_offset(tiled, 1, 0, 0)}};
  for (int i = 0; i < 3; i++) {
    bool is_mapped = false;
    for (int d = 1; d < map->rank; d++)
      is_mapped |= map->sizes[d] == (uint64_t)ours[i][0] &&
                   (ours[i][0] == 1 || map->stride_bytes[d - 1] == (uint64_t)ours[i][1]);
    assert_true(is_mapped);
  }
}

static void rehearse(const rf_gpu *gpu, const rf_gemm_problem *p, const rf_gemm_plan *plan) {
  static rehearsal r;
  memset(&r, 0, sizeof r);
  const rf_blackwell_job job = rf_blackwell_job_of(gpu, p, plan);
  if (!rf_cutlass_preparer(plan->variant)(&job.call, (rf_map_encoder){record_map, &r}, &r.launch))
    fail_msg("configuration %d refuses M %d, N %d, K %d", plan->variant, job.call.m, job.call.n,
             job.call.k);
  const unsigned *grid = r.launch.grid;
  assert_int_equal((int64_t)grid[0] * grid[1] * grid[2], plan->blocks);
  assert_true(grid[0] % (unsigned)job.call.cluster_m == 0 &&
              grid[1] % (unsigned)job.call.cluster_n == 0);
  assert_true(grid[1] <= 65535 && grid[2] <= 65535);
  assert_int_equal(r.launch.threads, plan->threads);
  assert_in_range(r.launch.shared_bytes, plan->shared_bytes - 4096, plan->shared_bytes);
  assert_in_range(r.launch.tensor_memory_columns, gpu->capability < 120 ? plan->tile_n : 0,
                  gpu->capability < 120 ? TENSOR_MEMORY_COLUMNS : 0);
  for (int i = 0; i < r.map_count; i++) assert_driver_would_accept(&r.maps[i]);
  if (p->groups.grouped) return; /* The kernel rewrites its maps for each group. */
  assert_maps_matrix(&r.maps[0], p, p->m, &p->a_fp4, &p->a);
  assert_maps_matrix(&r.maps[1], p, p->n, &p->b, &p->b_dense);
  if (!rf_gemm_is_w4a4(p)) return;
  /* On sm_100 those two come twice, and then the scales' do. */
  assert_maps_scales(&r.maps[r.map_count / 2], &p->a_fp4, &job.tiled[0]);
  assert_maps_scales(&r.maps[r.map_count / 2 + 1], &p->b, &job.tiled[1]);
}

/* Returns a bit for each configuration among them. */
static unsigned rehearse_every_plan(const rf_gpu *gpu, const rf_gemm_problem *problem) {
  if (!rf_cutlass_preparer(RF_SM100_NVFP4_128X64)) skip();
  rf_gemm_plan plans[RF_GEMM_MAX_PLANS];
  const int count = rf_gemm_candidates(gpu, problem, plans);
  unsigned variants = 0;
  for (int i = 0; i < count && plans[i].backend == problem->backend; i++) {
    rehearse(gpu, problem, &plans[i]);
    variants |= 1U << plans[i].variant;
  }
  assert_int_not_equal(variants, 0);
  return variants;
}

static void cutlass_accepts_every_plan_of_every_contest_shape(void **state) {
  for (int g = 0; g < RF_COUNT(blackwells); g++)
    for (int i = 0; i < CONTEST_SHAPES; i++) {
      const rf_gemm_problem problem =
          problem_for(blackwells[g], RAFTER_F4_E2M1, 1, contest_shapes[i]);
      rehearse_every_plan(blackwells[g], &problem);
    }
}

static void cutlass_accepts_every_plan_of_seeded_problems(void **state) {
  rf_random random = {.seed = 3};
  unsigned variants = 0;
  for (int i = 0; i < 2000; i++) {
    const rf_gpu *gpu = blackwells[i % RF_COUNT(blackwells)];
    const rf_gemm_problem problem = draw_problem(gpu, &random);
    variants |= rehearse_every_plan(gpu, &problem);
  }
  assert_int_equal(variants, (1U << RF_CUTLASS_VARIANTS) - 1);
}

static void our_layouts_are_cutlasss(void **state) {
#ifdef RAFTER_WITH_BLACKWELL
  enum { BATCHES = 3, ROWS = 300, K = 208 };
  const rf_fp4_matrix ours =
      problem_for(&test_b200, RAFTER_F4_E2M1, BATCHES, (shape){ROWS, ROWS, K}).b;
  for (int batch = 0; batch < BATCHES; batch++)
    for (int row = 0; row < ROWS; row++)
      for (int k = 0; k < K; k++)
        assert_int_equal(rf_scale_offset(&ours, batch, row, k / 16),
                         cutlass_scale_offset(BATCHES, ROWS, K, batch, row, k));
  int m = 0, n = 0, k = 0;
  cutlass_read_shape((const int32_t[]){1, 2, 3}, &m, &n, &k);
  assert_true(m == 1 && n == 2 && k == 3);
#else
  skip();
#endif
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(cutlass_accepts_every_plan_of_every_contest_shape),
      cmocka_unit_test(cutlass_accepts_every_plan_of_seeded_problems),
      cmocka_unit_test(our_layouts_are_cutlasss),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
