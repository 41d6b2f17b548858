/* symfuse's collectives on an NCCL communicator that the program already has. Link with -lsymfuse.
 *
 * Arguments are in NCCL's order, and types, operators and statuses have NCCL's values.
 *
 * - All ranks make the same calls in the same order, with the same counts, types, operators and roots. Ranks that
 *   disagree fail.
 * - Calls enqueue, and leave the current context as it is. They can be captured in a graph. A stream is of the
 *   GPU's primary context, or of a green one.
 * - Give each rank a thread, or put one thread's calls for all its ranks in a group. Outside a group, a call may wait
 *   for its peers' calls if it loads a kernel, is staged in hundreds of pieces, or crosses nodes.
 * - One rank's calls run in the order in which they are made or replayed, whatever their streams and graphs.
 * - A refused call writes nothing. If all ranks' calls are refused they can go on. Otherwise the others fail.
 * - A call that fails on the GPU sets every bit of its output, which is a NaN. Then it writes the cause to stderr
 *   and ends the CUDA context, so the program's next synchronise fails. `recoverable` keeps the context instead.
 * - Buffers are memory of the rank's GPU, aligned for their type. With a count of 0 they may be null.
 * - In-place layouts are NCCL's; any other overlap is refused, and so is any in an all-to-all.
 * - A buffer that only the root uses is ignored on the other ranks.
 * - A call between ncclGroupStart and ncclGroupEnd is refused, unless a group of ours holds it back until after that.
 */

#ifndef SYMFUSE_H
#define SYMFUSE_H

/* Generated from the Rust definitions by `cargo run -p symfuse-cbindgen`. */

#include <stddef.h>
#include <stdint.h>

/* As NCCL and CUDA define them, so that this header needs neither. */
typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
typedef struct CUstream_st *cudaStream_t;

#define SYMFUSE_CONFIG_INITIALIZER {sizeof(symfuseConfig_t), 0, 0, 0, 0, 0, 0, NULL}
#define SYMFUSE_NORM_OPTIONS_INITIALIZER {sizeof(symfuseNormOptions_t), 0, 0, NULL, NULL, 0, 0, 0, 0}

/**
 * major * 10000 + minor * 100 + patch
 */
#define SYMFUSE_VERSION_CODE 100

/**
 * The values of a symfuseResult_t.
 */
enum symfuseResultCode {
  symfuseSuccess = 0,
  symfuseUnhandledCudaError = 1,
  /**
   * The driver or NCCL is missing, or a call to NCCL failed.
   */
  symfuseSystemError = 2,
  symfuseInternalError = 3,
  symfuseInvalidArgument = 4,
  /**
   * The communicator cannot do it or was aborted, or the ranks disagree.
   */
  symfuseInvalidUsage = 5,
  /**
   * Another rank failed, and its error has the cause.
   */
  symfuseRemoteError = 6,
  symfuseTimeout = 8,
};

/**
 * The values of a symfuseDataType_t.
 */
enum symfuseDataTypeCode {
  symfuseInt8 = 0,
  symfuseUint8 = 1,
  symfuseInt32 = 2,
  symfuseUint32 = 3,
  symfuseInt64 = 4,
  symfuseUint64 = 5,
  symfuseFloat16 = 6,
  symfuseFloat32 = 7,
  symfuseFloat64 = 8,
  symfuseBfloat16 = 9,
  symfuseFloat8e4m3 = 10,
  symfuseFloat8e5m2 = 11,
  /**
   * NCCL lacks these two, so they are reduced within one node only. The gap leaves room for its later types.
   */
  symfuseInt16 = 256,
  symfuseUint16 = 257,
};

/**
 * The values of a symfuseRedOp_t.
 */
enum symfuseRedOpCode {
  symfuseSum = 0,
  symfuseProd = 1,
  symfuseMax = 2,
  symfuseMin = 3,
  symfuseAvg = 4,
};

/**
 * What an RMSNorm's `output` holds. The fp8 forms are e4m3, in units of their scales.
 */
