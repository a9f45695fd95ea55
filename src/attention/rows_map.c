#include "attention/rows_map.h"

rf_rows_extent rf_rows_extent_of(const rf_attention_problem *problem,
                                 const rf_head_tensor *tensor) {
  const int dim = tensor == &problem->q || tensor == &problem->k ? problem->qk_dim : problem->v_dim;
  if (tensor == &problem->q || tensor == &problem->out)
    return (rf_rows_extent){dim, problem->q_capacity, problem->heads, problem->batch};
  if (problem->page_table)
    return (rf_rows_extent){dim, problem->page_size, problem->kv_heads, problem->page_count};
  return (rf_rows_extent){dim, problem->k_capacity, problem->kv_heads, problem->batch};
}

rf_rows_planes rf_rows_planes_of(const rf_head_tensor *tensor, const rf_rows_extent *extent) {
  const int64_t stride = rf_common_divisor(tensor->head_stride, tensor->batch_stride);
  if (stride == 0) return (rf_rows_planes){.count = 1};
  const int64_t per_head = tensor->head_stride / stride, per_batch = tensor->batch_stride / stride;
  return (rf_rows_planes){stride, per_head, per_batch,
                          per_head * (extent->heads - 1) + per_batch * (extent->batch - 1) + 1};
}

/* A tensor map's strides are unsigned and below 2^40 bytes, and its coordinates have 32 bits. */
bool rf_rows_can_be_mapped(const rf_head_tensor *tensor, rf_rows_extent extent) {
  if (tensor->batch_stride < 0 || tensor->head_stride < 0 || tensor->token_stride < 0) return false;
  const int bytes = rafter_dtype_bits(tensor->dtype) / 8;
  const rf_rows_planes planes = rf_rows_planes_of(tensor, &extent);
  return planes.count <= INT32_MAX && planes.stride < ((int64_t)1 << 40) / bytes &&
         tensor->token_stride < RF_ROWS_TOKEN_BYTES_LIMIT / bytes;
}
