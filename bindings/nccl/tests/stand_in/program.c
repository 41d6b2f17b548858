/* A program of NCCL's. Its argument names a case. Streams are numbers: 100 is rank 0's, and 200 rank 1's. */

#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "stand_in.h"

enum { int32 = 2, float32 = 7, float64 = 8, bfloat16 = 9, noType = 99, sum = 0, max = 2, average = 4 };

int ncclCommInitAll(Comm*, int, int*), ncclCommInitRank(Comm*, int, Id, int);
int ncclCommInitRankConfig(Comm*, int, Id, int, Config*), ncclCommSplit(Comm, int, int, Comm*, Config*);
int ncclCommShrink(Comm, int*, int, Comm*, Config*, int), ncclCommGetAsyncError(Comm, int*);
int ncclCommFinalize(Comm);
int ncclCommDestroy(Comm), ncclCommAbort(Comm), ncclGroupStart(void), ncclGroupEnd(void), ncclGroupSimulateEnd(float*);
int ncclAllReduce(long, long, size_t, int, int, Comm, long), pncclAllReduce(long, long, size_t, int, int, Comm, long);
int ncclAllReduceConfig(long, long, size_t, int, int, Comm, long, char*), ncclReduceScatter(long, long, size_t, int, int, Comm, long);
int ncclReduce(long, long, size_t, int, int, int, Comm, long), ncclBroadcast(long, long, size_t, int, int, Comm, long);
int ncclAllGather(long, long, size_t, int, Comm, long), ncclAlltoAll(long, long, size_t, int, Comm, long);
int ncclGather(long, long, size_t, int, int, Comm, long), ncclScatter(long, long, size_t, int, int, Comm, long);
int ncclSend(long, size_t, int, int, Comm, long), ncclRecv(long, size_t, int, int, Comm, long);
int ncclCommWindowRegister(Comm, long, size_t, void**, int), ncclCommWindowDeregister(Comm, void*);
int ncclRedOpCreatePreMulSum(int*, void*, int, int, Comm), ncclGetVersion(int*), ncclTeamRankToWorld(Comm, Team, int);
Team ncclTeamWorld(Comm);
const char *ncclGetErrorString(int), *ncclGetLastError(Comm);

static const long in = 1 << 28, out = 1 << 29, mega = 1 << 20;
static const Id id = {"an id"};
static Config nonBlocking = {sizeof(Config), .blocking = 0, .maxBlocks = -1};
static Comm comms[2];

static void check(int status) { if (status) say("status %d", status); }
static void start(void) { check(ncclCommInitAll(comms, 2, 0)), isBusy = 1; }
static void allReduce(Comm comm, long stream) { check(ncclAllReduce(in, out, 8, float32, sum, comm, stream)); }
static int stateOf(Comm comm) { int state; return check(ncclCommGetAsyncError(comm, &state)), state; }
static void await(Comm comm) { while (stateOf(comm) == inProgress) usleep(100); }

static void collectives(void) {
  start();
  check(pncclAllReduce(in, out, 1024, bfloat16, sum, comms[0], 100));
  check(ncclBroadcast(in + 1, out + 3, 8, float64, 1, comms[0], 100));
  check(ncclReduce(in, 0, 8, float32, sum, 1, comms[0], 100));
  check(ncclAllGather(out, out, mega, float32, comms[0], 0));
  check(ncclReduceScatter(in, out, mega, float32, sum, comms[0], 2));
  check(ncclAlltoAll(in, in, 8, int32, comms[0], 100));
  check(ncclGather(in, out, 8, int32, 0, comms[0], 100));
  check(ncclScatter(in, out, 8, int32, 0, comms[0], 100));
}

