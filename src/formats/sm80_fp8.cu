// To and from FP8 on any GPU, with the reference's bytes. A thread takes 16 values of a row, and a
// team of 8 threads the 128 that can share a block scale.
#include <cuda_fp8.h>

#include "device/chain.cuh"
#include "device/memory.cuh"
#include "device/vector.cuh"
#include "formats/fp8_convert.h"
#include "formats/problem.h"

namespace rf {
namespace {

constexpr int kThreads = 256;
constexpr int kItem = 2 * kVectorSize;
constexpr int kTeam = RF_FP8_BLOCK / kItem;
constexpr int kWalkingBlocks = 2048;

struct Work {
  rf_fp8_conversion c;
  int64_t row_threads; // Whole teams.
  bool aligned;        // The rows of both sides start on multiples of 16 bytes.
};

// A thread's values. Past the end of a row or of the tensor, `length` is zero.
struct Item {
  int64_t batch, row, column;
  int length;

  __device__ Item(const rf_fp8_matrix &fp8, int64_t all_rows, int64_t first_column)
      : batch(all_rows < fp8.rows ? 0 : all_rows / fp8.rows), row(all_rows - batch * fp8.rows),
        column(first_column),
        length(batch < fp8.batch ? (int)rf_max(0, rf_min(kItem, fp8.k - column)) : 0) {}

  __device__ static Item of_thread(const Work &w, int64_t block) {
    const int64_t thread = block * kThreads + threadIdx.x;
    const int64_t row = thread / w.row_threads;
    return {w.c.fp8, row, (thread - row * w.row_threads) * kItem};
  }

  __device__ int64_t first_value(const rf_fp8_conversion &c) const {
    return batch * c.batch_stride + row * c.row_stride + column;
  }
  __device__ uint8_t *codes(const rf_fp8_matrix &fp8) const {
    return &fp8.data[batch * fp8.batch_stride + row * fp8.row_stride + column];
  }
  __device__ float *scale(const rf_fp8_matrix &fp8) const {
    return rf_fp8_scale_of(&fp8, batch, row, column);
  }
};

template <rafter_dtype kType>
__device__ void load(const Work &w, const Item &item, float (&values)[kItem]) {
  const int64_t first = item.first_value(w.c);
  if (w.aligned && item.length == kItem) {
    const Vector<kType> *from = Vector<kType>::address(w.c.values, first);
    const Vector<kType> halves[2] = {from[0], from[1]};
#pragma unroll
    for (int i = 0; i < kItem; i++) values[i] = halves[i / kVectorSize][i % kVectorSize];
  } else {
#pragma unroll
    for (int i = 0; i < kItem; i++)
      values[i] = i < item.length ? load_float(w.c.values, first + i, kType) : 0;
  }
}

// The largest finite magnitude that `threads` neighbouring lanes hold.
__device__ float amax_of(const float (&values)[kItem], int threads) {
  float amax = 0;
#pragma unroll
  for (const float value : values) amax = fmaxf(amax, isfinite(value) ? fabsf(value) : 0);
#pragma unroll
  for (int distance = 1; distance < threads; distance *= 2)
    amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, distance));
  return amax;
}

__device__ void encode(const Work &w, const Item &item, const float (&values)[kItem], float scale) {
  // This rounds as an FP32 division does, whose branches would make the 16 wait for each other.
  const double inverse = 1.0 / scale;
  const auto quotient = [&](int i) {
    return (float)((isfinite(values[i]) ? values[i] : NAN) * inverse);
  };
  uint32_t words[kItem / 4] = {};
  if (rf_can_divide_by(scale))
#pragma unroll
    for (int i = 0; i < kItem; i += 2)
      words[i / 4] |= (uint32_t)__nv_cvt_float2_to_fp8x2({quotient(i), quotient(i + 1)},
                                                         __NV_SATFINITE, __NV_E4M3)
                      << i % 4 * 8;
  uint8_t *codes = item.codes(w.c.fp8);
  if (w.aligned && item.length == kItem) {
    *reinterpret_cast<uint4 *>(codes) = {words[0], words[1], words[2], words[3]};
  } else {
#pragma unroll
    for (int i = 0; i < kItem; i++)
      if (i < item.length) codes[i] = (uint8_t)(words[i / 4] >> i % 4 * 8);
  }
}

