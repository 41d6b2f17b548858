// What the library promises with SYMFUSE_REPRODUCIBLE=1.

#include <cmath>
#include <cstring>
#include <random>

#include "cases.h"

// A batch repeats a few rows, so each comes to lie in every rank's share of it.
constexpr size_t width = 4096, batch = 4096, distinctRows = 7;

static float load(ncclDataType_t type, const char* from) {
  auto read = [&](auto element) { return std::memcpy(&element, from, sizeof element), element; };
  return type == ncclFloat32 ? read(0.0f) : __bfloat162float(__nv_bfloat16_raw{read(uint16_t())});
}

// Their magnitudes are far apart, so that another order of the additions gives other bits.
static std::vector<char> randomRows(ncclDataType_t type, int rank) {
  std::mt19937 random(rank);
  std::vector<char> rows(distinctRows * width * sizeOf(type));
  for (size_t at = 0; at < rows.size(); at += sizeOf(type)) {
    float fraction = std::uniform_real_distribution<float>(-1, 1)(random);
    store(type, std::ldexp(fraction, int(random() % 12)), &rows[at]);
  }
  return rows;
}

static void compareBatches(Job& job, const Comm& world, ncclDataType_t type) {
  size_t rowBytes = width * sizeOf(type);
  std::vector<std::vector<char>> inputs;
  for (int rank = 0; rank < job.size; rank++) inputs.push_back(randomRows(type, rank));
  auto sumRows = [&](size_t first, size_t rows) {
    step("a batch of " + std::to_string(rows) + ", type " + std::to_string(type));
    auto copy = [&](Rank& rank, char* to, char* from) {
      CHECK(cudaMemcpyAsync(to, from, rows * rowBytes, cudaMemcpyDefault, rank.streams[OwnStream]));
      CHECK(cudaStreamSynchronize(rank.streams[OwnStream]));
    };
    job.each(world, [&](Rank& rank) {
      for (size_t row = 0; row < rows; row++) {
        const char* input = &inputs[rank.index][(first + row) % distinctRows * rowBytes];
        std::memcpy(rank.pinned[SendSide] + row * rowBytes, input, rowBytes);
      }
      copy(rank, rank.buffers[SendSide], rank.pinned[SendSide]);
    });
    job.call(world, [&](Rank& rank) {
      auto [send, recv] = rank.buffers;
      CHECK(ncclAllReduce(send, recv, rows * width, type, ncclSum, world[rank], rank.streams[OwnStream]));
    });
    job.each(world, [&](Rank& rank) { copy(rank, rank.pinned[RecvSide], rank.buffers[RecvSide]); });
  };

  std::vector<char> alone(distinctRows * rowBytes);
  auto expectSameBits = [&](size_t first, size_t rows) {
    job.each(world, [&](Rank& rank) {
      for (size_t row = 0; row < rows; row++) {
        const char* right = &alone[(first + row) % distinctRows * rowBytes];
        if (std::memcmp(rank.pinned[RecvSide] + row * rowBytes, right, rowBytes) == 0) continue;
        fail("row " + std::to_string(row) + " of rank " + std::to_string(rank.index) + " has other bits");
      }
    });
  };
  for (size_t row = 0; row < distinctRows; row++) {
    sumRows(row, 1);
    job.each(firstRanks(1), [&](Rank& rank) { std::memcpy(&alone[row * rowBytes], rank.pinned[RecvSide], rowBytes); });
    expectSameBits(row, 1);
  }
  for (size_t at = 0; at < alone.size(); at += sizeOf(type)) {
    double sum = 0, magnitude = 0, tolerance = type == ncclFloat32 ? 0x1p-20 : 0x1p-7;
    for (const auto& input : inputs) sum += load(type, &input[at]), magnitude += std::abs(load(type, &input[at]));
    if (!(std::abs(load(type, &alone[at]) - sum) <= tolerance * magnitude)) fail("a row's sum is wrong");
  }
  for (size_t rows : {size_t(64), batch}) sumRows(0, rows), expectSameBits(0, rows);
}

static void expectRefusal(Job& job, const Call& call) {
  step("a reduction that must be refused");
  job.use(Driver::Threads);
  job.call(*call.comm, [&](Rank& rank) {
    ncclResult_t status = enqueue(rank, call);
    if (status != ncclInvalidUsage) fail(std::string("it is not, and returns: ") + ncclGetErrorString(status));
    std::string text = ncclGetLastError((*call.comm)[rank]);
    if (text.empty()) fail("ncclGetLastError says nothing");
    step("refused: " + text);
  });
  job.use(Driver::Group);
}

void reproducibleSums(Job& job) {
  Comm world = job.init(job.size);
  for (ncclDataType_t type : {ncclFloat32, ncclBfloat16}) compareBatches(job, world, type);

  // These would otherwise go to NCCL.
  run(job, {Call(world, ReduceScatter, 1001, ncclInt32, ncclMax)});
  run(job, {Call::ofBytes(world, Reduce, 18 * MiB)});
  Call scaled(world, AllReduce, 1001, ncclFloat32, preMulSum);
  withPreMulSum(job, world, ncclScalarHostImmediate, [&] { run(job, {scaled}); });

  withPreMulSum(job, world, ncclScalarDevice, [&] { expectRefusal(job, scaled); });
  run(job, {Call(world, AllReduce, 1001)});
  job.destroy(world);
}

// It needs a communicator with no device API.
void refusalWithoutPeerAccess(Job& job) {
  Comm world = job.init(job.size);
  expectRefusal(job, Call(world, AllReduce, 1001));
  // A copy has the same bits whoever makes it.
  run(job, {Call(world, AllGather, 1001)});
  job.destroy(world);
}
