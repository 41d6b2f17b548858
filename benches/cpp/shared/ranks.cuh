// Ranks that share GPU 0, with their communicators and windows.

#pragma once

#include <dlfcn.h>
#include <nccl.h>
#include <symfuse.h>

#include <thread>

#include "common.cuh"

#define SYMFUSE(call) \
  do { \
    if (call) fail(std::string(#call ": ") + symfuseGetLastError()); \
  } while (false)

// NCCL is loaded at run time, so that it is the same file as in the rest of the benchmark.
inline void* nccl_symbol(const char* name) {
  const char* named = std::getenv("SYMFUSE_NCCL");
  static void* library = dlopen(named && *named ? named : "libnccl.so.2", RTLD_NOW);
  void* symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) fail(std::string(dlerror()) + "; name NCCL 2.30.3 or later in SYMFUSE_NCCL");
  return symbol;
}

#define NCCL_FUNCTION(name) reinterpret_cast<decltype(&name)>(nccl_symbol(#name))
#define NCCL(name, ...) \
  do { \
    if (NCCL_FUNCTION(name)(__VA_ARGS__)) fail(std::string(#name ": ") + NCCL_FUNCTION(ncclGetLastError)(nullptr)); \
  } while (false)

struct Rank {
  int index;
  ncclComm_t nccl;
  symfuseComm_t comm;
  cudaStream_t stream;
};

// As `symfuse::prepare_shared_gpu`, before CUDA starts.
inline void prepare_shared_gpu(int ranks) {
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", false);
  setenv("CUDA_MODULE_LOADING", "EAGER", false);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
  setenv("NCCL_MAX_CTAS", std::to_string(block_budget(ranks)).c_str(), false);
  setenv("NCCL_SOCKET_IFNAME", "lo", false);
  setenv("NCCL_IB_DISABLE", "1", false);
  // Standard output is for the results.
  setenv("NCCL_DEBUG_FILE", "/dev/stderr", false);
}

inline std::vector<Rank> create_ranks(int size) {
  std::vector<ncclComm_t> nccl(size);
  NCCL(ncclCommInitAll, nccl.data(), size, std::vector<int>(size, 0).data());
  symfuseConfig_t config = SYMFUSE_CONFIG_INITIALIZER;
  config.timeoutMs = 15'000;
  std::vector<symfuseComm_t> comms(size);
  SYMFUSE(symfuseCommCreateAll(comms.data(), nccl.data(), size, &config));

  std::vector<Rank> ranks;
  for (int index = 0; index < size; index++) {
    ranks.push_back({index, nccl[index], comms[index], nullptr});
    CUDA(cudaStreamCreateWithFlags(&ranks.back().stream, cudaStreamNonBlocking));
  }
  return ranks;
}

// Runs `work` for all ranks at once.
inline void on_each(const std::vector<Rank>& ranks, const auto& work) {
  std::vector<std::jthread> threads;
  for (const Rank& rank : ranks) threads.emplace_back([&work, &rank] { work(rank); });
}

// A window of NCCL's for each rank, which symfuse is told of.
template <typename T>
std::vector<T*> create_windows(const std::vector<Rank>& ranks, size_t count) {
  const size_t bytes = count * sizeof(T);
  std::vector<T*> memory(ranks.size());
  std::vector<ncclWindow_t> windows(ranks.size());
  for (T*& own : memory) NCCL(ncclMemAlloc, reinterpret_cast<void**>(&own), bytes);
  NCCL(ncclGroupStart);
  for (const Rank& rank : ranks) {
    NCCL(ncclCommWindowRegister, rank.nccl, memory[rank.index], bytes, &windows[rank.index], NCCL_WIN_COLL_SYMMETRIC);
  }
  NCCL(ncclGroupEnd);
  for (const Rank& rank : ranks) {
    SYMFUSE(symfuseCommAddWindow(rank.comm, memory[rank.index], bytes, windows[rank.index]));
  }
  return memory;
}
