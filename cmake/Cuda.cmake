# Decides whether the GPU back ends are built, and for which GPUs. Leaves RAFTER_CUDA ON or OFF.
set(RAFTER_CUDA AUTO CACHE STRING "Build the GPU back ends: ON, OFF, or AUTO where nvcc is found")
set(usual_architectures sm_80 sm_90 compute_90)
set(RAFTER_ARCHITECTURES "${usual_architectures}" CACHE STRING
    "Code for the portable kernels: sm_NN is machine code, compute_NN is PTX for later GPUs")

if(RAFTER_CUDA STREQUAL AUTO)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(RAFTER_CUDA ON)
  else()
    message(WARNING "No working nvcc was found, so Rafter is built with its CPU reference only.")
    set(RAFTER_CUDA OFF)
    unset(CMAKE_CUDA_COMPILER CACHE) # Look again next time.
  endif()
endif()

if(RAFTER_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.3 REQUIRED)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/Blackwell.cmake)

# A file's name says what it is compiled for: sm90_*.cu for Hopper, sm100a_*.cu for compute capability
# 10.0 alone, sm100_*.cu and sm120_*.cu for a family of Blackwell with CUTLASS's headers, and the rest
# for every GPU. Each architecture is compiled from source, so that __CUDA_ARCH__ is the GPU's own: a
# portable kernel relies on that to wait for the kernel that it overlaps.
set(blackwell_file "/sm(100a?|120)_[^/]*\\.cu$")

# Also removes the files that this build leaves out from the list `variable`.
function(rafter_set_architectures variable)
  if(NOT RAFTER_BLACKWELL)
    list(FILTER ${variable} EXCLUDE REGEX ${blackwell_file})
  endif()
  foreach(source ${${variable}})
    set(options ${RAFTER_ARCHITECTURES})
    if(source MATCHES "/sm90_[^/]*\\.cu$")
      set(options sm_90a)
    elseif(source MATCHES "/sm100a_[^/]*\\.cu$")
      set(options sm_100a)
    elseif(source MATCHES ${blackwell_file})
      set(options sm_${CMAKE_MATCH_1}f --expt-relaxed-constexpr -isystem ${CUTLASS_INCLUDE_DIR})
    endif()
    list(TRANSFORM options REPLACE "^(sm|compute)_(.+)$" "-gencode=arch=compute_\\2,code=\\0")
    set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${options}")
  endforeach()
  set(${variable} ${${variable}} PARENT_SCOPE)
endfunction()
