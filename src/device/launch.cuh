// Launching a kernel, and overlapping its start with the end of the one before.
#pragma once

#include <atomic>

#include "core/cuda_status.cuh"
#include "core/driver.cuh"

namespace rf {

struct Launch {
  dim3 grid;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
  // Hopper and later: the kernel may start while the stream's previous one still runs, so it must
  // call wait_for_previous_kernel before it reads or writes global memory.
  bool overlap_previous = false;
  // Sets the SM up with all of its shared memory and the least L1, since it keeps that split until
  // it is idle, and a next kernel that needs the shared memory could not start beside this one.
  bool share_sm_with_next = false;
};

// Lets a kernel use all of the current GPU's shared memory, asking the driver once for each GPU.
template <auto kKernel>
rafter_status allow_large_shared_memory(const char *name, bool prefer_shared = false) {
  static std::atomic<uint64_t> allowed_devices;
  int device = 0;
  RF_TRY_CUDA(cudaGetDevice(&device), name);
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (allowed_devices.load() & bit) return RAFTER_OK;
  int most = 0;
  cudaFuncAttributes kernel;
  RF_TRY_CUDA(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), name);
  RF_TRY_CUDA(cudaFuncGetAttributes(&kernel, kKernel), name);
  RF_TRY_CUDA(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   most - (int)kernel.sharedSizeBytes),
              name);
  if (prefer_shared)
    RF_TRY_CUDA(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                     cudaSharedmemCarveoutMaxShared),
                name);
  allowed_devices |= bit;
  return RAFTER_OK;
}

// Converts the arguments to the types of the kernel's parameters, whose bytes the driver copies.
template <typename... Parameters, typename... Arguments>
cudaError_t launch_converted(const cudaLaunchConfig_t &config, void (*kernel)(Parameters...),
                             const Arguments &...arguments) {
  return [&](const Parameters &...parameters) {
    void *addresses[] = {const_cast<void *>(static_cast<const void *>(&parameters))..., nullptr};
    return rf_launch_kernel(&config, reinterpret_cast<const void *>(kernel), addresses);
  }(arguments...);
}

template <auto kKernel, typename... Arguments>
rafter_status launch(const char *name, const Launch &shape, rafter_stream stream,
                     const Arguments &...arguments) {
  if (shape.shared_bytes > 0 || shape.share_sm_with_next)
    RF_TRY(allow_large_shared_memory<kKernel>(name, shape.share_sm_with_next));
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {(unsigned)shape.cluster, 1, 1};
  }
  if (shape.overlap_previous) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config = {
      shape.grid,           dim3(shape.threads), (size_t)shape.shared_bytes,
      (cudaStream_t)stream, attributes,          count};
  return rf_cuda_status(launch_converted(config, kKernel, arguments...), name);
}

// Returns once the stream's earlier kernels have finished and their writes are visible.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or exited, an overlapping next kernel may start.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

} // namespace rf
