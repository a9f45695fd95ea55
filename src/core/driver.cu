#include <cuda.h>

#include "core/driver.cuh"

namespace {

static_assert(sizeof(cudaLaunchAttribute) == sizeof(CUlaunchAttribute), "passed on as they are");

#define DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(rf_find_driver_function(#name))

// The kernel as the current context has loaded it, or NULL. Looking that up for every launch is
// what the runtime's time goes to. A context's id is never used again, even after a reset.
CUfunction loaded_function(const void *kernel) {
  constexpr size_t kSlots = 251; // A prime, since functions are aligned.
  static thread_local struct {
    const void *kernel;
    unsigned long long context;
    CUfunction function;
  } known[kSlots];
  static const auto get_context_id = DRIVER_FUNCTION(cuCtxGetId);
  unsigned long long context = 0;
  if (!get_context_id || get_context_id(nullptr, &context) != CUDA_SUCCESS) return nullptr;
  auto &slot = known[(reinterpret_cast<size_t>(kernel) + context) % kSlots];
  if (slot.kernel == kernel && slot.context == context) return slot.function;
  CUfunction function = nullptr;
  if (cudaGetFuncBySymbol(&function, kernel) != cudaSuccess) {
    (void)cudaGetLastError();
    return nullptr;
  }
  slot = {kernel, context, function};
  return function;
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
  static const auto launch = DRIVER_FUNCTION(cuLaunchKernelEx);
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
  const CUfunction function = loaded_function(kernel);
  if (launch && function && launch(&same, function, arguments, nullptr) == CUDA_SUCCESS)
    return cudaSuccess;
  // The runtime binds a context to a thread that has none yet, and otherwise names the error.
  return cudaLaunchKernelExC(config, kernel, arguments);
}
