// Prefill for every GPU from A100 on. A block keeps a tile of queries in shared memory and walks
// over the keys that they see. It has one buffer for keys and one for values, and cp.async refills
// each while the product with the other runs; a second block on the SM covers the softmax.
#include "attention/sm80_prefill.h"
#include "attention/sm80_tile.cuh"
#include "device/launch.cuh"

namespace rf {
namespace {

using namespace sm80_tile;

constexpr rf_sm80_prefill_tile kTiles[] = RF_SM80_PREFILL_TILES;
static_assert(kThreads == RF_SM80_PREFILL_WARPS * kWarpSize, "the plan has these warps");

// Weights may reach 2^4 before the output is rescaled.
constexpr int kPeakSlack = 4;

template <int kVariant, rafter_dtype kDtype>
struct Config {
  static constexpr rafter_dtype kType = kDtype;
  static constexpr int kQkDim = kTiles[kVariant].qk_dim;
  static constexpr int kVDim = kTiles[kVariant].v_dim;
  static constexpr int kQueries = kTiles[kVariant].queries;
  static constexpr int kKeys = kTiles[kVariant].keys;
  static constexpr int kBlocksPerSm = kTiles[kVariant].blocks_per_sm;
  static constexpr int kWarpQueries = kQueries / RF_SM80_PREFILL_WARPS;
  static constexpr int kSlabs = kWarpQueries / 16; // Of 16 queries, the height of an mma.
  static_assert(kVDim <= kQkDim, "the output leaves through the queries' buffer");
};

// What one block computes. It stays in shared memory, as the accumulators fill the registers.
struct Work {
  int index; // Of the sequence.
  rf_sequence sequence;
  int first_query; // Negative if the block has nothing to do.
  int head, kv_head;
  rf_key_tiles tiles;
  ScoreScale scale;
  int first_key; // Pages before it may have been freed.
  // The tiles before this one need no page table, padding or conversion, and their rows follow
  // these two at the token stride.
  int plain_end;
  const uint16_t *first_k, *first_v;
};

// Where each row of a tile of k and v that is not plain lies; null past the sequence's end. The
// block looks that up once, a tile ahead.
template <int kKeys>
struct RowAddresses {
  const void *k[kKeys], *v[kKeys];
};

// What follows the three tiles in shared memory.
template <int kKeys>
struct Directory {
  Work work;
  RowAddresses<kKeys> rows[2]; // Of the even and the odd tiles.
};

// Within a band the last slots go first: under a causal mask they are the longest, and the short
// ones then fill the gaps at the end.
template <int kQueries>
__device__ Work find_work(const rf_attention_problem &problem, const rf_sm80_prefill_grid &grid) {
  const int slots = (int)grid.slots;
  const int first_lane = (int)blockIdx.x / (grid.band_lanes * slots) * grid.band_lanes;
  const int in_band = (int)blockIdx.x - first_lane * slots;
  const int width = min(grid.band_lanes, (int)grid.lanes - first_lane);
  const int lane = first_lane + in_band % width;
  const int slot = slots - 1 - in_band / width;

  const bool packed = problem.cu_seqlens_q != nullptr;
  const int index = packed ? rf_sequence_of_slot(problem.cu_seqlens_q, problem.batch,
                                                 problem.q_capacity, kQueries, slot)
                           : lane / problem.heads;
  const rf_sequence sequence = rf_sequence_at(&problem, index);
  const int tile = packed ? slot - rf_first_slot(index, sequence.q_start, kQueries) : slot;
  const int head = lane % problem.heads;
  const bool exists = tile >= 0 && (int64_t)tile * kQueries < sequence.q_len;
  return {index, sequence, exists ? tile * kQueries : -1, head,
          head / (problem.heads / problem.kv_heads)};
}

template <typename C>
__device__ Work prepare_work(const rf_attention_problem &problem,
                             const rf_sm80_prefill_grid &grid) {
  Work work = find_work<C::kQueries>(problem, grid);
  work.tiles = rf_visible_tiles(&problem, &work.sequence, work.first_query, C::kQueries, C::kKeys);
  work.first_key = rf_visible_keys(&problem, &work.sequence, work.first_query).begin;
  work.scale = score_scale(problem, work.index, work.kv_head);
  if (problem.page_table || problem.k.dtype != C::kType || problem.qk_dim < C::kQkDim ||
      problem.v_dim < C::kVDim)
    return work;
  const auto first_row = [&](const rf_head_tensor &tensor) {
    return static_cast<const uint16_t *>(tensor.data) +
           rf_row_offset(&tensor, work.index, work.sequence.k_start, work.kv_head);
  };
  work.plain_end = work.sequence.k_len / C::kKeys;
  work.first_k = first_row(problem.k);
  work.first_v = first_row(problem.v);
  return work;
}

template <int kRows, int kColumns>
__device__ void load_queries(const rf_attention_problem &problem, const Work &work,
                             SharedTile<kRows, kColumns> tile) {
  const uint16_t *first =
      static_cast<const uint16_t *>(problem.q.data) +
      rf_row_offset(&problem.q, work.index, work.sequence.q_start + work.first_query, work.head);
  const int last_row = work.sequence.q_len - 1 - work.first_query;
#pragma unroll
  for (int base_row = 0; base_row < kRows; base_row += kRowsPerPass) {
    // Rows past the end repeat the last query, and are never stored.
    const int row = min(base_row + copied_row(), last_row);
    copy_row(tile, base_row, first + row * problem.q.token_stride, problem.qk_dim);
  }
}

template <int kKeys>
__device__ void locate_rows(const rf_attention_problem &problem, int tile,
                            Directory<kKeys> &directory) {
  static_assert(kKeys <= kThreads, "a thread locates one key");
  const Work &work = directory.work;
  if (tile < work.plain_end || threadIdx.x >= kKeys) return;
  const int key = tile * kKeys + (int)threadIdx.x;
  const void *k = nullptr;
  const void *v = nullptr;
  if (key >= work.first_key && key < work.sequence.k_len) {
    const rf_key_place place = rf_place_of_key(&problem, work.index, &work.sequence, key);
    const int element_bytes = problem.k.dtype == RAFTER_F8_E4M3 ? 1 : 2;
    k = static_cast<const uint8_t *>(problem.k.data) +
        rf_row_offset(&problem.k, place.outer, place.token, work.kv_head) * element_bytes;
    v = static_cast<const uint8_t *>(problem.v.data) +
        rf_row_offset(&problem.v, place.outer, place.token, work.kv_head) * element_bytes;
  }
  directory.rows[tile & 1].k[threadIdx.x] = k;
  directory.rows[tile & 1].v[threadIdx.x] = v;
}

// E4M3 has to pass through registers. Both dtypes hold it exactly.
template <rafter_dtype kType, int kRows, int kColumns>
__device__ void convert_rows(SharedTile<kRows, kColumns> tile, const void *const (&rows)[kRows],
                             int dim) {
  const auto widen = [](uint32_t bytes) {
    const uint32_t halves = e4m3_pair_to_f16(bytes);
    const float2 values = unpack_pair<RAFTER_F16>(halves);
    return kType == RAFTER_F16 ? halves : pack_pair<kType>(values.x, values.y);
  };
  constexpr int kPasses = 4; // As many loads in flight as the accumulators leave registers for.
  constexpr int kBatchRows = kPasses * kRowsPerPass;
#pragma unroll 1
  for (int batch = 0; batch < tile.kPanels * kRows / kBatchRows; batch++) {
    const int panel = batch % tile.kPanels;
    const int base_row = batch / tile.kPanels * kBatchRows;
    const int chunk = panel * kPanelChunks + copied_chunk();
    uint2 bytes[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++) {
      const void *row = rows[base_row + pass * kRowsPerPass + copied_row()];
      if (row && chunk * kChunkColumns < dim)
        bytes[pass] = __ldg(static_cast<const uint2 *>(row) + chunk);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; pass++)
      store_shared_16(tile.at(base_row + pass * kRowsPerPass, copied_row(), panel, copied_chunk()),
                      {widen(bytes[pass].x), widen(bytes[pass].x >> 16), widen(bytes[pass].y),
                       widen(bytes[pass].y >> 16)});
  }
}

// Rows past the sequence become zero, since a weight of zero would not cancel a NaN there.
template <int kRows, int kColumns>
__device__ void gather_rows(SharedTile<kRows, kColumns> tile, const void *const (&rows)[kRows],
                            int dim) {
  constexpr int kPasses = kRows / kRowsPerPass;
  const uint16_t *own[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; pass++)
    own[pass] = static_cast<const uint16_t *>(rows[pass * kRowsPerPass + copied_row()]);
#pragma unroll
  for (int pass = 0; pass < kPasses; pass++)
    copy_row(tile, pass * kRowsPerPass, own[pass], own[pass] ? dim : 0);
}

template <int kRows, int kColumns>
__device__ void copy_plain_rows(SharedTile<kRows, kColumns> tile, const uint16_t *first,
                                int first_key, int64_t stride) {
  const uint16_t *row = first + (first_key + copied_row()) * stride;
#pragma unroll
  for (int base_row = 0; base_row < kRows; base_row += kRowsPerPass, row += kRowsPerPass * stride)
    copy_row(tile, base_row, row, kColumns);
}

enum class Operand : uint8_t { kKeys, kValues };

template <rafter_dtype kType, Operand kOperand, int kRows, int kColumns>
__device__ void load_tile(const rf_attention_problem &problem, const Directory<kRows> &directory,
                          int tile, SharedTile<kRows, kColumns> buffer) {
  constexpr bool kIsKeys = kOperand == Operand::kKeys;
  const Work &work = directory.work;
  const rf_head_tensor &tensor = kIsKeys ? problem.k : problem.v;
  const int dim = kIsKeys ? problem.qk_dim : problem.v_dim;
  const auto &rows = kIsKeys ? directory.rows[tile & 1].k : directory.rows[tile & 1].v;
  if (tile < work.plain_end)
    copy_plain_rows(buffer, kIsKeys ? work.first_k : work.first_v, tile * kRows,
                    tensor.token_stride);
  else if (tensor.dtype == kType)
    gather_rows(buffer, rows, dim);
  else
    convert_rows<kType>(buffer, rows, dim);
  copy_async_commit();
}

// Turns a tile's scores into weights, and brings the output so far to the same peaks.
template <typename C>
__device__ void weigh(const rf_attention_problem &problem, const Work &work, int tile, int warp_row,
                      Softmax (&softmax)[C::kSlabs], float (&scores)[C::kSlabs][C::kKeys / 2],
                      float (&out)[C::kSlabs][C::kVDim / 2]) {
  const ScoreScale scale = work.scale;
#pragma unroll
  for (int slab = 0; slab < C::kSlabs; slab++) shape_scores(scores[slab], scale);
  if (rf_tile_needs_mask(&work.tiles, tile)) {
#pragma unroll
    for (int slab = 0; slab < C::kSlabs; slab++) {
      const int query = work.first_query + warp_row + 16 * slab + lane_index() / 4;
      mask_scores(scores[slab], tile * C::kKeys,
                  {rf_visible_keys(&problem, &work.sequence, query),
                   rf_visible_keys(&problem, &work.sequence, query + 8)});
    }
  }
#pragma unroll
  for (int slab = 0; slab < C::kSlabs; slab++) {
    float rescale[2];
    if (raise_peaks<kPeakSlack>(softmax[slab], scores[slab], scale.to_log2, rescale))
      scale_rows(out[slab], rescale);
  }
  float offset[C::kSlabs][2];
#pragma unroll
  for (int slab = 0; slab < C::kSlabs; slab++)
    find_offsets(softmax[slab], scores[slab], scale.to_log2, 0, offset[slab]);
#pragma unroll
  for (int slab = 0; slab < C::kSlabs; slab++)
    exponentiate(softmax[slab], scores[slab], scale.to_log2, offset[slab]);
}

// Normalises a slab, writes its LSE, and stages its output in rows `slab_row` and on of `staging`.
template <typename C>
__device__ void finish_slab(const rf_attention_problem &problem, const Work &work, int slab_row,
                            const Softmax &softmax, const float (&out)[C::kVDim / 2],
                            SharedTile<C::kQueries, C::kQkDim> staging) {
  const int lane = lane_index();
  const float sink = sink_of(problem, work.head);
  const float v_descale = rf_descale_at(&problem.v_descale, work.index, work.kv_head);
#pragma unroll
  for (int row = 0; row < 2; row++) {
    const RowTotal total = finish_row(softmax, row, work.scale.to_log2, sink);
    const int query = work.first_query + slab_row + 8 * row + lane / 4;
    if (problem.lse.data && lane % 4 == 0 && query < work.sequence.q_len)
      static_cast<float *>(problem.lse.data)[rf_row_offset(
          &problem.lse, work.index, work.sequence.q_start + query, work.head)] = total.lse;
    stage_row<C::kType>(staging, slab_row, row, out, total.factor * v_descale);
  }
}

template <typename C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm)
    sm80_prefill(const __grid_constant__ rf_attention_problem problem,
                 const rf_sm80_prefill_grid grid, int decode_queries) {
  extern __shared__ __align__(kPanelRowBytes) uint8_t shared[];
  const SharedTile<C::kQueries, C::kQkDim> queries = {shared_address(shared)};
  const SharedTile<C::kKeys, C::kQkDim> keys = {queries.address + queries.kBytes};
  const SharedTile<C::kKeys, C::kVDim> values = {keys.address + keys.kBytes};
  using Rest = Directory<C::kKeys>;
  static_assert(sizeof(Rest) <= RF_SM80_PREFILL_DIRECTORY_BYTES(C::kKeys),
                "the plan has this room");
  Rest &directory =
      *reinterpret_cast<Rest *>(shared + queries.kBytes + keys.kBytes + values.kBytes);
  if (threadIdx.x == 0) directory.work = prepare_work<C>(problem, grid);
  __syncthreads();
  const Work &work = directory.work;
  const rf_key_tiles &tiles = work.tiles;
  if (work.first_query < 0 || work.sequence.q_len <= decode_queries) return;
  if (tiles.begin < tiles.end) {
    load_queries(problem, work, queries);
    locate_rows(problem, tiles.begin, directory);
    __syncthreads();
    load_tile<C::kType, Operand::kKeys>(problem, directory, tiles.begin, keys);
  }

  const int warp_row = warp_index() * C::kWarpQueries;
  Softmax softmax[C::kSlabs];
  float out[C::kSlabs][C::kVDim / 2] = {};
  for (int tile = tiles.begin; tile < tiles.end; tile++) {
    wait_for_loads();
    load_tile<C::kType, Operand::kValues>(problem, directory, tile, values);
    locate_rows(problem, tile + 1, directory);
    float scores[C::kSlabs][C::kKeys / 2] = {};
    multiply_rows<C::kType>(scores, queries, warp_row, keys);

    wait_for_loads();
    if (tile + 1 < tiles.end)
      load_tile<C::kType, Operand::kKeys>(problem, directory, tile + 1, keys);
    weigh<C>(problem, work, tile, warp_row, softmax, scores, out);
    add_weighted_rows<C::kType>(out, scores, values);
  }

  __syncwarp();
#pragma unroll
  for (int slab = 0; slab < C::kSlabs; slab++)
    finish_slab<C>(problem, work, warp_row + 16 * slab, softmax[slab], out[slab], queries);
  __syncwarp();
  store_staged_rows<C::kWarpQueries, C::kVDim>(
      queries, warp_row, problem.out,
      rf_row_offset(&problem.out, work.index, work.sequence.q_start + work.first_query, work.head),
      work.sequence.q_len - work.first_query, problem.v_dim);
}

template <rafter_dtype kType, int kVariant = 0>
rafter_status launch_variant(const rf_attention_problem &problem, const rf_attention_plan &plan,
                             rafter_stream stream) {
  const rf_attention_kernel &kernel = plan.prefill;
  if constexpr (kVariant + 1 < RF_COUNT(kTiles))
    if (kernel.variant > kVariant)
      return launch_variant<kType, kVariant + 1>(problem, plan, stream);
  return launch<sm80_prefill<Config<kVariant, kType>>>(
      "the sm80 prefill kernel", {dim3((unsigned)kernel.blocks), kThreads, kernel.shared_bytes},
      stream, problem, rf_sm80_prefill_grid_of(&problem, kernel.tile_q), plan.decode_queries);
}

} // namespace
} // namespace rf

rafter_status rf_prefill_sm80_launch(const rf_attention_problem *problem,
                                     const rf_attention_plan *plan, rafter_stream stream) {
  return problem->q.dtype == RAFTER_F16 ? rf::launch_variant<RAFTER_F16>(*problem, *plan, stream)
                                        : rf::launch_variant<RAFTER_BF16>(*problem, *plan, stream);
}