enum symfuseNormFormatCode {
  /**
   * The input's type.
   */
  symfuseNormUnquantised = 0,
  /**
   * With one scale: `scale`, or else the one at `deviceScale`.
   */
  symfuseNormFp8 = 1,
  /**
   * With a scale for each token, stored to `scales`: its largest magnitude over 448, and at least FLT_MIN.
   */
  symfuseNormFp8PerToken = 2,
  /**
   * The same for each 128 elements of a token. `scales` has a row of (hidden + 127) / 128 for each token.
   */
  symfuseNormFp8PerGroup = 3,
};

struct symfuseComm;

/**
 * A plain integer, so that it can be compared with NCCL's constants too.
 */
typedef int symfuseResult_t;

/**
 * One rank.
 */
typedef struct symfuseComm *symfuseComm_t;

struct symfuseConfig {
  size_t size;
  /**
   * For each wait, and for symfuseCommCreate as a whole. The environment's SYMFUSE_TIMEOUT, or else ten minutes.
   * UINT64_MAX is no deadline.
   */
  uint64_t timeoutMs;
  /**
   * For buffers that are in no window. 32 MiB.
   */
  size_t stagingBytes;
  /**
   * On each rank. Chosen by each call's size.
   */
  uint32_t blocks;
  /**
   * Chosen by each call's size.
   */
  uint32_t blockThreads;
  /**
   * 1 if the program asks symfuseCommGetAsyncError before it uses any result.
   */
  uint32_t recoverable;
  uint32_t reserved;
  /**
   * The path of a file from `symfuse tune`, or "" for none. The environment's SYMFUSE_TUNING.
   */
  const char *tuningFile;
};

/**
 * Start from SYMFUSE_CONFIG_INITIALIZER. Zero means the default. All ranks pass the same.
 */
typedef struct symfuseConfig symfuseConfig_t;

/**
 * A plain integer, so that NCCL's constants can be passed too.
 */
typedef int symfuseDataType_t;

/**
 * A plain integer, so that NCCL's constants can be passed too.
 */
typedef int symfuseRedOp_t;

struct symfuseNormOptions {
  size_t size;
  /**
   * A symfuseNormFormatCode.
   */
  uint32_t format;
  /**
   * A positive, normal number.
   */
  float scale;
  /**
   * One float on the GPU, which the kernel reads. Unless it is a positive, normal number, all of `output` is NaN.
   */
  const float *deviceScale;
  /**
   * On the GPU.
   */
  float *scales;
  /**
   * What is added to each weight, in float. Gemma's is 1.
   */
  float weightBias;
  /**
   * 1 if `weight` is float, whatever the input's type.
   */
  uint32_t hasFloatWeight;
  /**
   * 1 if `input` is the sum already. The call is then this rank's alone, and works across nodes too.
   */
  uint32_t isSummed;
  uint32_t reserved;
};

/**
 * Start from SYMFUSE_NORM_OPTIONS_INITIALIZER, and leave zero what the format does not use.
 */
typedef struct symfuseNormOptions symfuseNormOptions_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The library's SYMFUSE_VERSION_CODE.
 */
int symfuseGetVersion(void);

/**
 * A few words for a status.
 */
const char *symfuseGetErrorString(symfuseResult_t result);

/**
 * The cause and the mend of this thread's last failed call, or "". It is valid until the next one fails.
 */
const char *symfuseGetLastError(void);

/**
 * Wraps `nccl`, which comes from the libnccl.so.2 that this process has loaded, and must outlive the result.
 * Every rank calls it, from its own thread or process and with no kernel waiting for a peer. By default
 * it takes less than 64 MiB of GPU memory, besides what NCCL then allocates: across nodes, for three communicators
 * of symfuse's own. `config` may be null.
 * After symfuseTimeout a thread may still be in a call on `nccl`: abort a non-blocking one, and leak any other.
 */
symfuseResult_t symfuseCommCreate(symfuseComm_t *comm, ncclComm_t nccl, const symfuseConfig_t *config);

