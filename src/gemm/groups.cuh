// Finds a grouped GEMM's tiles from the groups' ends, which only the device knows. Each group is
// cut into tiles of its own, and the tiles are numbered through all the groups.
#pragma once

#include "device/memory.cuh"
#include "gemm/groups.h"

namespace rf {

struct RowRange {
  int first, count;
};

struct Group {
  int index;
  RowRange rows;
  int first_tile, tiles;

  // The rows of the group's own tile `tile`. Its tiles are as even as multiples of `unit` can be,
  // so that none is left with a sliver. `unit` divides the tile height.
  __device__ RowRange tile_rows(int tile, unsigned unit) const {
    const unsigned units = (rows.count + unit - 1) / unit;
    const unsigned each = units / tiles, longer = units % tiles;
    const unsigned before = (tile * each + min((unsigned)tile, longer)) * unit;
    const unsigned most = (each + ((unsigned)tile < longer)) * unit;
    return {rows.first + (int)before, (int)min(most, rows.count - before)};
  }
};

// The groups whose number of rows is above one bound and at most another.
struct GroupSizes {
  int above = 0, most = INT32_MAX;
};

// A whole warp builds this and makes each call, and all its lanes get the same answers. A lane
// sums up one run of at most 32 groups, so a search reads one run and needs no shared memory.
// An end counts as at least the one before it and at most M.
class GroupTiles {
  const int32_t *ends;
  int groups, m, run_length;
  unsigned height;
  GroupSizes sizes; // The others count as having no tiles.
  int run_end_row, run_end_tile;

  template <typename Join>
  static __device__ int scan(int value, Join join) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(~0u, value, distance);
      if (lane_index() >= distance) value = join(value, earlier);
    }
    return value;
  }
  static __device__ int running_max(int value) {
    return scan(value, [](int a, int b) { return max(a, b); });
  }
  static __device__ int running_sum(int value) {
    return scan(value, [](int a, int b) { return a + b; });
  }
  static __device__ int of_lane_before(int value, int of_first) {
    const int before = __shfl_up_sync(~0u, value, 1);
    return lane_index() == 0 ? of_first : before;
  }
  static __device__ int first_lane_where(bool holds) {
    return __ffs((int)__ballot_sync(~0u, holds)) - 1;
  }

  __device__ int end_in_run(int run, int place) const {
    const int group = run * run_length + place;
    return place < run_length && group < groups ? min(ends[group], m) : 0;
  }
  __device__ int tiles_of(int rows) const {
    return rows > sizes.above && rows <= sizes.most ? (int)((rows + height - 1) / height) : 0;
  }

public:
  __device__ GroupTiles(const int32_t *group_ends, int group_count, int rows, int tile_height,
                        GroupSizes counted = {})
      : ends(group_ends), groups(group_count), m(rows),
        run_length((groups + kWarpSize - 1) / kWarpSize), height(tile_height), sizes(counted) {
    constexpr int kAtOnce = 8; // Loads in flight together.
    int row = 0, tiles = 0;
#pragma unroll 1
    for (int place = 0; place < run_length; place += kAtOnce)
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) row = max(row, end_in_run(lane_index(), place + i));
    run_end_row = running_max(row);
    row = of_lane_before(run_end_row, 0);
#pragma unroll 4
    for (int place = 0; place < run_length; place++) {
      const int end = max(row, end_in_run(lane_index(), place));
      tiles += tiles_of(end - row);
      row = end;
    }
    run_end_tile = running_sum(tiles);
  }

  __device__ int count() const { return __shfl_sync(~0u, run_end_tile, kWarpSize - 1); }

  // The first row that belongs to no group.
  __device__ int end_row() const { return __shfl_sync(~0u, run_end_row, kWarpSize - 1); }

  // `tile` is below count().
  __device__ Group group_of(int tile) const {
    const int run = first_lane_where(tile < run_end_tile);
    const int run_row = __shfl_sync(~0u, of_lane_before(run_end_row, 0), run);
    const int run_tile = __shfl_sync(~0u, of_lane_before(run_end_tile, 0), run);
    const int end = running_max(max(run_row, end_in_run(run, lane_index())));
    const int first = of_lane_before(end, run_row);
    const int tiles = tiles_of(end - first);
    const int end_tile = run_tile + running_sum(tiles);
    const int place = first_lane_where(tile < end_tile);
    const auto found = [&](int value) { return __shfl_sync(~0u, value, place); };
    return {run * run_length + place,
            {found(first), found(end - first)},
            found(end_tile - tiles),
            found(tiles)};
  }
};

} // namespace rf
