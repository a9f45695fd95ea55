// Turns a consumer's sums into outputs, for each order of the operands.
#pragma once

#include "gemm/sm90/outputs.cuh"

namespace rf::shell {

// With the weights on wgmma's M side. A thread has two weight rows, and of those two tokens in
// every eight.
template <typename Kind>
class Epilogue {
  const Params &params;
  const Outputs<Kind> outputs;
  const ConsumerWarp self;
  const ColumnTransform upper, lower;
  const float *const token_scales;
  const int first_token, tokens, first_column;

  // Eight lanes' gates and ups fill a sector, so these are not staged.
  template <int kCount>
  __device__ void keep_preactivations(const float (&sums)[kCount], int token) const {
    const rf_gemm_problem &problem = params.problem;
    token += lane_in_quad() * 2;
    const int column = first_column + outputs.column_of(16 * self.warp) + quad_index();
    const int tokens_left = column < params.out_columns ? tokens - token : 0;
    uint16_t *const first = preactivation_at(problem, first_token + token, column);
    const auto for_each_pair = [&](auto store) {
      uint16_t *to = first;
#pragma unroll
      for (int i = 0; i < kCount; i++) {
        if (i % 4 >= 2) continue;
        store(i / 4 * 8 + i % 2 < tokens_left, to,
              pack_preactivations(problem, sums[i], sums[i + 2]));
        to += (i % 2 ? 7 : 1) * problem.preactivations.row_stride;
      }
    };
    if (outputs.gated())
      return for_each_pair([](bool wanted, uint16_t *to, uint32_t pair) {
        if (wanted) *reinterpret_cast<uint32_t *>(to) = pair;
      });
    for_each_pair([&](bool wanted, uint16_t *to, uint32_t pair) {
      if (wanted) to[0] = pair;
      if (wanted && column + 8 < params.out_columns) to[8] = pair >> 16;
    });
  }

  template <int kCount>
  __device__ void transform(float (&sums)[kCount], int token) const {
    if (params.token_scales) {
      const float2 *pairs = reinterpret_cast<const float2 *>(token_scales + token);
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float2 scales = pairs[i / 4 * 4 + lane_in_quad()];
        sums[i] *= scales.x;
        sums[i + 1] *= scales.y;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; i++) sums[i] = i % 4 < 2 ? upper(sums[i]) : lower(sums[i]);
    if (Kind::keeps_preactivations(params)) keep_preactivations(sums, token);
    activate(Kind::activation(params), sums);
  }

  // Eight lanes fill a sector, so these need no staging.
  template <int kCount>
  __device__ void store_floats(const float (&values)[kCount], int token) const {
    token += lane_in_quad() * 2;
    const int column = first_column + outputs.column_of(16 * self.warp) + quad_index();
    const bool has_upper = column < params.out_columns;
    const bool has_lower = !outputs.gated() && column + 8 < params.out_columns;
    const int64_t row_stride = params.problem.out.row_stride;
    float *to = outputs.template at<float>(token, column);
#pragma unroll
    for (int i = 0; i < kCount; i++) {
      if (i % 4 >= 2) continue;
      const bool has_token = token + i / 4 * 8 + i % 2 < tokens;
      if (has_token && has_upper) to[0] = values[i];
      if (has_token && has_lower) to[8] = values[i + 2];
      to += i % 2 ? 7 * row_stride : row_stride;
    }
  }

  // Stores the staged round of tokens that starts at `token`.
  __device__ void flush(int token, int place) const {
    const int count = min(tokens - token, (int)RF_SHELL_ROUND_TOKENS);
    const int boxed = Kind::aligned(params) ? count / RF_SHELL_BOX_TOKENS * RF_SHELL_BOX_TOKENS : 0;
    const int box = self.warp * RF_SHELL_BOX_TOKENS;
    fence_async_proxy();
    self.sync_consumer();
    if (box < boxed) outputs.store_boxes(token + box, first_column, place + box);
    if (boxed < count) copy_out(token + boxed, place + boxed, count - boxed);
  }

public:
  __device__ Epilogue(const Params &p, const Header &header, const Tile &tile, ConsumerWarp warp)
      : params(p), outputs(p, header, tile, warp.consumer), self(warp),
        upper(header.transforms[self.upper_row()]), lower(header.transforms[self.upper_row() + 8]),
        token_scales(header.token_scales(p)), first_token(tile.first_token),
        tokens(uniform(tile.tokens)),
        first_column(outputs.column_of(tile.first_row + self.consumer * RF_SHELL_CONSUMER_ROWS)) {}

