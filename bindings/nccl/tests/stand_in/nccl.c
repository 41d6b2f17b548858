/* A stand-in for NCCL, with two ranks on a GPU each. It prints the calls that it runs for the program.
 *
 * NCCL is its version code, NODE the ranks in a node, and PEERS whether they can reach each other.
 * With NO_TWIN, a split that has a config fails.
 */

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

#include "stand_in.h"

struct Comm { int rank, isBlocking, isTwin; atomic_int polls; Comm* answer; Comm child; };
typedef struct { void* host; uint64_t base; unsigned lsaRank, rank, stride, offset, unused, flags; } Window;

static _Thread_local int depth, groupError;
static _Thread_local char held[1 << 16];

int ncclGroupStart(void) { return depth++, success; }

int ncclGroupEnd(void) {
  if (--depth) return success;
  int status = groupError;
  if (!status) dprintf(1, "%s", held);
  return held[0] = groupError = 0, status;
}

int ncclGroupSimulateEnd(float* estimate) { return *estimate = strlen(held), held[0] = 0, ncclGroupEnd(); }

/* A non-blocking communicator's call ends after a few polls, and a split then writes its answer. */
int ncclCommGetAsyncError(Comm comm, int* state) {
  if (comm->polls && !setting("NEVER_READY", 0) && !--comm->polls && comm->answer) *comm->answer = comm->child;
  return *state = comm->polls ? inProgress : success, success;
}

/* As NCCL does, this asks through the exported name, which another library may have taken. */
static int run(const char* name, Comm comm, int type, intptr_t stream) {
  int state = type > 11 ? invalidArgument : success;
  ncclGroupStart();
  if (!state) ncclCommGetAsyncError(comm, &state);
  if (state) groupError = state;
  sprintf(held + strlen(held), "%s on %ld\n", name, stream);
  return ncclGroupEnd(), state;
}

