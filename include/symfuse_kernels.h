// The parameters of symfuse's ready-made kernels, for C++ programs that load symfuse.ARCH.ptx or
// symfuse_fused.ARCH.ptx themselves. It needs no symfuse library.
//
// Every entry takes a symfuseDevComm and then the struct that lists it below, both by value. Those of
// symfuseParts have a third parameter. TYPE is one of f32 f64 f16 bf16 e4m3 e5m2 i8 u8 i16 u16 i32 u32 i64
// u64. Signed sums, products and scalings have the bits of unsigned ones, and use their entries.
//
// The caller ensures that:
// 1. All ranks launch the same entry on the same one-dimensional grid, with up to 512 threads in a block.
// 2. There is an LSA barrier for each block, and all blocks of all ranks can run at the same time.
// 3. Kernels that use one symfuseDevComm run one after another. The barriers are NCCL's own, so your kernels
//    can use them in between.
// 4. Every range is valid and aligned for its type, and is either the same as another or apart from it.
// 5. Reserved fields and unnamed flag bits are zero.
//
// The ranks are those of the LSA team. An entry waits for the stream's earlier kernels itself, so from sm_90
// on it may be launched with programmatic stream serialization, unless ranks share a GPU.

#ifndef SYMFUSE_KERNELS_H
#define SYMFUSE_KERNELS_H

#include <cuda.h>

#include <cstddef>
#include <cstdint>

typedef struct ncclWindow_vidmem* ncclWindow_t;

// A window by value. Fill it in with symfuseWindowInit.
struct symfuseWindow {
  uint64_t flatBase;  // Where LSA rank 0's part is mapped.
  uint64_t bytes;
  uint32_t stride4g;  // Ranks' parts are this many times 4 GiB apart.
  uint32_t multicastOffset4k;
  uint32_t lsaRank;
  uint32_t lsaSize;
};

// A place in a window, on all ranks at once.
struct symfuseSymPtr {
  symfuseWindow window;
  uint64_t offset;  // In bytes.
};

// A rank's first fault, in host memory. Once there is one, the rank's kernels wait for nobody, and their
// outputs are undefined. To abort them, store any kind but zero from the host.
struct symfuseFaultRecord {
  uint32_t kind;  // Zero until then. Later versions may add kinds.
  uint32_t block;
  uint64_t details[2];
  uint64_t reserved[8];
};

enum : uint32_t {
  symfuseFaultTimeout = 1,          // Rank details[0] did not reach barrier or mailbox details[1] in time.
  symfuseFaultMultimemTimeout = 2,  // details[0] ranks did not reach multimem barrier details[1] in time.
};

// In device memory.
struct symfuseFaultSink {
  uint32_t failed;
  uint32_t reserved;
  uint64_t record;
};

// Fill it in with symfuseDevCommInit.
struct symfuseDevComm {
  symfuseWindow resources;
  uint64_t barrierOffset;
  uint64_t multicastBase;
  uint64_t faultSink;
  uint64_t timeoutNs;
  uint64_t mailboxBase;
  uint32_t rank;
  uint32_t size;
  uint32_t barriers;
  uint32_t mailboxThreads;
  // Unless it is zero, the next kernel may start before an entry has ended: at once, behind a grid of up to this
  // many blocks. The symmetric kernels of NCCL before 2.30.7 would do that without waiting for the entry.
  uint32_t smallGrid;
  uint32_t boardSlots;
  uint64_t reserved[8];
};

enum : uint32_t {
  symfuseToAll = 1,   // The result goes to `to` on every rank, not only on this one.
  symfuseShared = 2,  // All ranks share one reduction, rather than each doing its own.
  symfuseFenced = 4,  // A copy touches peers' memory, so it runs between barriers.
  symfuseEveryRank = 0xffffffff,
};

// symfuse_pull_OP_TYPE, where OP is sum, product, min, max or average: reduces all ranks' `from`, in rank
// order, between two barriers. With symfuseShared | symfuseToAll it is an all-reduce. With no flags and each
// rank's own block as `from`, it is a reduce-scatter.
//
// symfuse_multimem_sum_TYPE, for f32 f64 f16 bf16 u32 u64 from sm_90 on and fp8 on sm_100f: an all-reduce by the
// switch, which ignores the flags. NCCL's device communicator needs lsaMultimem.
struct symfusePull {
  symfuseSymPtr from;
  symfuseSymPtr to;
  uint64_t count;
  uint32_t flags;
  uint32_t reserved;
};

