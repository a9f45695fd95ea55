/* Plans for the product whose K is cut into groups. Its outputs are whole weights, so the largest
 * tile of each back end always fills the GPU. */
#include <inttypes.h>

#include "gemm/backward/kernels.h"
#include "gemm/sm80_tiles.h"
#include "gemm/sm90/layout.h"

enum { HOPPER_STAGES = 4 };

rf_gemm_problem rf_outer_as_gemm(const rf_outer_product *product) {
  rf_gemm_problem gemm = {.batch = product->groups.count,
                          .m = product->m,
                          .n = product->n,
                          .a = product->sorted,
                          .b_dense = product->gathered,
                          .out = product->out};
  gemm.a.k_strided = gemm.b_dense.k_strided = true;
  return gemm;
}

static bool suits_hopper(const rf_outer_product *p) {
  /* A tensor map cannot be empty, and the gather counts a row's bytes in 32 bits. */
  return p->groups.rows > 0 && p->m % 8 == 0 && p->n % 8 == 0 && rf_dense_is_aligned(&p->sorted) &&
         rf_dense_is_aligned(&p->gathered) && rf_dense_is_aligned(&p->out) &&
         p->gathered.row_stride <= INT32_MAX;
}

static bool plan_hopper(const rf_gpu *gpu, const rf_outer_product *product, rf_gemm_plan *plan) {
  const rf_gemm_problem gemm = rf_outer_as_gemm(product);
  enum { ROWS = RF_SHELL_MOST_CONSUMERS * RF_SHELL_CONSUMER_ROWS };
  const rf_shell_tile tile = {
      .tokens = RF_SHELL_WIDE_TOKENS, .rows = ROWS, .splits = 1, .paired = product->n > ROWS};
  if (!rf_shell_plan_grid(gpu, &gemm, tile, plan)) return false;
  plan->stages = HOPPER_STAGES;
  plan->shared_bytes = gpu->block_shared_bytes;
  return rf_shell_layout_of(&gemm, plan, rf_dense_stage_bytes(&gemm, plan)).bytes <=
         plan->shared_bytes;
}

rafter_status rf_outer_choose(const rf_gpu *gpu, rafter_backend backend,
                              const rf_outer_product *product, rf_gemm_plan *plan) {
  if (backend == RAFTER_BACKEND_SM90 && suits_hopper(product) && plan_hopper(gpu, product, plan))
    return RAFTER_OK;
  const rf_sm80_gemm_tile *tile = &rf_sm80_gemm_tiles[RF_OUTER_SM80_VARIANT];
  *plan = (rf_gemm_plan){
      .backend = RAFTER_BACKEND_SM80,
      .variant = RF_OUTER_SM80_VARIANT,
      .tile_m = tile->m,
      .tile_n = tile->n,
      .k_splits = 1,
      .stages = tile->stages,
      .threads = 32 * tile->warps_m * tile->warps_n * tile->warps_k,
      .shared_bytes = tile->stages * RF_SM80_STAGE_BYTES(*tile),
      .cluster = 1,
      .blocks = product->groups.count * rf_ceil_div(product->m, tile->m) *
                rf_ceil_div(product->n, tile->n),
      .launches = 1,
  };
  if (plan->blocks <= INT32_MAX) return RAFTER_OK;
  return RF_UNSUPPORTED("%" PRId64 " matrices of %" PRId64 " x %" PRId64
                        " make too many tiles; split the call",
                        product->groups.count, product->m, product->n);
}
