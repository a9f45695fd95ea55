// The backward kernel's passes for BF16.
#include "attention/backward/sm90/kernel.cuh"

namespace rf::backward {

rafter_status launch_bf16(int shape, const Launch &grid, rafter_stream stream,
                          const Params &params) {
  return launch_shape<RAFTER_BF16>(shape, grid, stream, params);
}

} // namespace rf::backward
