/* What the stand-ins and the program share. */

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define say(format, ...) dprintf(1, format "\n", ##__VA_ARGS__)

static inline long setting(const char* name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }

enum { success = 0, systemError = 2, invalidArgument = 4, inProgress = 7 };
enum { brokenStream = 666 };

typedef struct Comm* Comm;
typedef struct { char bytes[128]; } Id;
typedef struct { size_t size; unsigned magic, version; int blocking, clusterSize, minBlocks, maxBlocks; char* net; int splitShare; } Config;
typedef struct { int size, rank, stride; } Team;

/* The driver's. The program says whether its GPU would be running kernels, and whether they do not end. */
extern int isBusy;
extern _Atomic int isStalled;
int areKernelsStopped(int gpu);
