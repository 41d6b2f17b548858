// Seeded tokens and routes, and the check of their sums.

#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "../shared/ranks.cuh"
#include "layer.cuh"

constexpr int THREADS = 256;

// Whole numbers from -8 to 8, whose sums are exact in any order. A block has a row.
__global__ void fill_rows(bf16* rows, uint64_t seed) {
  for (size_t column = threadIdx.x; column < HIDDEN; column += THREADS) {
    const size_t element = size_t(blockIdx.x) * HIDDEN + column;
    uint64_t bits = (seed << 40 | element) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15;
    rows[element] = float(int((bits >> 32) % 17) - 8);
  }
}

// A token comes back once from each rank that it went to. A block has a token.
__global__ void count_wrong(Batch batch, const int* destinations, unsigned* wrong) {
  for (size_t column = threadIdx.x; column < HIDDEN; column += THREADS) {
    const size_t element = size_t(blockIdx.x) * HIDDEN + column;
    const float sum = float(batch.tokens[element]) * destinations[blockIdx.x];
    if (float(batch.output[element]) != sum) atomicAdd(wrong, 1);
  }
}

// All ranks' buffers, for up to `most_tokens` on each.
class Workload {
 public:
  std::vector<Batch> batches;
  std::vector<Rows> plain, windows;

  Workload(const std::vector<Rank>& ranks, int most_tokens) : wrong(zeros<unsigned>(1)) {
    const size_t rows = ranks.size() * most_tokens;
    const auto data = create_windows<bf16>(ranks, rows * HIDDEN);
    const auto ids = create_windows<int>(ranks, rows * TOP_K);
    const auto weights = create_windows<float>(ranks, rows * TOP_K);
    for (const Rank& rank : ranks) {
      add_batch(rank.index, ranks.size(), most_tokens);
      plain.push_back({zeros<bf16>(rows * HIDDEN), zeros<int>(rows * TOP_K), zeros<float>(rows * TOP_K)});
      windows.push_back({data[rank.index], ids[rank.index], weights[rank.index]});
    }
  }

  // A dispatch reads each token once and writes it once for each destination, and a combine does the reverse.
  size_t bytes_moved(int tokens) const {
    size_t rows = 0;
    for (const auto& own : destinations) rows += std::accumulate(own.begin(), own.begin() + tokens, tokens);
    return 2 * rows * HIDDEN * sizeof(bf16);
  }

  // The rows too, so that no contender lives on what an earlier one has sent. It waits for the GPU.
  void poison(const std::vector<Rows>& rows, int tokens) const {
    const size_t bytes = size_t(tokens) * HIDDEN * sizeof(bf16);
    for (const Batch& batch : batches) CUDA(cudaMemset(batch.output, 0xff, bytes));
    for (const Rows& own : rows) {
      CUDA(cudaMemset(own.data, 0xff, rows.size() * bytes));
      CUDA(cudaMemset(own.ids, 0xff, rows.size() * tokens * TOP_K * sizeof(int)));
    }
    CUDA(cudaDeviceSynchronize());
  }

  // Among all ranks' sums, in this check and any before it.
  unsigned wrong_elements(int tokens) const {
    for (size_t rank = 0; rank < batches.size(); rank++) {
      count_wrong<<<tokens, THREADS>>>(batches[rank], destinations_on_gpu[rank], wrong);
      CUDA(cudaGetLastError());
    }
    unsigned count;
    CUDA(cudaMemcpy(&count, wrong, sizeof count, cudaMemcpyDeviceToHost));
    return count;
  }

 private:
  // How many ranks each token of each rank goes to.
  std::vector<std::vector<int>> destinations;
  std::vector<int*> destinations_on_gpu;
  unsigned* wrong;

  // Each token picks distinct experts, uniformly.
  void add_batch(int rank, int ranks, int tokens) {
    std::minstd_rand random(rank + 1);
    std::vector<int> experts(EXPERTS), ids, counts;
    std::iota(experts.begin(), experts.end(), 0);
    for (int token = 0; token < tokens; token++) {
      std::ranges::shuffle(experts, random);
      std::set<int> owners;
      for (int pick = 0; pick < TOP_K; pick++) {
        ids.push_back(experts[pick]);
        owners.insert(experts[pick] / (EXPERTS / ranks));
      }
      counts.push_back(owners.size());
    }
    const size_t elements = size_t(tokens) * HIDDEN;
    const std::vector<float> weights(ids.size(), 1.0f / TOP_K);
    batches.push_back({zeros<bf16>(elements), zeros<bf16>(elements), upload(ids), upload(weights)});
    fill_rows<<<tokens, THREADS>>>(batches.back().tokens, rank);
    CUDA(cudaGetLastError());
    destinations.push_back(counts);
    destinations_on_gpu.push_back(upload(counts));
  }
};