static void choices(void) {
  int onHost, onDevice;
  start();
  ncclRedOpCreatePreMulSum(&onHost, &(float){2}, float32, 1, comms[0]);
  ncclRedOpCreatePreMulSum(&onDevice, 0, float32, 0, comms[0]);
  allReduce(comms[0], 100);
  check(ncclAllReduce(in, out, 4 * mega, float32, sum, comms[0], 101));
  check(ncclAllReduce(in, out, 8, int32, max, comms[0], 102));
  check(ncclAllReduce(in, out, 8, float32, onHost, comms[0], 103));
  check(ncclAllReduce(in, out, 8, float32, onDevice, comms[0], 104));
  check(ncclAllReduceConfig(in, out, 8, float32, sum, comms[0], 105, "a config"));
  check(ncclAllReduce(0, 0, 0, float32, sum, comms[0], 106));
}

static void one_call(void) { start(), allReduce(comms[0], 100); }
static void creation(void) { start(); }
static void large_call(void) { start(), check(ncclAllReduce(in, out, 2 * mega, float32, sum, comms[0], 100)); }

static void windows(void) {
  void *first, *second;
  start();
  ncclGroupStart();
  ncclCommWindowRegister(comms[0], in, 64 * mega, &first, 1);
  ncclGroupEnd();
  ncclCommWindowRegister(comms[0], out, 64 * mega, &second, 0);
  check(ncclAllReduce(in, in, 2 * mega, float32, sum, comms[0], 100));
  check(ncclAllReduce(in, out, 2 * mega, float32, sum, comms[0], 101));
  check(ncclReduce(in, in, 2 * mega, float32, sum, 0, comms[0], 102));
  check(ncclAllReduce(in, in, 2 * mega, float32, average, comms[0], 103));
  ncclCommWindowDeregister(comms[0], first);
  check(ncclAllReduce(in, in, 2 * mega, float32, sum, comms[0], 104));
}

static void groups(void) {
  Comm others[2];
  start();
  ncclGroupStart();
  for (int rank = 0; rank < 2; rank++) check(ncclCommSplit(comms[rank], 0, 0, others + rank, 0));
  ncclGroupEnd();
  ncclGroupStart();
  for (int rank = 0; rank < 2; rank++) {
    ncclGroupStart();
    check((rank ? ncclRecv : ncclSend)(in, 8, int32, 1 - rank, comms[rank], 100 + 100 * rank));
    allReduce(comms[rank], 100 + 100 * rank);
    check(ncclAllGather(in, out, 8, int32, others[rank], 100 + 100 * rank));
    check(ncclAllReduce(in, out, 8, bfloat16, sum, comms[rank], 100 + 100 * rank));
    check(ncclGroupEnd());
  }
  say("the end");
  check(ncclGroupEnd());
}

static void streams(void) {
  start(), ncclGroupStart();
  check(ncclSend(in, 8, int32, 1, comms[0], 100)), allReduce(comms[0], 101);
  check(ncclGroupEnd());
}

static void idle_groups(void) {
  float estimate;
  start(), ncclGroupStart();
  allReduce(comms[0], 100), check(ncclAllReduce(in, out, 8, noType, sum, comms[0], 100));
  check(ncclGroupEnd()), ncclGroupStart();
  allReduce(comms[0], 100), check(ncclGroupSimulateEnd(&estimate));
  say("%s", estimate ? "an estimate" : "no estimate");
}

static void non_blocking(void) {
  Comm parts[2];
  for (int rank = 0; rank < 2; rank++) check(ncclCommInitRankConfig(comms + rank, 2, id, rank, &nonBlocking));
  await(comms[0]), await(comms[1]), allReduce(comms[0], 100);
  for (int rank = 0; rank < 2; rank++) check(ncclCommSplit(comms[rank], 0, 0, parts + rank, 0));
  await(comms[1]), await(comms[0]), allReduce(parts[1], 200);
}

static void missing_peer(void) {
  check(ncclCommInitRankConfig(comms, 2, id, 0, &nonBlocking));
  check(stateOf(comms[0])), check(ncclCommAbort(comms[0]));
}

/* The test reads the output up to the twin's end, and then ends the program. */
static void dead_peer(void) {
  check(ncclCommInitRankConfig(comms, 2, id, 0, &nonBlocking)), getchar();
  check(stateOf(comms[0])), check(ncclCommAbort(comms[0])), getchar();
}

