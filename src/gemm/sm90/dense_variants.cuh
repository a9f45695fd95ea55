// The compiled forms of the FP16, BF16 and FP8 GEMM. Each type has a file, to build in parallel.
#pragma once

#include "gemm/sm90/dense_operands.cuh"

namespace rf::shell {

struct DenseCall {
  Params params;
  DenseSource source;
  const rf_gemm_plan &plan;
  rafter_stream stream;

  template <typename Operands>
  rafter_status run() const {
    return launch_shell<Operands>(params, source, plan, stream);
  }
};

template <rafter_dtype kType, int kTokens, bool kAKStrided = false, bool kBKStrided = false>
using Operands16 = DenseOperands<DenseForm<kType, kTokens, kAKStrided, kBKStrided>>;

// Only the usual layout has a narrow kernel, and an unswapped one.
template <rafter_dtype kType>
rafter_status run_16_bit(const DenseCall &call) {
  constexpr int kWide = RF_SHELL_WIDE_TOKENS;
  if (!call.plan.swap_ab) return call.run<UnswappedOperands<kType>>();
  const bool a_strided = call.params.problem.a.k_strided;
  if (call.params.problem.b_dense.k_strided)
    return a_strided ? call.run<Operands16<kType, kWide, true, true>>()
                     : call.run<Operands16<kType, kWide, false, true>>();
  if (a_strided) return call.run<Operands16<kType, kWide, true, false>>();
  return call.plan.variant == RF_DENSE_WIDE ? call.run<Operands16<kType, kWide>>()
                                            : call.run<Operands16<kType, RF_SHELL_NARROW_TOKENS>>();
}

rafter_status run_f16(const DenseCall &call);
rafter_status run_bf16(const DenseCall &call);
rafter_status run_e4m3(const DenseCall &call);

} // namespace rf::shell
