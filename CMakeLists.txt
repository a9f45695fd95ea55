cmake_minimum_required(VERSION 3.25)
include(cmake/Version.cmake)
project(rafter VERSION ${rafter_version} DESCRIPTION "Tensor-core operators for NVIDIA GPUs"
        LANGUAGES C)

option(RAFTER_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(RAFTER_PYTHON "Build the Python extension" OFF)
option(RAFTER_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${RAFTER_WERROR})
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/Cuda.cmake)
include(cmake/Jansson.cmake)

# What all of the project's own code is compiled with.
add_library(rafter_internal INTERFACE)
target_include_directories(rafter_internal INTERFACE include src .)
target_include_directories(rafter_internal SYSTEM INTERFACE ${JANSSON_INCLUDE_DIR})
target_compile_definitions(rafter_internal INTERFACE
  RAFTER_WITH_CUDA=$<BOOL:${RAFTER_CUDA}> $<$<COMPILE_LANGUAGE:C>:_POSIX_C_SOURCE=200809L>)
# Without contraction the CPU reference gives the same bits on every processor. Unique symbols
# could not be made local in the static library.
target_compile_options(rafter_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wstrict-prototypes;-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all;-Xcompiler=-fno-gnu-unique>")

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.c)
add_library(rafter_host OBJECT ${host_sources})
target_link_libraries(rafter_host PRIVATE rafter_internal)
set(rafter_object_libraries rafter_host)
set(bundled_archives ${jansson_archive})
set(system_libraries m pthread dl)

if(RAFTER_CUDA)
  file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS src/*.cu)
  rafter_set_architectures(device_sources)
  if(RAFTER_BLACKWELL)
    set(cutlass_sources ${device_sources})
    list(FILTER cutlass_sources INCLUDE REGEX ${blackwell_file})
    list(REMOVE_ITEM device_sources ${cutlass_sources})
    add_library(rafter_cutlass OBJECT ${cutlass_sources})
    target_link_libraries(rafter_cutlass PRIVATE rafter_internal)
    set_target_properties(rafter_cutlass PROPERTIES JOB_POOL_COMPILE rafter_cutlass)
    list(APPEND rafter_object_libraries rafter_cutlass)
    # Not for kernels, so that Hopper's need not be compiled again when the option changes.
    target_compile_definitions(rafter_internal INTERFACE
      $<$<COMPILE_LANGUAGE:C>:RAFTER_WITH_BLACKWELL>)
  endif()
  add_library(rafter_device OBJECT ${device_sources})
  target_link_libraries(rafter_device PRIVATE rafter_internal)
  target_include_directories(rafter_internal SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
  list(APPEND rafter_object_libraries rafter_device)
  list(APPEND bundled_archives $<TARGET_FILE:CUDA::cudart_static>)
  list(APPEND system_libraries stdc++ rt)
endif()
list(TRANSFORM rafter_object_libraries REPLACE ".+" "$<TARGET_OBJECTS:\\0>"
     OUTPUT_VARIABLE rafter_objects)

# The library with its internal symbols, for the lab, the Python extension and the tests.
add_library(rafter_core STATIC ${rafter_objects})
target_link_libraries(rafter_core PUBLIC rafter_internal ${bundled_archives} ${system_libraries})
target_link_options(rafter_core INTERFACE LINKER:--undefined=rf_jansson_stdin)

include(cmake/Libraries.cmake)
add_subdirectory(lab)
add_subdirectory(cli)
if(RAFTER_PYTHON)
  add_subdirectory(python)
endif()
if(RAFTER_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(tests)
endif()
include(cmake/Install.cmake)
