// The warpgroup that multiplies the consumers' d_scores by the block's keys, and adds that to the
// sums of dq. It works a step behind them, so its waits for memory never hold up their products.
#pragma once

#include "attention/backward/sm90/config.cuh"
#include "device/half.cuh"

namespace rf::backward {

// Adds a warp's part of a piece to global memory, by way of its `staging` buffer.
__device__ inline void add_to_sums(float4 *sums, const float (&piece)[kPieceValues],
                                   uint32_t staging) {
  if (lane_index() == 0) bulk_wait_until_read();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPieceValues; i += 4)
    store_shared_16(staging + (i / 4 * kWarpSize + lane_index()) * sizeof(float4),
                    bit_cast<uint4>(float4{piece[i], piece[i + 1], piece[i + 2], piece[i + 3]}));
  fence_async_proxy();
  __syncwarp();
  if (lane_index() == 0) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sums),
        "r"(staging), "n"(kWarpPieceVectors * (int)sizeof(float4))
        : "memory");
    bulk_commit();
  }
  __syncwarp();
}

template <typename C>
__device__ inline void run_adder_warp(const Params &params, int warp) {
  constexpr int kSlabs = C::kQkDim / kSlabColumns, kPieces = C::kRows / kGroupRows * kSlabs;
  static_assert(kPieceVectors * sizeof(float4) == RF_PASS_STAGING_BYTES, "it holds one piece");
  const uint32_t staging =
      Shared<C>::at(Shared<C>::kStaging) + warp * kWarpPieceVectors * sizeof(float4);
  Ring own = Shared<C>::own();
  auto d_scores = Shared<C>::d_scores();
  follow_tasks<C>([&](const Task &task) {
    own.wait_full();
    for_each_step<C>(params, task, [&](int tile, int head) {
      float4 *sums = params.dq_sums + padded_row_of<C>(params, task, tile, head) * (C::kQkDim / 4) +
                     warp * kWarpPieceVectors;
      d_scores.wait_full();
#pragma unroll 1
      for (int p = 0; p < kPieces; p++, sums += kPieceVectors) {
        const uint32_t queries = d_scores.tile() + p / kSlabs * kOwnSlabBytes;
        const uint32_t keys = Shared<C>::own_scoring() + p % kSlabs * kOwnSlabBytes;
        float piece[kPieceValues];
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < kOwnRows / 16; i++)
          wgmma<C::kType, true, true>(piece, along_rows<kOwnSlabBytes>(queries, i),
                                      along_rows<kOwnSlabBytes>(keys, i), i > 0);
        wgmma_commit();
        wgmma_wait<0>();
        pin_registers(piece);
        if (p == kPieces - 1) arrive_as_warp(d_scores.empty());
        add_to_sums(sums, piece, staging);
      }
      d_scores.advance();
    });
    arrive_as_warp(own.empty());
    own.advance();
  });
  // The block's shared memory must outlive the copies, and the next kernel needs their sums.
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

} // namespace rf::backward
