// A kernel written for NCCL, with `symfuse` in place of `nccl` in one call.

#include <symfuse_device.cuh>

// Each block of each rank sums `share` elements.
extern "C" __global__ void __launch_bounds__(512) allReduce(ncclDevComm comm, ncclWindow_t data, size_t share) {
  ncclCoopCta block;
  size_t offset = (blockIdx.x * comm.lsaSize + comm.lsaRank) * share * sizeof(float);
  ncclLsaBarrierSession<ncclCoopCta> barrier{block, comm, ncclTeamTagLsa(), blockIdx.x};
  barrier.sync(block, cuda::memory_order_acq_rel);
  symfuseLsaReduceSumCopy<float>(block, data, offset, data, offset, share, comm);
  barrier.sync(block, cuda::memory_order_acq_rel);
}
