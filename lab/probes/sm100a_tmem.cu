// Loops that move data to and from tensor memory, alone and beside loads from shared memory.
#include "lab/probes/tmem.cuh"

namespace rf {
namespace {

constexpr int kColumns = RF_TMEM_MOVE_BYTES / RF_TMEM_COLUMN_BYTES;
static_assert(RF_UNROLL * kColumns == kTmemColumns, "an iteration goes through all the columns");

// Each runs one iteration in one warp, and returns something of what it read. Every word of tensor
// memory that they touch holds `word` afterwards.
struct Load {
  template <bool kOneAtATime>
  static __device__ uint32_t run(Trial<1> &trial, uint32_t lanes, uint32_t word) {
    uint32_t seen = 0;
    if constexpr (kOneAtATime) {
#pragma unroll
      for (int i = 0; i < RF_UNROLL; i++) {
        uint32_t loaded[1];
        ptx::tcgen05_ld_32x32b(loaded, lanes + seen); // `seen` stays 0, and chains the loads.
        ptx::tcgen05_wait_ld();
        seen = loaded[0] - word;
      }
    } else {
#pragma unroll
      for (int i = 0; i < RF_UNROLL; i += 2) {
        uint32_t first[kColumns], second[kColumns];
        ptx::tcgen05_ld_32x32b(first, lanes + i * kColumns);
        ptx::tcgen05_ld_32x32b(second, lanes + (i + 1) * kColumns);
        ptx::tcgen05_wait_ld();
        seen |= first[kColumns - 1] ^ second[kColumns - 1];
      }
    }
    return seen;
  }
};

struct Store {
  template <bool kOneAtATime>
  static __device__ uint32_t run(Trial<1> &, uint32_t lanes, uint32_t word) {
    uint32_t words[kOneAtATime ? 1 : kColumns];
#pragma unroll
    for (uint32_t &each : words) each = word;
#pragma unroll
    for (int i = 0; i < RF_UNROLL; i++) {
      ptx::tcgen05_st_32x32b(lanes + i * kColumns, words);
      if (kOneAtATime || i == RF_UNROLL - 1) ptx::tcgen05_wait_st();
    }
    return 0;
  }
};

// From shared memory, 32 bytes to each lane. One thread runs this.
struct Copy {
  template <bool kOneAtATime>
  static __device__ uint32_t run(Trial<1> &trial, uint32_t, uint32_t) {
#pragma unroll
    for (int i = 0; i < RF_UNROLL; i++) {
      ptx::tcgen05_cp_128x256b(ptx::cta_group_1, trial.tmem + 8 * i, trial.matrix(0) + i % 4 * 2);
      if (kOneAtATime) trial.finish_issued();
    }
    return 0;
  }
};

// Only gives the loads from shared memory time to run.
struct Idle {
  template <bool kOneAtATime>
  static __device__ uint32_t run(Trial<1> &, uint32_t, uint32_t) {
    __nanosleep(500);
    return 0;
  }
};

template <typename Move, bool kOneAtATime>
__device__ uint32_t move(Trial<1> &trial, int iterations, uint32_t word) {
  constexpr bool kCopies = std::is_same_v<Move, Copy>;
  const uint32_t lanes = trial.own_lanes(0);
  uint32_t seen = 0;
  if (!kCopies || (warp_index() == 0 && elect_one())) {
#pragma unroll 1
    for (; iterations > 0; iterations--)
      seen |= Move::template run<kOneAtATime>(trial, lanes, word);
    if (kCopies && !kOneAtATime) trial.finish_issued();
  }
  __syncwarp();
  return seen;
}

struct Progress {
  int moving_warps;
  unsigned shared_rounds; // Of a warp, with RF_UNROLL loads of 16 bytes in each thread.
};

// Loads without bank conflicts until the last moving warp, whose own waits are bounded, is done.
__device__ uint32_t load_beside(const Trial<1> &trial, Progress *progress) {
  const uint32_t start = shared_address(trial.shared.operands) + lane_index() * RF_MOVE_BYTES;
  uint32_t seen = 0;
  unsigned rounds = 0;
#pragma unroll 1
  for (; Shared::load(shared_address(&progress->moving_warps)) > 0; rounds++)
#pragma unroll
    for (int i = 0; i < RF_UNROLL; i++)
      seen ^= Shared::load_16_folded(start + i * kWarpSize * RF_MOVE_BYTES);
  if (lane_index() == 0) atomicAdd(&progress->shared_rounds, rounds);
  return seen;
}

template <typename Move, bool kOneAtATime, bool kBeside>
__global__ void __launch_bounds__(RF_MOST_MOVING_THREADS + RF_BESIDE_THREADS, 1)
    time_tmem(rf_loop loop) {
  __shared__ Progress progress;
  Trial<1> trial(loop);
  const int moving_warps = ((int)blockDim.x - RF_BESIDE_THREADS) / kWarpSize;
  const uint32_t word = trial.shared.operands[0];
  if (threadIdx.x == 0) progress = {moving_warps, 0};
  // What the loop is to write starts as something else.
  constexpr bool kWrites = std::is_same_v<Move, Store> || std::is_same_v<Move, Copy>;
  if (warp_index() < 4)
    for (int column = 0; column < kTmemColumns; column += kColumns)
      trial.fill(column, kWrites ? ~word : word);
  trial.meet();

  const Stopwatch stopwatch;
  uint32_t seen = 0;
  if (warp_index() < moving_warps) {
    seen = move<Move, kOneAtATime>(trial, loop.iterations, word);
    if (lane_index() == 0) atomicSub(&progress.moving_warps, 1);
  } else if (kBeside) {
    seen = load_beside(trial, &progress);
  }
  stopwatch.stop(loop, seen);
  if (threadIdx.x == 0)
    trial.data.figures.shared_bytes_per_clock = (float)progress.shared_rounds * RF_UNROLL *
                                                kWarpSize * RF_MOVE_BYTES /
                                                (float)loop.spans[0].cycles;
  trial.close();
}

template <typename Move>
rf_loop_launch find_form(bool one_at_a_time, bool beside) {
  constexpr rf_loop_launch kForms[2][2] = {
      {launch_trial<time_tmem<Move, false, false>>, launch_trial<time_tmem<Move, false, true>>},
      {launch_trial<time_tmem<Move, true, false>>, launch_trial<time_tmem<Move, true, true>>}};
  return kForms[one_at_a_time][beside];
}

} // namespace
} // namespace rf

rafter_status rf_find_tmem_mover(rf_tmem_move move, bool one_at_a_time, bool beside,
                                 rf_loop_launch *launch) {
  using namespace rf;
  *launch = move == RF_TMEM_LOAD    ? find_form<Load>(one_at_a_time, beside)
            : move == RF_TMEM_STORE ? find_form<Store>(one_at_a_time, beside)
            : move == RF_TMEM_COPY  ? find_form<Copy>(one_at_a_time, beside)
                                    : launch_trial<time_tmem<Idle, false, true>>;
  return RAFTER_OK;
}
