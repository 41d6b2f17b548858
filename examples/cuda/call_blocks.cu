// Calls a primitive from the program's own kernel, linked at build time.
// Usage: call_blocks [RANKS]

#include "all_reduce_kernel.cu"
#include "ranks.cuh"

int main(int argc, char** argv) {
  constexpr size_t blocks = 8, share = 10'001;
  Ranks ranks(argc, argv);
  std::vector<ncclDevComm> comms(ranks.size());
  std::vector<Symmetric<float>> data(ranks.size());
  ranks.each([&](Rank& rank) {
    comms[rank.index] = rank.createDevComm(blocks);
    data[rank.index] = Symmetric<float>(rank, blocks * rank.size * share);
    data[rank.index].fill([&](size_t index) { return input(rank.index, index); });
  });

  ranks.each([&](Rank& rank) {
    allReduce<<<blocks, 512, 0, rank.stream>>>(comms[rank.index], data[rank.index].window, share);
    CHECK(cudaGetLastError());
    data[rank.index].expect("the sum", [&](size_t index) { return sumOfInputs(rank.size, index); });
  });
  ranks.each([&](Rank& rank) { CHECK(ncclDevCommDestroy(rank.nccl, &comms[rank.index])); });
  std::printf("%zu ranks have the right sums\n", ranks.size());
}
