find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# Distributions ship a dlpack.h without the C exchange table; apache-tvm-ffi carries a recent one.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h PATHS ${tvm_ffi_folder}/include NO_DEFAULT_PATH)
if(NOT DLPACK_INCLUDE_DIR)
  message(FATAL_ERROR "The Python extension needs dlpack.h 1.3 or later. Install apache-tvm-ffi "
                      "for ${Python_EXECUTABLE}, or set DLPACK_INCLUDE_DIR.")
endif()

file(GLOB native_sources CONFIGURE_DEPENDS native/*.c)
add_library(rafter_python MODULE ${native_sources})
set_target_properties(rafter_python PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so)
target_compile_definitions(rafter_python PRIVATE Py_LIMITED_API=0x030B0000)
# An eager call makes hundreds of small calls into Python.
target_compile_options(rafter_python PRIVATE -fno-plt)
target_include_directories(rafter_python SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
target_link_libraries(rafter_python PRIVATE rafter_core Python::Module)
# Another copy of the library, or of the CUDA runtime, may be loaded in the same process.
target_link_options(rafter_python PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS rafter_python LIBRARY DESTINATION rafter COMPONENT python)
