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
#define SYMFUSE_MOE_OPTIONS_INITIALIZER {sizeof(symfuseMoeOptions_t), 0, 0, 0, 0, 0, symfuseBfloat16, 0, 0, 0, 0, 0}
#define SYMFUSE_MOE_ROUTES_INITIALIZER {sizeof(symfuseMoeRoutes_t), 0, NULL, NULL, symfuseInt32, 0}
#define SYMFUSE_MOE_TOKENS_INITIALIZER {sizeof(symfuseMoeTokens_t), NULL, NULL, 0, 0, symfuseBfloat16, 0}
#define SYMFUSE_MOE_ROWS_INITIALIZER \
  {sizeof(symfuseMoeRows_t), 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, symfuseBfloat16, 0}
#define SYMFUSE_INBOX_OPTIONS_INITIALIZER {sizeof(symfuseInboxOptions_t), 0, 0, 0}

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

/**
 * How a rank receives its rows.
 */
enum symfuseMoeLayoutCode {
  /**
   * A row for each token of each rank, with its routes. The experts apply the weights, and add a row's results up.
   */
  symfuseMoeByRank = 0,
  /**
   * A row for each route, grouped by expert as for a grouped GEMM. The combine applies the weights.
   */
  symfuseMoeByExpert = 1,
};

struct symfuseInbox;

struct symfuseMoe;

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

/**
 * One rank's dispatch and combine, for any number of layers of one shape, within one node.
 */
typedef struct symfuseMoe *symfuseMoe_t;

struct symfuseMoeOptions {
  size_t size;
  /**
   * The most tokens that one rank has in a call.
   */
  size_t maxTokens;
  /**
   * The elements in a token.
   */
  size_t hidden;
  /**
   * Those of all ranks together, up to 1,024.
   */
  size_t experts;
  /**
   * How many of them a token picks, up to 16.
   */
  size_t topK;
  /**
   * By expert, every expert's rows start at a multiple of this many. Zero means 1.
   */
  size_t alignment;
  /**
   * Of the tokens and the experts' results: symfuseBfloat16 at first, or symfuseFloat16 or symfuseFloat32.
   */
  symfuseDataType_t dataType;
  /**
   * A symfuseMoeLayoutCode.
   */
  uint32_t layout;
  /**
   * On each rank. With zero they are chosen by size.
   */
  uint32_t blocks;
  /**
   * A limit to that choice, which leaves multiprocessors to other work. Zero is none.
   */
  uint32_t maxBlocks;
  /**
   * Whole warps, up to 512. Zero means the default.
   */
  uint32_t blockThreads;
  uint32_t reserved;
};

/**
 * Start from SYMFUSE_MOE_OPTIONS_INITIALIZER, and set the four sizes. All ranks pass the same.
 */
typedef struct symfuseMoeOptions symfuseMoeOptions_t;

struct symfuseMoeTokens {
  size_t size;
  /**
   * [tokens, width], with as many tokens as the routes have.
   */
  const void *data;
  /**
   * [tokens, scalesPerToken], for tokens that are quantised already.
   */
  const float *scales;
  /**
   * Zero means `hidden`. A token and its scales have no more bytes than were set up.
   */
  size_t width;
  /**
   * Zero if there are no `scales`. Narrower ones count by their words of four bytes.
   */
  size_t scalesPerToken;
  /**
   * symfuseBfloat16 at first. Tokens of any type arrive bit for bit.
   */
  symfuseDataType_t dataType;
  /**
   * 1 rounds tokens of the options' type to symfuseFloat8e4m3 on the way, with (width + 127) / 128 scales each.
   */
  uint32_t quantise;
};

/**
 * What a rank dispatches. Start from SYMFUSE_MOE_TOKENS_INITIALIZER.
 */
typedef struct symfuseMoeTokens symfuseMoeTokens_t;

struct symfuseMoeRoutes {
  size_t size;
  /**
   * How many this rank has in this call. Ranks may differ, and may have none.
   */
  size_t tokens;
  /**
   * [tokens, topK]. They number the experts of all ranks, and -1 drops a route.
   */
  const void *ids;
  /**
   * One for each id. A dispatch takes them to the experts, and a combine by expert multiplies by them.
   */
  const float *weights;
  /**
   * symfuseInt32 at first, or symfuseInt64.
   */
  symfuseDataType_t idType;
  /**
   * 1 if there are `weights`, on a rank with no tokens too. A combine by rank takes none.
   */
  uint32_t hasWeights;
};

