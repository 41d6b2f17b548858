// `nccl_loop RANKS` times NCCL's API, with a thread for each rank. Run it with and without libsymfuse_nccl.so, and give
// both outputs to `compare-nccl-loop`.

#include <cuda_runtime.h>
#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

// Zero is success in both APIs. A normal exit would wait for the other ranks' kernels.
#define CHECK(call) \
  if (int status = (call)) std::fprintf(stderr, "%s returned %d\n", #call, status), std::_Exit(1)

constexpr size_t smallest = 1 << 10, largest = 1 << 28;
constexpr int repeats = 7;

enum Kind { AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, AlltoAll, Gather, Scatter };
const char* const names[] = {"all_reduce", "all_gather", "reduce_scatter", "broadcast",
                             "reduce",     "all_to_all", "gather",         "scatter"};

struct Point {
  Kind kind;
  bool inWindows;
  // Of the larger buffer, as in nccl-tests.
  size_t bytes;
  double eagerUs = 0;

  int calls() const { return int(std::clamp<size_t>(4 * largest / bytes, 4, 100)); }
};

// It spins, as threads that sleep would start tens of microseconds apart.
class Barrier {
  const unsigned size;
  std::atomic<unsigned> arrivals{0};

 public:
  explicit Barrier(int size) : size(size) {}

  void wait() {
    unsigned round = arrivals++ / size;
    while (arrivals / size == round) std::this_thread::yield();
  }
};

template <typename Work> double microsecondsOf(Work work) {
  auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

// On a shared GPU nothing that may wait for the whole GPU can come between two ranks' launches. So `settle` parts the
// launches from all else.
class Rank {
  const int index, size;
  const ncclComm_t comm;
  Barrier& barrier;
  std::vector<double>& times;
  cudaStream_t stream;
  // A sendbuff and a recvbuff.
  void *plain[2], *symmetric[2];
  ncclWindow_t windows[2];
  // NCCL may free a graph's memory in any later call, so they all live to the end.
  std::vector<cudaGraphExec_t> graphs;

  void settle() {
    CHECK(cudaStreamSynchronize(stream));
    barrier.wait();
  }

  ncclResult_t call(const Point& point) {
    void *send = (point.inWindows ? symmetric : plain)[0], *recv = (point.inWindows ? symmetric : plain)[1];
    size_t count = point.bytes / sizeof(float), chunk = count / size;
    switch (point.kind) {
      case AllReduce: return ncclAllReduce(send, recv, count, ncclFloat32, ncclSum, comm, stream);
      case AllGather: return ncclAllGather(send, recv, chunk, ncclFloat32, comm, stream);
      case ReduceScatter: return ncclReduceScatter(send, recv, chunk, ncclFloat32, ncclSum, comm, stream);
      case Broadcast: return ncclBroadcast(send, recv, count, ncclFloat32, 0, comm, stream);
      case Reduce: return ncclReduce(send, recv, count, ncclFloat32, ncclSum, 0, comm, stream);
      case AlltoAll: return ncclAlltoAll(send, recv, chunk, ncclFloat32, comm, stream);
      case Gather: return ncclGather(send, recv, chunk, ncclFloat32, 0, comm, stream);
      default: return ncclScatter(send, recv, chunk, ncclFloat32, 0, comm, stream);
    }
  }

  void enqueueAll(const Point& point) {
    for (int done = 0; done < point.calls(); done++) CHECK(call(point));
  }

  // The slowest rank's microseconds for a call. The first round only warms up.
  template <typename Enqueue> double time(const Point& point, Enqueue enqueue) {
    std::vector<double> samples;
    for (int round = 0; round <= repeats; round++) {
      settle();
      times[index] = microsecondsOf([&] {
        enqueue();
        CHECK(cudaStreamSynchronize(stream));
      });
      barrier.wait();
      if (round > 0) samples.push_back(*std::max_element(times.begin(), times.end()) / point.calls());
    }
    return median(samples);
  }

 public:
  Rank(int index, ncclComm_t comm, cudaStream_t stream, Barrier& barrier, std::vector<double>& times)
      : index(index), size(int(times.size())), comm(comm), barrier(barrier), times(times), stream(stream) {
    for (int side = 0; side < 2; side++) {
      CHECK(cudaMalloc(&plain[side], largest));
      CHECK(ncclMemAlloc(&symmetric[side], largest));
      for (void* buffer : {plain[side], symmetric[side]}) CHECK(cudaMemsetAsync(buffer, 0x3C, largest, stream));
      settle();
      CHECK(ncclCommWindowRegister(comm, symmetric[side], largest, &windows[side], NCCL_WIN_COLL_SYMMETRIC));
      settle();
    }
  }

  ~Rank() {
    settle();
    for (cudaGraphExec_t graph : graphs) CHECK(cudaGraphExecDestroy(graph));
    for (ncclWindow_t window : windows) CHECK(ncclCommWindowDeregister(comm, window));
    barrier.wait();
    CHECK(ncclCommDestroy(comm));
  }

  double timeEager(const Point& point) {
    // A first call connects ranks and loads kernels.
    CHECK(call(point));
    return time(point, [&] { enqueueAll(point); });
  }

  double timeGraph(const Point& point) {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    enqueueAll(point);
    CHECK(cudaStreamEndCapture(stream, &graph));
    barrier.wait();
    CHECK(cudaGraphInstantiate(&graphs.emplace_back(), graph));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaGraphUpload(graphs.back(), stream));
    return time(point, [&] { CHECK(cudaGraphLaunch(graphs.back(), stream)); });
  }

  // The host's nanoseconds for a call that the library passes on, and for the same call made straight to NCCL. The
  // ranks take turns, so as not to wait for the driver's lock, and `calls` must fit a stream's queue unless they are empty.
  std::array<double, 2> timeHost(size_t count, int calls) {
    void* straight = dlsym(dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD), "ncclAllReduce");
    decltype(&ncclAllReduce) ways[] = {ncclAllReduce, reinterpret_cast<decltype(&ncclAllReduce)>(straight)};
    auto enqueue = [&](int way) { CHECK(ways[way](plain[0], plain[1], count, ncclInt32, ncclMax, comm, stream)); };
    enqueue(0);
    std::vector<double> samples[2];
    for (int round = 0; round < 202; round++) {
      settle();
      for (int turn = 0; turn < size; turn++, barrier.wait()) {
        if (turn != index) continue;
        samples[round % 2].push_back(microsecondsOf([&] {
          for (int done = 0; done < calls; done++) enqueue(round % 2);
        }));
      }
    }
    settle();
    return {median(samples[0]) * 1000 / calls, median(samples[1]) * 1000 / calls};
  }
};

