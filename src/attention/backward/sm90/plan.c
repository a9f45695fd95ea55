/* The Hopper backward kernel's candidates for a problem, and what they cost. */
#include <math.h>

#include "attention/backward/sm90/shapes.h"
#include "model/machine.h"

/* Heads are split only into so few tasks, which bounds the memory for their parts. */
enum { SPLIT_TASKS_PER_SM = 4 };

/* Measured on an H100. */
enum {
  SPECIAL_FUNCTION_CYCLES = 8, /* Of one exponential or tanh in a warp. */
  STEP_CYCLES = 300,           /* Barriers, and the tensor cores' waits for a warpgroup. */
  SHARED_BYTES_PER_CLOCK =
      128, /* Tiles that arrive, and dq that leaves, hold up the products' feed. */
  TASK_BOUNDARY_CYCLES = 3000,
  FILL_AND_DRAIN_CYCLES = 5000,
};

static bool fits(const rf_pass_shape *shape, const rf_attention_problem *problem) {
  return shape->qk_dim >= problem->qk_dim && shape->v_dim >= problem->v_dim;
}

static bool can_run(const rf_backward_problem *problem) {
  const rf_attention_problem *p = &problem->forward;
  if (p->batch == 0 || p->q_capacity == 0 || p->k_capacity == 0) return false;
  /* Half of a counter's range leaves room for the tickets that end the blocks. */
  const int64_t slots =
      rf_max(rf_own_slots(p, false, RF_PASS_OWN_ROWS), rf_own_slots(p, true, RF_PASS_OWN_ROWS));
  return slots <= INT32_MAX / 2 / p->heads &&
         rf_rows_can_be_mapped(&p->q, rf_rows_extent_of(p, &p->q)) &&
         rf_rows_can_be_mapped(&p->k, rf_rows_extent_of(p, &p->k)) &&
         rf_rows_can_be_mapped(&p->v, rf_rows_extent_of(p, &p->v)) &&
         (problem->copies_d_out ||
          rf_rows_can_be_mapped(&problem->given_d_out, rf_rows_extent_of(p, &p->out)));
}

static int64_t key_tasks(const rf_attention_problem *problem, int splits) {
  return rf_own_slots(problem, true, RF_PASS_OWN_ROWS) * problem->kv_heads * splits;
}

rf_pass_sums rf_pass_sums_of(const rf_attention_problem *problem, const rf_pass_shape *first,
                             int splits) {
  const int64_t queries = rf_pass_adds_dq(*first) ? problem->heads * rf_padded_rows(problem) : 0;
  const int64_t keys = splits > 1 ? key_tasks(problem, splits) * RF_PASS_OWN_ROWS : 0;
  return (rf_pass_sums){(size_t)queries * first->qk_dim * sizeof(float),
                        (size_t)keys * first->qk_dim * sizeof(float),
                        (size_t)keys * first->v_dim * sizeof(float)};
}

/* How many padded rows of a head may have sums of dq. Short sequences would be mostly padding. */
static int64_t most_summed_rows(const rf_backward_problem *problem) {
  enum { FREE_SLOTS = 16 };
  const rf_attention_problem *forward = &problem->forward;
  if (problem->deterministic || forward->softcap > 0) return 0;
  const int64_t queries =
      (forward->cu_seqlens_q ? 1 : forward->batch) * (int64_t)forward->q_capacity;
  return rf_min(rf_padded_rows(forward), 2 * queries + FREE_SLOTS * RF_SLOT_ROWS);
}

/* A smaller shape may have sums of dq, or splits, where this one has none. */
size_t rf_backward_sm90_workspace_bytes(const rf_gpu *gpu, const rf_backward_problem *problem) {
  const rf_attention_problem *forward = &problem->forward;
  const rf_pass_shape *shape = rf_pass_shapes;
  int summed_dim = 0;
  for (;; shape++) {
    if (rf_pass_adds_dq(*shape)) summed_dim = shape->qk_dim;
    if (fits(shape, forward)) break;
  }
  const size_t dq_bytes =
      (size_t)most_summed_rows(problem) * forward->heads * summed_dim * sizeof(float);
  const int64_t parts = rf_min(key_tasks(forward, forward->heads / forward->kv_heads),
                               SPLIT_TASKS_PER_SM * gpu->sm_count);
  return RF_PASS_COUNTER_BYTES + dq_bytes +
         (size_t)parts * RF_PASS_OWN_ROWS * (shape->qk_dim + shape->v_dim) * sizeof(float);
}

