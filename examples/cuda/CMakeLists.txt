# cmake -S . -B build -DCMAKE_PREFIX_PATH="SYMFUSE_PREFIX;NCCL_PREFIX" && cmake --build build && ctest --test-dir build

cmake_minimum_required(VERSION 3.27)
set(CMAKE_CUDA_ARCHITECTURES 90 CACHE STRING "The GPUs to compile for")
project(symfuse_examples LANGUAGES CXX CUDA)

find_package(symfuse 0.1 REQUIRED)
find_package(CUDAToolkit 13 REQUIRED)
find_package(Threads REQUIRED)

find_path(NCCL_INCLUDE_DIR nccl_device.h REQUIRED)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 REQUIRED)
add_library(nccl INTERFACE)
target_include_directories(nccl SYSTEM INTERFACE ${NCCL_INCLUDE_DIR})
target_link_libraries(nccl INTERFACE ${NCCL_LIBRARY} Threads::Threads)

# 1. Call the primitives, linked at build time
add_executable(call_blocks call_blocks.cu)
target_link_libraries(call_blocks PRIVATE nccl)
symfuse_link_device(call_blocks)

# or at run time.
add_library(all_reduce_kernel OBJECT all_reduce_kernel.cu)
set_target_properties(all_reduce_kernel PROPERTIES CUDA_PTX_COMPILATION ON CUDA_SEPARABLE_COMPILATION ON)
target_link_libraries(all_reduce_kernel PRIVATE nccl symfuse::headers)
add_executable(link_at_run_time link_at_run_time.cu)
target_link_libraries(link_at_run_time PRIVATE nccl CUDA::cuda_driver CUDA::nvJitLink)

# 2. Launch the ready-made kernels.
add_executable(launch_kernels launch_kernels.cu)
target_link_libraries(launch_kernels PRIVATE nccl symfuse::headers CUDA::cuda_driver)

# 3. Call the collectives.
add_executable(call_collectives call_collectives.cu)
target_link_libraries(call_collectives PRIVATE nccl symfuse::symfuse)

enable_testing()
list(GET CMAKE_CUDA_ARCHITECTURES 0 architecture)
symfuse_ptx_file(device_ptx symfuse_device ${architecture})
symfuse_ptx_file(kernels_ptx symfuse ${architecture})
foreach(ranks 2 4)
  add_test(NAME call_blocks_${ranks} COMMAND call_blocks ${ranks})
  add_test(NAME link_at_run_time_${ranks}
           COMMAND link_at_run_time ${ranks} $<TARGET_OBJECTS:all_reduce_kernel> ${device_ptx})
  add_test(NAME launch_kernels_${ranks} COMMAND launch_kernels ${ranks} ${kernels_ptx})
  add_test(NAME call_collectives_${ranks} COMMAND call_collectives ${ranks})
endforeach()
get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
