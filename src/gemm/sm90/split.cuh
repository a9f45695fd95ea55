// A tile whose K is split over a cluster. The blocks own the consumers' units of tokens in turn.
// Each sends every unit's sums to its owner, which adds them in the order of the ranks, so that the
// bits never vary. A cluster then has one tile only, and its sums take the place of the stages.
#pragma once

#include "gemm/sm90/epilogue.cuh"

namespace rf::shell {

class SplitSums {
  static constexpr int kUnit = RF_SHELL_TOKEN_UNIT;
  static constexpr int kHalfBytes = RF_SHELL_PARTIAL_BYTES / 2;

  const ConsumerWarp self;
  const int splits, rank, tokens, units;
  const int first_piece; // Pieces are the units of one consumer after another.
  const int first_owner;
  const uint32_t slots;
  const Barrier arrived;

  // Where `owner` keeps what rank `from` has summed of a unit.
  __device__ uint32_t slot(int unit, int owner, int from) const {
    return slots + (first_piece + unit - owner + from) * RF_SHELL_PARTIAL_BYTES;
  }

public:
  __device__ SplitSums(const Params &params, const Header &header, const Tile &tile,
                       ConsumerWarp warp)
      : self(warp), splits(params.splits), rank((int)blockIdx.x), tokens(tile.tokens),
        units((tokens + kUnit - 1) / kUnit), first_piece(self.consumer * units),
        first_owner((int)((unsigned)first_piece % splits)),
        slots(header.stages() + fresh_thread_index() % kWarpgroupSize * 16),
        arrived{shared_address(&header.partials_barrier)} {}

  template <int kCount>
  __device__ void send(const float (&sums)[kCount]) const {
    cluster_arrive(); // Every block's stages are free after this.
    cluster_wait();
    int owned = 0;
#pragma unroll
    for (int unit = 0, owner = first_owner; unit < kCount / kSumsPerUnit; unit++) {
      if (unit >= units) break;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const float *four = &sums[unit * kSumsPerUnit + 4 * half];
        const uint4 bits = {__float_as_uint(four[0]), __float_as_uint(four[1]),
                            __float_as_uint(four[2]), __float_as_uint(four[3])};
        const uint32_t to = slot(unit, owner, rank) + half * kHalfBytes;
        if (owner == rank)
          store_shared_16(to, bits);
        else
          store_to_peer_16(to, bits, arrived, owner);
      }
      owned += owner == rank;
      owner = owner + 1 == splits ? 0 : owner + 1;
    }
    if (elect_one())
      arrived.arrive_expecting(owned * (splits - 1) * RF_SHELL_PARTIAL_BYTES / kWarpsPerConsumer);
  }

  template <typename Kind>
  __device__ void add_and_store(const Epilogue<Kind> &epilogue) const {
    const int first = rank >= first_owner ? rank - first_owner : rank + splits - first_owner;
    arrived.wait(0);
#pragma unroll 1
    for (int unit = first, place = 0; unit < units; unit += splits, place += kUnit) {
      float totals[kSumsPerUnit] = {};
#pragma unroll 2
      for (int from = 0; from < splits; from++) {
        add_bits(totals, load_shared_16(slot(unit, rank, from)));
        add_bits(totals + 4, load_shared_16(slot(unit, rank, from) + kHalfBytes));
      }
      epilogue.finish(totals, unit * kUnit, place);
    }
    if (!epilogue.is_staged()) return;
    self.sync_consumer();
#pragma unroll 1
    for (int unit = first, place = 0; unit < units; unit += splits, place += kUnit)
      epilogue.copy_out(unit * kUnit, place, min(tokens - unit * kUnit, kUnit));
  }
};

} // namespace rf::shell
