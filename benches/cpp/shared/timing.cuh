// The clock. Each rank has a thread, and all come to each function together.

#pragma once

#include <algorithm>
#include <array>
#include <barrier>
#include <functional>

#include "ranks.cuh"

// Microseconds per call, over the samples.
struct Micros {
  float median, min, max;
};

class Clock {
 public:
  explicit Clock(int ranks) : barrier(ranks), samples(ranks) {}

  // Waits until no rank has work on the GPU.
  void settle(const Rank& rank) {
    CUDA(cudaStreamSynchronize(rank.stream));
    SYMFUSE(symfuseCommGetAsyncError(rank.comm));
    barrier.arrive_and_wait();
  }

  // Replays a graph of `calls` calls between events, after an untimed replay. Each sample is its slowest rank's.
  Micros time(const Rank& rank, int calls, const std::function<void()>& enqueue) {
    std::array<cudaEvent_t, SAMPLES + 1> events;
    for (cudaEvent_t& event : events) CUDA(cudaEventCreate(&event));
    cudaGraph_t captured;
    CUDA(cudaStreamBeginCapture(rank.stream, cudaStreamCaptureModeThreadLocal));
    for (int call = 0; call < calls; call++) enqueue();
    CUDA(cudaStreamEndCapture(rank.stream, &captured));
    barrier.arrive_and_wait();

    cudaGraphExec_t graph;
    CUDA(cudaGraphInstantiate(&graph, captured, 0));
    CUDA(cudaGraphUpload(graph, rank.stream));
    settle(rank);
    for (cudaEvent_t event : events) {
      CUDA(cudaGraphLaunch(graph, rank.stream));
      CUDA(cudaEventRecord(event, rank.stream));
    }
    CUDA(cudaStreamSynchronize(rank.stream));
    for (int sample = 0; sample < SAMPLES; sample++) {
      CUDA(cudaEventElapsedTime(&samples[rank.index][sample], events[sample], events[sample + 1]));
    }
    settle(rank);

    Samples slowest{};
    for (const Samples& millis : samples) {
      for (int sample = 0; sample < SAMPLES; sample++) {
        slowest[sample] = std::max(slowest[sample], millis[sample] * 1000 / calls);
      }
    }
    std::sort(slowest.begin(), slowest.end());
    for (cudaEvent_t event : events) CUDA(cudaEventDestroy(event));
    CUDA(cudaGraphExecDestroy(graph));
    CUDA(cudaGraphDestroy(captured));
    barrier.arrive_and_wait();
    return {slowest[SAMPLES / 2], slowest.front(), slowest.back()};
  }

 private:
  static constexpr int SAMPLES = 7;
  using Samples = std::array<float, SAMPLES>;

  std::barrier<> barrier;
  std::vector<Samples> samples;
};
