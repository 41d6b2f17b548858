// The calls that benches/device inlines, made from C++ through symfuse_device.ptx.

#include <symfuse_device.cuh>

// Each block moves `share` elements.
#define SUM_COPY(name, T)                                                                                    \
  extern "C" __global__ void __launch_bounds__(512) sum_copy_##name(                                         \
      ncclSymPtr<T> send, ncclTeam sources, ncclSymPtr<T> recv, ncclTeam destinations, size_t share) {       \
    size_t start = blockIdx.x * share;                                                                       \
    symfuseLsaReduceSumCopy(ncclCoopCta(), send + start, sources, recv + start, destinations, share);        \
  }

SUM_COPY(f32, float)
SUM_COPY(bf16, __nv_bfloat16)
SUM_COPY(e4m3, __nv_fp8_e4m3)
SUM_COPY(i8, int8_t)