// symfuse_push_OP_TYPE: gives a pull's bits through the mailboxes, which is quicker for small messages. Its
// addresses are this rank's own, and need no window.
//
// symfuse_push_copy_u8: sends `count` bytes to each rank, and receives as many from each.
struct symfusePush {
  uint64_t from;
  uint64_t to;
  uint64_t count;
  uint64_t fromStep;  // The bytes between what goes to one rank and to the next, in a reduce-scatter or a copy.
  uint64_t toStep;    // In a copy, the bytes between what comes from one rank and from the next.
  uint64_t unwanted;  // In a copy, where the bytes of other ranks than `sender` go.
  uint32_t sender;    // In a copy, the one rank whose bytes are wanted, or symfuseEveryRank.
  uint32_t shots;     // 1 or 2 for an all-reduce, or 0 for a reduce-scatter.
};

// These take a uint64_t `scalar` as a third parameter, and move evenly spaced parts.
//
// symfuse_parts_copy_u8 copies them. With symfuseFenced | symfuseToAll and the rank's own block as `to`, it is an
// all-gather.
// symfuse_parts_scale_TYPE multiplies them by the element in the low bits of `scalar`, on this rank.
// symfuse_parts_divide_TYPE, for f32 f64 bf16 i8 u8 i32 u32 i64 u64, divides them by `scalar`, on this rank.
struct symfuseParts {
  uint64_t from;
  uint64_t fromStep;  // In bytes.
  symfuseSymPtr to;
  uint64_t toStep;
  uint64_t count;  // The elements in a part,
  uint64_t total;  // and in all together: the last ones may be short.
  uint32_t parts;
  uint32_t flags;
};

// symfuse_scaled_sum_FROM_TO, from f32 f16 bf16 to those or e4m3 e5m2: sums all ranks' `from`, multiplies by
// `scale` and rounds once. With each rank's own block as `from`, it is a reduce-scatter.
struct symfuseScaledSum {
  symfuseSymPtr from;
  uint64_t to;
  uint64_t count;
  float scale;
  uint32_t reserved;
};

enum : uint32_t {
  symfuseUnquantised = 0,    // The output has the input's type.
  symfuseStaticScale = 1,    // It is e4m3, multiplied by inverseScale.
  symfuseScalePerToken = 2,  // It is e4m3, in units that are chosen for each token and stored to `scales`.
  symfuseSegment = 256,      // A row of `hidden` elements is cut into segments of this many.
  symfuseRowSharedBytes = 2048,
};

// symfuse_ROUTE_rms_norm_TYPE, for f16 and bf16: all-reduce, residual add and RMSNorm. Where all rows start at
// multiples of 16 bytes, or 8 for fp8, symfuse_ROUTE_aligned_rms_norm_TYPE is quicker. All give the same bits.
//
// These routes give a block perBlock whole rows, and have symfuseRowSharedBytes of dynamic shared memory.
// symfuseNormLayOut fills in a layout for them, for blocks of 512 threads.
//   pull   Each rank sums a share into `sums`, which has blocks * share * perWarp segments.
//   pair   For two ranks. It needs no `sums`.
//   push   Through the mailboxes. It needs shared memory for the segments of a block's rows too.
//   local  `input` is the sum already. It needs no barrier and no peer.
//
// This one is for a few tokens, and needs a board slot for each segment of the launch.
//   spread A block takes perBlock segments, and has a warp and shared memory for each. Its last rowWarps warps
//          push them through the mailboxes.
struct symfuseNorm {
  symfuseSymPtr input;  // Only pull and pair need a real window.
  symfuseSymPtr sums;   // Peers may read it until this rank's next kernel with a barrier, so keep it for this.
  uint64_t residual;
  uint64_t weight;
  uint64_t output;
  uint64_t scales;
  uint32_t tokens;  // A launch has fewer than 2^31 elements.
  uint32_t hidden;  // Up to 32,768.
  float epsilon;
  float inverseHidden;
  float inverseScale;
  uint32_t format;
  uint32_t perBlock;
  uint32_t rowWarps;  // A row goes to this many warps: 2, 4, 8 or 16, which divides those of a block.
  uint32_t perWarp;   // Each takes this many segments, a run: 2, 4 or 8.
  uint32_t share;     // In a pull, how many of a block's runs each rank sums.
  uint32_t shots;     // In a push or a spread, 1 or 2.
  uint32_t reserved;
};

// Lays out the `tokens` and `hidden` of `norm`, neither of them 0, on up to `mostBlocks` blocks. Returns how many.
inline uint32_t symfuseNormLayOut(symfuseNorm* norm, uint32_t mostBlocks, uint32_t ranks) {
  auto divideUp = [](uint32_t total, uint32_t each) { return (total + each - 1) / each; };
  uint32_t segments = divideUp(norm->hidden, symfuseSegment);
  norm->perWarp = segments > 64 ? 8 : 4;
  for (norm->rowWarps = 2; norm->rowWarps * norm->perWarp < segments;) norm->rowWarps *= 2;
  norm->perBlock = divideUp(norm->tokens, mostBlocks);
  norm->share = divideUp(norm->perBlock * norm->rowWarps, ranks);
  norm->inverseHidden = 1.0f / static_cast<float>(norm->hidden);
  return divideUp(norm->tokens, norm->perBlock);
}

