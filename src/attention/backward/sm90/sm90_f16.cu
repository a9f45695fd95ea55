// The backward kernel's passes for FP16.
#include "attention/backward/sm90/kernel.cuh"

namespace rf::backward {

rafter_status launch_f16(int shape, const Launch &grid, rafter_stream stream,
                         const Params &params) {
  return launch_shape<RAFTER_F16>(shape, grid, stream, params);
}

} // namespace rf::backward