static double step_cycles(const rf_gpu *gpu, const rf_pass_shape *shape, bool capped) {
  const int rows = shape->streamed_rows;
  const bool sums_scoring = shape->gradients != RF_DV;
  const bool sums_mixing = shape->gradients != RF_DQ && shape->gradients != RF_DK;
  const double recomputed =
      (shape->qk_dim + sums_scoring * shape->v_dim) / 16.0 * rf_wgmma_cycles(gpu, rows, false);
  const double summed = rows / 16.0 *
                        (sums_scoring * rf_wgmma_cycles(gpu, shape->qk_dim, true) +
                         sums_mixing * rf_wgmma_cycles(gpu, shape->v_dim, true));
  const double dq_elements = rf_pass_adds_dq(*shape) ? rows * shape->qk_dim : 0;
  const double dq =
      dq_elements / (64 * 64) * RF_PASS_OWN_ROWS / 16 * rf_wgmma_cycles(gpu, 64, false) +
      dq_elements * sizeof(float) / SHARED_BYTES_PER_CLOCK;
  const double tiles = 2.0 * rows * (shape->qk_dim + shape->v_dim) / SHARED_BYTES_PER_CLOCK;
  const double softmax = (capped ? 2 : 1) * SPECIAL_FUNCTION_CYCLES * rows;
  return rf_overlapped(2 * (recomputed + summed) + dq + tiles, softmax) + STEP_CYCLES;
}

static double pass_us(const rf_gpu *gpu, const rf_attention_problem *problem,
                      const rf_pass_shape *shape, int key_splits) {
  const bool owns_keys = shape->gradients != RF_DQ;
  const int splits = owns_keys ? key_splits : 1;
  const rf_streamed_rows rows =
      rf_streamed_rows_of(problem, owns_keys, RF_PASS_OWN_ROWS, shape->streamed_rows);
  const int heads = owns_keys ? problem->heads / problem->kv_heads / splits : 1;
  const double row_cycles =
      heads * step_cycles(gpu, shape, problem->softcap > 0) / shape->streamed_rows;
  const double waves = splits * rf_own_blocks(problem, owns_keys, RF_PASS_OWN_ROWS) / gpu->sm_count;
  const double busy = fmax((rows.most > rows.mean ? waves : ceil(waves)) *
                               (rows.mean * row_cycles + TASK_BOUNDARY_CYCLES),
                           rows.most * row_cycles + TASK_BOUNDARY_CYCLES);
  return RF_LAUNCH_US + (busy + FILL_AND_DRAIN_CYCLES) / rf_loaded_clock_hz(gpu) * 1e6;
}

/* A last kernel reads each kind of sums, and writes at most half as much. */
static void add_rounding(const rf_gpu *gpu, size_t bytes, rf_attention_kernel *kernel) {
  if (bytes == 0) return;
  kernel->launches++;
  kernel->workspace_bytes += bytes;
  kernel->predicted_us += RF_LAUNCH_US + 1.5 * (double)bytes / rf_memory_bytes_per_us(gpu);
}

static rf_attention_kernel candidate(const rf_gpu *gpu, const rf_backward_problem *problem,
                                     int first, int splits) {
  const rf_attention_problem *forward = &problem->forward;
  const rf_pass_shape *shape = &rf_pass_shapes[first];
  const rf_pass_sums sums = rf_pass_sums_of(forward, shape, splits);
  rf_attention_kernel kernel = {.launches = 1,
                                .variant = first,
                                .tile_q = shape->streamed_rows,
                                .tile_k = RF_PASS_OWN_ROWS,
                                .splits = splits,
                                .stages = shape->stages,
                                .threads = rf_pass_threads(*shape),
                                .shared_bytes = rf_pass_shared_bytes(*shape),
                                .cluster = 1,
                                .blocks = gpu->sm_count,
                                .workspace_bytes = RF_PASS_COUNTER_BYTES,
                                .predicted_us =
                                    rf_backward_prepare_us(gpu, problem, sums.dq_bytes)};
  add_rounding(gpu, sums.dq_bytes, &kernel);
  add_rounding(gpu, sums.dk_bytes, &kernel);
  add_rounding(gpu, sums.dv_bytes, &kernel);
  do {
    kernel.launches++;
    kernel.predicted_us += pass_us(gpu, forward, shape, splits);
  } while (!rf_pass_is_last(*shape++));
  return kernel;
}

/* Without splits, and with the finest few that divide the heads evenly. */
static int list_splits(const rf_gpu *gpu, const rf_backward_problem *problem, int first,
                       rf_attention_kernel *kernels) {
  enum { MOST = 4 };
  const rf_attention_problem *forward = &problem->forward;
  const int group = forward->heads / forward->kv_heads;
  const int64_t room = SPLIT_TASKS_PER_SM * gpu->sm_count / key_tasks(forward, 1);
  int count = 0;
  kernels[count++] = candidate(gpu, problem, first, 1);
  for (int splits = (int)rf_min(group, room); splits > 1 && count < MOST; splits--)
    if (group % splits == 0) kernels[count++] = candidate(gpu, problem, first, splits);
  return count;
}

int rf_backward_sm90_candidates(const rf_gpu *gpu, const rf_backward_problem *problem,
                                rf_attention_kernel *kernels) {
  if (!can_run(problem)) return 0;
  const bool may_add_dq = most_summed_rows(problem) == rf_padded_rows(&problem->forward);
  int count = 0;
  for (int first = 0;; first++) { /* Each pair of dims ends with the plan that always works. */
    const rf_pass_shape *shape = &rf_pass_shapes[first];
    if (!fits(shape, &problem->forward)) continue;
    if (may_add_dq || !rf_pass_adds_dq(*shape))
      count += list_splits(gpu, problem, first, kernels + count);
    if (!rf_pass_adds_dq(*shape)) return count;
  }
}