  __device__ bool is_staged() const { return outputs.staged(); }

  // Finishes the sums of the tokens from `token` on. Staged ones go to `place` and on.
  template <int kCount>
  __device__ void finish(float (&sums)[kCount], int token, int place) const {
    transform(sums, token);
    if (is_staged())
      outputs.template stage<true>(sums, place, self.warp, tokens - token);
    else
      store_floats(sums, token);
  }

  __device__ void copy_out(int token, int place, int count) const {
    outputs.copy(token, first_column, params.out_columns, place, count, kWarpgroupSize);
  }

  template <int kCount>
  __device__ void store(const float (&sums)[kCount]) const {
    // Each part jumps over the code for other types and activations, and a jump misses the
    // instruction cache. So parts are as large as registers allow.
    constexpr int kRound = RF_SHELL_ROUND_TOKENS, kAtOnce = 2 * kCount % kRound ? 32 : kRound;
    static_assert(2 * kCount % kAtOnce == 0, "the last part would reach past the sums");
#pragma unroll
    for (int round = 0; round < 2 * kCount; round += kRound) {
      if (round >= tokens) break;
      const int place = params.layout.staging_tokens > round ? round : 0;
      if (is_staged() && place == 0) {
        bulk_wait_until_read();
        self.sync_consumer();
      }
#pragma unroll
      for (int token = round; token < min(round + kRound, 2 * kCount); token += kAtOnce) {
        if (token >= tokens) break;
        float part[kAtOnce / 2];
#pragma unroll
        for (int i = 0; i < kAtOnce / 2; i++) part[i] = sums[token / 2 + i];
        finish(part, token, place + token - round);
      }
      if (is_staged()) flush(round, place);
    }
  }
};

// With the tokens on the M side. The two consumers take 64 tokens in turn, with all the weight
// rows. A thread has two tokens of each 64, and of those two weight rows in every eight. Each warp
// stages and stores its own 16 tokens, 64 weight rows at a time.
template <typename Kind>
class UnswappedEpilogue {
  static constexpr int kTokens = RF_SHELL_TOKEN_UNIT, kRows = RF_SHELL_CONSUMER_ROWS;
  static constexpr int kPart = kRows / 16 * kSumsPerUnit;
  // A jump over the code of the activations misses the instruction cache, and a fence waits for
  // shared memory. So the parts of a round share both.
  static constexpr int kRoundParts = 2, kRound = kRoundParts * kPart;

  const Params &params;
  const Header &header;
  const Outputs<Kind> outputs;
  const ConsumerWarp self;
  const int tokens, first_row, end_column;
  const int room; // The warp's places in the staging area.

  __device__ void transform(const float *sums, int token, int row, float (&units)[kRound]) const {
    const auto unit_of = [&](int i) -> float & {
      const int rows_8 = i / 4, lower = i / 2 % 2;
      return units[rows_8 / 2 * kSumsPerUnit + 4 * lower + rows_8 % 2 * 2 + i % 2];
    };
#pragma unroll
    for (int i = 0; i < kRound; i++) unit_of(i) = sums[i];
    if (params.token_scales) {
      const float *scales = header.token_scales(params) + token + quad_index();
      const float of_token[2] = {scales[0], scales[8]};
#pragma unroll
      for (int i = 0; i < kRound; i++) unit_of(i) *= of_token[i / 2 % 2];
    }
    const ColumnTransform *transforms = header.transforms + row + lane_in_quad() * 2;
#pragma unroll
    for (int i = 0; i < kRound; i++) unit_of(i) = transforms[i / 4 * 8 + i % 2](unit_of(i));
    activate(Kind::activation(params), units);
  }