// Scales that cover more than a team's values take the first three passes, one launch each.
enum class Pass { kResetScales, kRaiseScales, kEncode, kScaleAndEncode };

template <rafter_dtype kType>
__global__ void __launch_bounds__(kThreads) fp8_quantize_kernel(const Work w, const Pass pass) {
  const Item item = Item::of_thread(w, blockIdx.x);
  const bool leads = threadIdx.x % kTeam == 0 && item.length;
  float *const stored = item.scale(w.c.fp8);
  await_turn();
  if (pass == Pass::kResetScales) {
    if (leads) *stored = 0;
    return;
  }
  float values[kItem];
  load<kType>(w, item, values);
  float scale = w.c.fp8.global_scale.constant;
  if (pass != Pass::kEncode)
    scale = rf_fp8_scale_for(amax_of(values, kTeam));
  else if (stored && item.length)
    scale = *stored;

  if (pass == Pass::kRaiseScales) {
    // Positive floats are ordered as their bits are. Looking first spares most of the atomics.
    if (leads && scale > __ldcg(stored)) atomicMax((int *)stored, __float_as_int(scale));
    return;
  }
  if (pass == Pass::kScaleAndEncode && leads) *stored = scale;
  encode(w, item, values, scale);
}

// A scale for each row, in one launch: a block reads its row twice, the second time from a cache.
template <rafter_dtype kType>
__device__ void quantize_row(const Work &w, int64_t row) {
  __shared__ float warp_amax[kThreads / kWarpSize];
  const rf_fp8_matrix &fp8 = w.c.fp8;
  const auto item_at = [&](int64_t first) {
    return Item(fp8, row, first + (int)threadIdx.x * kItem);
  };
  float values[kItem];
  float amax = 0;
  for (int64_t first = 0; first < fp8.k; first += kThreads * kItem) {
    load<kType>(w, item_at(first), values);
    amax = fmaxf(amax, amax_of(values, kWarpSize));
  }
  if (lane_index() == 0) warp_amax[threadIdx.x / kWarpSize] = amax;
  __syncthreads();
  for (const float of_warp : warp_amax) amax = fmaxf(amax, of_warp);
  const float scale = rf_fp8_scale_for(amax);
  if (threadIdx.x == 0) *item_at(0).scale(fp8) = scale;
  for (int64_t first = 0; first < fp8.k; first += kThreads * kItem) {
    const Item item = item_at(first);
    if (item.length == 0) break;
    load<kType>(w, item, values);
    encode(w, item, values, scale);
  }
}

template <rafter_dtype kType>
__global__ void __launch_bounds__(kThreads) fp8_quantize_rows_kernel(const Work w) {
  await_turn();
  quantize_row<kType>(w, blockIdx.x);
}

// Only the device knows how few rows are in use, so a small grid walks them.
template <rafter_dtype kType>
__global__ void __launch_bounds__(kThreads, 4) fp8_quantize_used_kernel(const Work w) {
  await_turn();
  const int64_t rows = *w.c.used_rows;
  if (!w.c.fp8.blocks.values) {
    for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
      quantize_row<kType>(w, row);
      __syncthreads();
    }
    return;
  }
  for (int64_t block = blockIdx.x; block * kThreads < rows * w.row_threads; block += gridDim.x) {
    const Item item = Item::of_thread(w, block);
    float values[kItem];
    load<kType>(w, item, values);
    const float scale = rf_fp8_scale_for(amax_of(values, kTeam));
    if (threadIdx.x % kTeam == 0 && item.length) *item.scale(w.c.fp8) = scale;
    encode(w, item, values, scale);
  }
}

