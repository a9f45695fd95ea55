// Hopper's bulk copies, and the tensor maps that describe them.
#pragma once

#include <cuda.h>

#include "core/cuda_status.cuh"
#include "core/driver.cuh"
#include "device/barrier.cuh"

namespace rf {

// A strided array and the box that one copy moves, innermost dimension first. The data and the
// strides are multiples of 16 bytes. Loads give zeros beyond `size`, and stores skip those places.
struct TensorMapShape {
  const void *data;
  int element_bytes; // 1, 2 or 4
  int rank;
  uint64_t size[5];
  uint64_t stride_bytes[4]; // Of dimensions 1 and up.
  uint32_t box[5];
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
};

inline decltype(&cuTensorMapEncodeTiled) find_tensor_map_encoder() {
  void *function = rf_find_driver_function("cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

inline rafter_status make_tensor_map(const char *name, const TensorMapShape &shape,
                                     CUtensorMap *map) {
  static const auto encode = find_tensor_map_encoder();
  if (!encode)
    return RF_FAIL(RAFTER_UNSUPPORTED_HARDWARE, "the driver has no tensor maps; they need 12.0");
  const CUtensorMapDataType type = shape.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : shape.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                              : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const uint32_t steps[5] = {1, 1, 1, 1, 1};
  const auto attempt = [&] {
    return encode(map, type, shape.rank, const_cast<void *>(shape.data), shape.size,
                  shape.stride_bytes, shape.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  shape.swizzle, shape.promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = attempt();
  if (result == CUDA_ERROR_INVALID_CONTEXT) { // A thread's first CUDA call; bind its context.
    int device = 0;
    RF_TRY_CUDA(cudaGetDevice(&device), "finding the current GPU");
    RF_TRY_CUDA(cudaSetDevice(device), "selecting the GPU");
    result = attempt();
  }
  if (result == CUDA_SUCCESS) return RAFTER_OK;
  return RF_FAIL(RAFTER_CUDA_ERROR, "the driver refused a tensor map for %s (error %d)", name,
                 (int)result);
}

// How long L2 should keep what a copy reads.
enum class L2Policy : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
  kEvictLast = 0x14F0000000000000,
};

__device__ inline void prefetch_tensor_map(const CUtensorMap &map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Copies contiguous bytes, a multiple of 16, and counts them on `barrier`.
__device__ inline void bulk_load(uint32_t to, const void *from, uint32_t bytes, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier.address)
      : "memory");
}

// Copies the box at (x, y, z), and counts its bytes on `barrier`.
__device__ inline void tma_load(uint32_t to, const CUtensorMap &map, int x, int y, int z,
                                Barrier barrier, L2Policy policy = L2Policy::kNormal) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2,%3,%4}], [%5], %6;" ::"r"(to),
               "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier.address), "l"((uint64_t)policy)
               : "memory");
}

__device__ inline void tma_prefetch_l2(const CUtensorMap &map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1,%2,%3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z)
               : "memory");
}

// A box's place in a map of rank 5, innermost dimension first.
struct Coordinates5 {
  int x, y, z, u, v;
};

__device__ inline void tma_load(uint32_t to, const CUtensorMap &map, const Coordinates5 &at,
                                Barrier barrier, L2Policy policy = L2Policy::kNormal) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2,%3,%4,%5,%6}], [%7], %8;" ::"r"(to),
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v),
               "r"(barrier.address), "l"((uint64_t)policy)
               : "memory");
}

// Copies to the same place, and counts on the same barrier, in each block whose bit is set.
__device__ inline void tma_load_multicast(uint32_t to, const CUtensorMap &map,
                                          const Coordinates5 &at, Barrier barrier,
                                          uint16_t blocks) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2,%3,%4,%5,%6}], [%7], %8;" ::"r"(to),
               "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v),
               "r"(barrier.address), "h"(blocks)
               : "memory");
}

__device__ inline void tma_prefetch_l2(const CUtensorMap &map, const Coordinates5 &at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1,%2,%3,%4,%5}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v)
               : "memory");
}

__device__ inline void tma_store(const CUtensorMap &map, const Coordinates5 &at, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4,%5}], "
               "[%6];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.u), "r"(at.v), "r"(from)
               : "memory");
}

__device__ inline void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once this thread's committed stores have read their shared memory.
__device__ inline void bulk_wait_until_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

} // namespace rf