/**
 * The same from one thread, for all `ranks` ranks of a communicator in order, as ncclCommInitAll gives them.
 * Only these may share a GPU. It loads the kernels that copy, and those that sum or average float32, float16 and
 * bfloat16, which takes some seconds unless the driver has them in its cache.
 */
symfuseResult_t symfuseCommCreateAll(symfuseComm_t *comms,
                                     const ncclComm_t *nccl,
                                     int ranks,
                                     const symfuseConfig_t *config);

/**
 * Loads the kernels of the collectives that copy, and of those that reduce `dataType` by `op`. Otherwise the first
 * call that needs a kernel loads it, which waits for the work on the rank's GPU.
 */
symfuseResult_t symfuseCommLoad(symfuseComm_t comm, symfuseDataType_t dataType, symfuseRedOp_t op);

/**
 * Waits for the GPU and ends the rank, whatever it returns. Null does nothing. Destroy your graphs first, and all
 * ranks of this process before any of their NCCL communicators, which stay yours with their windows.
 * If any kernel on the GPU is stuck, it returns soon after the timeout and leaks the rank's memory.
 */
symfuseResult_t symfuseCommDestroy(symfuseComm_t comm);

/**
 * Whether a call has failed, as it does when a peer does not come in time. It waits for nothing, so call it
 * after synchronising. A failed rank stays failed, and its later calls return the cause too.
 */
symfuseResult_t symfuseCommGetAsyncError(symfuseComm_t comm);

/**
 * Makes the rank fail, from any thread: its calls stop waiting within a second, and the CUDA context lives on.
 * It waits for nothing, and unlike ncclCommAbort it frees nothing, so symfuseCommDestroy follows.
 */
symfuseResult_t symfuseCommAbort(symfuseComm_t comm);

/**
 * Tells of a window that ncclCommWindowRegister(nccl, memory, bytes, ...) has returned. Buffers inside it then
 * move with no copy, and others through scratch. Where one rank passes a part of a window, all pass the same part,
 * except for a buffer that only the root uses, and the smaller buffer of an all-gather or a reduce-scatter.
 * A gather or a scatter treats all its buffers as being in no window. A window starts as far into its
 * allocation on every rank, and all ranks have registered and deregistered their windows in the same order, or the
 * calls on it fail. This call waits for nobody, and may be made during a capture.
 */
symfuseResult_t symfuseCommAddWindow(symfuseComm_t comm, void *memory, size_t bytes, ncclWindow_t window);

/**
 * Forgets a window. Until then, a buffer in one that has been deregistered or freed is refused.
 */
symfuseResult_t symfuseCommRemoveWindow(symfuseComm_t comm, ncclWindow_t window);

/**
 * Holds this thread's collectives back until the matching symfuseGroupEnd. Groups may nest.
 */
symfuseResult_t symfuseGroupStart(void);

/**
 * The outermost one enqueues the calls, for any number of ranks and communicators. Those of one rank or stream keep
 * their order. If any is refused, all are. It comes after the ncclGroupEnd of any group of NCCL's that it overlaps.
 */
symfuseResult_t symfuseGroupEnd(void);

/**
 * Reduces all ranks' `send` into every rank's `recv`.
 */
symfuseResult_t symfuseAllReduce(const void *send,
                                 void *recv,
                                 size_t count,
                                 symfuseDataType_t dataType,
                                 symfuseRedOp_t op,
                                 symfuseComm_t comm,
                                 cudaStream_t stream);

/**
 * Copies the root's `send` to every rank's `recv`.
 */
symfuseResult_t symfuseBroadcast(const void *send,
                                 void *recv,
                                 size_t count,
                                 symfuseDataType_t dataType,
                                 int root,
                                 symfuseComm_t comm,
                                 cudaStream_t stream);

/**
 * Reduces all ranks' `send` into the root's `recv`.
 */
