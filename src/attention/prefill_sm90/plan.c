/* The Hopper prefill kernel's candidates for a problem. */
#include "attention/mask.h"
#include "attention/prefill_sm90/shapes.h"
#include "model/prefill_sm90.h"

enum { WARPGROUP_THREADS = 128, SAMPLED_TASKS = 32 };

int rf_prefill_box_rows(const rf_attention_problem *problem, int tile_k, int cluster) {
  return (int)rf_common_divisor(tile_k / cluster, problem->page_table ? problem->page_size : 0);
}

static int element_bytes(const rf_head_tensor *tensor) {
  return rafter_dtype_bits(tensor->dtype) / 8;
}

static bool tma_can_address(const rf_attention_problem *problem, const rf_head_tensor *tensor) {
  return rf_rows_can_be_mapped(tensor, rf_rows_extent_of(problem, tensor));
}

static bool can_run(const rf_attention_problem *problem) {
  const double blocks = (double)rf_ceil_div(problem->q_capacity, RF_PREFILL_GROUP_ROWS);
  const double units = problem->cu_seqlens_q ? blocks + problem->batch : blocks * problem->batch;
  return units * problem->heads < INT32_MAX && tma_can_address(problem, &problem->q) &&
         tma_can_address(problem, &problem->k) && tma_can_address(problem, &problem->v) &&
         tma_can_address(problem, &problem->out);
}

static bool shape_fits(const rf_gpu *gpu, const rf_attention_problem *problem,
                       const rf_prefill_shape *shape) {
  return shape->element_bytes == element_bytes(&problem->q) && shape->qk_dim >= problem->qk_dim &&
         shape->v_dim >= problem->v_dim &&
         rf_prefill_shared_bytes(*shape) <= gpu->block_shared_bytes;
}

/* An E4M3 kernel sets its sums aside, in the workspace if it has no output buffer. */
static size_t part_bytes(const rf_prefill_shape *shape, int64_t blocks) {
  if (shape->element_bytes != 1 || shape->staged_output) return 0;
  return (size_t)blocks *
         rf_prefill_tile_bytes(shape->groups * RF_PREFILL_GROUP_ROWS, shape->v_dim, 2);
}

/* Counts the work as the scheduler will cut it, taking each sequence to be as long as the hints. */
static rf_prefill_work count_work(const rf_attention_problem *problem,
                                  const rf_prefill_shape *shape, int cluster) {
  const rf_sequence sequence = rf_hinted_sequence(problem);
  const int ratio = problem->heads / problem->kv_heads, groups = shape->groups * cluster;
  const int64_t units = rf_ceil_div(sequence.q_len, RF_PREFILL_GROUP_ROWS) * ratio;
  const int64_t tasks = rf_ceil_div(units, groups), samples = rf_min(tasks, SAMPLED_TASKS);
  const double sequences =
      problem->cu_seqlens_q ? (double)problem->q_capacity / sequence.q_len : problem->batch;
  rf_prefill_work work = {.groups = shape->groups,
                          .cluster = cluster,
                          .tile_k = shape->tile_k,
                          .qk_dim = shape->qk_dim,
                          .v_dim = shape->v_dim,
                          .operand_bytes = shape->element_bytes,
                          .cache_bytes = element_bytes(&problem->k),
                          .box_rows = rf_prefill_box_rows(problem, shape->tile_k, cluster),
                          .q_in_registers = shape->q_in_registers,
                          .softcap = problem->softcap > 0,
                          .tasks = sequences * problem->kv_heads * (double)tasks};
  for (int64_t i = 0; i < samples; i++) {
    const int64_t end_unit = units - (samples > 1 ? i * (tasks - 1) / (samples - 1) : 0) * groups;
    const int first = (int)(rf_max(end_unit - groups, 0) / ratio) * RF_PREFILL_GROUP_ROWS;
    const int64_t end =
        rf_min(((end_unit - 1) / ratio + 1) * RF_PREFILL_GROUP_ROWS, sequence.q_len);
    const int keys = rf_visible_keys(problem, &sequence, (int)end - 1).end -
                     rf_visible_keys(problem, &sequence, first).begin;
    const int steps = (int)rf_max(rf_ceil_div(keys, shape->tile_k), 1);
    work.mean_steps += (double)steps / (double)samples;
    if (steps > work.most_steps) work.most_steps = steps;
  }
  const double row_dims = problem->qk_dim + problem->v_dim;
  work.memory_bytes = sequences * row_dims *
                      ((double)sequence.q_len * problem->heads * shape->element_bytes +
                       (double)sequence.k_len * problem->kv_heads * work.cache_bytes);
  return work;
}

