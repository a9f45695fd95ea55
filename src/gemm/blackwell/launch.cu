// Launches what CUTLASS prepares, and makes its tensor maps.
#include <atomic>

#include "device/tma.cuh"
#include "gemm/blackwell/job.h"

namespace rf::blackwell {
namespace {

constexpr const char *kAction = "launching a CUTLASS GEMM";

bool is_small(const rf_map_request &request) {
  constexpr uint64_t kSmallBytes = 128 << 10;
  const uint64_t bits = request.type == CU_TENSOR_MAP_DATA_TYPE_UINT8         ? 8
                        : request.type > CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ ? 4
                                                                              : 16;
  uint64_t bytes = request.sizes[0] * bits / 8;
  for (int i = 1; i < request.rank; i++)
    bytes += (request.sizes[i] - 1) * request.stride_bytes[i - 1];
  return bytes < kSmallBytes;
}

// Drivers up to CUDA 13.1 set a bit that a small tensor's map must not have. CUTLASS 4.3.5 clears
// it under the same conditions, and 4.2 does not yet.
void mend_map(const rf_map_request &request, CUtensorMap *map) {
  static const bool is_affected = [] {
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess && version <= 13010;
  }();
  if (is_affected && is_small(request)) map->opaque[1] &= ~(uint64_t{1} << 21);
}

void encode_with_driver(void *first_failure, const rf_map_request *r, void *to) {
  static const auto encode = find_tensor_map_encoder();
  auto *map = static_cast<CUtensorMap *>(to);
  const CUresult result =
      encode ? encode(map, (CUtensorMapDataType)r->type, r->rank, r->address, r->sizes,
                      r->stride_bytes, r->box, r->steps, (CUtensorMapInterleave)r->interleave,
                      (CUtensorMapSwizzle)r->swizzle, (CUtensorMapL2promotion)r->promotion,
                      (CUtensorMapFloatOOBfill)r->fill)
             : CUDA_ERROR_NOT_FOUND;
  mend_map(*r, map);
  CUresult &failure = *static_cast<CUresult *>(first_failure);
  if (failure == CUDA_SUCCESS) failure = result;
}

rafter_status prepare(rf_cutlass_variant variant, const rf_cutlass_call *call, int device,
                      rf_cutlass_launch *launch) {
  rf_cutlass_prepare *const preparer = rf_cutlass_preparer(variant);
  if (!preparer)
    return RF_FAIL(RAFTER_UNSUPPORTED_HARDWARE,
                   "this build of Rafter has no kernels for Blackwell; "
                   "build it with -DRAFTER_BLACKWELL=ON");
  CUresult failure = CUDA_SUCCESS;
  if (!preparer(call, {encode_with_driver, &failure}, launch))
    return RF_UNSUPPORTED("CUTLASS refuses M = %d, N = %d, K = %d; use backend sm80", call->m,
                          call->n, call->k);
  if (failure == CUDA_ERROR_INVALID_CONTEXT) { // A thread's first CUDA call; bind its context.
    RF_TRY_CUDA(cudaSetDevice(device), "selecting the GPU");
    failure = CUDA_SUCCESS;
    preparer(call, {encode_with_driver, &failure}, launch);
  }
  if (failure == CUDA_SUCCESS) return RAFTER_OK;
  return RF_FAIL(RAFTER_CUDA_ERROR, "the driver refused a tensor map for CUTLASS (error %d)",
                 (int)failure);
}

// Asks the driver once for each kernel and GPU.
rafter_status allow_shared_memory(rf_cutlass_variant variant, const rf_cutlass_launch &launch,
                                  int device) {
  static std::atomic<uint64_t> allowed_devices[RF_CUTLASS_VARIANTS];
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (allowed_devices[variant].load() & bit) return RAFTER_OK;
  RF_TRY_CUDA(cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                   launch.shared_bytes),
              kAction);
  allowed_devices[variant] |= bit;
  return RAFTER_OK;
}

} // namespace
} // namespace rf::blackwell

rafter_status rf_cutlass_run(rf_cutlass_variant variant, const rf_cutlass_call *call,
                             rafter_stream stream) {
  using namespace rf::blackwell;
  int device = 0;
  rf_cutlass_launch launch;
  RF_TRY_CUDA(cudaGetDevice(&device), kAction);
  RF_TRY(prepare(variant, call, device, &launch));
  RF_TRY(allow_shared_memory(variant, launch, device));

  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  // As CUTLASS's own launcher does, a kernel that takes any cluster is given even one of one block.
  if (rf_cutlass_configs[variant].capability == 100 && !rf_cutlass_configs[variant].grouped) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {(unsigned)call->cluster_m, (unsigned)call->cluster_n, 1};
  }
  if (launch.overlaps_previous) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config = {dim3(launch.grid[0], launch.grid[1], launch.grid[2]),
                                     dim3(launch.threads),
                                     (size_t)launch.shared_bytes,
                                     (cudaStream_t)stream,
                                     attributes,
                                     count};
  void *parameters[] = {launch.parameters};
  return rf_cuda_status(cudaLaunchKernelExC(&config, launch.kernel, parameters), kAction);
}
