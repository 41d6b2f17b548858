// Calls keep their order in any graph and on any stream, and take the memory and the streams that programs have.

#include "library.cuh"

constexpr size_t count = 1024;

__global__ void dawdle(float* data = nullptr, size_t length = 0) {
  for (long long start = clock64(); clock64() - start < 40'000'000;) {}
  for (size_t index = 0; index < length; index++) data[index] *= 2;
}

cudaStream_t newStream(const Rank& rank) {
  cudaStream_t stream;
  CHECK(cudaSetDevice(rank.device));
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

void join(cudaStream_t waiter, cudaStream_t awaited) {
  cudaEvent_t event;
  CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  CHECK(cudaEventRecord(event, awaited));
  CHECK(cudaStreamWaitEvent(waiter, event));
}

// On rank 0 the first branch is late, so the second would pair with the peer's first.
void forked() {
  Job job(2, configOf(false));
  auto data = job.plain(count);
  cudaGraphExec_t graphs[2];
  for (Rank& rank : job.ranks) {
    cudaStream_t branch = newStream(rank);
    float* own = data[rank.index].data;
    graphs[rank.index] = capture(rank.stream, [&] {
      join(branch, rank.stream);
      if (rank.index == 0) dawdle<<<1, 1, 0, rank.stream>>>();
      check(job.sum(rank.index, own, own, count, rank.stream));
      check(job.sum(rank.index, own, own, count, branch));
      join(rank.stream, branch);
    });
  }
  for (int replay = 0; replay < 3; replay++) {
    for (Rank& rank : job.ranks) CHECK(cudaGraphLaunch(graphs[rank.index], rank.stream));
  }
  for (auto& own : data) job.expectSums(own, 32);
  job.destroy();
}

// Two graphs and an eager call, each on a stream of its own. On rank 0 each is late in turn.
void overlapping() {
  Job job(2, configOf(false));
  std::vector<Symmetric<float>> data[] = {job.plain(count), job.plain(count), job.plain(count)};
  cudaGraphExec_t graphs[2][2];
  for (Rank& rank : job.ranks) {
    for (int kind = 0; kind < 3; kind++) {
      Symmetric<float>& own = data[kind][rank.index];
      own.stream = newStream(rank);
      own.fill([&](size_t index) { return (1 + 2 * kind) * input(rank.index, index); });
      if (kind < 2) graphs[kind][rank.index] = capture(own.stream, [&] { check(job.sum(rank.index, own)); });
    }
  }
  job.ranks.each([&](Rank& rank) {
    for (int late = 0; late < 3; late++) {
      if (rank.index == 0) dawdle<<<1, 1, 0, data[late][0].stream>>>();
      for (int kind : {0, 1}) CHECK(cudaGraphLaunch(graphs[kind][rank.index], data[kind][rank.index].stream));
      check(job.sum(rank.index, data[2][rank.index]));
    }
  });
  for (int kind = 0; kind < 3; kind++) {
    for (auto& own : data[kind]) job.expectSums(own, 4 * (1 + 2 * kind));
  }
  job.destroy();
}

void graphMemory() {
  Job job(2, configOf(false));
  auto data = job.plain(1 << 20);
  cudaGraphExec_t graphs[2];
  for (Rank& rank : job.ranks) {
    CHECK(cudaSetDevice(rank.device));
    const Symmetric<float>& own = data[rank.index];
    graphs[rank.index] = capture(rank.stream, [&] {
      float *scratch, onHost[4];
      CHECK(cudaMallocAsync(&scratch, own.bytes(), rank.stream));
      expectError(job.sum(rank.index, own.data, onHost, 4, rank.stream), symfuseInvalidArgument, "not CUDA memory");
      check(job.sum(rank.index, own.data, scratch, own.count, rank.stream));
      check(job.sum(rank.index, scratch, own.data, own.count, rank.stream));
      CHECK(cudaFreeAsync(scratch, rank.stream));
    });
  }
  for (Rank& rank : job.ranks) CHECK(cudaGraphLaunch(graphs[rank.index], rank.stream));
  for (auto& own : data) job.expectSums(own, 2);
  job.destroy();
}

// Part `index` of a GPU that is cut into parts of 16 multiprocessors.
CUgreenCtx greenContext(int device, int index) {
  CUdevResource all, parts[2];
  CUdevResourceDesc description;
  CUgreenCtx context;
  unsigned made = 2;
  CHECK(cuDeviceGetDevResource(device, &all, CU_DEV_RESOURCE_TYPE_SM));
  CHECK(cuDevSmResourceSplitByCount(parts, &made, &all, nullptr, 0, 16));
  CHECK(cuDevResourceGenerateDesc(&description, &parts[index], 1));
  CHECK(cuGreenCtxCreate(&context, description, device, CU_GREEN_CTX_DEFAULT_STREAM));
  return context;
}

// The larger call has more blocks than a part holds.
void green() {
  Job job(2, configOf(false));
  std::vector<Symmetric<float>> sizes[] = {job.plain(count), job.plain(1 << 22)};
  for (Rank& rank : job.ranks) {
    CHECK(cuGreenCtxStreamCreate(&rank.stream, greenContext(rank.device, rank.index), CU_STREAM_NON_BLOCKING, 0));
  }
  for (auto& data : sizes) {
    job.ranks.each([&](Rank& rank) {
      data[rank.index].stream = rank.stream;
      check(job.sum(rank.index, data[rank.index]));
    });
    for (auto& own : data) job.expectSums(own);
  }
  job.destroy();
}

// The null stream is then the green context's, on which the input is still being made.
void currentGreen() {
  Job job(1, configOf(false));
  auto send = job.plain(count), recv = job.plain(count);
  CUcontext context, current;
  CHECK(cuCtxFromGreenCtx(&context, greenContext(job.ranks[0].device, 0)));
  CHECK(cuCtxSetCurrent(context));
  dawdle<<<1, 1>>>(send[0].data, count);
  check(job.sum(0, send[0].data, recv[0].data, count, nullptr));
  CHECK(cuCtxGetCurrent(&current));
  if (current != context) fail("the current context has changed");
  recv[0].stream = nullptr;
  job.expectSums(recv[0], 2);
  job.destroy();
}

int main(int argc, char** argv) {
  return play(argc, argv,
              {{"fork", forked}, {"overlap", overlapping}, {"graph_memory", graphMemory}, {"green", green},
               {"current_green", currentGreen}});
}
