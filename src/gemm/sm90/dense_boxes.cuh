// One operand's way into the stages by TMA.
#pragma once

#include "gemm/sm90/params.cuh"

namespace rf::shell {

// A warp that runs alone spends several cycles on each instruction, and a small tile's step lasts
// only a few hundred. So all that a step's requests need is worked out once for a tile.
class BoxStream {
public:
  struct Operand {
    const CUtensorMap &map;
    int first_row, box_rows, boxes;
    int batch;
    int stage_offset;
    bool k_strided;
    bool gated;  // The map has gates and ups in runs of 16 rows.
    bool shared; // A pair of blocks takes the boxes in turn, and each brings them for both.
    L2Policy policy;
  };

private:
  const CUtensorMap *map;
  Coordinates5 first_box;
  int step_x, step_y;      // From one step to the next,
  int box_x, box_y, box_u; // and from one of this block's boxes to the next.
  int own_boxes, first_offset, box_offset, stage_bytes;
  bool shared;
  L2Policy policy;

public:
  __device__ BoxStream(const Operand &operand, int first_step, int step_k)
      : map(&operand.map), shared(operand.shared), policy(operand.policy) {
    const int box_bytes = operand.box_rows * RF_DENSE_STEP_BYTES;
    const int own_first = shared ? (int)blockIdx.x : 0;
    const auto place = [&](int row, int k) -> Coordinates5 {
      if (operand.k_strided) return {row, k, 0, 0, operand.batch};
      if (operand.gated) return {k, 0, 0, (int)((unsigned)row / 16), operand.batch};
      return {k, row, 0, 0, operand.batch};
    };
    first_box = place(operand.first_row + own_first * operand.box_rows, first_step * step_k);
    const Coordinates5 step = place(0, step_k), box = place(operand.box_rows << shared, 0);
    step_x = step.x, step_y = step.y;
    box_x = box.x, box_y = box.y, box_u = box.u;
    own_boxes = (operand.boxes + shared - own_first) >> shared;
    first_offset = operand.stage_offset + own_first * box_bytes;
    box_offset = box_bytes << shared;
    stage_bytes = operand.boxes * box_bytes;
  }

  // Starts the next step's copies, and arrives at `full`.
  __device__ void request(uint32_t stage, Barrier full) {
    if (elect_one()) {
      full.arrive_expecting(stage_bytes);
      Coordinates5 at = first_box;
      uint32_t to = stage + first_offset;
#pragma unroll 1
      for (int left = own_boxes; left > 0; left--) {
        if (shared)
          tma_load_multicast(to, *map, at, full, 0b11);
        else
          tma_load(to, *map, at, full, policy);
        at.x += box_x, at.y += box_y, at.u += box_u, to += box_offset;
      }
    }
    first_box.x += step_x, first_box.y += step_y;
  }
};

} // namespace rf::shell
