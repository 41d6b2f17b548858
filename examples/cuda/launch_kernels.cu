// Loads symfuse's ready-made all-reduce with cuModuleLoad, and launches it on the program's own window.
// Usage: launch_kernels RANKS symfuse.sm_90.ptx

#include <symfuse_kernels.h>

#include "ranks.cuh"

struct State {
  ncclDevComm nccl;
  Symmetric<float> data;
  CUfunction allReduce;
  symfuseFaults faults;
  symfuseDevComm comm;
  symfuseWindow window;
};

int main(int argc, char** argv) {
  if (argc != 3) fail("usage: launch_kernels RANKS symfuse.sm_90.ptx");
  constexpr uint64_t blocks = 8, count = 1'000'003, timeoutNs = 10'000'000'000;
  Ranks ranks(argc, argv);
  std::vector<State> states(ranks.size());
  ranks.each([&](Rank& rank) {
    State& own = states[rank.index];
    own.nccl = rank.createDevComm(blocks);
    own.data = Symmetric<float>(rank, count);
    own.data.fill([&](size_t index) { return input(rank.index, index); });

    CUmodule module;
    CHECK(cuModuleLoad(&module, argv[2]));
    CHECK(cuModuleGetFunction(&own.allReduce, module, "symfuse_pull_sum_f32"));
    CHECK(symfuseFaultsCreate(&own.faults));
    CHECK(symfuseDevCommInit(&own.comm, own.nccl, own.faults, timeoutNs));
    CHECK(symfuseWindowInit(&own.window, own.data.window, own.data.bytes(), own.nccl.lsaSize));
  });

  ranks.each([&](Rank& rank) {
    State& own = states[rank.index];
    symfusePull pull = {{own.window, 0}, {own.window, 0}, count, symfuseShared | symfuseToAll, 0};
    void* arguments[] = {&own.comm, &pull};
    CHECK(cuLaunchKernel(own.allReduce, blocks, 1, 1, 512, 1, 1, 0, rank.stream, arguments, nullptr));
    CHECK(cuStreamSynchronize(rank.stream));
    if (own.faults.record->kind) fail("rank " + std::to_string(own.faults.record->details[0]) + " did not come");
    own.data.expect("the sum", [&](size_t index) { return sumOfInputs(rank.size, index); });
  });
  ranks.each([&](Rank& rank) {
    symfuseFaultsDestroy(&states[rank.index].faults);
    CHECK(ncclDevCommDestroy(rank.nccl, &states[rank.index].nccl));
  });
  std::printf("%zu ranks have the right sums\n", ranks.size());
}
