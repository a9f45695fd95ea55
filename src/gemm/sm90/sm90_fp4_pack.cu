// The pass over the activations. It permutes them along K to match the order in which
// the weights are unpacked, and expands NVFP4 ones to BF16.
//
// Of a step's 256 codes in a row, thread q of a quad holds words 8q to 8q + 7, and pair i of its
// word w fills its place in the instructions' 16-byte chunk 4w + i. So chunks w, 8 + w, 16 + w and
// 24 + w of a token become chunks 4w to 4w + 3 by a 4 x 4 transposition, which is one thread's
// work.
//
// A warp reads all of its part before it writes any, so the workspace may be `a` itself if their
// rows coincide.
#include "device/launch.cuh"
#include "device/unpack_fp4.cuh"
#include "gemm/sm90/fp4_pack.cuh"

namespace rf::shell {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kQuarter = RF_FP4_STEP_K / 4; // The columns of one GEMM thread in a step.
constexpr int kWords = kQuarter / 8;
constexpr int kTokensPerWarp = kWarpSize / kWords;
constexpr int kSlabs = RF_FP4_STEP_K / RF_FP4_SLAB_K;
constexpr int kWalkingBlocks = 4096;

struct PackParams {
  rf_gemm_problem problem;
  int steps, tile_tokens;       // A grouped problem's tiles have one token, and so no swizzle.
  unsigned token_groups, units; // A unit is a warp's work: four tokens of one step.
  uint32_t *tail_flags;
};

// One thread's part of a unit.
struct Piece {
  unsigned batch, token, step, word;
  unsigned column; // The first of the eight that thread 0 of a quad multiplies.
  int quarters;    // How many of the quad's threads have theirs within the matrix.

  __device__ Piece(const PackParams &params, unsigned unit) {
    const unsigned group = unit / params.steps;
    batch = group / params.token_groups;
    token = group % params.token_groups * kTokensPerWarp + lane_index() / kWords;
    step = unit % params.steps;
    word = lane_index() % kWords;
    column = step * RF_FP4_STEP_K + word * 8;
    quarters = token < params.problem.m
                   ? ((int)params.problem.k - (int)column + kQuarter - 1) / kQuarter
                   : 0;
  }
};

class HalfRows {
  const uint16_t *values;

public:
  __device__ HalfRows(const rf_gemm_problem &problem, const Piece &piece, unsigned row)
      : values(static_cast<const uint16_t *>(problem.a.data) +
               piece.batch * problem.a.batch_stride + row * problem.a.row_stride + piece.column) {}

  __device__ void prefetch(int q) const { prefetch_l2(values + q * kQuarter); }

  __device__ void load(int quarters, uint4 (&pairs)[4]) const {
#pragma unroll
    for (int q = 0; q < 4; q++)
      pairs[q] = q < quarters ? *reinterpret_cast<const uint4 *>(values + q * kQuarter) : uint4{};
#pragma unroll
    for (uint4 &four : pairs) four = pair_like_codes(four);
  }
};

class Nvfp4Rows {
  using Unpacker = Fp4Unpacker<RAFTER_BF16, RAFTER_NVFP4>;
  const uint8_t *codes, *scales;
  int quarter_scale_bytes;

public:
  __device__ Nvfp4Rows(const rf_gemm_problem &problem, const Piece &piece, unsigned row) {
    const rf_fp4_matrix &a = problem.a_fp4;
    codes = a.codes + rf_code_offset(&a, piece.batch, row) + piece.column / 2;
    scales = a.scales + rf_scale_offset(&a, piece.batch, row, piece.column / 16);
    quarter_scale_bytes = a.layout == RAFTER_SCALES_TILED ? RF_SCALE_TILE_BYTES : 4;
  }

  __device__ void prefetch(int q) const {
    prefetch_l2(codes + q * kQuarter / 2);
    prefetch_l2(scales + q * quarter_scale_bytes);
  }

