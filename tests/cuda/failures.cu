// A failure cannot be missed, ends every wait, and leaves the program's own NCCL alone.

#include <unistd.h>

#include <cstddef>

#include "library.cuh"

// All ranks capture a call and replay it once. The next replay is the caller's.
std::vector<cudaGraphExec_t> warmGraphs(Job& job, const std::vector<Symmetric<float>>& data) {
  job.ranks.each([&](Rank& rank) { check(job.sum(rank.index, data[rank.index])); });
  std::vector<cudaGraphExec_t> graphs;
  for (Rank& rank : job.ranks) {
    CHECK(cudaSetDevice(rank.device));
    CHECK(cudaStreamSynchronize(rank.stream));
    graphs.push_back(capture(rank.stream, [&] { check(job.sum(rank.index, data[rank.index])); }));
  }
  for (Rank& rank : job.ranks) CHECK(cudaGraphLaunch(graphs[rank.index], rank.stream));
  for (auto& own : data) job.expectSums(own, job.ranks.size());
  return graphs;
}

// The ranks from `present` on skip a replay. The config has the size that it had in version 0.1.
void expectAlarm(int size, int present, const char* cause) {
  symfuseConfig_t config = configOf(false, 12'000);
  config.size = offsetof(symfuseConfig_t, recoverable);
  Job job(size, config);
  auto graphs = warmGraphs(job, job.plain(256));
  FILE* said = std::tmpfile();
  int standardError = dup(2);
  dup2(fileno(said), 2);
  for (int rank = 0; rank < present; rank++) CHECK(cudaGraphLaunch(graphs[rank], job.ranks[rank].stream));
  cudaError_t status = cudaStreamSynchronize(job.ranks[0].stream);
  dup2(standardError, 2);
  char text[4096] = {};
  if (pread(fileno(said), text, sizeof text - 1, 0) < 0 || status == cudaSuccess) fail("the failure can be missed");
  if (!std::strstr(text, "has failed") || !std::strstr(text, cause)) fail(std::string("stderr has only: ") + text);
  for (symfuseComm_t comm : job.comms) symfuseCommDestroy(comm);
  pass();
}

// Those that are `present` replay three times, and are aborted or wait for the deadline.
void expectRecovery(int size, int present, bool aborts) {
  Job job(size, aborts ? configOf(false, UINT64_MAX) : configOf(true, 12'000));
  auto data = job.plain(256);
  auto graphs = warmGraphs(job, data);
  for (int replay = 0; replay < 3; replay++) {
    for (int rank = 0; rank < present; rank++) {
      data[rank].fill([](size_t) { return 1; });
      CHECK(cudaGraphLaunch(graphs[rank], job.ranks[rank].stream));
    }
    for (int rank = 0; rank < present && aborts; rank++) check(symfuseCommAbort(job.comms[rank]));
    for (int rank = 0; rank < present; rank++) expectPoison(data[rank]);
  }
  symfuseResult_t status = symfuseCommGetAsyncError(job.comms[0]);
  aborts ? expectError(status, symfuseInvalidUsage, "aborted") : expectError(status, symfuseTimeout, "rank");
  for (cudaGraphExec_t graph : graphs) CHECK(cudaGraphExecDestroy(graph));
  for (symfuseComm_t comm : job.comms) symfuseCommDestroy(comm);
  auto fresh = job.plain(256);
  job.ranks.each([&](Rank& rank) {
    float* own = fresh[rank.index].data;
    CHECK(ncclAllReduce(own, own, 256, ncclFloat32, ncclSum, rank.nccl, rank.stream));
    job.expectSums(fresh[rank.index]);
  });
}

// It exits while NCCL's kernels are being ended.
void leaveAfterAbort(int size, int present) {
  Job job(size, configOf(true));
  auto data = job.plain(256);
  job.ranks.each([&](Rank& rank) { check(job.sum(rank.index, data[rank.index])); });
  for (auto& own : data) job.expectSums(own);
  for (int rank = 0; rank < present; rank++) check(job.sum(rank, data[rank]));
  for (int rank = 0; rank < present; rank++) check(symfuseCommAbort(job.comms[rank]));
  expectPoison(data[0]);
  std::exit(0);
}

void inTwoNodes() {
  setenv("NCCL_LSA_TEAM_SIZE", "2", 1);
  setenv("NCCL_COMM_SPLIT_SHARE_RESOURCES", "1", 1);
}

void teardown() {
  inTwoNodes();
  Job job(4, configOf(false));
  auto data = job.plain(1 << 16);
  job.ranks.each([&](Rank& rank) { check(job.sum(rank.index, data[rank.index])); });
  job.destroy();
  job.ranks.each([&](Rank& rank) {
    float* own = data[rank.index].data;
    CHECK(ncclAllReduce(own, own, 1 << 16, ncclFloat32, ncclSum, rank.nccl, rank.stream));
    job.expectSums(data[rank.index], 4);
  });
}

// With NCCL_COMM_ID set, symfuse's own communicators do not meet at that address. This one lacks its port.
void underLauncher() {
  setenv("NCCL_LSA_TEAM_SIZE", "2", 1);
  Ranks ranks = ranksOf(4);
  setenv("NCCL_COMM_ID", "127.0.0.1", 1);
  std::vector<ncclComm_t> nccl;
  for (Rank& rank : ranks) nccl.push_back(rank.nccl);
  symfuseComm_t comms[4];
  check(symfuseCommCreateAll(comms, nccl.data(), 4, nullptr));
  for (symfuseComm_t comm : comms) check(symfuseCommDestroy(comm));
}

void refusal() {
  Job job(2, configOf(true));
  auto data = job.plain(256);
  job.ranks.each([&](Rank& rank) {
    auto beRefused = [&] {
      float* own = data[rank.index].data;
      expectError(symfuseAllReduce(own, own, 256, 99, ncclSum, job.comms[rank.index], rank.stream),
                  symfuseInvalidArgument, "`dataType` is 99");
    };
    beRefused();
    check(job.sum(rank.index, data[rank.index]));
    job.expectSums(data[rank.index]);
    if (rank.index == 1) beRefused();
    job.sum(rank.index, data[rank.index]);
  });
  expectPoison(data[0]);
  expectError(symfuseCommGetAsyncError(job.comms[0]), symfuseInvalidUsage, "a call of rank 1 was refused");
  for (symfuseComm_t comm : job.comms) symfuseCommDestroy(comm);
}

__global__ void spin(volatile int* flag) {
  while (!*flag) {}
}

void busy() {
  Job job(1, configOf(false, 8'000));
  CHECK(cudaSetDevice(job.ranks[0].device));
  int* flag;
  CHECK(cudaMallocHost(&flag, sizeof *flag));
  *flag = 0;
  spin<<<1, 1, 0, job.ranks[0].stream>>>(flag);
  expectError(symfuseCommDestroy(job.comms[0]), symfuseTimeout, "kernels still run");
  *flag = 1;
  CHECK(cudaDeviceSynchronize());
  pass();
}

int main(int argc, char** argv) {
  return play(argc, argv,
              {{"alarm", [] { expectAlarm(2, 1, "rank 1 did not reach"); }},
               {"deadline", [] { expectRecovery(2, 1, false); }},
               {"abort", [] { expectRecovery(2, 1, true); }},
               {"nodes_alarm", [] { inTwoNodes(), expectAlarm(4, 2, "a call through NCCL"); }},
               {"nodes_deadline", [] { inTwoNodes(), expectRecovery(4, 2, false); }},
               {"nodes_abort", [] { inTwoNodes(), expectRecovery(4, 2, true); }},
               {"nodes_exit", [] { inTwoNodes(), leaveAfterAbort(4, 2); }},
               {"teardown", teardown},
               {"launcher", underLauncher},
               {"refusal", refusal},
               {"busy", busy}});
}
