// The pass over the activations that wgmma needs with FP4 weights.
#pragma once

#include "gemm/sm90/fp4_layout.h"
#include "gemm/sm90/params.cuh"

namespace rf::shell {

// A matrix that all batches or groups share is packed once.
inline int64_t packed_batches(const rf_gemm_problem &problem) {
  const bool batched = rf_gemm_is_w4a4(&problem)
                           ? problem.a_fp4.code_batch_bytes || problem.a_fp4.scale_batch_bytes
                           : problem.a.batch_stride != 0;
  return batched && !problem.groups.grouped ? problem.batch : 1;
}

// Null if the plan has no tails.
inline uint32_t *tail_flags(const rf_gemm_problem &problem, const rf_gemm_plan &plan) {
  if (plan.tail_steps == 0) return nullptr;
  return static_cast<uint32_t *>(problem.workspace) +
         rf_fp4_packed_bytes(&problem, plan.tile_m) / 4;
}

// Clears the tails' flags, and fills the workspace with 16-bit values. A grouped problem gets
// [M][rf_fp4_packed_pitch], gathered if it has sources. Any other gets [packed_batches][token
// tile][slab][token][128 swizzled bytes], so that each stage of the lean kernel is one contiguous
// copy.
rafter_status launch_pack(const rf_gemm_problem &problem, const rf_gemm_plan &plan,
                          rafter_stream stream);

} // namespace rf::shell
