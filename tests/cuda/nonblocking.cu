// libsymfuse.so on non-blocking communicators, whose set-up calls go on in the background. Then an abort.

#include "library.cuh"

constexpr int size = 2, count = 1 << 20;

int main() {
  prepareToShareGpus();
  ncclUniqueId id;
  ncclComm_t nccl[size];
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  CHECK(ncclGetUniqueId(&id));
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < size; rank++) ncclCommInitRankConfig(&nccl[rank], size, id, rank, &config);
  ncclGroupEnd();

  // It waits for the communicators to be ready.
  symfuseComm_t comms[size];
  check(symfuseCommCreateAll(comms, nccl, size, nullptr));
  Symmetric<float> data[size];
  for (int rank = 0; rank < size; rank++) {
    data[rank].count = count;
    CHECK(cudaMalloc(&data[rank].data, data[rank].bytes()));
    CHECK(cudaStreamCreateWithFlags(&data[rank].stream, cudaStreamNonBlocking));
    data[rank].fill([&](size_t index) { return input(rank, index); });
  }
  auto sum = [&](int rank) {
    check(symfuseAllReduce(data[rank].data, data[rank].data, count, ncclFloat32, ncclSum, comms[rank], data[rank].stream));
  };
  for (int rank = 0; rank < size; rank++) sum(rank);
  for (auto& own : data) own.expect("the sum", [](size_t index) { return sumOfInputs(size, index); });

  sum(0);
  std::thread aborter([&] { check(symfuseCommAbort(comms[0])); });
  CHECK(cudaStreamSynchronize(data[0].stream));
  aborter.join();
  if (symfuseCommDestroy(comms[0]) != symfuseInvalidUsage || !std::strstr(symfuseGetLastError(), "aborted")) {
    fail("the abort is not reported");
  }
  check(symfuseCommDestroy(comms[1]));
  for (ncclComm_t comm : nccl) CHECK(ncclCommAbort(comm));
  std::puts("all calls are right");
}
