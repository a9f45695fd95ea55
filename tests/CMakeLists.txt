# tests/FOLDER/test_NAME.c becomes the program build/tests/test_FOLDER_NAME. It is linked with the
# other sources of its folder, with tests/support, the lab and the library's internals.
find_library(CMOCKA_LIBRARY cmocka REQUIRED)
find_path(CMOCKA_INCLUDE_DIR cmocka.h REQUIRED)

# Distributions ship cmocka only as a shared library. A copy beside the programs lets them run on
# a GPU host that lacks it.
file(REAL_PATH ${CMOCKA_LIBRARY} cmocka_file)
configure_file(${cmocka_file} libcmocka.so.0 COPYONLY)
set(CMAKE_BUILD_RPATH "$ORIGIN")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

function(find_sources variable pattern)
  file(GLOB sources CONFIGURE_DEPENDS ${pattern}.c)
  if(RAFTER_CUDA)
    file(GLOB kernels CONFIGURE_DEPENDS ${pattern}.cu)
    rafter_set_architectures(kernels)
    list(APPEND sources ${kernels})
  endif()
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

find_sources(support_sources support/*)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
# cmocka hands every test a state, which few of them use.
target_compile_options(test_support PUBLIC $<$<COMPILE_LANGUAGE:C>:-Wno-unused-parameter>)
target_include_directories(test_support SYSTEM PUBLIC ${CMOCKA_INCLUDE_DIR})
target_link_libraries(test_support PUBLIC rafter_lab ${CMOCKA_LIBRARY})

add_custom_target(test_programs)

function(add_test_folder folder)
  string(MAKE_C_IDENTIFIER ${folder} prefix)
  find_sources(tests ${folder}/test_*)
  find_sources(helpers ${folder}/*)
  list(REMOVE_ITEM helpers ${tests})
  set(libraries test_support)
  if(helpers)
    add_library(${prefix}_test_helpers STATIC ${helpers})
    target_link_libraries(${prefix}_test_helpers PUBLIC test_support)
    set(libraries ${prefix}_test_helpers)
  endif()
  foreach(source ${tests})
    cmake_path(GET source STEM stem)
    string(REGEX REPLACE "^test_" test_${prefix}_ name ${stem})
    add_executable(${name} ${source})
    target_link_libraries(${name} PRIVATE ${libraries})
    add_dependencies(test_programs ${name})
    add_test(NAME ${name} COMMAND ${name})
  endforeach()
endfunction()

file(GLOB_RECURSE folders CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} test_*.c)
list(TRANSFORM folders REPLACE "/[^/]*$" "")
list(REMOVE_DUPLICATES folders)
foreach(folder ${folders})
  add_test_folder(${folder})
endforeach()

add_test(NAME test_install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install/test_install.sh
                                   ${PROJECT_BINARY_DIR} ${PROJECT_VERSION})

get_directory_property(all_tests TESTS)
set_tests_properties(${all_tests} PROPERTIES TIMEOUT 600 ENVIRONMENT
  "RAFTER_COMMAND=${PROJECT_BINARY_DIR}/rafter;CC=${CMAKE_C_COMPILER};CFLAGS=${CMAKE_C_FLAGS}")
