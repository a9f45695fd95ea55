// Sums over a warp or a block, in a fixed order, and elements of matrices of any float type.
#pragma once

#include "device/half.cuh"
#include "device/memory.cuh"
#include "gemm/problem.h"

namespace rf {

// Every lane gets the result.
__device__ inline float sum_over_warp(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Every thread gets the result. A kernel calls this once, and it syncs the block.
__device__ inline float sum_over_block(float value) {
  __shared__ float of_warps[kWarpSize];
  value = sum_over_warp(value);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return sum_over_warp(lane_index() < (int)blockDim.x / kWarpSize ? of_warps[lane_index()] : 0);
}

__device__ inline float element_or(const rf_dense_matrix &matrix, int64_t row, int64_t column,
                                   float if_absent) {
  return matrix.dtype ? load_float(matrix.data, row * matrix.row_stride + column, matrix.dtype)
                      : if_absent;
}

__device__ inline void store_if_present(const rf_dense_matrix &matrix, int64_t row, int64_t column,
                                        float value) {
  if (matrix.dtype) store_float(matrix.data, row * matrix.row_stride + column, matrix.dtype, value);
}

} // namespace rf