void measure(Rank& rank, bool prints) {
  std::vector<Point> points;
  for (bool inWindows : {false, true}) {
    for (int kind = AllReduce; kind <= (inWindows ? ReduceScatter : Scatter); kind++) {
      for (size_t bytes = smallest; bytes <= largest; bytes *= 4) points.push_back({Kind(kind), inWindows, bytes});
    }
  }
  // NCCL's eager calls cost more once a communicator has been captured, so they all come first.
  for (Point& point : points) point.eagerUs = rank.timeEager(point);
  auto emptyNs = rank.timeHost(0, 2000), smallNs = rank.timeHost(256, 50);
  if (prints) std::puts("# collective   buffers      bytes   eager_us   graph_us");
  for (const Point& point : points) {
    double graphUs = rank.timeGraph(point);
    if (!prints) continue;
    const char* buffers = point.inWindows ? "window" : "plain";
    std::printf("%-14s %-7s %10zu %10.2f %10.2f\n", names[point.kind], buffers, point.bytes, point.eagerUs, graphUs);
  }
  if (!prints) return;
  std::printf("host_ns empty %.1f %.1f\nhost_ns small %.1f %.1f\n", emptyNs[0], emptyNs[1], smallNs[0], smallNs[1]);
}

int main(int argc, char** argv) {
  int size = argc == 2 ? std::atoi(argv[1]) : 0, gpus = 0;
  if (size < 2 || size > 8) return std::fputs("usage: nccl_loop RANKS, from 2 to 8\n", stderr), 2;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) return std::fputs("skipped: no GPU\n", stderr), 77;
  if (gpus < size) {
    setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
    setenv("NCCL_MAX_CTAS", std::to_string(128 / ((size + gpus - 1) / gpus)).c_str(), 0);
  }

  std::vector<int> devices(size);
  std::vector<cudaStream_t> streams(size);
  // The streams come before NCCL's, so that no two of them share a hardware queue.
  for (int index = 0; index < size; index++) {
    CHECK(cudaSetDevice(devices[index] = index % gpus));
    CHECK(cudaStreamCreateWithFlags(&streams[index], cudaStreamNonBlocking));
  }
  std::vector<ncclComm_t> comms(size);
  CHECK(ncclCommInitAll(comms.data(), size, devices.data()));
  std::printf("# %d ranks on %d GPU%s\n", size, std::min(size, gpus), gpus == 1 ? "" : "s");

  Barrier barrier(size);
  std::vector<double> times(size);
  std::vector<std::thread> threads;
  for (int index = 0; index < size; index++) {
    threads.emplace_back([&, index] {
      CHECK(cudaSetDevice(devices[index]));
      Rank rank(index, comms[index], streams[index], barrier, times);
      measure(rank, index == 0);
    });
  }
  for (std::thread& thread : threads) thread.join();
}
