// What a program has before it adopts symfuse: NCCL communicators, streams and windows.

#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <nccl.h>
#include <nccl_device.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

[[noreturn]] inline void fail(const std::string& why, int status = 1) {
  std::fflush(stdout);
  std::fprintf(stderr, "%s\n", why.c_str());
  // Other ranks' kernels may be waiting, and a normal exit would wait for them.
  std::_Exit(status);
}

// Zero is success in every API here.
#define CHECK(call) \
  if (auto status = (call)) fail(std::string(#call) + " returned " + std::to_string(status))

struct Rank {
  int index, size, device;
  ncclComm_t nccl;
  cudaStream_t stream;

  ncclDevComm createDevComm(int barriers) const {
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.lsaBarrierCount = barriers;
    ncclDevComm comm;
    CHECK(ncclDevCommCreate(nccl, &requirements, &comm));
    return comm;
  }
};

// Returns how many there are.
inline int prepareToShareGpus() {
  // Only ranks that share a GPU need these.
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
  setenv("NCCL_MAX_CTAS", "16", 0);
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) fail("skipped: no GPU", 77);
  return gpus;
}

// As many ranks as the first argument says, or two. With too few GPUs they share them.
struct Ranks : std::vector<Rank> {
  Ranks(int argc, char** argv) {
    int size = argc > 1 ? std::atoi(argv[1]) : 2, gpus = prepareToShareGpus();
    if (size < 1 || size > 8) fail("the first argument is the number of ranks, from 1 to 8");

    std::vector<int> devices;
    for (int index = 0; index < size; index++) devices.push_back(index % gpus);
    std::vector<ncclComm_t> comms(size);
    CHECK(ncclCommInitAll(comms.data(), size, devices.data()));
    for (int index = 0; index < size; index++) push_back({index, size, devices[index], comms[index], nullptr});
    each([](Rank& rank) { CHECK(cudaStreamCreateWithFlags(&rank.stream, cudaStreamNonBlocking)); });
  }

  Ranks(const Ranks&) = delete;

  ~Ranks() {
    each([](Rank& rank) { CHECK(ncclCommDestroy(rank.nccl)); });
  }

  // Runs `work` for all ranks at once. On a shared GPU, allocating or loading waits for every kernel,
  // so that and the launches go in separate calls.
  template <typename Work> void each(Work work) {
    std::vector<std::thread> threads;
    for (Rank& rank : *this) {
      threads.emplace_back([&work, own = &rank] {
        CHECK(cudaSetDevice(own->device));
        work(*own);
      });
    }
    for (std::thread& thread : threads) thread.join();
  }
};

// A registered window. It lives until the program ends.
template <typename T> struct Symmetric {
  T* data = nullptr;
  size_t count = 0;
  ncclWindow_t window = nullptr;
  cudaStream_t stream = nullptr;

  Symmetric() = default;

  Symmetric(const Rank& rank, size_t count) : count(count), stream(rank.stream) {
    CHECK(ncclMemAlloc(reinterpret_cast<void**>(&data), bytes()));
    CHECK(ncclCommWindowRegister(rank.nccl, data, bytes(), &window, NCCL_WIN_COLL_SYMMETRIC));
  }

  size_t bytes() const { return count * sizeof(T); }

  template <typename Value> void fill(Value at) const {
    std::vector<T> values(count);
    for (size_t index = 0; index < count; index++) values[index] = T(at(index));
    CHECK(cudaMemcpyAsync(data, values.data(), bytes(), cudaMemcpyDefault, stream));
    CHECK(cudaStreamSynchronize(stream));
  }

  std::vector<T> read() const {
    std::vector<T> values(count);
    CHECK(cudaStreamSynchronize(stream));
    CHECK(cudaMemcpyAsync(values.data(), data, bytes(), cudaMemcpyDefault, stream));
    CHECK(cudaStreamSynchronize(stream));
    return values;
  }

  template <typename Value> void expect(const std::string& what, Value at) const {
    std::vector<T> values = read();
    for (size_t index = 0; index < count; index++) {
      float found = float(values[index]), right = float(T(at(index)));
      if (found == right) continue;
      fail(what + ": element " + std::to_string(index) + " is " + std::to_string(found) + ", not " +
           std::to_string(right));
    }
  }
};

// Small whole numbers, whose sums are exact in any order.
inline float input(int rank, size_t index) { return float((index * 7 + rank * 3) % 13); }

inline float sumOfInputs(int ranks, size_t index) {
  float sum = 0;
  for (int rank = 0; rank < ranks; rank++) sum += input(rank, index);
  return sum;
}