  __device__ void store_floats(const float (&units)[kRound], int token, int row) const {
    token += quad_index();
    const int column = outputs.column_of(first_row + row) + lane_in_quad() * 2;
    float *const to[2] = {outputs.template at<float>(token, column),
                          outputs.template at<float>(token + 8, column)};
#pragma unroll
    for (int i = 0; i < kRound; i++) {
      const int lower = i / 4 % 2, second = i / 2 % 2;
      const int offset = outputs.column_of(i / kSumsPerUnit * 16) + 8 * second + i % 2;
      if (token + 8 * lower < tokens && column + offset < end_column &&
          !(second && outputs.gated()))
        to[lower][offset] = units[i];
    }
  }

  // Stores `parts` staged ones, of the weight rows from `row` on.
  __device__ void flush(int token, int row, int place, int parts) const {
    fence_async_proxy();
    __syncwarp();
    if (Kind::aligned(params) & (parts == kRoundParts) & (token + kTokens <= tokens) &
        (row + kRoundParts * kRows <= params.tile_rows))
      return outputs.template store_boxes<kRoundParts>(token, outputs.column_of(first_row + row),
                                                       place, kTokens);
#pragma unroll 1
    for (; parts > 0 && row < params.tile_rows; parts--, row += kRows, place += kTokens) {
      const int column = outputs.column_of(first_row + row);
      if (Kind::aligned(params) && token + kTokens <= tokens && row + kRows <= params.tile_rows)
        outputs.store_boxes(token, column, place);
      else
        outputs.copy(token, column, end_column, place, min(tokens - token, kTokens), kWarpSize);
    }
  }

  __device__ void store_staged(const float (&units)[kRound], int token, int row, int round) const {
    const auto stage = [&](int part, int place, bool is_reused) {
      if (is_reused) bulk_wait_until_read();
      __syncwarp();
      outputs.template stage<false>(reinterpret_cast<const float (&)[kPart]>(units[part * kPart]),
                                    place, 0, kTokens);
    };
    const int round_places = params.tile_rows > kRows ? kRoundParts * kTokens : kTokens;
    const int own_place = (round + 1) * round_places <= room ? round * round_places : 0;
    const int place = self.warp * room + own_place;
    const bool holds_both = room >= kRoundParts * kTokens && params.tile_rows > kRows;
    stage(0, place, own_place == 0);
    if (!holds_both) flush(token, row, place, 1);
    if (row + kRows >= params.tile_rows && !holds_both) return;
    stage(1, holds_both ? place + kTokens : place, !holds_both);
    flush(token, holds_both ? row : row + kRows, place, 1 + holds_both);
  }

public:
  __device__ UnswappedEpilogue(const Params &p, const Header &h, const Tile &tile,
                               ConsumerWarp warp)
      : params(p), header(h), outputs(p, h, tile, warp.consumer), self(warp), tokens(tile.tokens),
        first_row(tile.first_row),
        end_column(min(params.out_columns, outputs.column_of(first_row + params.tile_rows))),
        room((int)((unsigned)params.layout.staging_tokens / kWarpsPerConsumer)) {}

  // A thread has the sums of kTileRows weight rows for one 64 tokens after another.
  template <int kTileRows, int kCount>
  __device__ void store(const float (&sums)[kCount]) const {
#pragma unroll
    for (int round = 0; round < kCount / kRound; round++) {
      const int rows_before = round * kRoundParts * kRows, row = rows_before % kTileRows;
      const int token = (rows_before / kTileRows * 2 + self.consumer) * 64 + kTokens * self.warp;
      if (token >= tokens || row >= params.tile_rows) break;
      float units[kRound];
      transform(&sums[round * kRound], token, row, units);
      if (outputs.staged())
        store_staged(units, token, row, round);
      else
        store_floats(units, token, row);
    }
  }
};

} // namespace rf::shell
