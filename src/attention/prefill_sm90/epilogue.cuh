// The end of a task: normalising a warpgroup's rows and storing them.
#pragma once

#include "attention/prefill_sm90/config.cuh"
#include "attention/prefill_sm90/weights.cuh"
#include "device/mma.cuh"

namespace rf::prefill {

template <typename C>
using Output = float[C::kVDim / 2];

// The tensor cores add E4M3 products with about 14 bits and truncate the rest, so a long sum
// shrinks. Every so many steps it is set aside, and added to the earlier ones with proper rounding.
constexpr int kStepsPerPart = 32;

// What a thread has set aside: FP16 values, in a unit for each row. They lie in the warp's output
// buffer if there is one, and in the workspace if not.
template <typename C>
class Part {
public:
  static constexpr int kVectors = C::kVDim / 16;

  __device__ Part(const Params &params, int warp)
      : scales_(Shared<C>::part_scales() + warp * kWarpSize + lane_index()),
        vectors_((C::kStagedOutput ? Shared<C>::output_vectors()
                                   : params.parts + blockIdx.x * C::kConsumerWarps * kWarpVectors) +
                 warp * kWarpVectors + lane_index()) {}

  // Brings the units up to the present peaks.
  __device__ void follow(const Softmax &softmax, float to_log2) const {
    PartScales scales = *scales_;
#pragma unroll
    for (int row = 0; row < 2; row++)
      if (scales.peak[row] != softmax.peak[row])
        scales.unit[row] *= fast_exp2((scales.peak[row] - softmax.peak[row]) * to_log2);
    *scales_ = scales;
  }

  __device__ float2 units() const { return {scales_->unit[0], scales_->unit[1]}; }

  // Columns 16 * i and on of the accumulator plus the part, times each row's factor.
  template <bool kExists, rafter_dtype kType>
  __device__ uint4 total(const Output<C> &out, float2 unit, float2 factor, int i) const {
    const uint4 old = kExists ? vectors_[i * kWarpSize] : uint4{};
    const auto pair = [&](int j, uint32_t halves, float row_unit, float row_factor) {
      float2 sum = {out[8 * i + 2 * j], out[8 * i + 2 * j + 1]};
      if constexpr (kExists) {
        const float2 values = unpack_pair<RAFTER_F16>(halves);
        sum = {sum.x + values.x * row_unit, sum.y + values.y * row_unit};
      }
      return pack_pair<kType>(sum.x * row_factor, sum.y * row_factor);
    };
    return {pair(0, old.x, unit.x, factor.x), pair(1, old.y, unit.y, factor.y),
            pair(2, old.z, unit.x, factor.x), pair(3, old.w, unit.y, factor.y)};
  }

