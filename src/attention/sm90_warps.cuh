// What the warps of Hopper's attention kernels share, forward and backward.
#pragma once

#include "device/barrier.cuh"

namespace rf::sm90_attention {

constexpr int kGroupRows = 64; // The height of a wgmma.
constexpr int kWarpRows = 16;
constexpr int kGroupWarps = kWarpgroupSize / kWarpSize;
constexpr int kSlabBytes = 128; // Tiles lie in shared memory as columns this wide.
constexpr int kStepBytes = 32;  // Of a row, in one wgmma.

extern __shared__ __align__(1024) uint8_t shared_memory[];

// Tells the compiler that all lanes hold the same value.
__device__ inline int uniform(int value) { return __shfl_sync(~0U, value, 0); }

// A barrier that counts warps.
__device__ inline void arrive_as_warp(Barrier barrier) {
  __syncwarp();
  if (elect_one()) barrier.arrive();
}

// Lane t of a quad comes with pair t of four 16-byte chunks, and leaves with all of chunk t.
__device__ inline uint4 transpose_in_quad(uint32_t (&pairs)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; low++) {
      if (low & distance) continue;
      uint32_t &first = pairs[low], &second = pairs[low + distance];
      const uint32_t received = __shfl_xor_sync(~0U, upper ? first : second, distance);
      first = upper ? received : first;
      second = upper ? second : received;
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

} // namespace rf::sm90_attention