static rf_attention_kernel plan_kernel(const rf_gpu *gpu, const rf_attention_problem *problem,
                                       int shape_index, int cluster) {
  const rf_prefill_shape *shape = &rf_prefill_shapes[shape_index];
  rf_prefill_work work = count_work(problem, shape, cluster);
  const int resident = cluster == 1 ? gpu->sm_count : gpu->resident_clusters[cluster];
  /* Hints say nothing sure of a packed batch, so it gets every SM. */
  const bool one_wave = !problem->cu_seqlens_q && work.tasks <= resident;
  const bool even = !problem->cu_seqlens_q && !problem->cu_seqlens_k && !problem->kv_lens &&
                    problem->window_left == RF_NO_WINDOW && problem->window_right == RF_NO_WINDOW;
  work.clusters = one_wave ? (int)work.tasks : resident;
  work.draws_tickets = !one_wave && !even;
  const int64_t blocks = (int64_t)work.clusters * cluster;
  return (rf_attention_kernel){.launches = work.draws_tickets ? 2 : 1,
                               .variant = rf_prefill_variant(shape_index, cluster),
                               .tile_q = shape->groups * RF_PREFILL_GROUP_ROWS,
                               .tile_k = shape->tile_k,
                               .splits = 1,
                               .stages = shape->stages,
                               .threads = (shape->groups + 1) * WARPGROUP_THREADS,
                               .shared_bytes = rf_prefill_shared_bytes(*shape),
                               .cluster = cluster,
                               .blocks = blocks,
                               .workspace_bytes =
                                   RF_PREFILL_COUNTER_BYTES + part_bytes(shape, blocks),
                               .predicted_us = rf_prefill_sm90_us(gpu, &work)};
}

int rf_prefill_sm90_candidates(const rf_gpu *gpu, const rf_attention_problem *problem,
                               rf_attention_kernel *kernels) {
  if (!can_run(problem)) return 0;
  int count = 0;
  const rf_prefill_shape *narrowest = NULL;
  for (int i = 0; i < RF_COUNT(rf_prefill_shapes); i++) {
    const rf_prefill_shape *shape = &rf_prefill_shapes[i];
    if (!shape_fits(gpu, problem, shape)) continue;
    if (!narrowest) narrowest = shape;
    if (shape->qk_dim > narrowest->qk_dim) break;
    for (int cluster = 1; cluster <= RF_PREFILL_MAX_CLUSTER; cluster++)
      if (cluster == 1 || gpu->resident_clusters[cluster] > 0)
        kernels[count++] = plan_kernel(gpu, problem, i, cluster);
  }
  return count;
}

size_t rf_prefill_sm90_workspace_bytes(const rf_gpu *gpu, const rf_attention_problem *problem) {
  size_t most = 0;
  for (int i = 0; i < RF_COUNT(rf_prefill_shapes); i++) {
    const rf_prefill_shape *shape = &rf_prefill_shapes[i];
    const size_t bytes = part_bytes(shape, gpu->sm_count);
    if (shape->element_bytes == element_bytes(&problem->q) && bytes > most) most = bytes;
  }
  return RF_PREFILL_COUNTER_BYTES + most;
}
