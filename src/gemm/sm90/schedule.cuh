// The order of the tiles. One warp finds its block's tiles ahead of their turn and queues them for
// the others, which so never wait for a search through the groups.
#pragma once

#include "device/launch.cuh"
#include "gemm/groups.cuh"
#include "gemm/sm90/params.cuh"

namespace rf::shell {

// A warp's place in the queue. A tile without tokens ends it.
class TileQueue {
  static_assert(kQueuedTiles == 2, "one set of factors serves only this many");

  Header &header;
  Ring ring;
  bool started = false;

  __device__ Barrier factors_ready() const { return {shared_address(&header.factors_barrier)}; }

public:
  __device__ explicit TileQueue(Header &h)
      : header(h), ring{shared_address(h.queue_barriers), kQueuedTiles} {}

  __device__ void init(int reading_warps) const {
    ring.init(1, reading_warps * kWarpSize);
    if (lane_index() == 0) factors_ready().init(kWarpSize);
    if (lane_index() < kPassedTickets) header.tickets[lane_index()] = 0;
  }

  __device__ void wait_for_room() const { ring.wait_empty(); }

  // Room for a tile means that the last but one is stored, and the last one's factors can follow.
  template <typename FetchFactors>
  __device__ void push(const Tile &tile, FetchFactors fetch_factors) {
    wait_for_room();
    if (lane_index() == 0) {
      header.tiles[ring.stage] = tile;
      ring.full().arrive();
    }
    __syncwarp();
    ring.advance();
    if (started) {
      fetch_factors(header.tiles[ring.stage]);
      factors_ready().arrive();
      __syncwarp();
    }
    started = true;
  }

  __device__ void wait_for_factors() const { factors_ready().wait(ring.stage); }

  // False after the last.
  __device__ bool wait_for_tile() const {
    ring.wait_full();
    return uniform(front().tokens) != 0;
  }

  __device__ const Tile &front() const { return header.tiles[ring.stage]; }

  __device__ void pop() {
    ring.empty().arrive();
    ring.advance();
  }
};

// This block's part of the tokens of a pair that shares weights. Of too few to divide, both take
// all, and store the same results.
__device__ inline RowRange own_half(const Params &params, RowRange tokens) {
  const unsigned unit = min(params.token_unit, (int)RF_SHELL_CONSUMER_ROWS);
  const int half = (int)((tokens.count + 2 * unit - 1) / (2 * unit) * unit);
  if (half >= tokens.count) return tokens;
  return blockIdx.x ? RowRange{tokens.first + half, tokens.count - half}
                    : RowRange{tokens.first, half};
}

// A band of the group's token tiles at a time sweeps its weights, so that the blocks at work share
// both operands in L2.
__device__ inline Tile tile_in_group(const Params &params, const Group &group, unsigned index) {
  unsigned token_tile = 0, row_tile = index;
  RowRange tokens = group.rows;
  if (group.tiles > 1) {
    unsigned band = group.tiles, band_start = 0;
    const unsigned bands = (group.tiles + (1u << params.band_shift) / 2) >> params.band_shift;
    if (bands > 1) {
      const unsigned full_band = (group.tiles + bands - 1) / bands;
      band_start = index / (full_band * params.row_tiles) * full_band;
      band = min(full_band, group.tiles - band_start);
    }
    const unsigned in_band = index - band_start * params.row_tiles;
    row_tile = in_band / band;
    // The band is rotated at random, or the same blocks would get its short tiles in every wave.
    const unsigned rotation = (row_tile + group.index * params.row_tiles) * 0x9E3779B1 >> 20;
    token_tile = band_start + (in_band + rotation) % band;
    tokens = group.tile_rows((int)token_tile, params.token_unit);
  }
  if (params.shares_tokens) row_tile = 2 * row_tile + blockIdx.x;
  if (params.shares_weights) tokens = own_half(params, tokens);
  return {group.index, tokens.first, tokens.count, (int)row_tile * params.tile_rows,
          group.tiles > 1};
}

// Numbers the tiles of one batch after another. The first tile is awaited by all of the block's
// warps, so finding it takes as few divisions as it can.
class BatchOrder {
  const Params &params;

public:
  __device__ explicit BatchOrder(const Params &p) : params(p) {}

  __device__ unsigned count() const { return (unsigned)params.problem.batch * batch_tiles(); }
  __device__ unsigned batch_tiles() const { return params.token_tiles * params.row_tiles; }

  __device__ Tile tile(unsigned index) const {
    const int batch = index < batch_tiles() ? 0 : (int)(index / batch_tiles());
    const Group all = {batch, {0, (int)params.problem.m}, 0, params.token_tiles};
    return tile_in_group(params, all, index - batch * batch_tiles());
  }
};

// Numbers the tiles through all the groups. Those of light groups wait for memory, and those of
// heavy ones for the tensor cores, so the two kinds are mixed evenly, which keeps both busy.
class GroupOrder {
  const Params &params;
  const GroupTiles light;
  GroupTiles heavy;
  unsigned token_tiles;
  uint64_t heavy_share = 0; // In units of 2^-32.

  __device__ GroupTiles groups_of(GroupSizes sizes) const {
    const rf_gemm_problem &problem = params.problem;
    return {problem.groups.ends, (int)problem.batch, (int)problem.m,
            params.tile_tokens << params.shares_weights, sizes};
  }

  __device__ unsigned heavy_before(unsigned index) const { return index * heavy_share >> 32; }

public:
  __device__ explicit GroupOrder(const Params &p)
      : params(p), light(groups_of({0, p.light_rows})), heavy(light), token_tiles(light.count()) {
    if (params.problem.m <= params.light_rows) return;
    heavy = groups_of({params.light_rows});
    const uint64_t of_heavy = heavy.count();
    token_tiles += of_heavy;
    if (of_heavy) heavy_share = ((of_heavy << 32) + token_tiles - 1) / token_tiles;
  }