symfuseResult_t symfuseReduce(const void *send,
                              void *recv,
                              size_t count,
                              symfuseDataType_t dataType,
                              symfuseRedOp_t op,
                              int root,
                              symfuseComm_t comm,
                              cudaStream_t stream);

/**
 * Copies all ranks' `send`, in rank order, to every rank's `recv`.
 */
symfuseResult_t symfuseAllGather(const void *send,
                                 void *recv,
                                 size_t sendCount,
                                 symfuseDataType_t dataType,
                                 symfuseComm_t comm,
                                 cudaStream_t stream);

/**
 * Reduces all ranks' `send`, and gives each rank its part in `recv`.
 */
symfuseResult_t symfuseReduceScatter(const void *send,
                                     void *recv,
                                     size_t recvCount,
                                     symfuseDataType_t dataType,
                                     symfuseRedOp_t op,
                                     symfuseComm_t comm,
                                     cudaStream_t stream);

/**
 * Each rank sends `count` elements to each rank.
 */
symfuseResult_t symfuseAlltoAll(const void *send,
                                void *recv,
                                size_t count,
                                symfuseDataType_t dataType,
                                symfuseComm_t comm,
                                cudaStream_t stream);

/**
 * Each rank sends `count` elements to the root.
 */
symfuseResult_t symfuseGather(const void *send,
                              void *recv,
                              size_t count,
                              symfuseDataType_t dataType,
                              int root,
                              symfuseComm_t comm,
                              cudaStream_t stream);

/**
 * The root sends `count` elements to each rank.
 */
symfuseResult_t symfuseScatter(const void *send,
                               void *recv,
                               size_t count,
                               symfuseDataType_t dataType,
                               int root,
                               symfuseComm_t comm,
                               cudaStream_t stream);

/**
 * Sums all ranks' `input`, adds that to `residual`, and stores each token's RMSNorm to `output`, within one node.
 * `weight` has `hidden` elements, up to 32,768, and the others that many for each token. None may overlap another
 * that is written. The type is symfuseFloat16 or symfuseBfloat16. Only `input` gains from being in a window.
 */
symfuseResult_t symfuseAllReduceRmsNorm(const void *input,
                                        void *residual,
                                        const void *weight,
                                        void *output,
                                        size_t tokens,
                                        size_t hidden,
                                        float epsilon,
                                        symfuseDataType_t dataType,
                                        symfuseComm_t comm,
                                        cudaStream_t stream);

/**
 * The same, with an e4m3 `output` in units of `scale`.
 */
symfuseResult_t symfuseAllReduceRmsNormFp8(const void *input,
                                           void *residual,
                                           const void *weight,
                                           void *output,
                                           float scale,
                                           size_t tokens,
                                           size_t hidden,
                                           float epsilon,
                                           symfuseDataType_t dataType,
                                           symfuseComm_t comm,
                                           cudaStream_t stream);

/**
 * The same, with each token in units of its own, which go to `scales`: its largest magnitude over 448.
 */
symfuseResult_t symfuseAllReduceRmsNormFp8PerToken(const void *input,
                                                   void *residual,
                                                   const void *weight,
                                                   void *output,
                                                   float *scales,
                                                   size_t tokens,
                                                   size_t hidden,
                                                   float epsilon,
                                                   symfuseDataType_t dataType,
                                                   symfuseComm_t comm,
                                                   cudaStream_t stream);

/**
 * symfuseAllReduceRmsNorm with `options`, which may be null, and in which ranks may differ. A null `residual` is none:
 * the norm is then of the sum. An unquantised `output` may be `input`; if that is in a window, on all ranks or none.
 */
symfuseResult_t symfuseAllReduceRmsNormWith(const void *input,
                                            void *residual,
                                            const void *weight,
                                            void *output,
                                            size_t tokens,
                                            size_t hidden,
                                            float epsilon,
                                            symfuseDataType_t dataType,
                                            const symfuseNormOptions_t *options,
                                            symfuseComm_t comm,
                                            cudaStream_t stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SYMFUSE_H */