#define RUNS(name, ...) \
  int name(void* send, void* recv, size_t count, int type, ##__VA_ARGS__, Comm comm, intptr_t stream) { \
    return run(#name, comm, type, stream); \
  }
RUNS(ncclAllReduce, int op) RUNS(ncclReduce, int op, int root) RUNS(ncclReduceScatter, int op) RUNS(ncclAlltoAll)
RUNS(ncclBroadcast, int root) RUNS(ncclGather, int root) RUNS(ncclScatter, int root)

int ncclSend(void* data, size_t count, int type, int peer, Comm comm, intptr_t stream) { return run("ncclSend", comm, type, stream); }
int ncclRecv(void* data, size_t count, int type, int peer, Comm comm, intptr_t stream) { return run("ncclRecv", comm, type, stream); }

int ncclAllReduceConfig(void* send, void* recv, size_t count, int type, int op, Comm comm, intptr_t stream, char* config) {
  return run(config, comm, type, stream);
}

/* The ranks of two processes meet here. */
static struct { pthread_barrier_t barrier; char words[256]; }* meeting;

__attribute__((constructor)) static void prepareMeeting(void) {
  pthread_barrierattr_t shared;
  meeting = mmap(0, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pthread_barrierattr_init(&shared), pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&meeting->barrier, &shared, 2);
}

int ncclAllGather(void* send, void* recv, size_t bytes, int type, Comm comm, intptr_t stream) {
  if (!comm->isTwin) return run("ncclAllGather", comm, type, stream);
  if (setting("PEER_IS_DEAD", 0)) return say("a twin's kernel waits"), success;
  memcpy(meeting->words + comm->rank * bytes, send, bytes);
  pthread_barrier_wait(&meeting->barrier);
  memcpy(recv, meeting->words, 2 * bytes);
  return pthread_barrier_wait(&meeting->barrier), success;
}

static Comm create(int rank, int isBlocking) {
  Comm comm = calloc(1, sizeof *comm);
  return comm->rank = rank, comm->isBlocking = isBlocking, comm;
}

int ncclCommInitAll(Comm* comms) { return comms[0] = create(0, 1), comms[1] = create(1, 1), success; }
int ncclCommInitRank(Comm* comm, int ranks, Id id, int rank) { return *comm = create(rank, 1), success; }

int ncclCommInitRankConfig(Comm* comm, int ranks, Id id, int rank, Config* config) {
  *comm = create(rank, config->blocking != 0);
  (*comm)->polls = config->blocking ? 0 : 3;
  return config->blocking ? success : inProgress;
}

int ncclCommSplit(Comm comm, int colour, int key, Comm* answer, Config* config) {
  if (config && setting("NO_TWIN", 0)) return systemError;
  Comm child = colour < 0 ? 0 : create(comm->rank, config ? config->blocking : comm->isBlocking);
  if (child) child->isTwin = config && config->maxBlocks == 1;
  *answer = comm->isBlocking ? child : 0;
  if (!comm->isBlocking) comm->child = child, comm->answer = answer, comm->polls = 3;
  return success;
}

int ncclCommShrink(Comm comm, int* excluded, int count, Comm* answer, Config* config) { return ncclCommSplit(comm, 0, 0, answer, config); }

static int end(const char* how, Comm comm) {
  const char* kernels = !comm->isTwin && !setting("PEER_IS_DEAD", 0) && areKernelsStopped(comm->rank) ? ", whose kernels are stopped" : "";
  return say("%s %s%s", how, comm->isTwin ? "a twin" : "the program's", kernels), success;
}

int ncclCommDestroy(Comm comm) { return end("destroy", comm); }
int ncclCommAbort(Comm comm) { return end("abort", comm); }
int ncclCommRevoke(Comm comm) { return end("revoke", comm); }
int ncclCommFinalize(Comm comm) { return comm->isBlocking ? success : (comm->polls = 1) * inProgress; }

Team ncclTeamWorld(Comm comm) { return (Team){2, comm->rank, 1}; }
Team ncclTeamLsa(Comm comm) { return setting("NODE", 2) == 2 ? (Team){2, comm->rank, 1} : (Team){1, 0, 1}; }
int ncclTeamRankToWorld(Comm comm, Team team, int rank) { return comm->rank + (rank - team.rank) * team.stride; }
int ncclCommCuDevice(Comm comm, int* device) { return *device = comm->rank, success; }
int ncclCommQueryProperties(Comm comm, char* properties) { return properties[32] = setting("PEERS", 1), success; }
int ncclGetVersion(int* version) { return *version = setting("NCCL", 23207), success; }
int ncclMemAlloc(void** memory, size_t bytes) { return *memory = malloc(bytes), success; }
const char* ncclGetErrorString(int status) { return "NCCL's words"; }
const char* ncclGetLastError(Comm comm) { return "NCCL's last error"; }

int ncclCommWindowRegister(Comm comm, void* memory, size_t bytes, Window** window) {
  *window = malloc(sizeof **window);
  return **window = (Window){0, (uint64_t)memory + (1ul << 40), comm->rank, comm->rank, 1}, success;
}

int ncclDevCommCreate(Comm comm, unsigned* requirements, unsigned* fields) {
  ncclCommWindowRegister(comm, 0, 0, (Window**)(fields + 10));
  fields[0] = 0xcafebeef, fields[1] = 23207, fields[2] = fields[5] = comm->rank, fields[3] = fields[6] = 2;
  return *(uint64_t*)(fields + 12) = 1ul << 40, fields[21] = requirements[10], success;
}

int ncclRedOpCreatePreMulSum(int* op, void* scalar, int type, int residence) { return *op = 100 + residence, success; }

#define DOES_NOTHING(name) int name() { return success; }
DOES_NOTHING(ncclGetUniqueId) DOES_NOTHING(ncclMemFree) DOES_NOTHING(ncclCommWindowDeregister)
DOES_NOTHING(ncclDevCommDestroy) DOES_NOTHING(ncclRedOpDestroy)
