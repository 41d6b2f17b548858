/* A mock of the CUDA driver and of NCCL: three B200s that run nothing. It prints the calls that matter.
 * DRIVER and NCCL are their version codes. With BUSY, a kernel that never ends follows the first load. */

#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A context is its GPU's number plus one. With none current, NCCL would make one on GPU 0. */
static _Thread_local intptr_t current;
static atomic_int loads;

static int gpu(void) { return current ? current - 1 : 0; }
static int setting(const char* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

#define DOES_NOTHING(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type* answer, int argument) { return *answer = (value), 0; }

DOES_NOTHING(cuInit) DOES_NOTHING(cuDevicePrimaryCtxRelease_v2) DOES_NOTHING(cuThreadExchangeStreamCaptureMode)
DOES_NOTHING(cuStreamSynchronize) DOES_NOTHING(cuStreamDestroy_v2) DOES_NOTHING(cuEventDestroy_v2)
DOES_NOTHING(cuMemHostUnregister) DOES_NOTHING(cuMemFree_v2) DOES_NOTHING(cuMemcpyHtoDAsync_v2) DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuModuleGetGlobal_v2) DOES_NOTHING(cuMemHostRegister_v2) DOES_NOTHING(cuMemHostGetDevicePointer_v2)
GIVES(cuDriverGetVersion, int, setting("DRIVER", 13000)) GIVES(cuDeviceGetCount, int, 3) GIVES(cuDeviceGet, int, argument)
GIVES(cuDeviceGetName, char, 0) GIVES(cuDeviceTotalMem_v2, size_t, 1 << 30) GIVES(cuFuncGetAttribute, int, 512)
GIVES(cuCtxGetLimit, size_t, 1024)
GIVES(cuDevicePrimaryCtxRetain, intptr_t, argument + 1) GIVES(cuCtxGetCurrent, intptr_t, current)
GIVES(cuStreamCreate, intptr_t, 16) GIVES(cuEventCreate, intptr_t, 16) GIVES(cuModuleGetFunction, intptr_t, 16)
GIVES(cuMemAlloc_v2, void*, malloc(argument))

int cuDeviceGetAttribute(int* value, int attribute) {
  enum { multiprocessors = 16, major = 75 };
  return *value = attribute == multiprocessors ? 148 : attribute == major ? 10 : 0, 0;
}

int cuCtxSetCurrent(intptr_t context) { return current = context, 0; }

int cuCtxSynchronize(void) {
  if (!setting("BUSY", 0) || !loads) return 0;
  sleep(60);
  return dprintf(1, "waited a minute for GPU %d\n", gpu()), 0;
}

/* It waits as the real one does: for a kernel, which waits for a rank on another GPU that has yet to load. */
int cuModuleLoadDataEx(intptr_t* module, const char* ptx) {
  char target[16];
  loads++;
  for (int waited = 0; loads < 2 && waited < 20000; waited++) usleep(1000);
  sscanf(strstr(ptx, ".target"), ".target %15s", target);
  dprintf(1, "load %s that %s on GPU %d, %s\n", target, strstr(ptx, "launch_dependents") ? "overlaps" : "does not overlap",
          gpu(), loads < 2 ? "alone" : "side by side");
  return *module = 16, 0;
}

/* A communicator is its rank plus one, of two. */
typedef struct { int size, rank, stride; } Team;

Team ncclTeamWorld(intptr_t comm) { return (Team){2, comm - 1, 1}; }
Team ncclTeamLsa(intptr_t comm) { return ncclTeamWorld(comm); }
int ncclCommInitAll(intptr_t* comms) { return comms[0] = 1, comms[1] = 2, 0; }
int ncclCommDestroy(intptr_t comm) { return dprintf(1, "destroy rank %d on GPU %d\n", (int)comm - 1, gpu()), 0; }
int ncclCommAbort(intptr_t comm) { return dprintf(1, "abort rank %d on GPU %d\n", (int)comm - 1, gpu()), 0; }

GIVES(ncclGetVersion, int, setting("NCCL", 23207))
DOES_NOTHING(ncclCommQueryProperties) DOES_NOTHING(ncclGetErrorString) DOES_NOTHING(ncclGetLastError)
DOES_NOTHING(ncclGetUniqueId) DOES_NOTHING(ncclCommInitRank) DOES_NOTHING(ncclCommSplit) DOES_NOTHING(ncclCommRevoke)
DOES_NOTHING(ncclCommCuDevice) DOES_NOTHING(ncclCommGetAsyncError) DOES_NOTHING(ncclMemAlloc) DOES_NOTHING(ncclMemFree)
DOES_NOTHING(ncclCommWindowRegister) DOES_NOTHING(ncclCommWindowDeregister) DOES_NOTHING(ncclDevCommCreate)
DOES_NOTHING(ncclDevCommDestroy) DOES_NOTHING(ncclAllReduce) DOES_NOTHING(ncclAllGather) DOES_NOTHING(ncclAlltoAll)
DOES_NOTHING(ncclBroadcast) DOES_NOTHING(ncclGather) DOES_NOTHING(ncclScatter) DOES_NOTHING(ncclReduce)
DOES_NOTHING(ncclReduceScatter) DOES_NOTHING(ncclSend) DOES_NOTHING(ncclRecv) DOES_NOTHING(ncclGroupStart)
DOES_NOTHING(ncclGroupEnd) DOES_NOTHING(ncclRedOpCreatePreMulSum) DOES_NOTHING(ncclRedOpDestroy)
