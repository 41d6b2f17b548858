#include "job.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <thread>

static const auto started = std::chrono::steady_clock::now();
static std::string processName;
static bool mayBeInProgress = false;

void step(const std::string& what) {
  std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  std::fprintf(stderr, "%6.2f s %s%s\n", elapsed.count(), processName.c_str(), what.c_str());
}

void fail(const std::string& why, int status) {
  step(why);
  // Other ranks' kernels may be waiting, and a normal exit would wait for them.
  std::_Exit(status);
}

bool hasLibrary() { return std::getenv("HAS_SYMFUSE_NCCL"); }

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) fail(std::string(call) + ": " + cudaGetErrorString(status));
}

void check(ncclResult_t status, const char* call) {
  if (status == ncclSuccess || (status == ncclInProgress && mayBeInProgress)) return;
  fail(std::string(call) + ": " + ncclGetErrorString(status) + ": " + ncclGetLastError(nullptr));
}

int Comm::rankOf(const Rank& rank) const {
  auto found = std::find(members.begin(), members.end(), rank.index);
  return found == members.end() ? -1 : int(found - members.begin());
}

Comm firstRanks(int size) {
  std::vector<int> members(size);
  std::iota(members.begin(), members.end(), 0);
  return Comm(members);
}

struct Job::Shared {
  pthread_barrier_t barrier;
  ncclUniqueId id;
};

Job::Job(int size, Driver driver, size_t bytes) : size(size), bytes(bytes), driver(driver) {
  bool isForked = driver == Driver::Processes;
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
  // The blocks of all ranks, and of two communicators, must be resident together.
  setenv("NCCL_MAX_CTAS", "8", 0);
  setenv("CUDA_MODULE_LOADING", isForked ? "LAZY" : "EAGER", 1);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

  int gpus = 0;
  std::vector<int> own = isForked ? std::vector<int>{forkRanks()} : firstRanks(size).members;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) fail("skipped: no GPU", 77);
  for (int index : own) ranks.push_back({index, index % gpus});
  // The streams come before NCCL's, so that no two of them share a hardware queue.
  each(firstRanks(size), [&](Rank& rank) {
    for (Stream stream : {OwnStream, SecondStream}) {
      CHECK(cudaStreamCreateWithFlags(&rank.streams[stream], cudaStreamNonBlocking));
    }
    for (Side side : {SendSide, RecvSide}) {
      CHECK(cudaMalloc(&rank.buffers[side], bytes));
      CHECK(cudaMallocHost(&rank.pinned[side], bytes));
    }
    if (!isForked) return;
    int least, greatest;
    CHECK(cudaDeviceGetStreamPriorityRange(&least, &greatest));
    CHECK(cudaStreamCreateWithPriority(&rank.streams[PriorityStream], cudaStreamNonBlocking, greatest));
    rank.streams[PerThreadStream] = cudaStreamPerThread;
  });
}

// CUDA does not survive a fork, so this comes before its first call.
int Job::forkRanks() {
  void* page = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) fail("cannot map memory for the processes to share");
  shared = static_cast<Shared*>(page);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &attributes, size);

  for (int index = 0; index < size; index++) {
    pid_t child = fork();
    if (child < 0) fail("cannot fork");
    if (child > 0) continue;
    // The parent leaves at the first failure, and the other ranks would wait for ever.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    processName = "process " + std::to_string(index) + ": ";
    return index;
  }
  for (int status; wait(&status) > 0;) {
    if (WIFSIGNALED(status)) fail("a rank was ended by signal " + std::to_string(WTERMSIG(status)));
    if (WEXITSTATUS(status)) std::_Exit(WEXITSTATUS(status));
  }
  std::exit(0);
}

void Job::use(Driver next) {
  if (driver != Driver::Processes) driver = next;
}

void Job::allowNonBlocking() { mayBeInProgress = true; }

void Job::each(const Comm& comm, const Work& work) {
  for (Rank& rank : ranks) {
    if (comm.rankOf(rank) < 0) continue;
    CHECK(cudaSetDevice(rank.device));
    work(rank);
  }
}

void Job::call(const Comm& comm, const Work& work) {
  if (driver == Driver::Threads) {
    std::vector<std::thread> threads;
    each(comm, [&](Rank& rank) {
      threads.emplace_back([&work, own = &rank] {
        CHECK(cudaSetDevice(own->device));
        work(*own);
      });
    });
    for (std::thread& thread : threads) thread.join();
  } else {
    if (driver == Driver::Group) CHECK(ncclGroupStart());
    each(comm, work);
    if (driver == Driver::Group) CHECK(ncclGroupEnd());
  }
  if (mayBeInProgress) settle(comm);
}

void Job::settle(const Comm& comm) {
  each(comm, [&](Rank& rank) {
    ncclResult_t state = ncclInProgress;
    for (; state == ncclInProgress; std::this_thread::yield()) CHECK(ncclCommGetAsyncError(comm[rank], &state));
    check(state, "the communicator's state");
  });
}

void Job::barrier() {
  if (shared) pthread_barrier_wait(&shared->barrier);
}

ncclUniqueId Job::shareId(const std::function<ncclResult_t(ncclUniqueId*)>& make) {
  ncclUniqueId id, *made = shared ? &shared->id : &id;
  if (ranks[0].index == 0) CHECK(make(made));
  barrier();
  id = *made;
  barrier();
  return id;
}

Comm Job::init(int count, const ncclConfig_t* config) {
  step(std::string(config ? "ncclCommInitRankConfig" : "ncclCommInitRank") +
       (driver == Driver::Group ? " in a group" : ""));
  Comm comm = firstRanks(count);
  ncclUniqueId id = shareId();
  call(comm, [&](Rank& rank) {
    if (!config) return CHECK(ncclCommInitRank(&comm[rank], count, id, rank.index));
    ncclConfig_t own = *config;
    CHECK(ncclCommInitRankConfig(&comm[rank], count, id, rank.index, &own));
  });
  return comm;
}

void Job::destroy(Comm& comm) {
  step("ncclCommDestroy");
  settle(comm);
  barrier();
  Work work = [&](Rank& rank) { CHECK(ncclCommDestroy(comm[rank])); };
  // One thread needs no group for this, and `call` would poll a handle that is gone.
  driver == Driver::Threads && !mayBeInProgress ? call(comm, work) : each(comm, work);
}
