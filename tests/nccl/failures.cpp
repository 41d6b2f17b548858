// Calls that cannot finish. The CUDA context outlives each, and a new communicator works in it.

#include <algorithm>
#include <chrono>
#include <thread>

#include "cases.h"

using namespace std::chrono_literals;

// All ranks but the last make the call, whose kernel is loaded and whose ranks are connected by then.
static Comm leaveOneOut(Job& job, Calls& calls) {
  run(job, calls);
  upload(job, calls);
  step("the last rank stays away");
  Comm present = firstRanks(job.size - 1);
  job.call(present, [&](Rank& rank) { CHECK(enqueue(rank, calls[0])); });
  return present;
}

static void abortAndStartAgain(Job& job, const Comm& comm) {
  step("ncclCommAbort");
  job.call(comm, [&](Rank& rank) { CHECK(ncclCommAbort(comm[rank])); });
  job.each(comm, [](Rank& rank) { CHECK(cudaStreamSynchronize(rank.streams[OwnStream])); });
  job.use(Driver::Group);
  Comm fresh = job.init(job.size);
  run(job, {Call(fresh, AllGather, 1000)});
  job.destroy(fresh);
}

// Only the first rank to fail is sure to name the cause, as the others may name that rank.
static void expectFailure(Job& job, const Comm& failed, const Call& call, const std::string& cause) {
  download(job, {call});
  bool isNamed = false;
  job.each(failed, [&](Rank& rank) {
    std::string name = "rank " + std::to_string(rank.index);
    const char* output = rank.pinned[RecvSide] + call.offset + guardBytes;
    if (!std::all_of(output, output + call.count * sizeOf(call.type), [](char byte) { return byte == '\xFF'; })) {
      fail(name + "'s output is not all ones");
    }
    ncclResult_t state;
    CHECK(ncclCommGetAsyncError((*call.comm)[rank], &state));
    if (state == ncclSuccess || state == ncclInProgress) fail(name + " is not told of its failure");
    std::string text = ncclGetLastError((*call.comm)[rank]);
    step(name + " is told: " + ncclGetErrorString(state) + ": " + text);
    if (text.empty()) fail("ncclGetLastError says nothing");
    isNamed |= text.find(cause) != text.npos;
  });
  if (!isNamed) fail("no rank is told `" + cause + "`");
}

void abortStuckCall(Job& job) {
  Comm world = job.init(job.size);
  Calls calls = {Call(world, AllReduce, 1000)};
  Comm present = leaveOneOut(job, calls);
  std::this_thread::sleep_for(300ms);
  job.each(present, [](Rank& rank) {
    if (cudaStreamQuery(rank.streams[OwnStream]) != cudaErrorNotReady) fail("the call has not waited");
  });
  abortAndStartAgain(job, world);
}

// It needs the library, and SYMFUSE_TIMEOUT.
void missingRank(Job& job) {
  Comm world = job.init(job.size);
  Calls calls = {Call(world, AllReduce, 1000)};
  Comm present = leaveOneOut(job, calls);
  expectFailure(job, present, calls[0], "did not reach");
  abortAndStartAgain(job, world);
}

static void disagree(Job& job, const Comm& comm) {
  Calls longer = {Call(comm, AllReduce, 256)};
  Call shorter(comm, AllReduce, 252);
  run(job, longer);
  run(job, {shorter});
  upload(job, longer);
  step("rank 0 gives another count");
  job.call(comm, [&](Rank& rank) { CHECK(enqueue(rank, rank.index == 0 ? longer[0] : shorter)); });
  expectFailure(job, comm, shorter, "disagree");
}

// It needs the library.
void ranksThatDisagree(Job& job) {
  Comm world = job.init(job.size);
  disagree(job, world);
  abortAndStartAgain(job, world);
}

// A child shares its parent's abort flag. Once that is set, NCCL's kernels no longer wait for a late rank.
void sharingChild(Job& job) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.splitShare = 1;
  Comm world = job.init(job.size, &config), child = firstRanks(job.size);
  job.call(world, [&](Rank& rank) { CHECK(ncclCommSplit(world[rank], 0, rank.index, &child[rank], nullptr)); });
  Calls calls = {Call(world, AllReduce, 1000, ncclInt32, ncclMax)};
  run(job, calls);
  run(job, {Call(child, AllReduce, 1000)});
  if (hasLibrary()) disagree(job, child);
  job.each(child, [&](Rank& rank) {
    if ((ncclCommDestroy(child[rank]) == ncclSuccess) == hasLibrary()) fail("the destroy has the wrong status");
  });

  step("rank 0 is late for the parent");
  upload(job, calls);
  job.each(firstRanks(1), [](Rank& rank) {
    CHECK(cudaLaunchHostFunc(rank.streams[OwnStream], [](void*) { std::this_thread::sleep_for(1s); }, nullptr));
  });
  launch(job, calls);
  download(job, calls);
  verify(job, calls);
  job.destroy(world);
}
