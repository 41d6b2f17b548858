// NCCL's own primitives and barrier, for the differential tests. Each kernel mirrors one in
// tests/device and takes the same table.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <nccl.h>
#include <nccl_device.h>
#include <symfuse_signal.cuh>

// A table entry holds an LSA rank in its top 16 bits and a byte offset below.
template <typename T>
__device__ T* listed_pointer(ncclWindow_t arena, uint64_t entry) {
  return static_cast<T*>(ncclGetLsaPointer(arena, entry & 0xffffffffffffull, int(entry >> 48)));
}

template <typename T>
__device__ void listed_sum(ncclWindow_t arena, ncclWindow_t table, int sources, int destinations, size_t count) {
  auto entries = static_cast<const uint64_t*>(ncclGetLocalPointer(table, 0));
  auto source = [=] __device__(int index) { return listed_pointer<T>(arena, entries[index]); };
  auto destination = [=] __device__(int index) { return listed_pointer<T>(arena, entries[sources + index]); };
  ncclLsaReduceSumLsaCopy<T>(ncclCoopCta(), source, sources, destination, destinations, count);
}

#define LISTED_SUM(name, T)                                                                              \
  extern "C" __global__ void __launch_bounds__(512)                                                      \
      listed_sum_##name(ncclWindow_t arena, ncclWindow_t table, int sources, int destinations, size_t count) { \
    listed_sum<T>(arena, table, sources, destinations, count);                                           \
  }

LISTED_SUM(f32, float)
LISTED_SUM(f64, double)
LISTED_SUM(f16, half)
LISTED_SUM(bf16, __nv_bfloat16)
LISTED_SUM(e4m3, __nv_fp8_e4m3)
LISTED_SUM(e5m2, __nv_fp8_e5m2)
LISTED_SUM(i8, int8_t)
LISTED_SUM(u8, uint8_t)
LISTED_SUM(i16, int16_t)
LISTED_SUM(u16, uint16_t)
LISTED_SUM(i32, int32_t)
LISTED_SUM(u32, uint32_t)
LISTED_SUM(i64, int64_t)
LISTED_SUM(u64, uint64_t)

extern "C" __global__ void __launch_bounds__(512)
    over_teams(ncclWindow_t arena, size_t from, ncclTeam sources, size_t to, ncclTeam destinations, size_t count) {
  ncclSymPtr<__nv_bfloat16> send{arena, from}, recv{arena, to};
  ncclLsaReduceSumCopy<__nv_bfloat16>(ncclCoopCta(), send, sources, recv, destinations, count);
}

// `slots` has a value and an error count for each block.
extern "C" __global__ void take_turns(ncclDevComm comm, ncclWindow_t slots, uint32_t first, uint32_t rounds) {
  ncclCoopCta block;
  ncclLsaBarrierSession<ncclCoopCta> barrier{block, comm, ncclTeamTagLsa(), blockIdx.x};
  size_t offset = blockIdx.x * 2 * sizeof(uint32_t);
  auto own = static_cast<uint32_t*>(ncclGetLocalPointer(slots, offset));
  for (uint32_t round = first; round < first + rounds; round++) {
    if (threadIdx.x == blockDim.x - 1) own[0] = round;
    barrier.sync(block, cuda::memory_order_acq_rel);
    if (threadIdx.x == 0) {
      for (int peer = 0; peer < comm.lsaSize; peer++) {
        own[1] += *static_cast<uint32_t*>(ncclGetLsaPointer(slots, offset, peer)) != round;
      }
    }
    barrier.sync(block, cuda::memory_order_acq_rel);
  }
}

// A producer whose epilogue signals a Rust kernel.
extern "C" __global__ void produce(uint32_t* to, symfuseSignal* signal) {
  uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  to[index] = index;
  __syncthreads();
  if (threadIdx.x == 0) symfuseSignalAdd(signal);
}
