// Calls libsymfuse.so on the program's own communicators: a reduce-scatter and an all-gather, in place.
// Usage: call_collectives [RANKS]

#include <symfuse.h>

#include "ranks.cuh"

void check(symfuseResult_t result) {
  if (result != symfuseSuccess) fail(symfuseGetLastError());
}

int main(int argc, char** argv) {
  constexpr size_t share = 250'001;
  Ranks ranks(argc, argv);
  // With one rank in each process, this is symfuseCommCreate(&comm, nccl, nullptr).
  std::vector<ncclComm_t> nccl;
  for (Rank& rank : ranks) nccl.push_back(rank.nccl);
  std::vector<symfuseComm_t> comms(ranks.size());
  check(symfuseCommCreateAll(comms.data(), nccl.data(), ranks.size(), nullptr));

  std::vector<Symmetric<float>> data(ranks.size());
  ranks.each([&](Rank& rank) {
    Symmetric<float>& own = data[rank.index] = Symmetric<float>(rank, rank.size * share);
    own.fill([&](size_t index) { return input(rank.index, index); });
    // Without this, the results are the same and the data is staged.
    check(symfuseCommAddWindow(comms[rank.index], own.data, own.bytes(), own.window));
  });

  ranks.each([&](Rank& rank) {
    symfuseComm_t comm = comms[rank.index];
    float *all = data[rank.index].data, *mine = all + rank.index * share;
    check(symfuseReduceScatter(all, mine, share, ncclFloat32, ncclSum, comm, rank.stream));
    check(symfuseAllGather(mine, all, share, ncclFloat32, comm, rank.stream));
    CHECK(cudaStreamSynchronize(rank.stream));
    data[rank.index].expect("the sum", [&](size_t index) { return sumOfInputs(rank.size, index); });
  });
  for (symfuseComm_t comm : comms) check(symfuseCommDestroy(comm));
  std::printf("%zu ranks have the right sums\n", ranks.size());
}
