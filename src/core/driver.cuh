// Calls into the CUDA driver, for what the runtime lacks or does more slowly.
#pragma once

#include <cuda_runtime.h>

// Found through the runtime, so that the library loads where there is no driver. NULL if absent.
extern "C" void *rf_find_driver_function(const char *name);

// As cudaLaunchKernelExC, in about 0.3 us less of the host's time.
extern "C" cudaError_t rf_launch_kernel(const cudaLaunchConfig_t *config, const void *kernel,
                                        void **arguments);
