// Tensor maps that move only the first rows of a box, however many the device chooses.
//
// TMA clips a box at the tensor's edge, but a sequence ends in the middle of its tensor. So these
// maps have two dimensions with the token stride. To move n rows, a copy starts n rows before the
// edge of the first, and the second gives the token at which they end. The rest of the box is out
// of bounds: a load fills it with zeros and a store skips it. What follows a sequence, be it NaN or
// a neighbour, is never touched.
//
// That leaves the address too high by the first dimension's size. The map's base cannot make up for
// it, as TMA needs a valid one, so the last dimension does: its fixed coordinate times its stride
// wraps around to minus that much. Heads and sequences share the one dimension that is left.
#pragma once

#include "attention/rows_map.h"
#include "attention/sm90_warps.cuh"
#include "device/tma.cuh"

namespace rf::sm90_attention {

constexpr int kRowsEdge = 1 << 30;

struct RowsMap {
  CUtensorMap map;
  int head_planes, batch_planes;
};

inline rafter_status make_rows_map(const char *name, const rf_head_tensor &tensor,
                                   const rf_rows_extent &extent, int box_rows, RowsMap *rows) {
  const uint64_t bytes = rafter_dtype_bits(tensor.dtype) / 8;
  const uint64_t token_bytes = tensor.token_stride * bytes;
  const rf_rows_planes planes = rf_rows_planes_of(&tensor, &extent);
  rows->head_planes = (int)planes.per_head;
  rows->batch_planes = (int)planes.per_batch;
  return make_tensor_map(
      name,
      {tensor.data,
       (int)bytes,
       5,
       {(uint64_t)extent.dim, kRowsEdge, (uint64_t)extent.tokens + 2, (uint64_t)planes.count,
        kRowsEdge + 1},
       {token_bytes, token_bytes, planes.stride * bytes, RF_ROWS_TOKEN_BYTES_LIMIT - token_bytes},
       {(uint32_t)(kSlabBytes / bytes), (uint32_t)box_rows, 1, 1, 1}},
      &rows->map);
}

// Where `count` rows from `token` on begin. `batch` counts sequences or pages.
__device__ inline Coordinates5 rows_at(const RowsMap &rows, int batch, int head, int token,
                                       int count) {
  return {0, kRowsEdge - count, count > 0 ? token + count : 1,
          batch * rows.batch_planes + head * rows.head_planes, kRowsEdge};
}

} // namespace rf::sm90_attention
