// Each family of ready-made kernels, launched as symfuse_kernels.h describes it.
// Usage: entries RANKS symfuse.sm_90.ptx symfuse_fused.sm_90.ptx

#include <symfuse_kernels.h>

#include <map>

#include "norm.cuh"

constexpr uint32_t blocks = 4, threads = 512, boardSlots = 64;
constexpr uint64_t share = 5003, shareBytes = share * sizeof(float);

struct State {
  Rank rank;
  ncclDevComm nccl;
  symfuseFaults faults;
  symfuseDevComm comm;
  std::map<std::string, CUfunction> entries;
  Symmetric<float> from, to;
  Symmetric<__nv_bfloat16> narrow, sums;
  NormBuffers norm;
  std::map<void*, symfuseWindow> windows;

  template <typename T> void learn(const Symmetric<T>& buffer) {
    CHECK(symfuseWindowInit(&windows[buffer.data], buffer.window, buffer.bytes(), nccl.lsaSize));
  }

  template <typename T> symfuseSymPtr at(const Symmetric<T>& buffer, uint64_t offset = 0) {
    return {windows.at(buffer.data), offset};
  }

  template <typename Call>
  void launch(const std::string& name, Call call, uint32_t grid = blocks, uint32_t shared = 0, uint64_t scalar = 0) {
    void* arguments[] = {&comm, &call, &scalar};
    CUfunction entry = entries.at("symfuse_" + name);
    CHECK(cuLaunchKernel(entry, grid, 1, 1, threads, 1, 1, shared, rank.stream, arguments, nullptr));
    CHECK(cuStreamSynchronize(rank.stream));
  }
};

