// Loops of tcgen05.mma. Its shape and types are in a descriptor, so the host chooses them.
#include "lab/probes/tmem.cuh"

namespace rf {
namespace {

// The sums take the first 256 columns of tensor memory.
constexpr int kAColumn = 256, kScaleColumn = 288;
constexpr uint32_t kFourUnitScales = 0x38383838;

// The kinds' names are what scripts/inspect_kernels.py reads.
struct KindF16 : ptx::kind_f16_t {};
struct KindTf32 : ptx::kind_tf32_t {};
struct KindFp8 : ptx::kind_f8f6f4_t {};
struct KindInt8 : ptx::kind_i8_t {};
struct KindNvfp4 : ptx::kind_mxf4nvf4_t {};

// `slice` picks one of the four 32-byte pieces of the rows, as a real main loop does in turn.
template <typename Kind, int kSms, bool kAInTmem>
__device__ void multiply(const Trial<kSms> &trial, uint32_t instruction, int slice, bool adds) {
  constexpr CtaGroup<kSms> kGroup;
  const uint64_t a = trial.matrix(0) + 2 * slice, b = trial.matrix(RF_A_WORDS) + 2 * slice;
  if constexpr (std::is_same_v<Kind, KindNvfp4>)
    ptx::tcgen05_mma_block_scale_vec_4x(Kind{}, kGroup, trial.tmem, a, b, instruction,
                                        trial.tmem + kScaleColumn, trial.tmem + kScaleColumn + 16,
                                        adds);
  else if constexpr (kAInTmem)
    ptx::tcgen05_mma_tmem_a(Kind{}, kGroup, trial.tmem, trial.tmem + kAColumn + 8 * slice, b,
                            instruction, adds);
  else
    ptx::tcgen05_mma(Kind{}, kGroup, trial.tmem, a, b, instruction, adds);
}

template <typename Kind, int kSms, bool kAInTmem, int kMode>
__global__ void __launch_bounds__(RF_TMEM_THREADS, 1) time_tcgen05(rf_loop loop) {
  Trial<kSms> trial(loop);
  const uint32_t instruction = __shfl_sync(~0u, trial.data.figures.instruction, 0);
  trial.fill(kAColumn, trial.shared.operands[threadIdx.x]);
  trial.fill(kScaleColumn, kFourUnitScales);
  trial.meet();
  // One thread of a pair's first SM issues for both.
  const bool leads = warp_index() == 0 && blockIdx.x % kSms == 0;
  if (leads && elect_one()) {
    multiply<Kind, kSms, kAInTmem>(trial, instruction, 0, false);
    trial.finish_issued();
  }
  trial.parity = 1;
  trial.meet();

  const Stopwatch stopwatch;
  if (leads && elect_one()) {
    int64_t issue_cycles = 0;
#pragma unroll 1
    for (int left = loop.iterations; left > 0; left--) {
#pragma unroll
      for (int i = 0; i < RF_UNROLL; i++) {
        // The first two readings give the cost of a reading.
        const int64_t early = kMode == RF_ISSUE ? clock64() : 0;
        const int64_t before = kMode == RF_ISSUE ? clock64() : 0;
        multiply<Kind, kSms, kAInTmem>(trial, instruction, kMode == RF_PIPELINED ? i % 4 : 0, true);
        if (kMode == RF_ISSUE) issue_cycles += clock64() - before - (before - early);
        if (kMode != RF_PIPELINED) trial.finish_issued();
      }
    }
    if (kMode == RF_PIPELINED) trial.finish_issued();
    if (kMode == RF_ISSUE)
      trial.data.figures.issue_cycles = (float)issue_cycles / RF_UNROLL / (float)loop.iterations;
  }
  trial.meet();
  stopwatch.stop(loop, 0);
  trial.close();
}

template <typename Kind, int kSms, bool kAInTmem>
rf_loop_launch find_mode(rf_tcgen05_mode mode) {
  constexpr rf_loop_launch kModes[] = {
      launch_trial<time_tcgen05<Kind, kSms, kAInTmem, RF_ISSUE>, kSms>,
      launch_trial<time_tcgen05<Kind, kSms, kAInTmem, RF_ISSUE_TO_RESULT>, kSms>,
      launch_trial<time_tcgen05<Kind, kSms, kAInTmem, RF_PIPELINED>, kSms>};
  return kModes[mode];
}

template <typename Kind>
rf_loop_launch find_form(int sms, bool a_in_tmem, rf_tcgen05_mode mode) {
  if constexpr (!std::is_same_v<Kind, KindNvfp4>)
    if (a_in_tmem)
      return sms == 1 ? find_mode<Kind, 1, true>(mode) : find_mode<Kind, 2, true>(mode);
  return sms == 1 ? find_mode<Kind, 1, false>(mode) : find_mode<Kind, 2, false>(mode);
}

} // namespace
} // namespace rf

rafter_status rf_find_tcgen05(rf_tcgen05_kind kind, int sms, bool a_in_tmem, rf_tcgen05_mode mode,
                              rf_loop_launch *launch) {
  using namespace rf;
  constexpr decltype(&find_form<KindF16>) kKinds[] = {find_form<KindF16>, find_form<KindTf32>,
                                                      find_form<KindFp8>, find_form<KindInt8>,
                                                      find_form<KindNvfp4>};
  *launch = kKinds[kind](sms, a_in_tmem, mode);
  return RAFTER_OK;
}
