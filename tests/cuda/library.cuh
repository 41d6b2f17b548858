// Ranks of libsymfuse.so, for programs that each play one of several cases.

#pragma once

#include <symfuse.h>

#include <cstring>
#include <map>

#include "ranks.cuh"

inline void check(symfuseResult_t result) {
  if (result != symfuseSuccess) fail(symfuseGetLastError());
}

inline void expectError(symfuseResult_t result, symfuseResult_t status, const char* words) {
  if (result == status && std::strstr(symfuseGetLastError(), words)) return;
  fail(std::string("expected `") + words + "`, and got " + std::to_string(result) + ": " + symfuseGetLastError());
}

inline Ranks ranksOf(int size) {
  std::string text = std::to_string(size);
  char* arguments[] = {nullptr, text.data()};
  return Ranks(2, arguments);
}

inline symfuseConfig_t configOf(bool recoverable, uint64_t timeoutMs = 20'000) {
  symfuseConfig_t config = SYMFUSE_CONFIG_INITIALIZER;
  config.timeoutMs = timeoutMs;
  config.recoverable = recoverable;
  return config;
}

struct Job {
  Ranks ranks;
  std::vector<symfuseComm_t> comms;

  Job(int size, symfuseConfig_t config) : ranks(ranksOf(size)), comms(size) {
    std::vector<ncclComm_t> nccl;
    for (Rank& rank : ranks) nccl.push_back(rank.nccl);
    check(symfuseCommCreateAll(comms.data(), nccl.data(), size, &config));
  }

  // A buffer from cudaMalloc for each rank, with its inputs.
  std::vector<Symmetric<float>> plain(size_t count) {
    std::vector<Symmetric<float>> buffers(ranks.size());
    ranks.each([&](Rank& rank) {
      Symmetric<float>& own = buffers[rank.index];
      own.count = count, own.stream = rank.stream;
      CHECK(cudaMalloc(&own.data, own.bytes()));
      own.fill([&](size_t index) { return input(rank.index, index); });
    });
    return buffers;
  }

  symfuseResult_t sum(int rank, const float* send, float* recv, size_t count, cudaStream_t stream) {
    return symfuseAllReduce(send, recv, count, ncclFloat32, ncclSum, comms[rank], stream);
  }

  symfuseResult_t sum(int rank, const Symmetric<float>& data) {
    return sum(rank, data.data, data.data, data.count, data.stream);
  }

  // Each call after the first multiplies by the number of ranks.
  void expectSums(const Symmetric<float>& data, float times = 1) {
    data.expect("the sum", [&](size_t index) { return times * sumOfInputs(ranks.size(), index); });
  }

  void destroy() {
    for (symfuseComm_t comm : comms) check(symfuseCommDestroy(comm));
  }
};

template <typename Record> cudaGraphExec_t capture(cudaStream_t stream, Record record) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  record();
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&executable, graph));
  CHECK(cudaGraphDestroy(graph));
  CHECK(cudaGraphUpload(executable, stream));
  CHECK(cudaStreamSynchronize(stream));
  return executable;
}

inline void expectPoison(const Symmetric<float>& data) {
  for (float value : data.read()) {
    if (value == value) fail("a failed call has left " + std::to_string(value));
  }
}

// Ends a case whose communicators can no longer be destroyed.
[[noreturn]] inline void pass() { fail("as expected", 0); }

inline int play(int argc, char** argv, std::map<std::string, void (*)()> cases) {
  if (argc != 2 || !cases.count(argv[1])) fail("the argument is the name of a case");
  cases[argv[1]]();
  return 0;
}
