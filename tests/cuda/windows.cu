// Windows that differ between the ranks, or are gone, give the right sum or an error that names them.

#include "library.cuh"

constexpr size_t count = 1 << 20, bytes = count * sizeof(float);

// Registers a window for each rank, `offset` bytes further into its allocation on each next one.
std::vector<Symmetric<float>> windows(Job& job, size_t offset = 0) {
  std::vector<Symmetric<float>> all(job.ranks.size());
  job.ranks.each([&](Rank& rank) {
    Symmetric<float>& own = all[rank.index];
    char* memory;
    CHECK(ncclMemAlloc(reinterpret_cast<void**>(&memory), bytes + offset));
    own.data = reinterpret_cast<float*>(memory + rank.index * offset), own.count = count, own.stream = rank.stream;
    CHECK(ncclCommWindowRegister(rank.nccl, own.data, bytes, &own.window, NCCL_WIN_COLL_SYMMETRIC));
    own.fill([&](size_t index) { return input(rank.index, index); });
  });
  return all;
}

void add(Job& job, int rank, const Symmetric<float>& data) {
  check(symfuseCommAddWindow(job.comms[rank], data.data, bytes, data.window));
}

void expectMismatch(Job& job, std::vector<Symmetric<float>> data) {
  job.ranks.each([&](Rank& rank) {
    check(job.sum(rank.index, data[rank.index]));
    expectPoison(data[rank.index]);
    expectError(symfuseCommGetAsyncError(job.comms[rank.index]), symfuseInvalidUsage, "must pass the same window");
  });
  for (symfuseComm_t comm : job.comms) symfuseCommDestroy(comm);
}

void offsets() {
  Job job(2, configOf(true));
  auto data = windows(job, 2 << 20);
  for (int rank : {0, 1}) add(job, rank, data[rank]);
  expectMismatch(job, data);
}

void orders() {
  Job job(2, configOf(true));
  std::vector<Symmetric<float>> both[] = {windows(job), windows(job)};
  for (int rank : {0, 1}) add(job, rank, both[rank][rank]), add(job, rank, both[1 - rank][rank]);
  job.ranks.each([&](Rank& rank) {
    check(job.sum(rank.index, both[0][rank.index]));
    job.expectSums(both[0][rank.index]);
  });
  expectMismatch(job, {both[0][0], both[1][1]});
}

void reuse() {
  Job job(2, configOf(false));
  auto data = windows(job);
  for (int rank : {0, 1}) add(job, rank, data[rank]);
  job.ranks.each([&](Rank& rank) { CHECK(ncclCommWindowDeregister(rank.nccl, data[rank.index].window)); });
  // NCCL maps this one where the first was.
  auto next = windows(job);
  job.ranks.each([&](Rank& rank) {
    expectError(job.sum(rank.index, data[rank.index]), symfuseInvalidArgument, "deregistered or freed");
    check(symfuseCommRemoveWindow(job.comms[rank.index], data[rank.index].window));
    check(job.sum(rank.index, data[rank.index]));
    job.expectSums(data[rank.index]);
  });
  job.destroy();
}

void inCapture() {
  Job job(2, configOf(false));
  auto data = windows(job);
  cudaGraphExec_t graphs[2];
  for (Rank& rank : job.ranks) {
    CHECK(cudaSetDevice(rank.device));
    graphs[rank.index] = capture(rank.stream, [&] {
      add(job, rank.index, data[rank.index]);
      check(job.sum(rank.index, data[rank.index]));
    });
  }
  for (Rank& rank : job.ranks) CHECK(cudaGraphLaunch(graphs[rank.index], rank.stream));
  for (auto& own : data) job.expectSums(own);
  job.destroy();
}

int main(int argc, char** argv) {
  return play(argc, argv, {{"offsets", offsets}, {"orders", orders}, {"reuse", reuse}, {"capture", inCapture}});
}
