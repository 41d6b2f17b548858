// The ranks of a program that knows only NCCL and CUDA, and the ways in which it may drive them.

#pragma once

#include <cuda_runtime.h>
#include <nccl.h>

#include <functional>
#include <string>
#include <vector>

[[noreturn]] void fail(const std::string& why, int status = 1);
// Says what comes next, so that the output of a run that hangs ends with the place.
void step(const std::string& what);
bool hasLibrary();

void check(cudaError_t status, const char* call);
void check(ncclResult_t status, const char* call);
#define CHECK(call) check(call, #call)

enum class Driver { Group, Threads, Processes };

// Ranks of one process that share a GPU have only the first two.
enum Stream { OwnStream, SecondStream, PriorityStream, DefaultStream, PerThreadStream, StreamCount };

enum Side { SendSide, RecvSide };

struct Rank {
  int index = 0, device = 0;
  cudaStream_t streams[StreamCount] = {};
  // One of each for either side. Copies from pinned memory never block the host.
  char *buffers[2] = {}, *pinned[2] = {};
  ncclRedOp_t preMulSum = ncclSum;
};

struct Comm {
  // The job's ranks, in the communicator's order.
  std::vector<int> members;
  // By the job's rank. NCCL may write them after the call that was given their address.
  std::vector<ncclComm_t> handles = std::vector<ncclComm_t>(8);

  explicit Comm(std::vector<int> members) : members(std::move(members)) {}

  int size() const { return int(members.size()); }
  // -1 for one that is no member.
  int rankOf(const Rank& rank) const;
  ncclComm_t& operator[](const Rank& rank) { return handles[rank.index]; }
  ncclComm_t operator[](const Rank& rank) const { return handles[rank.index]; }
};

// The ranks from 0 to `size` - 1.
Comm firstRanks(int size);

class Job {
 public:
  using Work = std::function<void(Rank&)>;

  const int size;
  // Of each rank's buffers.
  const size_t bytes;

  // With `Driver::Processes` it returns in each rank's process, and the parent exits once they have.
  Job(int size, Driver driver, size_t bytes);

  // Separate processes stay so.
  void use(Driver next);
  // From now on a call may return ncclInProgress, and `call` polls.
  void allowNonBlocking();

  // Runs `work` for this process's members, one after the other.
  void each(const Comm& comm, const Work& work);
  // The same for NCCL's collective calls: all in one group, or each on a thread or in a process of its own.
  void call(const Comm& comm, const Work& work);
  // Waits until no member's state is ncclInProgress. It must then be ncclSuccess.
  void settle(const Comm& comm);
  // Waits for the other processes.
  void barrier();
  // Rank 0's process makes it, and all get it.
  ncclUniqueId shareId(const std::function<ncclResult_t(ncclUniqueId*)>& make = ncclGetUniqueId);

  // ncclCommInitRank, or ncclCommInitRankConfig.
  Comm init(int ranks, const ncclConfig_t* config = nullptr);
  void destroy(Comm& comm);

 private:
  struct Shared;

  Driver driver;
  std::vector<Rank> ranks;
  Shared* shared = nullptr;

  int forkRanks();
};
