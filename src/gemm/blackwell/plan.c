/* Blackwell's candidates: each configuration for the operands' type, with each cluster, and with K
 * halved where that fills idle SMs. */
#include "gemm/blackwell/plan.h"

#include <stdio.h>

#include "model/gemm_blackwell.h"

enum { TMA_ALIGNMENT = 16, MOST_CLUSTER = 4, SM100_THREADS = 256, SM120_THREADS = 384 };

/* A grid's second and third sizes, one of which counts blocks of tokens or of weight rows. */
enum { MOST_BLOCKS = 65535 - MOST_CLUSTER, NARROWEST_TILE = 64 };

static bool takes_dtypes(const rf_gemm_problem *problem) {
  return rf_gemm_is_w4a4(problem) ||
         (problem->backend == RAFTER_BACKEND_SM100 && !rf_gemm_has_fp4_weights(problem));
}

static bool codes_are_aligned(const rf_fp4_matrix *matrix) {
  const int64_t bytes = matrix->code_row_bytes | matrix->code_batch_bytes | matrix->k / 2;
  return ((uintptr_t)matrix->codes | (uintptr_t)bytes) % TMA_ALIGNMENT == 0;
}

static const char *fp4_obstacle(const rf_gemm_problem *problem) {
  if (!codes_are_aligned(&problem->a_fp4) || !codes_are_aligned(&problem->b))
    return "rows of codes must start and end on multiples of 16 bytes";
  const int64_t rows = rf_round_up(rf_max(problem->m, problem->n), RF_SCALE_TILE_ROWS);
  const int64_t blocks = rf_round_up(problem->k / 16, RF_SCALE_TILE_BLOCKS);
  return rows * blocks > INT32_MAX / problem->batch ? "an operand has 2^31 scales or more" : NULL;
}

const char *rf_blackwell_obstacle(const rf_gemm_problem *problem) {
  if (!takes_dtypes(problem))
    return problem->backend == RAFTER_BACKEND_SM120 ? "sm120 multiplies only nvfp4 by nvfp4"
                                                    : "the operands are of two types";
  if (problem->k == 0) return "K is 0";
  if (problem->k > INT32_MAX / 2) return "K must be below 2^30; split the call";
  if (problem->a_blocks.block_rows || problem->b_blocks.block_rows)
    return "sm100 takes no block scales; scale fp8 by tensor or by row";
  if (problem->batch > MOST_BLOCKS || problem->n > (int64_t)MOST_BLOCKS * NARROWEST_TILE ||
      (!problem->groups.grouped && problem->m > (int64_t)MOST_BLOCKS / MOST_CLUSTER * 128))
    return "it has too many tiles for a grid; split the call";
  if (rf_gemm_is_w4a4(problem)) return fp4_obstacle(problem);
  if (problem->a.k_strided || problem->b_dense.k_strided) return "each last stride must be 1";
  if (!rf_dense_is_aligned(&problem->a) || !rf_dense_is_aligned(&problem->b_dense))
    return "the rows of a and b must start on multiples of 16 bytes; pad them";
  return NULL;
}

static bool suits(const rf_gpu *gpu, const rf_cutlass_config *config,
                  const rf_gemm_problem *problem) {
  return config->capability == (problem->backend == RAFTER_BACKEND_SM100 ? 100 : 120) &&
         config->bits == rafter_dtype_bits(problem->a.dtype) &&
         config->grouped == problem->groups.grouped &&
         (config->sms == 1 || problem->m > RF_CUTLASS_ROWS) &&
         RF_CUTLASS_SHARED_BYTES(*config) <= gpu->block_shared_bytes;
}

static rf_blackwell_gemm_work work_of(const rf_gemm_problem *problem, const rf_blackwell_job *job) {
  const rf_gemm_groups *groups = &problem->groups;
  const int64_t parts = groups->grouped ? rf_max(groups->likely_groups, 1) : problem->batch;
  rf_blackwell_gemm_work work = {
      .parts = parts,
      .tokens = groups->grouped ? rf_ceil_div(problem->m, parts) : problem->m,
      .n = problem->n,
      .k = problem->k,
      .output_bytes = rafter_dtype_bits(job->call.out.dtype) / 8,
      .passes = groups->grouped + (job->sums != NULL),
  };
  const double m = (double)problem->m;
  for (int i = 0; i < RF_COUNT(job->tiled); i++) {
    if (!job->tiled[i].scales) continue;
    work.passes++;
    work.pass_bytes += 2.0 * (double)(problem->batch * job->tiled[i].scale_batch_bytes);
  }
  if (job->gathered)
    work.pass_bytes += m * (double)problem->k * rafter_dtype_bits(problem->a.dtype) / 4;
  if (job->sums) work.pass_bytes += m * (double)(4 * problem->n + 2 * rf_gemm_out_columns(problem));
  return work;
}