uint64_t address(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

void load(State& own, const char* file) {
  CUmodule module;
  unsigned count;
  CHECK(cuModuleLoad(&module, file));
  CHECK(cuModuleGetFunctionCount(&count, module));
  std::vector<CUfunction> functions(count);
  CHECK(cuModuleEnumerateFunctions(functions.data(), count, module));
  for (CUfunction function : functions) {
    const char* name;
    CHECK(cuFuncGetName(&name, function));
    own.entries[name] = function;
  }
}

void setUp(State& own, char** files) {
  const Rank& rank = own.rank;
  load(own, files[0]);
  load(own, files[1]);
  own.nccl = rank.createDevComm(blocks);
  CHECK(symfuseFaultsCreate(&own.faults));
  CHECK(symfuseDevCommInit(&own.comm, own.nccl, own.faults, 2'000'000'000));

  Symmetric<uint8_t> mailboxes(rank, symfuseMailboxBytes(blocks, rank.size, threads, boardSlots));
  mailboxes.fill([](size_t) { return 0; });
  own.learn(mailboxes);
  CHECK(symfuseDevCommSetMailboxes(&own.comm, own.at(mailboxes).window, threads, boardSlots));

  own.learn(own.from = Symmetric<float>(rank, rank.size * share));
  own.learn(own.to = Symmetric<float>(rank, rank.size * share));
  own.learn(own.sums = Symmetric<__nv_bfloat16>(rank, 1 << 16));
  own.narrow = Symmetric<__nv_bfloat16>(rank, share);
  own.norm = NormBuffers(rank);
  own.learn(own.norm.in);
}

void moveAndReduce(State& own, int step) {
  constexpr float untouched = -1;
  int ranks = own.rank.size, rank = own.rank.index;
  uint64_t from = address(own.from.data), to = address(own.to.data), all = ranks * share;
  auto sum = [&](size_t index) { return sumOfInputs(ranks, index); };
  auto ownSum = [&](size_t index) { return index < share ? sum(rank * share + index) : untouched; };
  own.to.fill([&](size_t) { return untouched; });

  switch (step) {
    case 0:
      own.launch("pull_sum_f32", symfusePull{own.at(own.from, rank * shareBytes), own.at(own.to), share, 0, 0});
      return own.to.expect("a pulled reduce-scatter", ownSum);
    case 1:
    case 2:
      own.launch("push_sum_f32", symfusePush{from, to, all, 0, 0, 0, 0, uint32_t(step)});
      return own.to.expect("a pushed all-reduce", sum);
    case 3:
      own.launch("push_sum_f32", symfusePush{from, to, share, shareBytes, 0, 0, 0, 0});
      return own.to.expect("a pushed reduce-scatter", ownSum);
    case 4:
      own.launch("push_copy_u8", symfusePush{from, to, shareBytes, shareBytes, shareBytes, 0, symfuseEveryRank, 0});
      return own.to.expect("an all-to-all", [&](size_t index) { return input(index / share, rank * share + index % share); });
    case 5:
      own.launch("parts_copy_u8", symfuseParts{from, 0, own.at(own.to, rank * shareBytes), 0, shareBytes, shareBytes, 1,
                                               symfuseFenced | symfuseToAll});
      return own.to.expect("an all-gather", [&](size_t index) { return input(index / share, index % share); });
    case 6:
      own.launch("parts_divide_f32", symfuseParts{from, 0, symfuseLocalPtr(own.to.data), 0, all, all, 1, 0}, blocks, 0, 4);
      return own.to.expect("a division", [&](size_t index) { return input(rank, index) / 4; });
    case 7:
      own.launch("scaled_sum_f32_bf16",
                 symfuseScaledSum{own.at(own.from, rank * shareBytes), address(own.narrow.data), share, 0.5f, 0});
      return own.narrow.expect("a scaled sum", [&](size_t index) { return ownSum(index) / 2; });
  }
}

void normalise(State& own, const std::string& route) {
  const NormBuffers& buffers = own.norm;
  symfuseNorm norm = {};
  norm.input = own.at(buffers.in);
  norm.sums = own.at(own.sums);
  norm.residual = address(buffers.residual.data);
  norm.weight = address(buffers.weight.data);
  norm.output = address(buffers.output.data);
  norm.tokens = buffers.tokens;
  norm.hidden = buffers.hidden;
  norm.epsilon = buffers.epsilon;
  norm.shots = 1;
  uint32_t grid = symfuseNormLayOut(&norm, blocks, own.rank.size), shared = symfuseRowSharedBytes;
  uint32_t segments = (norm.hidden + symfuseSegment - 1) / symfuseSegment, segmentBytes = 2 * symfuseSegment;
  if (route.rfind("push", 0) == 0) shared += norm.perBlock * segments * segmentBytes;
  if (route.rfind("spread", 0) == 0) {
    norm.perBlock = (norm.tokens * segments + blocks - 1) / blocks;
    norm.rowWarps = 8;
    grid = blocks;
    shared = norm.perBlock * segmentBytes;
  }
  if (route.rfind("local", 0) == 0) buffers.in.fill([&](size_t index) { return sumOfInputs(own.rank.size, index); });
  own.launch(route + "_rms_norm_bf16", norm, grid, shared);
  buffers.expectOutput(route, own.rank.size);
}

int main(int argc, char** argv) {
  if (argc != 4) fail("usage: entries RANKS symfuse.sm_90.ptx symfuse_fused.sm_90.ptx");
  Ranks ranks(argc, argv);
  std::vector<State> states(ranks.size());
  auto each = [&](auto work) { ranks.each([&](Rank& rank) { work(states[rank.index]); }); };
  for (Rank& rank : ranks) states[rank.index].rank = rank;
  each([&](State& own) { setUp(own, argv + 2); });
  each([&](State& own) { own.from.fill([&](size_t index) { return input(own.rank.index, index); }); });

  for (int step = 0; step < 8; step++) each([&](State& own) { moveAndReduce(own, step); });
  for (std::string route : {"pull", "pair", "push", "spread", "local"}) {
    for (std::string alignment : {"", "_aligned"}) {
      if (route == "pair" && ranks.size() != 2) continue;
      each([&](State& own) { own.norm.reset(own.rank); });
      each([&](State& own) { normalise(own, route + alignment); });
    }
  }

  State& alone = states[0];
  CHECK(cudaSetDevice(alone.rank.device));
  if (alone.faults.record->kind != 0) fail("a kernel failed");
  alone.launch("pull_sum_f32", symfusePull{alone.at(alone.from), alone.at(alone.to), share, 0, 0});
  if (alone.faults.record->kind != symfuseFaultTimeout || alone.faults.record->details[0] == 0) fail("no peer is missed");
  each([&](State& own) { CHECK(ncclDevCommDestroy(own.rank.nccl, &own.nccl)); });
  std::puts("all families are right");
}