/**
 * The experts that a rank's tokens pick. Start from SYMFUSE_MOE_ROUTES_INITIALIZER.
 */
typedef struct symfuseMoeRoutes symfuseMoeRoutes_t;

struct symfuseMoeRows {
  size_t size;
  /**
   * How many there is room for, as from symfuseMoeGetRows. By rank it is the same on all ranks, and each rank's
   * tokens have an equal run.
   */
  size_t rows;
  /**
   * [rows, width]. Rows that no token fills keep their contents.
   */
  void *data;
  /**
   * [rows, scalesPerRow].
   */
  float *scales;
  /**
   * The routes' weights, laid out as `rowIds` or `origins` are, and zero where those are -1.
   */
  float *weights;
  /**
   * By rank, [rows, topK]: each route's expert, counted from this rank's first, or -1.
   */
  int32_t *rowIds;
  /**
   * By expert, one for each row: (rank * maxTokens + token) * topK + pick, or -1 between two experts' rows.
   */
  int32_t *origins;
  /**
   * By expert: how many rows each local expert has.
   */
  int32_t *counts;
  /**
   * By expert: where each local expert's rows start, and then where the rows end.
   */
  int32_t *offsets;
  /**
   * Zero means `hidden`.
   */
  size_t width;
  /**
   * As many as a token arrives with.
   */
  size_t scalesPerRow;
  /**
   * symfuseBfloat16 at first. It is the type that the tokens arrive as. Results have the options' type, or are
   * symfuseFloat32 of a width that takes no more bytes.
   */
  symfuseDataType_t dataType;
  /**
   * 1 if there are `weights`.
   */
  uint32_t hasWeights;
};

/**
 * Where a dispatch delivers, and where a combine finds the experts' results. Start from SYMFUSE_MOE_ROWS_INITIALIZER.
 * The other layout's fields are ignored, and a combine ignores the scales, the weights and the counts.
 * By rank, if all that a call uses is in windows, the peers store to it and load from it with no copy.
 */
typedef struct symfuseMoeRows symfuseMoeRows_t;

/**
 * One rank's memory for symfuseAlltoAllv, within one node.
 */
typedef struct symfuseInbox *symfuseInbox_t;

struct symfuseInboxOptions {
  size_t size;
  /**
   * The most that one rank sends to one rank in a call. The inbox has twice that for each rank.
   */
  size_t maxBytes;
  /**
   * A limit that leaves multiprocessors to other work. Zero is none.
   */
  uint32_t maxBlocks;
  uint32_t reserved;
};

/**
 * Start from SYMFUSE_INBOX_OPTIONS_INITIALIZER, and set `maxBytes`. All ranks pass the same.
 */
typedef struct symfuseInboxOptions symfuseInboxOptions_t;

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
 * It frees the GPU memory of any symfuseMoe_t and symfuseInbox_t that is left. Those are still to be destroyed.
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

/**
 * Allocates the inbox and loads the kernels. Every rank calls it, from its own thread or process and with no kernel
 * waiting for a peer. If one is refused, all are.
 */
symfuseResult_t symfuseMoeCreate(symfuseMoe_t *moe, symfuseComm_t comm, const symfuseMoeOptions_t *options);

/**
 * The same from one thread, for all `ranks` ranks in order. `moe` has room for a handle for each.
 */
symfuseResult_t symfuseMoeCreateAll(symfuseMoe_t *moe,
                                    const symfuseComm_t *comms,
                                    int ranks,
                                    const symfuseMoeOptions_t *options);

/**
 * Null does nothing. Destroy its graphs first. It may wait for the GPU; but ranks of symfuseCommCreateAll wait for
 * nothing, and keep the memory until they next create a handle or are destroyed.
 * It may also follow symfuseCommDestroy, after which the handle refuses every other call.
 */
symfuseResult_t symfuseMoeDestroy(symfuseMoe_t moe);

/**
 * This rank has `count` experts from `first` on. Rank r of n has those from ceil(r * experts / n) on.
 */
symfuseResult_t symfuseMoeGetLocalExperts(symfuseMoe_t moe, size_t *first, size_t *count);

/**
 * How many rows hold any dispatch in which no rank has more than `tokens`, and no token picks an expert twice.
 */
symfuseResult_t symfuseMoeGetRows(symfuseMoe_t moe, size_t tokens, size_t *rows);

