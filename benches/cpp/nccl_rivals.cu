// NCCL's primitives, called as benches/device calls ours, and an all-reduce made of them.

#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <nccl.h>
#include <nccl_device.h>

#include <cuda/atomic>

// NCCL counts its unroll in elements. Its default is four 16-byte packs.
template <typename T, int PACKS>
__device__ void sum_copy(ncclSymPtr<T> send, ncclTeam sources, ncclSymPtr<T> recv, ncclTeam destinations, size_t count) {
  ncclLsaReduceSumCopy<T, ncclCoopCta, size_t, PACKS * 16 / sizeof(T)>(ncclCoopCta(), send, sources, recv, destinations, count);
}

// Each block moves `share` elements.
#define SUM_COPY(name, T, PACKS)                                                                           \
  extern "C" __global__ void __launch_bounds__(512) sum_copy_##name##_##PACKS(                             \
      ncclSymPtr<T> send, ncclTeam sources, ncclSymPtr<T> recv, ncclTeam destinations, size_t share) {     \
    sum_copy<T, PACKS>(send + blockIdx.x * share, sources, recv + blockIdx.x * share, destinations, share); \
  }
#define THREE_UNROLLS(name, T) SUM_COPY(name, T, 2) SUM_COPY(name, T, 4) SUM_COPY(name, T, 8)

THREE_UNROLLS(f32, float)
THREE_UNROLLS(bf16, __nv_bfloat16)
THREE_UNROLLS(e4m3, __nv_fp8_e4m3)
THREE_UNROLLS(i8, int8_t)

// The barriers have the light orders that NCCL's manual shows, and the host works out the share.
// It overlaps its launch with the kernel before it, as ours does.
template <typename T>
__device__ void all_reduce(const ncclDevComm& comm, ncclSymPtr<T> send, ncclSymPtr<T> recv, size_t share) {
  ncclCoopCta block;
  ncclTeam team = ncclTeamLsa(comm);
  size_t start = (blockIdx.x * team.nRanks + team.rank) * share;
  cudaGridDependencySynchronize();
  ncclLsaBarrierSession<ncclCoopCta> barrier{block, comm, ncclTeamTagLsa(), blockIdx.x};
  barrier.sync(block, cuda::memory_order_relaxed);
  cudaTriggerProgrammaticLaunchCompletion();
  sum_copy<T, 4>(send + start, team, recv + start, team, share);
  barrier.sync(block, cuda::memory_order_release);
}

#define ALL_REDUCE(name, T)                                                                     \
  extern "C" __global__ void __launch_bounds__(512)                                             \
      all_reduce_##name(ncclDevComm comm, ncclSymPtr<T> send, ncclSymPtr<T> recv, size_t share) { \
    all_reduce<T>(comm, send, recv, share);                                                     \
  }

ALL_REDUCE(f32, float)
ALL_REDUCE(bf16, __nv_bfloat16)

// Two ranks raise each other's counter in turn. `own[1]` keeps the count between launches.
extern "C" __global__ void ping_pong(uint32_t* own, uint32_t* peer, uint32_t rank, uint32_t rounds, uint32_t sets) {
  cuda::atomic_ref<uint32_t, cuda::thread_scope_system> in(*own), out(*peer);
  uint32_t count = own[1];
  auto send = [&] { sets ? out.store(count, cuda::memory_order_release) : (void)out.fetch_add(1, cuda::memory_order_release); };
  for (uint32_t round = 0; round < rounds; round++) {
    count++;
    if (rank == 0) send();
    while (int32_t(in.load(cuda::memory_order_acquire) - count) < 0) {}
    if (rank == 1) send();
  }
  own[1] = count;
}