  __device__ unsigned count() const { return token_tiles * params.row_tiles; }
  __device__ int end_row() const { return light.end_row(); }

  __device__ Tile tile(unsigned index) const {
    const unsigned before = heavy_before(index);
    const bool is_heavy = heavy_before(index + 1) > before;
    index = is_heavy ? before : index - before;
    const Group group =
        GroupTiles(is_heavy ? heavy : light).group_of((int)(index / params.row_tiles));
    return tile_in_group(params, group, index - group.first_tile * params.row_tiles);
  }
};

__device__ inline void post_to_second_block(uint32_t address, uint32_t value) {
  asm volatile("st.relaxed.cluster.shared::cluster.u32 [%0], %1;" ::"r"(peer_address(address, 1)),
               "r"(value)
               : "memory");
}

__device__ inline uint32_t read_posted(uint32_t address) {
  uint32_t value;
  asm volatile("ld.relaxed.cluster.shared::cta.u32 %0, [%1];"
               : "=r"(value)
               : "r"(address)
               : "memory");
  return value;
}

// The number of a cluster's next tile. Clusters take tiles in turn, unless there is a counter to
// draw them from: then uneven tiles leave no cluster behind the others, with which it shares
// operands in L2. The first block of a pair draws for both. It is never more than the queue ahead,
// since the two share their stages.
__device__ inline unsigned next_index(const Params &params, Header &header, unsigned index,
                                      unsigned turn) {
  if (!params.tickets) return index + gridDim.y;
  const uint32_t slot = shared_address(&header.tickets[turn % kPassedTickets]);
  unsigned next = 0;
  if (lane_index() == 0 && blockIdx.x == 0) {
    next = gridDim.y + atomicAdd(params.tickets, 1);
    if (params.paired) post_to_second_block(slot, next);
  } else if (lane_index() == 0) {
    while ((next = read_posted(slot)) <= index) __nanosleep(64); // Tickets only rise.
  }
  return uniform((int)next);
}

template <typename Operands>
__device__ void fetch_factors(const Params &params, const Tile &queued, Header &header) {
  const rf_gemm_problem &problem = params.problem;
  const Tile tile = queued;
  wait_for_previous_kernel();
#pragma unroll 2
  for (int i = lane_index(); i < params.tile_rows; i += kWarpSize)
    header.transforms[i] = Operands::column_transform(
        problem, tile.batch, weight_row(problem, (unsigned)tile.first_row + i));
  if (!params.token_scales) return;
#pragma unroll 2
  for (int i = lane_index(); i < tile.tokens; i += kWarpSize) {
    const int token = tile.first_token + i;
    const float given = problem.groups.row_scales ? problem.groups.row_scales[token] : 1;
    const float of_a =
        scales_each_token(problem.a_scale)
            ? rf_row_scale_at(&problem.a_scale, tile.batch, source_row(problem, token))
            : 1;
    header.token_scales(params)[i] = given * of_a;
  }
}

// The blocks share the rows from `first` on.
__device__ inline void zero_rows(const Params &params, int first) {
  const rf_dense_matrix &out = params.problem.out;
  const int element_bytes = out.dtype == RAFTER_F32 ? 4 : 2;
  const int64_t row_bytes = (int64_t)params.out_columns * element_bytes;
#pragma unroll 1
  for (int64_t row = (int64_t)first + blockIdx.y * gridDim.x + blockIdx.x; row < params.problem.m;
       row += gridDim.x * gridDim.y) {
    char *to = static_cast<char *>(out.data) + row * out.row_stride * element_bytes;
    if (params.out_aligned) {
#pragma unroll 1
      for (int64_t at = 16 * lane_index(); at < row_bytes; at += 16 * kWarpSize)
        *reinterpret_cast<uint4 *>(to + at) = {};
    } else {
#pragma unroll 1
      for (int64_t at = 2 * lane_index(); at < row_bytes; at += 2 * kWarpSize)
        *reinterpret_cast<uint16_t *>(to + at) = 0;
    }
  }
}

// A cluster is a row of the grid. In a pair, the other warps have waited for the other block to
// be set up; this one needs that only for its second tile.
template <typename Operands, typename Order>
__device__ void queue_tiles(const Params &params, Header &header, TileQueue &queue,
                            const Order &order) {
  constexpr int kStepsToDrawLate = 16;
#pragma unroll 1
  for (unsigned index = blockIdx.y, turn = 0;; index = next_index(params, header, index, turn++)) {
    const bool ended = index >= order.count();
    queue.push(ended ? Tile{} : order.tile(index),
               [&](const Tile &previous) { fetch_factors<Operands>(params, previous, header); });
    if (turn == 0 && params.paired) cluster_wait();
    if (ended) break;
    // The later a tile is drawn, the closer together the blocks end. Short tiles leave no time.
    if (params.tickets && params.steps >= kStepsToDrawLate) queue.wait_for_room();
  }
}

template <typename Operands>
__device__ void schedule(const Params &params, Header &header, TileQueue &queue) {
  const rf_gemm_groups &groups = params.problem.groups;
  if (!groups.grouped) return queue_tiles<Operands>(params, header, queue, BatchOrder(params));
  if (groups.settled)
    __threadfence(); // Drops an earlier call's ends from L1, as the wait would.
  else
    wait_for_previous_kernel();
  const GroupOrder order(params);
  queue_tiles<Operands>(params, header, queue, order);
  if (groups.zero_rest) zero_rows(params, order.end_row());
}

} // namespace rf::shell
