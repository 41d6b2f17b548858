// Every overload of symfuse_device.cuh, in every type and group, against a model of all ranks' memory.
// Usage: blocks RANKS [multimem]

#include <symfuse_device.cuh>

#include "ranks.cuh"

// In elements. The sides differ in alignment, and the destinations are whole words as multicast needs.
constexpr size_t count = 1004, srcStart = 3, srcStride = 1021, dstStart = 4100, dstStride = 1033, total = 8192;
constexpr int sources = 3, destinations = 2;

enum Side { own, strided, team, everySecond };
struct Overload { Side src, dst; };

// In the order of the two functions below.
const std::vector<Overload> ordinary = {
    {everySecond, own}, {team, own}, {everySecond, own}, {team, own}, {strided, own},
    {own, everySecond}, {own, team}, {own, everySecond}, {own, team}, {own, strided},
    {team, everySecond}, {everySecond, everySecond}, {team, team}, {everySecond, everySecond}, {team, team},
    {strided, strided}};
const std::vector<Overload> multimem = {
    {own, team}, {own, team}, {own, team}, {everySecond, team}, {everySecond, team},
    {team, own}, {team, own}, {team, own}, {team, team}, {team, team}, {team, team}, {team, everySecond}, {team, everySecond}};
constexpr size_t multimemStores = 5;

// fp8 is left out, which only some GPUs add.
template <typename T> constexpr bool switchAdds = sizeof(T) >= (cuda::std::is_integral_v<T> ? 4 : 2);

template <typename T, typename Coop>
__device__ void callOrdinary(int overload, const ncclDevComm& comm, ncclSymPtr<T> src, ncclSymPtr<T> dst) {
  Coop coop;
  ncclTeam half = ncclTeamOuterFactor(ncclTeamLsa(comm), 2);
  T *from = src.localPtr(), *to = dst.localPtr();
  switch (overload) {
    case 0: return symfuseLsaReduceSum(coop, src.window, src.offset, to, count, half);
    case 1: return symfuseLsaReduceSum(coop, src.window, src.offset, to, count, comm);
    case 2: return symfuseLsaReduceSum(coop, src, to, count, half);
    case 3: return symfuseLsaReduceSum(coop, src, to, int(count), comm);
    case 4: return symfuseLocalReduceSum(coop, sources, from, srcStride, to, count);
    case 5: return symfuseLsaCopy(coop, from, dst.window, dst.offset, count, half);
    case 6: return symfuseLsaCopy(coop, from, dst.window, dst.offset, count, comm);
    case 7: return symfuseLsaCopy(coop, from, dst, count, half);
    case 8: return symfuseLsaCopy(coop, from, dst, count, comm);
    case 9: return symfuseLocalCopy(coop, from, destinations, to, dstStride, count);
    case 10: return symfuseLsaReduceSumCopy(coop, src, ncclTeamLsa(comm), dst, half, count);
    case 11: return symfuseLsaReduceSumCopy(coop, src, dst, count, half);
    case 12: return symfuseLsaReduceSumCopy(coop, src, dst, count, comm);
    case 13: return symfuseLsaReduceSumCopy<T>(coop, src.window, src.offset, dst.window, dst.offset, count, half);
    case 14: return symfuseLsaReduceSumCopy<T>(coop, src.window, src.offset, dst.window, dst.offset, count, comm);
    case 15: return symfuseLocalReduceSumCopy(coop, sources, from, srcStride, destinations, to, dstStride, count);
  }
}

template <typename T, typename Coop>
__device__ void callMultimem(int overload, const ncclDevComm& comm, ncclSymPtr<T> src, ncclSymPtr<T> dst) {
  Coop coop;
  ncclTeam half = ncclTeamOuterFactor(ncclTeamLsa(comm), 2);
  ncclMultimemHandle group = comm.lsaMultimem;
  T *from = src.localPtr(), *toAll = dst.multimemPtr(group);
  switch (overload) {
    case 0: return symfuseMultimemCopy(coop, from, toAll, count);
    case 1: return symfuseMultimemCopy(coop, from, dst.window, dst.offset, count, group);
    case 2: return symfuseMultimemCopy(coop, from, dst, count, group);
    case 3: return symfuseLsaReduceSumMultimemCopy(coop, src, half, toAll, count);
    case 4: return symfuseLsaReduceSumMultimemCopy(coop, src, half, dst, group, count);
  }
  if constexpr (switchAdds<T>) {
    T *fromAll = src.multimemPtr(group), *to = dst.localPtr();
    switch (overload) {
      case 5: return symfuseMultimemReduceSum(coop, fromAll, to, count);
      case 6: return symfuseMultimemReduceSum(coop, src.window, src.offset, to, count, group);
      case 7: return symfuseMultimemReduceSum(coop, src, to, count, group);
      case 8: return symfuseMultimemReduceSumCopy(coop, fromAll, toAll, count);
      case 9:
        return symfuseMultimemReduceSumCopy<T>(coop, src.window, src.offset, group, dst.window, dst.offset, group, count);
      case 10: return symfuseMultimemReduceSumCopy(coop, src, group, dst, group, count);
      case 11: return symfuseMultimemReduceSumLsaCopy(coop, fromAll, dst, half, count);
      case 12: return symfuseMultimemReduceSumLsaCopy(coop, src, group, dst, half, count);
    }
  }
}

