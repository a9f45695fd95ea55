# Decides whether Blackwell's own kernels are built, and finds CUTLASS. Leaves RAFTER_BLACKWELL ON or
# OFF.
set(RAFTER_BLACKWELL AUTO CACHE STRING
    "Build the sm100 and sm120 back ends: ON, OFF, or AUTO where a Blackwell GPU is present")
set(oldest_blackwell_toolkit 12.9) # The first to compile for a family of chips.

if(RAFTER_BLACKWELL STREQUAL AUTO)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET TIMEOUT 60)
  set(RAFTER_BLACKWELL OFF)
  if(RAFTER_CUDA AND capabilities MATCHES "(^|\n)1[02]\\.")
    if(CUDAToolkit_VERSION VERSION_LESS oldest_blackwell_toolkit)
      message(WARNING "Blackwell's own kernels need CUDA ${oldest_blackwell_toolkit}, and nvcc is "
                      "${CUDAToolkit_VERSION}. This GPU will run the portable ones.")
    else()
      set(RAFTER_BLACKWELL ON)
    endif()
  endif()
endif()
if(NOT RAFTER_BLACKWELL)
  return()
endif()
if(NOT RAFTER_CUDA OR CUDAToolkit_VERSION VERSION_LESS oldest_blackwell_toolkit)
  message(FATAL_ERROR "RAFTER_BLACKWELL=ON needs nvcc ${oldest_blackwell_toolkit} or later.")
endif()

set(CUTLASS_INCLUDE_DIR "" CACHE PATH "CUTLASS's headers; by default, the pinned ones are installed")
if(NOT CUTLASS_INCLUDE_DIR)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup.sh cutlass COMMAND_ERROR_IS_FATAL ANY)
  set(CUTLASS_INCLUDE_DIR ${PROJECT_SOURCE_DIR}/.cutlass/include)
endif()
if(NOT EXISTS ${CUTLASS_INCLUDE_DIR}/cutlass/gemm/collective/sm120_blockscaled_mma_tma.hpp)
  message(FATAL_ERROR "CUTLASS_INCLUDE_DIR is ${CUTLASS_INCLUDE_DIR}; it must hold the folders "
                      "cutlass and cute of CUTLASS 4.2 or 4.3.")
endif()

if(RAFTER_ARCHITECTURES STREQUAL usual_architectures)
  list(APPEND RAFTER_ARCHITECTURES sm_100 sm_120)
endif()

# Compiling one file of CUTLASS kernels takes up to 6 GB, so Ninja runs only so many at once.
cmake_host_system_information(RESULT memory_mb QUERY TOTAL_PHYSICAL_MEMORY)
if(EXISTS /sys/fs/cgroup/memory.max)
  file(STRINGS /sys/fs/cgroup/memory.max container_bytes REGEX "^[0-9]+$")
  if(container_bytes AND container_bytes LESS "${memory_mb}000000")
    math(EXPR memory_mb "${container_bytes} >> 20")
  endif()
endif()
math(EXPR fitting_jobs "${memory_mb} / 8000")
if(fitting_jobs LESS 1)
  set(fitting_jobs 1)
endif()
set(RAFTER_CUTLASS_JOBS ${fitting_jobs} CACHE STRING "Files of CUTLASS kernels to compile at once")
set_property(GLOBAL APPEND PROPERTY JOB_POOLS rafter_cutlass=${RAFTER_CUTLASS_JOBS})
