// Fills the stages of the FP16, BF16 and FP8 GEMMs. TMA brings the weights, and the tokens unless
// they are gathered; gathered tokens and block scales come by cp.async, from all three warps.
#pragma once

#include "device/launch.cuh"
#include "device/wgmma.cuh"
#include "gemm/sm90/dense_boxes.cuh"

namespace rf::shell {

struct DenseSource {
  CUtensorMap weight_map, token_map;
  int box_tokens, box_rows;
};

// A stage holds one step of the weights, of the tokens, and of the scales of each.
struct DenseStages {
  static constexpr int kSlabBytes = RF_DENSE_SLAB * RF_DENSE_STEP_BYTES;

  const Params &params;
  const uint32_t first;
  Ring ring;

  __device__ DenseStages(const Params &p, const Header &header)
      : params(p), first(header.stages()), ring{shared_address(header.operand_barriers), p.stages} {
  }

  __device__ uint32_t weights() const { return first + ring.stage * params.layout.stage_bytes; }
  __device__ uint32_t tokens() const { return weights() + params.tile_rows * RF_DENSE_STEP_BYTES; }
  // For wgmma, from a row of the stage on. All but the last addition stays out of the main loop.
  __device__ uint64_t descriptor(int row) const {
    return wgmma_advance(
        wgmma_descriptor(first + row * RF_DENSE_STEP_BYTES, Swizzle::k128, 1024, kSlabBytes),
        ring.stage * params.layout.stage_bytes);
  }
  // Moves a descriptor here from the stage before, in fewer steps than a new one takes.
  __device__ uint64_t follow(uint64_t descriptor) const {
    const int moved = (ring.stage ? 1 : 1 - ring.stages) * (params.layout.stage_bytes >> 4);
    return (descriptor & 0xFFFFFFFF00000000) | ((uint32_t)descriptor + moved);
  }
  // The rows that `descriptor` takes for an operand's 64 from the `slab`-th on.
  static __device__ int weight_slab(int slab) { return slab * RF_DENSE_SLAB; }
  __device__ int token_slab(int slab) const { return params.tile_rows + slab * RF_DENSE_SLAB; }

  __device__ uint32_t weight_scales() const {
    return tokens() + params.tile_tokens * RF_DENSE_STEP_BYTES;
  }
  // These come up to three steps early, so a stage has a place for those of every other lap.
  __device__ uint32_t token_scales() const {
    return weight_scales() + RF_DENSE_WEIGHT_SCALE_BYTES + ring.lap * 4 * params.tile_tokens;
  }
};

// A loading warp has a few hundred instructions for a step. So the classes below work out all that
// they can once for a tile, and take as few branches as they can.

__device__ inline void copy_word_if(bool wanted, uint32_t to, const void *from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"
               "@p cp.async.ca.shared.global [%1], [%2], 4; }" ::"r"((int)wanted),
               "r"(to), "l"(from)
               : "memory");
}

// A loading warp's share of a tile's tokens. The warps take units of 16 in turn, last warp first,
// since the first one also drives TMA. Each lane looks up one token of every two units.
template <int kTokens>
struct TokenShare {
  static constexpr int kUnit = RF_SHELL_TOKEN_UNIT, kUnitStride = kUnit * kLoaderWarps;
  static constexpr int kUnits = (kTokens + kUnitStride - 1) / kUnitStride;
  static constexpr int kLookups = (kUnits + 1) / 2;

  const int first, tokens;
  uint32_t rows[kLookups]; // Of `a`. Tokens past the tile's end repeat its last.

  __device__ TokenShare(const rf_gemm_problem &problem, const Tile &tile, int warp)
      : first((kLoaderWarps - 1 - warp) * kUnit), tokens(uniform(tile.tokens)) {
#pragma unroll
    for (int i = 0; i < kLookups; i++)
      rows[i] = source_row(problem, tile.first_token + min(looked_up(i), tokens - 1));
  }

  __device__ int looked_up(int i) const {
    return first + (2 * i + threadIdx.x / kUnit % 2) * kUnitStride + threadIdx.x % kUnit;
  }
};

// Copies a warp's tokens, four at a time, with eight lanes to a token's step. The stage's barrier
// completes once they have landed. The consumers then fence, since the loader cannot wait to.
template <int kTokens, int kElementBytes>
class TokenGather {
  using Share = TokenShare<kTokens>;
  static constexpr int kChunks = RF_DENSE_STEP_BYTES / 16;

  const int tokens_left; // From the warp's first on.
  const uint4 *column;
  uint32_t places[2];                 // In a stage. The swizzle repeats after eight tokens.
  uint32_t starts[4 * Share::kUnits]; // Of the rows, in 16-byte chunks.

