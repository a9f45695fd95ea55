// What the Hopper GEMM's shell is told, and what its warps tell each other.
#pragma once

#include "device/tma.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/layout.h"

namespace rf::shell {

constexpr int kLoaderWarps = 3;
constexpr int kLoaderThreads = kLoaderWarps * kWarpSize;
constexpr int kWarpsPerConsumer = kWarpgroupSize / kWarpSize;

struct Params {
  CUtensorMap out_map;
  rf_gemm_problem problem;
  rf_shell_layout layout;
  int tile_tokens, tile_rows, consumers, stages;
  // A pair's two tiles count as one in these.
  int token_unit;  // Tiles start on multiples of it, within their group.
  int token_tiles; // Of one batch, without groups.
  int row_tiles;
  int band_shift; // About two to its power token tiles sweep the weights together.
  int steps, splits;
  int out_columns;
  int light_rows;    // Groups of more rows are heavy, and take turns with the others.
  uint32_t *tickets; // If tiles are drawn from a counter.
  bool paired, shares_tokens, shares_weights;
  bool gathers;             // An operand comes by cp.async.
  rafter_dtype usual_dtype; // Of outputs that are aligned; else none.
  bool token_scales;        // Some factor of an output depends on its token.
  bool out_aligned; // Its rows start and end on multiples of 16 bytes; `out_map` describes them.
};

// Rows are those of the weights, and the output's columns.
// With a gated activation they count in the order of weight_row.
struct Tile {
  int batch; // Or group.
  int first_token, tokens;
  int first_row;
  bool weights_shared; // Other tiles read the same weights.
};

// One scale for all tokens is folded into those of the weight rows.
RF_INLINE bool scales_each_token(const rf_row_scale &of_a) {
  return of_a.values && of_a.groups > 1;
}

// Tells the compiler that the warp's lanes agree on a value.
__device__ inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// The row of `b` at `place` in the order of the tiles, or the last one beyond N. A gated product
// takes 8 gates and then their 8 ups, which brings each pair to one thread.
__device__ inline int weight_row(const rf_gemm_problem &problem, unsigned place) {
  const unsigned n = problem.n;
  place = min(place, n - 1);
  if (!rf_gemm_is_gated(&problem)) return (int)place;
  const unsigned column = place / 16 * 8 + place % 8, is_up = place / 8 % 2;
  return (int)(problem.interleaved ? 2 * column + is_up : is_up * (n / 2) + column);
}

// The row of `a` that a token reads.
__device__ inline int source_row(const rf_gemm_problem &problem, int token) {
  const rf_gemm_groups &groups = problem.groups;
  if (!groups.sources) return token;
  return (int)min((unsigned)groups.sources[token], (unsigned)groups.source_rows - 1);
}

// The steps along K that this block takes of each tile.
struct StepRange {
  int first, count;

  __device__ explicit StepRange(const Params &params) : first(0), count(params.steps) {
    if (params.splits == 1) return;
    const unsigned each = (unsigned)params.steps / params.splits;
    const unsigned longer = params.steps - each * params.splits;
    first = (int)(blockIdx.x * each + min(blockIdx.x, longer));
    count = (int)each + (blockIdx.x < longer);
  }
};

// A warp gives a stage back, to both blocks of a pair, since either writes to it. It takes
// no branch, which would keep the tensor cores waiting.
__device__ inline void release_to_loaders(const Params &params, Barrier empty, bool wanted = true) {
  const int lane = lane_index();
  asm volatile("{ .reg .pred own, both; setp.ne.b32 own, %0, 0; setp.ne.b32 both, %1, 0;\n"
               "@own mbarrier.arrive.shared::cta.b64 _, [%2];\n"
               "@both mbarrier.arrive.shared::cluster.b64 _, [%3]; }" ::"r"(
                   (int)(wanted & !params.paired & (lane == 0))),
               "r"((int)(wanted & params.paired & (lane < 2))), "r"(empty.address),
               "r"(peer_address(empty.address, lane))
               : "memory");
}

constexpr int kQueuedTiles = 2;
constexpr int kPassedTickets = kQueuedTiles + 1;

// The start of a block's shared memory.
struct Header {
  uint64_t operand_barriers[4 * RF_SHELL_MOST_STAGES]; // Enough for two rings.
  uint64_t queue_barriers[2 * kQueuedTiles];
  uint64_t factors_barrier, partials_barrier;
  Tile tiles[kQueuedTiles];
  uint32_t tickets[kPassedTickets]; // From the first block of a pair to the second.
  // The factors of the tile that is being multiplied: its rows', and then its tokens'.
  alignas(16) ColumnTransform transforms[RF_SHELL_WIDE_ROWS + RF_SHELL_WIDE_TOKENS / 4];

  __device__ const float *token_scales(const Params &params) const {
    return &transforms[params.tile_rows].scale;
  }
  __device__ float *token_scales(const Params &params) {
    return &transforms[params.tile_rows].scale;
  }
  __device__ uint32_t stages() const { return shared_address(this) + RF_SHELL_HEADER_BYTES; }
};
static_assert(sizeof(Header) <= RF_SHELL_HEADER_BYTES, "the planner leaves it no more room");

// Stores `params` for a plan whose operands take `steps` stages of `stage_bytes` to a tile.
rafter_status describe(const rf_gemm_problem &given, const rf_gemm_plan &plan, int steps,
                       int stage_bytes, Params *params);

} // namespace rf::shell
