#include <stdio.h>

#include "core/cuda_status.cuh"
#include "core/gpu.h"

namespace {

// Never launched: the occupancy query needs a kernel to ask about.
__global__ void occupancy_probe() {}

rafter_status count_resident_clusters(rf_gpu *gpu) {
  RF_TRY_CUDA(cudaFuncSetAttribute(occupancy_probe, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   gpu->block_shared_bytes),
              "loading Rafter's kernels");
  gpu->resident_clusters[1] = gpu->sm_count;
  for (unsigned size = 2; size <= RF_MAX_CLUSTER; size++) {
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config = {dim3(size), dim3(128), (size_t)gpu->block_shared_bytes,
                                       nullptr,    &cluster,  1};
    // A partitioned GPU may refuse the larger sizes, which then stay at zero.
    if (cudaOccupancyMaxActiveClusters(&gpu->resident_clusters[size], occupancy_probe, &config))
      (void)cudaGetLastError();
  }
  return RAFTER_OK;
}

rafter_status describe_current_device(int index, rf_gpu *gpu) {
  cudaDeviceProp device;
  int clock_khz = 0;
  int memory_khz = 0;
  RF_TRY_CUDA(cudaGetDeviceProperties(&device, index), "reading the GPU's properties");
  RF_TRY_CUDA(cudaDeviceGetAttribute(&clock_khz, cudaDevAttrClockRate, index),
              "reading the GPU's clock");
  RF_TRY_CUDA(cudaDeviceGetAttribute(&memory_khz, cudaDevAttrMemoryClockRate, index),
              "reading the GPU's memory clock");
  *gpu = {};
  snprintf(gpu->name, sizeof gpu->name, "%.63s", device.name);
  gpu->capability = 10 * device.major + device.minor;
  gpu->sm_count = device.multiProcessorCount;
  gpu->block_shared_bytes = (int)device.sharedMemPerBlockOptin;
  gpu->sm_shared_bytes = (int)device.sharedMemPerMultiprocessor;
  gpu->l2_bytes = device.l2CacheSize;
  gpu->clock_hz = 1e3 * clock_khz;
  gpu->memory_bytes_per_second = 2e3 * memory_khz * device.memoryBusWidth / 8;
  const bool has_clusters = gpu->capability == 90 || gpu->capability / 10 == 10;
  return has_clusters ? count_resident_clusters(gpu) : RAFTER_OK;
}

} // namespace

int rafter_gpu_count(void) {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  (void)cudaGetLastError();
  return 0;
}

rafter_status rf_gpu_query(int index, rf_gpu *gpu) {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (rf_cuda_status(error, "no usable GPU") != RAFTER_OK) return RAFTER_UNSUPPORTED_HARDWARE;
  if (index < 0 || index >= count)
    return RF_INVALID("device.index is %d; this machine has GPUs 0 to %d", index, count - 1);
  int previous = 0;
  RF_TRY(rf_gpu_enter(index, &previous));
  const rafter_status status = describe_current_device(index, gpu);
  rf_gpu_leave(index, previous);
  return status;
}

rafter_status rf_gpu_enter(int index, int *previous) {
  RF_TRY_CUDA(cudaGetDevice(previous), "finding the current GPU");
  if (*previous != index) RF_TRY_CUDA(cudaSetDevice(index), "selecting the GPU");
  return RAFTER_OK;
}

void rf_gpu_leave(int index, int previous) {
  if (previous != index) (void)cudaSetDevice(previous);
}
