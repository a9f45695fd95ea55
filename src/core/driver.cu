#include <cuda.h>

#include "core/driver.cuh"

namespace {

static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute), "passed on as they are");

// A kernel's handle belongs to no context, so it serves every GPU. NULL if it has none.
cudaKernel_t handle_of(const void *kernel) {
  constexpr size_t kSlots = 251; // A prime, since functions are aligned.
  static thread_local struct {
    const void *kernel;
    cudaKernel_t handle;
  } known[kSlots];
  auto &slot = known[reinterpret_cast<size_t>(kernel) % kSlots];
  if (slot.kernel == kernel) return slot.handle;
  cudaKernel_t handle = nullptr;
  if (cudaGetKernel(&handle, kernel) != cudaSuccess) {
    (void)cudaGetLastError();
    return nullptr;
  }
  slot = {kernel, handle};
  return handle;
}

} // namespace

void *rf_find_driver_function(const char *name) {
  void *function = nullptr;
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  (void)cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, &found);
#else
  (void)cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, &found);
#endif
  return function;
}

cudaError_t rf_launch_kernel(const cudaLaunchConfig_t *config, const void *kernel,
                             void **arguments) {
  static const auto launch =
      reinterpret_cast<decltype(&cuLaunchKernelEx)>(rf_find_driver_function("cuLaunchKernelEx"));
  const dim3 grid = config->gridDim, block = config->blockDim;
  const CUlaunchConfig same = {grid.x,
                               grid.y,
                               grid.z,
                               block.x,
                               block.y,
                               block.z,
                               (unsigned)config->dynamicSmemBytes,
                               config->stream,
                               reinterpret_cast<CUlaunchAttribute *>(config->attrs),
                               config->numAttrs};
  const auto function = reinterpret_cast<CUfunction>(handle_of(kernel));
  if (launch && function && launch(&same, function, arguments, nullptr) == CUDA_SUCCESS)
    return cudaSuccess;
  // The runtime binds a context to a thread that has none yet, and otherwise names the error.
  return cudaLaunchKernelExC(config, kernel, arguments);
}
