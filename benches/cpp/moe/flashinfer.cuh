// FlashInfer's one-sided dispatch and combine, for ranks that share a GPU.

#pragma once

#include <functional>

#include "layer.cuh"

// Enqueues one rank's dispatch and combine.
using RoundTrip = std::function<void(int rank, cudaStream_t stream)>;

// It has a block for each token, and all that wait must be resident. A kernel that starts early takes room too.
constexpr bool flashinfer_fits(int ranks, int tokens, bool starts_early) {
  return ranks * tokens <= (starts_early ? 128 : 512);
}

// It allocates, so no kernel may be waiting. The few flags that it takes stay until the program ends.
RoundTrip set_up_flashinfer(const std::vector<Batch>& batches, const std::vector<Rows>& rows, int tokens,
                            bool starts_early);