  // Every SM may be reading the same few tokens, so a narrow kernel adds no needless repeats.
  template <typename Copy>
  __device__ void for_each_copy(uint32_t stage, Copy copy) {
#pragma unroll
    for (int unit = 0; unit < Share::kUnits; unit++) {
      if (unit * Share::kUnitStride >= tokens_left) break;
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (kTokens > RF_SHELL_NARROW_TOKENS || unit * Share::kUnitStride + 4 * i < tokens_left)
          copy(stage + places[i % 2] +
                   (unit * Share::kUnitStride + i / 2 * 8) * RF_DENSE_STEP_BYTES,
               starts[4 * unit + i]);
    }
  }

public:
  __device__ TokenGather(const rf_gemm_problem &problem, const Share &share, int first_step)
      : tokens_left(share.tokens - share.first) {
    const unsigned token = threadIdx.x / kChunks % 4, chunk = threadIdx.x % kChunks;
    const auto row_chunks = (uint32_t)((uint64_t)problem.a.row_stride * kElementBytes / 16);
    column = static_cast<const uint4 *>(problem.a.data) + (first_step * kChunks + chunk);
    places[0] = swizzled_offset(share.first + token, chunk);
    places[1] = swizzled_offset(share.first + token + 4, chunk);
#pragma unroll
    for (int i = 0; i < 4 * Share::kUnits; i++)
      starts[i] = __shfl_sync(~0u, share.rows[i / 8] * row_chunks, i % 8 * 4 + token);
  }

  __device__ void copy_step(uint32_t stage) {
    for_each_copy(stage, [&](uint32_t to, uint32_t start) {
      // The address is part of the statement, or the compiler would keep each one in two registers.
      asm volatile("{ .reg .b64 from; mad.wide.u32 from, %2, 16, %1;\n"
                   "cp.async.cg.shared.global.L2::128B [%0], [from], 16; }" ::"r"(to),
                   "l"(column), "r"(start)
                   : "memory");
    });
    column += kChunks;
  }

  // A row's last step, of which only `bytes` are there.
  __device__ void copy_short_step(uint32_t stage, int bytes) {
    const int chunk = (int)(threadIdx.x % kChunks), valid = max(min(bytes - 16 * chunk, 16), 0);
    if (valid == 0) column -= chunk;
    for_each_copy(stage,
                  [&](uint32_t to, uint32_t start) { copy_async<16>(to, column + start, valid); });
  }
};

// Copies the block scales of a warp's tokens, for four steps at a time: with a cache line to each
// lane, the copies would hold up the consumers' reads of shared memory. The middle warp also takes
// the weights' scales. Each 8 rows of a tile lie in one block, and a lane copies the scale of 8.
template <int kTokens>
class ScaleGather {
  using Share = TokenShare<kTokens>;
  static constexpr int kSteps = 4;

  const rf_gemm_problem &problem;
  const Share &share;
  const bool copies_weights;
  const int first_step, end_step;
  const float *column, *of_weights;

  __device__ void copy_token_scales(DenseStages stages, int step) {
    const int ahead = (int)(threadIdx.x % kSteps), token = (int)(threadIdx.x / kSteps % 8);
    stages.ring.stage += ahead;
    if (stages.ring.stage >= stages.ring.stages) {
      stages.ring.stage -= stages.ring.stages;
      stages.ring.lap ^= 1;
    }
    const uint32_t to = stages.token_scales() + 4 * (share.first + token);
    const int tokens_left = step + ahead < end_step ? share.tokens - share.first - token : 0;
    uint32_t rows[2 * Share::kUnits];
#pragma unroll
    for (int i = 0; i < 2 * Share::kUnits; i++)
      rows[i] = __shfl_sync(~0u, share.rows[i / 4], i % 4 * 8 + token);
#pragma unroll
    for (int i = 0; i < 2 * Share::kUnits; i++) {
      const int later = i / 2 * Share::kUnitStride + i % 2 * 8;
      copy_word_if(later < tokens_left, to + 4 * later,
                   column + (uint64_t)rows[i] * (uint32_t)problem.a_blocks.row_stride);
    }
    column += kSteps * problem.a_blocks.column_stride;
  }

public:
  __device__ ScaleGather(const Params &params, const Tile &tile, const Share &tokens, int warp,
                         const StepRange &steps)
      : problem(params.problem), share(tokens),
        copies_weights(warp == 1 && 8 * lane_index() < params.tile_rows), first_step(steps.first),
        end_step(steps.first + steps.count) {
    const auto scale_at = [&](const rf_fp8_blocks &blocks, int64_t row, int64_t step) {
      return blocks.values + rf_fp8_block_index(&blocks, tile.batch, row, step * RF_FP8_BLOCK);
    };
    column = scale_at(problem.a_blocks, 0, first_step + threadIdx.x % kSteps);
    of_weights =
        scale_at(problem.b_blocks, weight_row(problem, (unsigned)tile.first_row + 8 * lane_index()),
                 first_step);
  }