// A group that took itself for a larger one would leave gaps, as only one of each kind calls.
template <typename T, typename Coop>
__global__ void call(bool throughSwitch, int overload, ncclDevComm comm, ncclWindow_t window) {
  if (cuda::std::is_same_v<Coop, ncclCoopThread> && threadIdx.x != 37) return;
  if (cuda::std::is_base_of_v<ncclCoopWarp, Coop> && threadIdx.x / 32 != 1) return;
  ncclSymPtr<T> start(window, 0);
  if (throughSwitch) callMultimem<T, Coop>(overload, comm, start + srcStart, start + dstStart);
  else callOrdinary<T, Coop>(overload, comm, start + srcStart, start + dstStart);
}

struct Place { int rank; size_t start; };

std::vector<Place> places(Side side, const Rank& caller, size_t start, int buffers, size_t stride) {
  std::vector<Place> found;
  for (int index = 0; side == strided && index < buffers; index++) found.push_back({caller.index, start + index * stride});
  for (int rank = 0; rank < caller.size; rank++) {
    bool isMember = side == team || (side == own && rank == caller.index);
    if (isMember || (side == everySecond && rank % 2 == caller.index % 2)) found.push_back({rank, start});
  }
  return found;
}

template <typename T> int test(const std::string& type, Ranks& ranks, const std::vector<ncclDevComm>& comms, bool throughSwitch) {
  std::vector<Symmetric<T>> data(ranks.size());
  ranks.each([&](Rank& rank) { data[rank.index] = Symmetric<T>(rank, total); });
  const std::vector<Overload>& overloads = throughSwitch ? multimem : ordinary;
  size_t tested = throughSwitch && !switchAdds<T> ? multimemStores : overloads.size();

  int calls = 0;
  for (auto kernel : {call<T, ncclCoopThread>, call<T, ncclCoopWarp>, call<T, ncclCoopCta>, call<T, symfuseLeanWarp>,
                      call<T, symfuseLeanCta>}) {
    for (size_t overload = 0; overload < tested; overload++, calls++) {
      const Rank& caller = ranks[(calls + calls / tested) % ranks.size()];
      for (Rank& rank : ranks) data[rank.index].fill([&](size_t index) { return input(rank.index, index); });
      CHECK(cudaSetDevice(caller.device));
      int threads = calls / tested < 3 ? 100 : 1024;
      kernel<<<1, threads, 0, caller.stream>>>(throughSwitch, overload, comms[caller.index], data[caller.index].window);
      CHECK(cudaGetLastError());
      CHECK(cudaStreamSynchronize(caller.stream));

      auto from = places(overloads[overload].src, caller, srcStart, sources, srcStride);
      auto to = places(overloads[overload].dst, caller, dstStart, destinations, dstStride);
      for (Rank& rank : ranks) {
        data[rank.index].expect(type + ", call " + std::to_string(calls), [&](size_t index) {
          for (Place place : to) {
            if (place.rank != rank.index || index - place.start >= count) continue;
            float sum = 0;
            for (Place source : from) sum += float(T(input(source.rank, source.start + index - place.start)));
            return sum;
          }
          return input(rank.index, index);
        });
      }
    }
  }
  return calls;
}

int main(int argc, char** argv) {
  Ranks ranks(argc, argv);
  bool throughSwitch = argc > 2;
  ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  CHECK(ncclCommQueryProperties(ranks[0].nccl, &properties));
  if (throughSwitch && !properties.multimemSupport) fail("skipped: no multicast", 77);
  std::vector<ncclDevComm> comms(ranks.size());
  ranks.each([&](Rank& rank) {
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.lsaMultimem = throughSwitch;
    CHECK(ncclDevCommCreate(rank.nccl, &requirements, &comms[rank.index]));
  });

  int calls = 0;
#define TEST(T) calls += test<T>(#T, ranks, comms, throughSwitch);
  TEST(float) TEST(double) TEST(__half) TEST(__nv_bfloat16) TEST(__nv_fp8_e4m3) TEST(__nv_fp8_e5m2)
  TEST(int8_t) TEST(uint8_t) TEST(int16_t) TEST(uint16_t) TEST(int32_t) TEST(uint32_t) TEST(int64_t) TEST(uint64_t)
  ranks.each([&](Rank& rank) { CHECK(ncclDevCommDestroy(rank.nccl, &comms[rank.index])); });
  std::printf("%d calls are right\n", calls);
}
