# A program that knows only NCCL, which `run` starts with and without libsymfuse_nccl.so.

add_executable(nccl_program calls.cpp collectives.cpp communicators.cpp failures.cpp job.cpp main.cpp reproducible.cpp)
target_compile_features(nccl_program PRIVATE cxx_std_17)
target_link_libraries(nccl_program PRIVATE nccl CUDA::cudart_static)
# CUDA's headers take longer than any of the files.
set_target_properties(nccl_program PROPERTIES UNITY_BUILD ON)

add_test(NAME nccl_library
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run $<TARGET_FILE:nccl_program> $<TARGET_FILE:symfuse::nccl>)
set_tests_properties(nccl_library PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 1800)