/**
 * The GPU memory that it holds on this rank, besides NCCL's.
 */
symfuseResult_t symfuseMoeGetScratchBytes(symfuseMoe_t moe, size_t *bytes);

/**
 * Sends each token once to each rank that has one of its experts, and receives the peers'. Rows have the same type
 * and width on all ranks. The structs are read before it returns.
 * No call of a symfuseMoe_t may be in a group, and none needs one: they wait for no peer on the host.
 * A dispatch that fails on the GPU, as for an id that is out of range, sets every id, count and offset to -1.
 */
symfuseResult_t symfuseMoeDispatch(const symfuseMoeTokens_t *tokens,
                                   const symfuseMoeRoutes_t *routes,
                                   const symfuseMoeRows_t *received,
                                   symfuseMoe_t moe,
                                   cudaStream_t stream);

/**
 * The first half of a dispatch. Its kernel waits for no peer, and its buffers are free once that has run.
 */
symfuseResult_t symfuseMoeSendTokens(const symfuseMoeTokens_t *tokens,
                                     const symfuseMoeRoutes_t *routes,
                                     symfuseMoe_t moe,
                                     cudaStream_t stream);

/**
 * The second half. Any other work may come between the two, but no other call of `moe`. If it is refused, it can be
 * made again.
 */
symfuseResult_t symfuseMoeReceiveTokens(const symfuseMoeRows_t *received, symfuseMoe_t moe, cudaStream_t stream);

/**
 * Gives `output` the sum of each token's results, in a row of their width and type. The ids of `routes` are the
 * dispatch's. By expert, each result is multiplied by its weight if there are any. The terms are added in float in the
 * order of the token's picks, and the sum is rounded once. A token with no route gets zeros.
 */
symfuseResult_t symfuseMoeCombine(const symfuseMoeRows_t *results,
                                  const symfuseMoeRoutes_t *routes,
                                  void *output,
                                  symfuseMoe_t moe,
                                  cudaStream_t stream);

/**
 * The first half of a combine, as symfuseMoeSendTokens is of a dispatch.
 */
symfuseResult_t symfuseMoeSendResults(const symfuseMoeRows_t *results, symfuseMoe_t moe, cudaStream_t stream);

/**
 * The second half. `width`, for which zero means `hidden`, and `dataType` are those of the results.
 */
symfuseResult_t symfuseMoeReceiveResults(const symfuseMoeRoutes_t *routes,
                                         void *output,
                                         size_t width,
                                         symfuseDataType_t dataType,
                                         symfuseMoe_t moe,
                                         cudaStream_t stream);

/**
 * As symfuseMoeCreate.
 */
symfuseResult_t symfuseInboxCreate(symfuseInbox_t *inbox, symfuseComm_t comm, const symfuseInboxOptions_t *options);

/**
 * As symfuseMoeCreateAll.
 */
symfuseResult_t symfuseInboxCreateAll(symfuseInbox_t *inbox,
                                      const symfuseComm_t *comms,
                                      int ranks,
                                      const symfuseInboxOptions_t *options);

/**
 * As symfuseMoeDestroy.
 */
symfuseResult_t symfuseInboxDestroy(symfuseInbox_t inbox);

/**
 * The GPU memory that it holds on this rank, besides NCCL's.
 */
symfuseResult_t symfuseInboxGetScratchBytes(symfuseInbox_t inbox, size_t *bytes);

/**
 * Sends rank i the next `sendCounts[i]` rows of `send`. `recv` gets the rows that were sent to this rank, one rank's
 * after another's, and `recvCounts[i]` how many came from rank i. Both counts are on the GPU, and `countType`, that of
 * `sendCounts`, is symfuseInt32 or symfuseInt64. `sendRows` and `recvRows` are the buffers' lengths, which may be more
 * than is used. It may not be in a group, and needs none.
 * If a count is negative or too large, the rank fails, `recv` is not written, and all of `recvCounts` is -1.
 */
symfuseResult_t symfuseAlltoAllv(const void *send,
                                 size_t sendRows,
                                 const void *sendCounts,
                                 void *recv,
                                 size_t recvRows,
                                 int32_t *recvCounts,
                                 size_t rowBytes,
                                 symfuseDataType_t countType,
                                 symfuseInbox_t inbox,
                                 cudaStream_t stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* SYMFUSE_H */
