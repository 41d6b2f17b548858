/* A stand-in for the CUDA driver: four H100s whose memory is the host's. It prints each launch, and runs nothing. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "stand_in.h"

/* A context is its GPU's number plus one. */
static _Thread_local intptr_t current;
static char *statusPages[4];
static size_t statusBytes;

#define DOES_NOTHING(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type* answer, size_t argument) { return *answer = (value), 0; }
#define COPIES(name) int name(void* to, void* from, size_t bytes) { return memcpy(to, from, bytes), 0; }

DOES_NOTHING(cuInit) DOES_NOTHING(cuDevicePrimaryCtxRelease_v2) DOES_NOTHING(cuThreadExchangeStreamCaptureMode)
DOES_NOTHING(cuStreamDestroy_v2) DOES_NOTHING(cuMemHostGetDevicePointer_v2)
DOES_NOTHING(cuEventDestroy_v2) DOES_NOTHING(cuMemFree_v2)
DOES_NOTHING(cuMemsetD8Async) DOES_NOTHING(cuMemRelease) DOES_NOTHING(cuModuleUnload) DOES_NOTHING(cuModuleGetGlobal_v2)
DOES_NOTHING(cuFuncSetAttribute) DOES_NOTHING(cuMemRetainAllocationHandle)
GIVES(cuDriverGetVersion, int, 13000) GIVES(cuDeviceGetCount, int, 4) GIVES(cuDeviceGet, int, (int)argument)
GIVES(cuDeviceTotalMem_v2, size_t, 1ul << 36) GIVES(cuFuncGetAttribute, int, 512) GIVES(cuCtxGetLimit, size_t, 1024)
GIVES(cuDevicePrimaryCtxRetain, intptr_t, (int)argument + 1) GIVES(cuCtxGetCurrent, intptr_t, current)
GIVES(cuEventCreate, void*, calloc(1, sizeof(intptr_t)))
GIVES(cuMemAlloc_v2, void*, calloc(1, argument)) GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 1)
COPIES(cuMemcpyHtoDAsync_v2) COPIES(cuMemcpyDtoHAsync_v2)

int cuCtxSetCurrent(intptr_t context) { return current = context, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "Stand-in"), 0; }
int cuGetErrorName(int status, const char** text) { return *text = "BROKEN", 0; }
int cuGetErrorString(int status, const char** text) { return *text = "the stream is broken", 0; }
int cuMemGetInfo_v2(size_t* free, size_t* all) { return *free = *all = setting("FREE", 1 << 30), 0; }
int cuMemGetAddressRange_v2(char** base, size_t* bytes, char* address) { return *base = address, *bytes = 1 << 30, 0; }
int cuStreamCreate(intptr_t* stream) { return *stream = 16, setting("NO_STREAM", 0) ? 2 : 0; }
int cuStreamGetCtx(intptr_t stream, intptr_t* context) { return *context = current, 0; }
int cuStreamIsCapturing(intptr_t stream, int* status) { return *status = 0, 0; }
int cuModuleGetFunction(char** function, intptr_t module, char* name) { return *function = strdup(name), 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
  enum { multiprocessors = 16, major = 75, mostShared = 97 };
  return *value = attribute == multiprocessors ? 132 : attribute == major ? 9 : attribute == mostShared ? 1 << 16 : 0, 0;
}

int cuModuleLoadDataEx(intptr_t* module) {
  if (isBusy) say("a load waits for the GPU");
  return *module = 16, 0;
}

int cuCtxSynchronize(void) { return say("a wait for the whole GPU"), 0; }
int cuEventQuery(void) { return setting("PEER_IS_DEAD", 0) ? 600 : 0; }

int cuStreamSynchronize(void) {
  while (isStalled) usleep(100);
  return 0;
}

/* It knows the addresses of windows' handles, which are on the heap, and none of the programs' buffers. */
int cuPointerGetAttributes(int count, int* attributes, int** answers, uintptr_t address) {
  return *answers[0] = address >> 32 != 0, 0;
}

/* Each rank has one such page, in which the host asks its kernels to stop. */
int cuMemHostRegister_v2(char* memory, size_t bytes) { return statusBytes = bytes, statusPages[current - 1] = memory, 0; }

int cuMemHostUnregister(void) { return statusPages[current - 1] = 0, 0; }

int areKernelsStopped(int gpu) {
  for (size_t index = 0; statusPages[gpu] && index < statusBytes; index++) {
    if (statusPages[gpu][index]) return 1;
  }
  return 0;
}

/* An event is the stream on which it was last recorded. */
int cuEventRecord(intptr_t* event, intptr_t stream) { return *event = stream, 0; }

int cuStreamWaitEvent(intptr_t stream, intptr_t* event) {
  if (setting("WAITS", 0) && stream >= 100 && *event >= 100 && *event != stream) say("%ld waits for %ld", stream, *event);
  return 0;
}

typedef struct { unsigned blocks[3], threads[3], sharedBytes; intptr_t stream; } Launch;

int cuLaunchKernelEx(Launch* launch, char* function) {
  if (launch->stream == brokenStream) return 719;
  if (setting("GRIDS", 0)) say("%u blocks", launch->blocks[0]);
  return say("%s on %ld", function, launch->stream), 0;
}

int isBusy;
_Atomic int isStalled;
