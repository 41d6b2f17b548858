// What all files of the programs `inference` and `moe` use.

#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

using bf16 = __nv_bfloat16;

// Kernels that wait for each other must all be resident, so each rank keeps to this many multiprocessors.
constexpr int block_budget(int ranks) { return 128 / ranks; }

// Other ranks may be waiting for this one, so nothing is torn down.
[[noreturn]] inline void fail(const std::string& why) {
  std::fprintf(stderr, "Error: %s\n", why.c_str());
  std::_Exit(1);
}

#define CUDA(call) \
  do { \
    if (cudaError_t error = (call)) fail(std::string(#call ": ") + cudaGetErrorString(error)); \
  } while (false)

template <typename T>
T* zeros(size_t count) {
  T* memory;
  CUDA(cudaMalloc(&memory, count * sizeof(T)));
  CUDA(cudaMemset(memory, 0, count * sizeof(T)));
  return memory;
}

template <typename T>
T* upload(const std::vector<T>& values) {
  T* memory;
  CUDA(cudaMalloc(&memory, values.size() * sizeof(T)));
  CUDA(cudaMemcpy(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}
