# symfuse::symfuse                        libsymfuse.so and the headers
# symfuse::headers                        the headers alone
# symfuse::nccl                           libsymfuse_nccl.so, whose file a program preloads
# symfuse_link_device(TARGET)             links the functions of symfuse_device.cuh into a target's kernels
# symfuse_ptx_file(VARIABLE NAME GPU)     the PTX called NAME that an architecture such as 89 runs

if(TARGET symfuse::headers)
  return()
endif()

get_filename_component(_symfuse_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
add_library(symfuse::headers INTERFACE IMPORTED)
target_include_directories(symfuse::headers INTERFACE "${_symfuse_prefix}/include")
add_library(symfuse::symfuse SHARED IMPORTED)
set_target_properties(symfuse::symfuse PROPERTIES
  IMPORTED_LOCATION "${_symfuse_prefix}/lib/libsymfuse.so.0" IMPORTED_SONAME libsymfuse.so.0)
target_link_libraries(symfuse::symfuse INTERFACE symfuse::headers)
add_library(symfuse::nccl MODULE IMPORTED)
set_target_properties(symfuse::nccl PROPERTIES IMPORTED_LOCATION "${_symfuse_prefix}/lib/libsymfuse_nccl.so")
unset(_symfuse_prefix)

function(symfuse_ptx_file variable name architecture)
  if(NOT architecture MATCHES "^([0-9]+)([af]?)(-real)?$" OR CMAKE_MATCH_1 LESS 80)
    message(FATAL_ERROR "symfuse cannot serve the CUDA architecture '${architecture}'; "
                        "set CUDA_ARCHITECTURES to real ones from 80 on, such as \"80;90\"")
  endif()
  set(level sm_90)
  if(CMAKE_MATCH_1 LESS 90)
    set(level sm_80)
  elseif(architecture MATCHES "^10[0-9][af]")
    set(level sm_100f)
  endif()
  get_filename_component(folder "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../../share/symfuse" ABSOLUTE)
  set(${variable} "${folder}/${name}.${level}.ptx" PARENT_SCOPE)
endfunction()

# The device linker keeps only the functions that the target calls.
function(symfuse_link_device target)
  get_target_property(architectures ${target} CUDA_ARCHITECTURES)
  set(levels)
  set(file symfuse_device)
  set(flags --compress-mode=size)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
    set(file symfuse_device_cuda12)
    set(flags -maxrregcount=128 -Xfatbin=-compress-all)
  endif()
  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags -ccbin ${CMAKE_CUDA_HOST_COMPILER})
  endif()
  foreach(architecture IN LISTS architectures)
    symfuse_ptx_file(ptx ${file} ${architecture})
    string(REGEX MATCH "sm_[0-9f]+.ptx$" level ${ptx})
    string(REPLACE "-real" "" architecture ${architecture})
    list(APPEND levels ${level})
    set(_symfuse_source_${level} ${ptx})
    list(APPEND _symfuse_served_${level} ${architecture})
  endforeach()
  list(REMOVE_DUPLICATES levels)

  # One object for each PTX file, which all targets with the same architectures share.
  foreach(level IN LISTS levels)
    string(MAKE_C_IDENTIFIER "symfuse_device_${_symfuse_served_${level}}" name)
    set(object "${CMAKE_BINARY_DIR}/${name}.o")
    if(NOT TARGET ${name})
      list(TRANSFORM _symfuse_served_${level} REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0" OUTPUT_VARIABLE codes)
      add_custom_command(OUTPUT ${object}
        COMMAND ${CMAKE_CUDA_COMPILER} -dc ${codes} ${flags} -Xptxas --split-compile=0
                -Xcompiler -fPIC -o ${object} ${_symfuse_source_${level}}
        DEPENDS ${_symfuse_source_${level}} COMMENT "Assembling symfuse's device functions" VERBATIM)
      add_custom_target(${name} DEPENDS ${object})
    endif()
    add_dependencies(${target} ${name})
    set_source_files_properties(${object} TARGET_DIRECTORY ${target} PROPERTIES GENERATED ON EXTERNAL_OBJECT ON)
    target_sources(${target} PRIVATE ${object})
  endforeach()
  set_target_properties(${target} PROPERTIES CUDA_SEPARABLE_COMPILATION ON CUDA_RESOLVE_DEVICE_SYMBOLS ON)
  set_property(TARGET ${target} APPEND PROPERTY LINK_LIBRARIES symfuse::headers)
  target_link_options(${target} PRIVATE $<DEVICE_LINK:-Xnvlink=--suppress-arch-warning>)
endfunction()