  // A mean of E4M3 values is within 448, and 64 times that suits FP16's range.
  template <bool kExists>
  __device__ void add(const Output<C> &out, const Softmax &softmax, float to_log2) const {
    if constexpr (kExists) follow(softmax, to_log2);
    if constexpr (!kExists && C::kStagedOutput) bulk_wait_until_read();
    __syncwarp();
    const float2 old_unit = kExists ? units() : float2{};
    const float2 unit = {fmaxf(quad_sum(softmax.sum[0]), 1) / 64,
                         fmaxf(quad_sum(softmax.sum[1]), 1) / 64};
    const float2 factor = {__fdividef(1, unit.x), __fdividef(1, unit.y)};
    constexpr int kInFlight = 4;
#pragma unroll
    for (int first = 0; first < kVectors; first += kInFlight) {
      uint4 totals[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; i++)
        totals[i] = total<kExists, RAFTER_F16>(out, old_unit, factor, first + i);
#pragma unroll
      for (int i = 0; i < kInFlight; i++) vectors_[(first + i) * kWarpSize] = totals[i];
    }
    *scales_ = {{softmax.peak[0], softmax.peak[1]}, {unit.x, unit.y}};
  }

private:
  static constexpr int kWarpVectors = kVectors * kWarpSize;
  PartScales *const scales_;
  uint4 *const vectors_;
};

template <typename C>
__device__ inline bool has_part(const Assignment &task) {
  return C::kFp8 && task.steps.count > kStepsPerPart;
}

// The first of a thread's two rows, within its warpgroup's.
__device__ inline int own_row(int warp) {
  return warp % kGroupWarps * kWarpRows + lane_index() / 4;
}

// Stores the LSE and returns the factors that normalise the two rows. It needs no output, so it can
// come before the task's last product.
template <typename C>
__device__ inline float2 end_softmax(const Params &params, const Assignment &task, int warp,
                                     const Softmax &softmax) {
  const rf_attention_problem &problem = params.problem;
  const float2 sum = {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
  if (has_part<C>(task)) Part<C>(params, warp).follow(softmax, task.scale.to_log2);

  // Neighbouring lanes take a row each.
  const bool lower = lane_index() % 2;
  const float peak = lower ? softmax.peak[1] : softmax.peak[0];
  const RowTotal total =
      finish_row(peak * task.scale.to_log2 - kLog2Gain<C>, lower ? sum.y : sum.x, task.sink);
  const float own = total.factor * task.v_descale, other = __shfl_xor_sync(~0U, own, 1);
  const int row = own_row(warp) + (lower ? 8 : 0);
  if (problem.lse.data && lane_index() % 4 < 2 && row < task.queries) {
    const int token = task.sequence.q_start + task.first_query + row;
    float *lse = static_cast<float *>(problem.lse.data);
    lse[rf_row_offset(&problem.lse, task.sequence_index, token, task.head)] = total.lse;
  }
  __syncwarp();
  return {lower ? other : own, lower ? own : other};
}

// The output leaves in bands of columns, in its own type and in the accumulator's order.
template <typename C>
constexpr int kBandColumns = C::kVDim < 128 ? C::kVDim : 128;
template <typename C>
using Band = uint4[kBandColumns<C> / 16];

template <typename C, bool kHasPart, rafter_dtype kOutType>
__device__ inline void normalise(const Part<C> &part, const Output<C> &out, float2 factor,
                                 int first_column, Band<C> &band) {
  const float2 unit = kHasPart ? part.units() : float2{};
#pragma unroll
  for (int i = 0; i < kBandColumns<C> / 16; i++)
    band[i] = part.template total<kHasPart, kOutType>(out, unit, factor, first_column / 16 + i);
}

// A warp's rows go through its own buffer, so no other warp has to wait.
template <typename C>
__device__ inline void store_staged(const Params &params, const Assignment &task, int warp,
                                    const Band<C> &band) {
  static_assert(kBandColumns<C> == C::kVDim, "the buffer is filled at once");
  const uint32_t buffer = Shared<C>::outputs(warp);
  const uint32_t own_offset = swizzled_offset(lane_index() % 16, lane_index() / 16);
  Coordinates5 to = query_rows(params.out, task, warp % kGroupWarps * kWarpRows, kWarpRows);
  bulk_wait_until_read();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < C::kVDim / 16; i++)
    store_matrices(buffer + i / 4 * kWarpRows * kSlabBytes + (own_offset ^ i % 4 * 32),
                   {band[i].x, band[i].y, band[i].z, band[i].w});
  fence_async_proxy();
  __syncwarp();
  if (!elect_one()) return;
#pragma unroll
  for (int slab = 0; slab < C::kOutputSlabs; slab++, to.x += kSlabBytes / 2)
    tma_store(params.out.map, to, buffer + slab * kWarpRows * kSlabBytes);
  bulk_commit();
}

template <typename C>
__device__ inline void store_directly(const Params &params, const Assignment &task, int warp,
                                      int first_column, const Band<C> &band) {
  const rf_attention_problem &problem = params.problem;
  const int own_column = first_column + lane_index() % 4 * 8;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = own_row(warp) + 8 * half;
    const int token = task.sequence.q_start + task.first_query + row;
    uint16_t *to = static_cast<uint16_t *>(problem.out.data) + own_column +
                   rf_row_offset(&problem.out, task.sequence_index, token, task.head);
    const int columns = row < task.queries ? problem.v_dim - own_column : 0;
#pragma unroll
    for (int column = 0; column < kBandColumns<C>; column += 32) {
      const uint4 left = band[column / 16], right = band[column / 16 + 1];
      uint32_t pairs[4] = {half ? left.y : left.x, half ? left.w : left.z, half ? right.y : right.x,
                           half ? right.w : right.z};
      const uint4 chunk = transpose_in_quad(pairs);
      if (column < columns) *reinterpret_cast<uint4 *>(to + column) = chunk;
    }
  }
}

template <typename C>
__device__ inline void store_output(const Params &params, const Assignment &task, int warp,
                                    const Output<C> &out, float2 factor) {
  const bool f16 = params.problem.out.dtype == RAFTER_F16, in_parts = has_part<C>(task);
  const Part<C> part(params, warp);
#pragma unroll
  for (int column = 0; column < C::kVDim; column += kBandColumns<C>) {
    Band<C> band;
    if constexpr (!C::kFp8)
      normalise<C, false, C::kType>(part, out, factor, column, band);
    else if (in_parts && f16)
      normalise<C, true, RAFTER_F16>(part, out, factor, column, band);
    else if (in_parts)
      normalise<C, true, RAFTER_BF16>(part, out, factor, column, band);
    else if (f16)
      normalise<C, false, RAFTER_F16>(part, out, factor, column, band);
    else
      normalise<C, false, RAFTER_BF16>(part, out, factor, column, band);

    if constexpr (C::kStagedOutput)
      store_staged<C>(params, task, warp, band);
    else
      store_directly<C>(params, task, warp, column, band);
  }
}

} // namespace rf::prefill