  __device__ void load(int quarters, uint4 (&pairs)[4]) const {
    uint32_t words[4], bytes[4];
#pragma unroll
    for (int q = 0; q < 4; q++) {
      words[q] = q < quarters ? *reinterpret_cast<const uint32_t *>(codes + q * kQuarter / 2) : 0;
      bytes[q] = q < quarters ? scales[q * quarter_scale_bytes] : 0;
    }
#pragma unroll
    for (int q = 0; q < 4; q++)
      Unpacker::unpack(words[q], Unpacker::scale(bytes[q], 0),
                       reinterpret_cast<uint32_t (&)[4]>(pairs[q]));
  }
};

// Where a lane's chunk of the unit's first slab goes.
__device__ uint4 *destination(const PackParams &params, const Piece &piece) {
  const unsigned height = params.tile_tokens, in_tile = piece.token & (height - 1);
  const int64_t padded_tokens = (params.problem.m + height - 1) & -(int64_t)height;
  const int64_t tile_row = piece.batch * padded_tokens + (piece.token - in_tile);
  return static_cast<uint4 *>(params.problem.workspace) +
         (tile_row * params.steps + (int64_t)piece.step * height) * kSlabs * kWords +
         swizzled_offset(in_tile, piece.word) / 16;
}

// A warp transposes through a buffer of its own, so that its stores fill whole lines.
__device__ void store_unit(const uint4 (&pairs)[4], uint4 (&buffer)[kSlabs][kWarpSize], uint4 *to,
                           int slab_chunks, bool wanted) {
  const uint4 chunks[4] = {{pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x},
                           {pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y},
                           {pairs[0].z, pairs[1].z, pairs[2].z, pairs[3].z},
                           {pairs[0].w, pairs[1].w, pairs[2].w, pairs[3].w}};
  const unsigned lane = lane_index(), slab = lane % kWords / 2;
#pragma unroll
  for (int i = 0; i < 4; i++) // The slab in the index is there only to spread the banks.
    buffer[slab][(lane / kWords * 8 + lane % 2 * 4 + i) ^ slab] = chunks[i];
  __syncwarp();
  if (!wanted) return;
#pragma unroll
  for (int i = 0; i < kSlabs; i++) __stcg(to + i * slab_chunks, buffer[i][lane ^ i]);
}

template <typename Rows>
__global__
__launch_bounds__(kThreads) void pack_activations(const __grid_constant__ PackParams params) {
  __shared__ uint4 buffers[kWarps][kSlabs][kWarpSize];
  const int warp = warp_index();
  const unsigned unit = blockIdx.x * kWarps + warp;
  allow_next_kernel();
  if (unit >= params.units) return;
  const Piece piece(params, unit);
  const rf_gemm_problem &problem = params.problem;
  const bool wanted = piece.token < problem.m;
  if (problem.groups.sources) wait_for_previous_kernel();
  const Rows rows(problem, piece, wanted ? source_row(problem, (int)piece.token) : 0);
  uint4 *to = destination(params, piece);
  if (lane_index() % 4 < piece.quarters) rows.prefetch(lane_index() % 4);
  asm volatile("" : "+l"(to)); // The arithmetic belongs before the wait.
  wait_for_previous_kernel();
  uint4 pairs[4];
  rows.load(piece.quarters, pairs);
  store_unit(pairs, buffers[warp], to, params.tile_tokens * kWords, wanted);
  if (unit == 0 && params.tail_flags)
    for (int i = lane_index(); i < RF_LEAN_TAIL_FLAGS / 4; i += kWarpSize)
      reinterpret_cast<uint4 *>(params.tail_flags)[i] = {};
}

// Where most rows lie past the last group, as in a rank's inbox, a small grid walks those in use.
__global__
__launch_bounds__(kThreads) void pack_used_activations(const __grid_constant__ PackParams params) {
  __shared__ uint4 buffers[kWarps][kSlabs][kWarpSize];
  const int warp = warp_index();
  const rf_gemm_problem &problem = params.problem;
  allow_next_kernel();
  wait_for_previous_kernel();
  const int64_t used = rf_min(problem.groups.ends[problem.batch - 1], problem.m);
  const int64_t units = rf_ceil_div(used, kTokensPerWarp) * params.steps;
  for (int64_t unit = blockIdx.x * kWarps + warp; unit < units; unit += gridDim.x * kWarps) {
    const Piece piece(params, (unsigned)unit);
    const bool wanted = piece.token < used;
    uint4 pairs[4];
    HalfRows(problem, piece, wanted ? source_row(problem, (int)piece.token) : 0)
        .load(piece.quarters, pairs);
    store_unit(pairs, buffers[warp], destination(params, piece), params.tile_tokens * kWords,
               wanted);
    __syncwarp();
  }
}

} // namespace

rafter_status launch_pack(const rf_gemm_problem &problem, const rf_gemm_plan &plan,
                          rafter_stream stream) {
  const int64_t steps = rf_fp4_packed_pitch(&problem) / RF_FP4_STEP_K;
  const int64_t token_groups = rf_ceil_div(problem.m, kTokensPerWarp);
  const PackParams pack = {problem,
                           (int)steps,
                           problem.groups.grouped ? 1 : plan.tile_m,
                           (unsigned)token_groups,
                           (unsigned)(packed_batches(problem) * token_groups * steps),
                           tail_flags(problem, plan)};
  Launch shape = {dim3((unsigned)rf_ceil_div(pack.units, kWarps)), kThreads};
  shape.overlap_previous = true;
  shape.share_sm_with_next = true;
  const char *name = "packing the GEMM's activations";
  if (problem.groups.likely_groups > problem.batch && !rf_gemm_is_w4a4(&problem)) {
    shape.grid.x = (unsigned)rf_min(shape.grid.x, kWalkingBlocks);
    return launch<pack_used_activations>(name, shape, stream, pack);
  }
  return rf_gemm_is_w4a4(&problem) ? launch<pack_activations<Nvfp4Rows>>(name, shape, stream, pack)
                                   : launch<pack_activations<HalfRows>>(name, shape, stream, pack);
}

} // namespace rf::shell
