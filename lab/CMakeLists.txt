file(GLOB_RECURSE lab_sources CONFIGURE_DEPENDS *.c)
add_library(rafter_lab STATIC ${lab_sources})
target_link_libraries(rafter_lab PUBLIC rafter_core ${CMAKE_DL_LIBS})

# Reports name the commit that they measured, so it is looked up in every build.
set(commit_source ${CMAKE_CURRENT_BINARY_DIR}/commit.c)
add_custom_target(rafter_commit BYPRODUCTS ${commit_source} VERBATIM
  COMMAND ${CMAKE_COMMAND} -DSOURCE=${PROJECT_SOURCE_DIR} -DOUTPUT=${commit_source}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/commit.cmake)
target_sources(rafter_lab PRIVATE ${commit_source})
add_dependencies(rafter_lab rafter_commit)

# The command carries its data, but for the maps of L2, which are large and which it never reads.
file(GLOB_RECURSE data_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     ${PROJECT_SOURCE_DIR}/data/*)
list(FILTER data_files INCLUDE REGEX "\\.(csv|json|css|txt)$")
list(FILTER data_files EXCLUDE REGEX "l2_map")
list(TRANSFORM data_files PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE data_paths)
add_custom_command(OUTPUT built_in.c DEPENDS ${data_paths} embed.cmake VERBATIM
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} "-DFILES=${data_files}" -DOUTPUT=built_in.c
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake)
target_sources(rafter_lab PRIVATE built_in.c)

if(RAFTER_CUDA)
  file(GLOB_RECURSE lab_kernels CONFIGURE_DEPENDS *.cu)
  rafter_set_architectures(lab_kernels)
  target_sources(rafter_lab PRIVATE ${lab_kernels})
  # CUPTI is loaded at run time. Some toolkits keep its headers apart, and some have none.
  if(TARGET CUDA::cupti)
    target_include_directories(rafter_lab SYSTEM PRIVATE
      $<TARGET_PROPERTY:CUDA::cupti,INTERFACE_INCLUDE_DIRECTORIES>)
  endif()
endif()