template <rafter_dtype kType>
__global__ void __launch_bounds__(kThreads) fp8_dequantize_kernel(const Work w) {
  const rf_fp8_matrix &fp8 = w.c.fp8;
  const Item item = Item::of_thread(w, blockIdx.x);
  if (item.length == 0) return;
  const double scale = (double)rf_fp8_block_at(&fp8.blocks, item.batch, item.row, item.column) *
                       rf_row_scale_at(&fp8.global_scale, item.batch, item.row);
  const auto decode = [&](uint32_t code) {
    const auto value = (float)(unpack_pair<RAFTER_F16>(e4m3_pair_to_f16(code & 0xFF)).x * scale);
    return isnan(value) ? __int_as_float(0x7FFFFFFF) : value;
  };
  const uint8_t *codes = item.codes(fp8);
  if (!w.aligned || item.length < kItem) {
    for (int i = 0; i < item.length; i++)
      store_float(w.c.values, item.first_value(w.c) + i, kType, decode(codes[i]));
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const uint64_t bytes = reinterpret_cast<const uint64_t *>(codes)[half];
    float values[kVectorSize];
#pragma unroll
    for (int i = 0; i < kVectorSize; i++) values[i] = decode((uint32_t)(bytes >> 8 * i));
    Vector<kType>::address(w.c.values, item.first_value(w.c))[half] = Vector<kType>::of(values);
  }
}

Work work_for(const rf_fp8_conversion &c) {
  const int64_t value_strides = (c.row_stride | c.batch_stride) * (rafter_dtype_bits(c.dtype) / 8);
  const uintptr_t offsets = (uintptr_t)c.values | (uintptr_t)c.fp8.data |
                            (uintptr_t)(value_strides | c.fp8.row_stride | c.fp8.batch_stride);
  return {c, rf_ceil_div(c.fp8.k, RF_FP8_BLOCK) * kTeam, offsets % sizeof(uint4) == 0};
}

Launch thread_for_each_item(const Work &w, bool overlap) {
  return chained(rf_ceil_div(w.c.fp8.batch * w.c.fp8.rows * w.row_threads, kThreads), kThreads,
                 overlap);
}

bool has_scale_for_each_row(const rf_fp8_matrix &fp8) {
  return !fp8.blocks.values && fp8.global_scale.groups == fp8.rows &&
         (fp8.batch == 1 || fp8.global_scale.batch_stride) && fp8.batch * fp8.rows <= INT32_MAX;
}

template <rafter_dtype kType>
rafter_status quantize(const Work &w, bool overlap, rafter_stream stream) {
  const rf_fp8_matrix &fp8 = w.c.fp8;
  const auto run = [&](Pass pass) {
    return launch<fp8_quantize_kernel<kType>>("quantising", thread_for_each_item(w, overlap),
                                              stream, w, pass);
  };
  if (!w.c.computes_scales) return run(Pass::kEncode);
  if constexpr (kType != RAFTER_F32)
    if (w.c.used_rows)
      return launch<fp8_quantize_used_kernel<kType>>(
          "quantising", chained(rf_min(fp8.rows, kWalkingBlocks), kThreads, overlap), stream, w);
  if (fp8.blocks.block_rows == 1) return run(Pass::kScaleAndEncode);
  if (has_scale_for_each_row(fp8))
    return launch<fp8_quantize_rows_kernel<kType>>(
        "quantising", chained(fp8.batch * fp8.rows, kThreads, overlap), stream, w);
  RF_TRY(run(Pass::kResetScales));
  RF_TRY(run(Pass::kRaiseScales));
  return run(Pass::kEncode);
}

template <rafter_dtype kType>
rafter_status dequantize(const Work &w, rafter_stream stream) {
  return launch<fp8_dequantize_kernel<kType>>("dequantising", thread_for_each_item(w, false),
                                              stream, w);
}

} // namespace
} // namespace rf

rafter_status rf_fp8_quantize_sm80(const rf_fp8_conversion *conversion, bool overlap,
                                   rafter_stream stream) {
  const rf::Work w = rf::work_for(*conversion);
  return w.c.dtype == RAFTER_F32   ? rf::quantize<RAFTER_F32>(w, overlap, stream)
         : w.c.dtype == RAFTER_F16 ? rf::quantize<RAFTER_F16>(w, overlap, stream)
                                   : rf::quantize<RAFTER_BF16>(w, overlap, stream);
}

rafter_status rf_fp8_dequantize_sm80(const rf_fp8_conversion *conversion, rafter_stream stream) {
  const rf::Work w = rf::work_for(*conversion);
  return w.c.dtype == RAFTER_F32   ? rf::dequantize<RAFTER_F32>(w, stream)
         : w.c.dtype == RAFTER_F16 ? rf::dequantize<RAFTER_F16>(w, stream)
                                   : rf::dequantize<RAFTER_BF16>(w, stream);
}