  __device__ void copy_step(const DenseStages &stages, int step) {
    if ((unsigned)(step - first_step) % kSteps == 0) copy_token_scales(stages, step);
    copy_word_if(copies_weights, stages.weight_scales() + 4 * lane_index(), of_weights);
    of_weights += problem.b_blocks.column_stride;
  }
};

template <typename Form>
class DenseLoader {
  static constexpr int kStepK = RF_DENSE_STEP_BYTES / Form::kElementBytes;

  static __device__ BoxStream::Operand weights_of(const Params &params, const DenseSource &source,
                                                  const Tile &tile) {
    // Weights that one tile alone reads should not push the tokens out of L2.
    const bool read_again = uniform(tile.weights_shared);
    return {source.weight_map,
            uniform(tile.first_row),
            source.box_rows,
            source.box_rows < params.tile_rows ? 2 : 1,
            params.problem.b_dense.batch_stride ? uniform(tile.batch) : 0,
            0,
            Form::kWeightsKStrided,
            rf_gemm_is_gated(&params.problem),
            params.shares_weights,
            read_again ? L2Policy::kNormal : L2Policy::kEvictFirst};
  }

  static __device__ BoxStream::Operand tokens_of(const Params &params, const DenseSource &source,
                                                 const Tile &tile) {
    return {source.token_map,
            uniform(tile.first_token),
            source.box_tokens,
            uniform((int)((unsigned)(tile.tokens - 1) / source.box_tokens) + 1),
            params.problem.a.batch_stride ? uniform(tile.batch) : 0,
            params.tile_rows * RF_DENSE_STEP_BYTES,
            Form::kTokensKStrided,
            false,
            params.shares_tokens,
            L2Policy::kNormal};
  }

public:
  static __device__ bool threads_copy(const rf_gemm_problem &problem) {
    return Form::kBlockScaled || problem.groups.sources;
  }

  // That complete a stage: one for each operand that TMA brings, and the copying threads'.
  static __device__ int arrivals(const rf_gemm_problem &problem) {
    return (problem.groups.sources ? 1 : 2) + (threads_copy(problem) ? kLoaderThreads : 0);
  }

  // The first warp asks TMA for the weights, and the second for the tokens.
  static __device__ void load(const Params &params, const DenseSource &source, DenseStages &stages,
                              const Tile &queued, int warp, bool is_first) {
    const rf_gemm_problem &problem = params.problem;
    const Tile tile = queued;
    const StepRange steps(params);
    const int end = steps.first + steps.count;
    BoxStream boxes(warp == 0 ? weights_of(params, source, tile) : tokens_of(params, source, tile),
                    steps.first, kStepK);
    if (is_first) wait_for_previous_kernel();
    const TokenShare<Form::kTokens> share(problem, tile, warp);
    ScaleGather<Form::kTokens> scales(params, tile, share, warp, steps);
    const auto load_step = [&](int step, bool requests, bool copies, auto copy_tokens) {
      stages.ring.wait_empty();
      if (requests) boxes.request(stages.weights(), stages.ring.full());
      copy_tokens();
      if constexpr (Form::kBlockScaled) scales.copy_step(stages, step);
      if (copies) stages.ring.full().arrive_after_copies();
      stages.ring.advance();
    };

    if (Form::kTokensKStrided || !problem.groups.sources) {
#pragma unroll 1
      for (int step = steps.first; step < end; step++)
        load_step(step, !Form::kBlockScaled || warp < 2, Form::kBlockScaled, [] {});
      return;
    }
    TokenGather<Form::kTokens, Form::kElementBytes> tokens(problem, share, steps.first);
    const int whole_end = min(end, (int)((unsigned)problem.k / kStepK));
#pragma unroll 1
    for (int step = steps.first; step < whole_end; step++)
      load_step(step, warp == 0, true, [&] { tokens.copy_step(stages.tokens()); });
    if (whole_end < end)
      load_step(whole_end, warp == 0, true, [&] {
        tokens.copy_short_step(stages.tokens(), (int)(problem.k % kStepK) * Form::kElementBytes);
      });
  }
};

} // namespace rf::shell