static void finalize(void) {
  for (int rank = 0; rank < 2; rank++) ncclCommInitRankConfig(comms + rank, 2, id, rank, &nonBlocking);
  await(comms[0]), await(comms[1]);
  isStalled = 1;
  ncclCommFinalize(comms[0]);
  for (int poll = 0; poll < 3; poll++) check(stateOf(comms[0]));
  isStalled = 0;
  await(comms[0]);
}

/* The second process keeps quiet. With DISAGREE it alone is reproducible. */
static void processes(void) {
  int rank = fork() == 0;
  if (rank) close(1), close(2), setenv("SYMFUSE_REPRODUCIBLE", getenv("DISAGREE") ?: "", 1);
  check(ncclCommInitRank(comms, 2, id, rank)), allReduce(comms[0], 100), check(ncclCommDestroy(comms[0]));
  wait(0);
}

/* Its peer would be in another process. */
static void lone_rank(void) {
  check(ncclCommInitRank(comms, 2, id, 0));
  ncclGroupStart(), check(ncclCommInitRank(comms, 2, id, 0)), check(ncclGroupEnd());
  ncclCommInitRankConfig(comms, 2, id, 0, &nonBlocking), await(comms[0]), check(stateOf(comms[0]));
}

/* The split inherits its parent's config. */
static void shared_splits(void) {
  Config config = {sizeof(Config), .blocking = 1, .maxBlocks = -1, .splitShare = setting("SPLIT_SHARE", 0)};
  Comm parts[2];
  ncclGroupStart();
  for (int rank = 0; rank < 2; rank++) check(ncclCommInitRankConfig(comms + rank, 2, id, rank, &config));
  check(ncclGroupEnd()), ncclGroupStart();
  for (int rank = 0; rank < 2; rank++) check(ncclCommSplit(comms[rank], 0, 0, parts + rank, 0));
  check(ncclGroupEnd()), allReduce(parts[0], brokenStream);
  for (int rank = 0; rank < 2; rank++) ncclCommDestroy(parts[rank]);
}

static void failure(void) {
  start(), say("%s", ncclGetLastError(0));
  allReduce(comms[0], brokenStream), check(stateOf(comms[0])), check(stateOf(comms[1]));
  say("%s", ncclGetLastError(0));
  allReduce(comms[0], 100), check(ncclSend(in, 8, int32, 1, comms[0], 100));
}

static void aborts(void) { start(), check(ncclCommAbort(comms[0])), check(ncclCommAbort(comms[1])); }

static void shrink(void) {
  Comm parts[2];
  start(), ncclGroupStart();
  for (int rank = 0; rank < 2; rank++) check(ncclCommShrink(comms[rank], &(int){2}, 1, parts + rank, 0, 1));
  check(ncclGroupEnd()), check(stateOf(comms[0])), allReduce(parts[0], 100), allReduce(comms[0], 101);
}

static void forwarded(void) {
  int version;
  start(), ncclGetVersion(&version);
  Team team = ncclTeamWorld(comms[1]);
  say("%d, %d of %d, %d, %s", version, team.rank, team.size, ncclTeamRankToWorld(comms[1], (Team){2, 0, 5}, 1), ncclGetErrorString(1));
}

static void version(void) { check(ncclGetVersion(&(int){0})); }

int main(int count, char** arguments) {
  alarm(60);
#define CASE(name) if (!strcmp(arguments[1], #name)) return name(), 0;
  CASE(collectives) CASE(choices) CASE(one_call) CASE(large_call) CASE(windows) CASE(groups) CASE(streams) CASE(idle_groups)
  CASE(non_blocking) CASE(missing_peer) CASE(processes) CASE(failure) CASE(aborts) CASE(shrink) CASE(forwarded)
  CASE(dead_peer) CASE(finalize) CASE(creation) CASE(version) CASE(lone_rank) CASE(shared_splits)
  return 1;
}