static int add_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem, int variant,
                          const rf_blackwell_job *job, rf_gemm_plan *plans) {
  const rf_cutlass_config *config = &rf_cutlass_configs[variant];
  rf_blackwell_gemm_work work = work_of(problem, job);
  work.tile = (rf_blackwell_tile){config->bits, config->sms, config->n, config->k, config->stages};
  const bool is_flexible = config->capability == 100 && !config->grouped;
  const int most_splits = is_flexible && config->sms == 1 && problem->k > config->k ? 2 : 1;
  int count = 0;
  for (work.splits = 1; work.splits <= most_splits; work.splits++)
    for (work.cluster_n = 1; work.cluster_n * config->sms <= (is_flexible ? MOST_CLUSTER : 1);
         work.cluster_n *= 2) {
      const int cluster = work.cluster_n * config->sms;
      const int64_t blocks = rf_blackwell_gemm_blocks(&work);
      if (work.cluster_n > rf_ceil_div(problem->n, config->n)) continue;
      if (rf_blackwell_resident_blocks(gpu, cluster) == 0) continue;
      if (work.splits > 1 && blocks > gpu->sm_count) continue;
      plans[count++] = (rf_gemm_plan){
          .backend = problem->backend,
          .variant = variant,
          .tile_m = RF_CUTLASS_ROWS * config->sms,
          .tile_n = config->n,
          .k_splits = work.splits,
          .pack_activations = job->gathered || job->tiled[0].scales || job->tiled[1].scales,
          .stages = config->stages,
          .threads = config->capability == 100 ? SM100_THREADS : SM120_THREADS,
          .shared_bytes = RF_CUTLASS_SHARED_BYTES(*config),
          .cluster = cluster,
          .blocks = config->grouped ? gpu->sm_count : blocks,
          .launches = 1 + work.passes,
          .workspace_bytes = job->workspace_bytes,
          .predicted_us = rf_blackwell_gemm_us(gpu, &work),
      };
    }
  return count;
}

static rf_gemm_problem as_portable(const rf_gemm_problem *problem) {
  rf_gemm_problem portable = *problem;
  portable.backend = RAFTER_BACKEND_SM80;
  return portable;
}

int rf_gemm_blackwell_candidates(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                 rf_gemm_plan *plans) {
  int count = 0;
  if (!rf_blackwell_obstacle(problem)) {
    const rf_blackwell_job job = rf_blackwell_arrange(gpu, problem, 1, 1, 1);
    for (int variant = 0; variant < RF_CUTLASS_VARIANTS; variant++)
      if (suits(gpu, &rf_cutlass_configs[variant], problem))
        count += add_candidates(gpu, problem, variant, &job, plans + count);
  }
  /* With few rows in a group, the portable kernel's one launch may beat three. */
  if (count > 0 && !problem->groups.grouped) return count;
  const rf_gemm_problem portable = as_portable(problem);
  return count + rf_gemm_sm80_candidates(gpu, &portable, plans + count);
}

size_t rf_gemm_blackwell_workspace_bytes(const rf_gpu *gpu, const rf_gemm_problem *problem) {
  const rf_gemm_problem portable = as_portable(problem);
  const size_t own =
      takes_dtypes(problem) ? rf_blackwell_arrange(gpu, problem, 1, 1, 1).workspace_bytes : 0;
  return (size_t)rf_max((int64_t)own, (int64_t)rf_gemm_sm80_workspace_bytes(gpu, &portable));
}

void rf_gemm_blackwell_plan_name(const rf_gemm_plan *plan, char *text, size_t capacity) {
  snprintf(text, capacity, "%s-m%dn%d-k%d-c%d%s", rafter_backend_name(plan->backend), plan->tile_m,
           plan->tile_n, plan->k_splits, plan->cluster, plan->pack_activations ? "-pack" : "");
}

rf_blackwell_job rf_blackwell_job_of(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                     const rf_gemm_plan *plan) {
  const int sms = rf_cutlass_configs[plan->variant].sms;
  return rf_blackwell_arrange(gpu, problem, plan->k_splits, sms, plan->cluster / sms);
}

rafter_status rf_gemm_blackwell_launch(const rf_gpu *gpu, const rf_gemm_problem *problem,
                                       const rf_gemm_plan *plan, rafter_stream stream) {
  const rf_blackwell_job job = rf_blackwell_job_of(gpu, problem, plan);
  RF_TRY(RF_WITH_CUDA(rf_blackwell_launch_before(gpu, problem, &job, stream)));
  RF_TRY(RF_WITH_CUDA(rf_cutlass_run((rf_cutlass_variant)plan->variant, &job.call, stream)));
  return RF_WITH_CUDA(rf_blackwell_launch_after(gpu, problem, &job, stream));
}
