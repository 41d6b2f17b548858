// How fast this GPU copies memory that is far larger than its L2 cache.

#pragma once

#include "../shared/timing.cuh"
#include "workload.cuh"

// 448 MiB.
constexpr size_t COPIED_ROWS = 1 << 15, COPIED_BYTES = COPIED_ROWS * HIDDEN * sizeof(bf16);

__global__ void copy_packs(const uint4* from, uint4* to) {
  const size_t pack = size_t(blockIdx.x) * THREADS + threadIdx.x;
  to[pack] = from[pack];
}

// The better of the driver's copy and a kernel's. `first` is rank 0.
inline Micros time_copy(const Rank& first) {
  constexpr int CALLS = 5;
  constexpr size_t PACKS = COPIED_BYTES / sizeof(uint4);
  uint4 *from = zeros<uint4>(PACKS), *to = zeros<uint4>(PACKS);
  fill_rows<<<COPIED_ROWS, THREADS>>>(reinterpret_cast<bf16*>(from), 0);
  CUDA(cudaDeviceSynchronize());
  Clock clock(1);
  const Micros by_driver = clock.time(first, CALLS, [&] {
    CUDA(cudaMemcpyAsync(to, from, COPIED_BYTES, cudaMemcpyDeviceToDevice, first.stream));
  });
  const Micros by_kernel = clock.time(first, CALLS, [&] {
    copy_packs<<<PACKS / THREADS, THREADS, 0, first.stream>>>(from, to);
    CUDA(cudaGetLastError());
  });
  CUDA(cudaFree(from));
  CUDA(cudaFree(to));
  return by_driver.median < by_kernel.median ? by_driver : by_kernel;
}
