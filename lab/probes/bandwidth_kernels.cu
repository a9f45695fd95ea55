// Loops that move as many bytes as they can.
#include "device/tma.cuh"
#include "lab/probes/spaces.cuh"

namespace rf {
namespace {

constexpr int kPassBytes = RF_MOVE_THREADS * RF_MOVE_BYTES;
constexpr int kTilePasses = RF_TILE_BYTES / kPassBytes;
constexpr int kStreamThreads = 256;

// What is written is not all zeros or ones, which would take less power than real data.
__device__ inline uint4 thread_pattern() {
  const uint32_t x = (threadIdx.x + 1) * 0x9E3779B9;
  return {x, x * x, ~x * x, x * x * x};
}

// The blocks take pieces of the memory in turn, round and round.
struct Walk {
  uint32_t pieces, stride, piece;

  __device__ Walk(const rf_loop &loop, uint32_t piece_bytes, int pieces_per_iteration)
      : pieces(loop.bytes / piece_bytes), stride(gridDim.x % pieces),
        piece(((uint64_t)loop.done * pieces_per_iteration * stride + blockIdx.x) % pieces) {}

  __device__ void advance() {
    piece += stride;
    if (piece >= pieces) piece -= pieces;
  }
};

template <typename Space, bool kWrite>
__device__ inline void move(typename Space::Address at, uint4 pattern, uint32_t &seen) {
  if constexpr (kWrite)
    Space::store_16(at, pattern);
  else
    seen ^= Space::load_16_folded(at);
}

template <typename Space, bool kWrite>
__global__ void __launch_bounds__(RF_MOVE_THREADS, 1) time_shared_moves(rf_loop loop) {
  __shared__ uint4 tile[2][RF_MOVE_THREADS];
  const uint4 pattern = thread_pattern();
  tile[0][threadIdx.x] = tile[1][threadIdx.x] = pattern;
  Space::meet();
  const uint32_t first = Space::target(shared_address(&tile[0][threadIdx.x]));
  uint32_t seen = 0;
  const Stopwatch stopwatch;
#pragma unroll 1
  for (int left = loop.iterations; left > 0; left--) {
#pragma unroll
    for (int i = 0; i < RF_UNROLL; i++)
      move<Space, kWrite>(first + i % 2 * kPassBytes, pattern, seen);
  }
  stopwatch.stop(loop, seen);
  Space::meet();
}

template <typename Space, bool kWrite>
__global__ void __launch_bounds__(RF_MOVE_THREADS, 1) time_global_moves(rf_loop loop) {
  constexpr int kTiles = RF_UNROLL / kTilePasses;
  const uint64_t first = reinterpret_cast<uint64_t>(loop.data) + threadIdx.x * RF_MOVE_BYTES;
  const uint4 pattern = thread_pattern();
  Walk walk(loop, RF_TILE_BYTES, kTiles);
  uint32_t seen = 0;
  const Stopwatch stopwatch;
#pragma unroll 1
  for (int left = loop.iterations; left > 0; left--) {
#pragma unroll
    for (int t = 0; t < kTiles; t++, walk.advance()) {
      const uint64_t at = first + (uint64_t)walk.piece * RF_TILE_BYTES;
#pragma unroll
      for (int i = 0; i < kTilePasses; i++) move<Space, kWrite>(at + i * kPassBytes, pattern, seen);
    }
  }
  stopwatch.stop(loop, seen);
}

#if __CUDA_ARCH__ >= 900
__device__ void load_box(uint32_t to, const CUtensorMap &map, int row, Barrier barrier) {
#if __CUDA_ARCH__ >= 1200
  // Here a copy that might be for another block compiles to a call into the driver.
  asm volatile("cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {0,%2,0}], [%3];" ::"r"(to),
               "l"(&map), "r"(row), "r"(barrier.address)
               : "memory");
#else
  tma_load(to, map, 0, row, 0, barrier);
#endif
}
#endif

// Each buffer is refilled as soon as its box has landed.
__global__ void time_tma(rf_loop loop, const __grid_constant__ CUtensorMap map) {
#if __CUDA_ARCH__ >= 900
  extern __shared__ __align__(1024) uint8_t buffers[];
  const uint32_t box_bytes = loop.box_rows * RF_LINE_BYTES;
  Ring ring = {shared_address(buffers) + loop.boxes * box_bytes, loop.boxes};
  ring.init(1, 1);
  fence_barrier_init();
  Walk walk(loop, box_bytes, RF_UNROLL);

  const Stopwatch stopwatch;
  if (elect_one()) {
#pragma unroll 1
    for (int left = loop.iterations * RF_UNROLL; left > 0; left--, ring.advance()) {
      ring.full().wait(ring.lap ^ 1);
      ring.full().arrive_expecting(box_bytes);
      load_box(shared_address(buffers) + ring.stage * box_bytes, map, walk.piece * loop.box_rows,
               ring.full());
      walk.advance();
    }
    for (int i = 0; i < loop.boxes; i++, ring.advance()) ring.full().wait(ring.lap ^ 1);
  }
  stopwatch.stop(loop, 0);
#endif
}

rafter_status launch_tma(const rf_loop *loop) {
  const TensorMapShape shape = {loop->data,
                                1,
                                3,
                                {RF_LINE_BYTES, loop->bytes / RF_LINE_BYTES, 1},
                                {RF_LINE_BYTES, loop->bytes},
                                {RF_LINE_BYTES, (uint32_t)loop->box_rows, 1}};
  CUtensorMap map;
  RF_TRY(make_tensor_map("the probe's memory", shape, &map));
  const int shared_bytes =
      loop->boxes * loop->box_rows * RF_LINE_BYTES + Ring::barrier_bytes(loop->boxes);
  return launch<time_tma>("starting the TMA probe", {dim3(loop->blocks), kWarpSize, shared_bytes},
                          nullptr, *loop, map);
}

__global__ void stream_copy(float4 *a, const float4 *b) {
  const size_t i = (size_t)blockIdx.x * kStreamThreads + threadIdx.x;
  a[i] = b[i];
}

__global__ void stream_triad(float4 *a, const float4 *b, const float4 *c) {
  const size_t i = (size_t)blockIdx.x * kStreamThreads + threadIdx.x;
  const float4 x = b[i];
  const float4 y = c[i];
  constexpr float kFactor = RF_TRIAD_FACTOR;
  a[i] = {fmaf(kFactor, y.x, x.x), fmaf(kFactor, y.y, x.y), fmaf(kFactor, y.z, x.z),
          fmaf(kFactor, y.w, x.w)};
}

// Stores go through to L2, so both ways into device memory write alike.
template <bool kWrite>
constexpr rf_loop_launch kMovers[] = {
    launch_loop<time_shared_moves<Shared, kWrite>>, launch_loop<time_shared_moves<Peer, kWrite>, 2>,
    launch_loop<time_global_moves<std::conditional_t<kWrite, ThroughL2, ThroughL1>, kWrite>>,
    launch_loop<time_global_moves<ThroughL2, kWrite>>};

} // namespace
} // namespace rf

rafter_status rf_find_mover(rf_space space, bool write, rf_loop_launch *launch) {
  *launch = write ? rf::kMovers<true>[space] : rf::kMovers<false>[space];
  return RAFTER_OK;
}

rafter_status rf_find_tma_reader(rf_loop_launch *launch) {
  *launch = rf::launch_tma;
  return RAFTER_OK;
}

rafter_status rf_launch_stream(float *a, const float *b, const float *c, size_t bytes,
                               rafter_stream stream) {
  const rf::Launch shape = {dim3(bytes / sizeof(float4) / rf::kStreamThreads), rf::kStreamThreads};
  auto *to = reinterpret_cast<float4 *>(a);
  const auto *from = reinterpret_cast<const float4 *>(b);
  if (!c) return rf::launch<rf::stream_copy>("starting a copy", shape, stream, to, from);
  return rf::launch<rf::stream_triad>("starting a triad", shape, stream, to, from,
                                      reinterpret_cast<const float4 *>(c));
}
