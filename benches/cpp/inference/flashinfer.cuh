// FlashInfer's fused all-reduce, for ranks that share a GPU.

#pragma once

#include "shape.cuh"

// A process has one at most.
class FlashInfer {
 public:
  // `ONE_SHOT_EARLY` lets the next kernel start before this one has heard from its peers.
  enum Mode { ONE_SHOT, ONE_SHOT_EARLY, TWO_SHOT };

  explicit FlashInfer(int ranks);

  bool can_run(Mode mode, Shape shape) const;
  void enqueue(Mode mode, Shape shape, Operands operands, int rank, cudaStream_t stream) const;

 private:
  std::vector<void**> workspaces;
};
