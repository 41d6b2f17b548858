// One thread drives all ranks in groups, and no call overtakes a group of NCCL's.

#include <atomic>

#include "library.cuh"

constexpr size_t count = 1 << 20;

// The streams are held up until all calls have returned, so a wait on the host would never end.
void unwaited() {
  constexpr int size = 4, smallCalls = 100;
  Job job(size, configOf(false));
  auto data = job.plain(count), largest = job.plain(count), gathered = job.plain(size * count);
  for (symfuseComm_t comm : job.comms) check(symfuseCommLoad(comm, ncclFloat32, ncclMax));
  static std::atomic<bool> isReleased;
  auto hold = [](void*) {
    while (!isReleased) std::this_thread::yield();
  };
  for (Rank& rank : job.ranks) CHECK(cudaLaunchHostFunc(rank.stream, hold, nullptr));
  check(symfuseGroupStart());
  for (Rank& rank : job.ranks) {
    int own = rank.index;
    float* most = largest[own].data;
    check(job.sum(own, data[own]));
    check(symfuseAllGather(data[own].data, gathered[own].data, count, ncclFloat32, job.comms[own], rank.stream));
    for (int call = 0; call < smallCalls; call++) {
      check(symfuseAllReduce(most, most, 1, ncclFloat32, ncclMax, job.comms[own], rank.stream));
    }
  }
  check(symfuseGroupEnd());
  isReleased = true;
  for (auto& own : gathered) own.expect("the sums", [&](size_t index) { return sumOfInputs(size, index % count); });
  for (int own = 0; own < size; own++) {
    largest[own].expect("the largest", [&](size_t index) { return input(index == 0 ? size - 1 : own, index); });
  }
  job.destroy();
}

// One rank's calls alone would fill its stream's queue. They are the first of their kind too.
void longer() {
  Job job(2, configOf(false));
  auto data = job.plain(1);
  check(symfuseGroupStart());
  for (Rank& rank : job.ranks) {
    float* own = data[rank.index].data;
    for (int call = 0; call < 5000; call++) {
      check(symfuseAllReduce(own, own, 1, ncclFloat32, ncclMax, job.comms[rank.index], rank.stream));
    }
  }
  check(symfuseGroupEnd());
  for (auto& own : data) own.expect("the largest", [](size_t) { return input(1, 0); });
  job.destroy();
}

void insideNccls() {
  Job job(2, configOf(false));
  auto data = job.plain(count);
  CHECK(ncclGroupStart());
  for (int rank : {0, 1}) expectError(job.sum(rank, data[rank]), symfuseInvalidArgument, "ncclGroupStart");
  CHECK(ncclGroupEnd());

  // Ours follow NCCL's broadcast, and so sum two copies of rank 0's.
  check(symfuseGroupStart());
  CHECK(ncclGroupStart());
  for (Rank& rank : job.ranks) {
    CHECK(ncclBcast(data[rank.index].data, count, ncclFloat32, 0, rank.nccl, rank.stream));
    check(job.sum(rank.index, data[rank.index]));
  }
  CHECK(ncclGroupEnd());
  check(symfuseGroupEnd());
  for (auto& own : data) own.expect("the sum", [](size_t index) { return 2 * input(0, index); });
  job.destroy();
}

int main(int argc, char** argv) {
  return play(argc, argv, {{"unwaited", unwaited}, {"long", longer}, {"inside_nccls", insideNccls}});
}