// Any address of this rank, where a symfuseSymPtr is wanted that no peer uses.
inline symfuseSymPtr symfuseLocalPtr(const void* address) {
  return {{reinterpret_cast<uint64_t>(address), UINT64_MAX, 0, 0, 0, 1}, 0};
}

// The calls below need the rank's context to be current, and may wait for the GPU.

// Reads a window of `bytes` that has been registered in an LSA team of `lsaSize` ranks.
inline CUresult symfuseWindowInit(symfuseWindow* window, ncclWindow_t nccl, size_t bytes, uint32_t lsaSize) {
  // How a window starts in device memory, in every NCCL version.
  struct {
    uint64_t host, flatBase;
    uint32_t lsaRank, worldRank, stride4g, multicastOffset4k;
  } head;
  CUresult result = cuMemcpyDtoH(&head, reinterpret_cast<CUdeviceptr>(nccl), sizeof head);
  if (result == CUDA_SUCCESS) *window = {head.flatBase, bytes, head.stride4g, head.multicastOffset4k, head.lsaRank, lsaSize};
  return result;
}

// Where a rank's kernels report.
struct symfuseFaults {
  CUdeviceptr sink;
  volatile symfuseFaultRecord* record;
};

inline void symfuseFaultsDestroy(symfuseFaults* faults) {
  if (faults->sink) cuMemFree(faults->sink);
  if (faults->record) cuMemFreeHost(const_cast<symfuseFaultRecord*>(faults->record));
  *faults = {};
}

inline CUresult symfuseFaultsCreate(symfuseFaults* faults) {
  void* record = nullptr;
  CUresult result = cuMemHostAlloc(&record, sizeof(symfuseFaultRecord), CU_MEMHOSTALLOC_DEVICEMAP);
  *faults = {0, static_cast<symfuseFaultRecord*>(record)};
  if (result != CUDA_SUCCESS) return result;
  *static_cast<symfuseFaultRecord*>(record) = {};
  symfuseFaultSink sink = {0, 0, reinterpret_cast<uint64_t>(record)};
  result = cuMemAlloc(&faults->sink, sizeof sink);
  if (result == CUDA_SUCCESS) result = cuMemcpyHtoD(faults->sink, &sink, sizeof sink);
  // The copy may still be under way, and a non-blocking stream would not wait for it.
  if (result == CUDA_SUCCESS) result = cuStreamSynchronize(CU_STREAM_LEGACY);
  if (result != CUDA_SUCCESS) symfuseFaultsDestroy(faults);
  return result;
}

// Reads an ncclDevComm that has at least one LSA barrier. As a template it uses your own NCCL headers.
template <typename NcclDevComm>
CUresult symfuseDevCommInit(symfuseDevComm* comm, const NcclDevComm& nccl, symfuseFaults faults, uint64_t timeoutNs) {
  if (nccl.lsaBarrier.nBarriers < 1 || !faults.sink) return CUDA_ERROR_INVALID_VALUE;
  *comm = {};
  comm->barrierOffset = uint64_t{nccl.lsaBarrier.bufHandle} * 128;
  comm->multicastBase = reinterpret_cast<uint64_t>(nccl.lsaMultimem.mcBasePtr);
  comm->faultSink = faults.sink;
  comm->timeoutNs = timeoutNs;
  comm->rank = nccl.rank;
  comm->size = nccl.nRanks;
  comm->barriers = nccl.lsaBarrier.nBarriers;
  return symfuseWindowInit(&comm->resources, nccl.resourceWindow, SIZE_MAX, nccl.lsaSize);
}

// The memory for a mailbox for each barrier, in which `threads` threads of a block move data, and for a board
// of `boardSlots`. `threads` is a multiple of 32.
constexpr size_t symfuseMailboxBytes(uint32_t barriers, uint32_t lsaSize, uint32_t threads, uint32_t boardSlots) {
  return barriers * (512 + size_t{64} * lsaSize * threads) + 128 + size_t{32} * boardSlots;
}

// Gives `comm` its mailboxes: a window of the same communicator that is zero on all ranks before any launches.
inline CUresult symfuseDevCommSetMailboxes(symfuseDevComm* comm, symfuseWindow window, uint32_t threads,
                                           uint32_t boardSlots) {
  size_t needed = symfuseMailboxBytes(comm->barriers, comm->resources.lsaSize, threads, boardSlots);
  if (threads == 0 || threads > 1024 || threads % 32 != 0 || window.bytes < needed) return CUDA_ERROR_INVALID_VALUE;
  comm->mailboxBase = window.flatBase;
  comm->mailboxThreads = threads;
  comm->boardSlots = boardSlots;
  return CUDA_SUCCESS;
}

#endif
