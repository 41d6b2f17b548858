// Every way to get a communicator. Each makes another collective, so that the library's counts tell them apart.

#include <algorithm>
#include <chrono>
#include <thread>

#include "cases.h"

// NCCL's streams soon outnumber the hardware queues. Then only one thread's launches are sure to come in a safe order.
static void useAndDestroy(Job& job, Comm comm, Kind kind) {
  job.use(Driver::Group);
  job.each(comm, [&](Rank& rank) {
    int size, own;
    CHECK(ncclCommCount(comm[rank], &size));
    CHECK(ncclCommUserRank(comm[rank], &own));
    if (size != comm.size() || own != comm.rankOf(rank)) fail("the communicator has other ranks than were asked for");
  });
  for (size_t count : {1000, 100'001}) run(job, {Call(comm, kind, count)});
  job.destroy(comm);
}

void everyInit(Job& job) {
  step("ncclCommInitAll");
  Comm all = firstRanks(job.size);
  std::vector<int> devices;
  job.each(all, [&](Rank& rank) { devices.push_back(rank.device); });
  CHECK(ncclCommInitAll(all.handles.data(), job.size, devices.data()));
  useAndDestroy(job, all, AllReduce);

  useAndDestroy(job, job.init(job.size), AllGather);
  job.use(Driver::Threads);
  useAndDestroy(job, job.init(job.size), ReduceScatter);

  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  config.commName = "configured";
  useAndDestroy(job, job.init(job.size, &config), Broadcast);

  step("ncclCommInitRankScalable");
  Comm scalable = firstRanks(job.size);
  ncclUniqueId ids[] = {job.shareId(), job.shareId()};
  job.use(Driver::Threads);
  job.call(scalable, [&](Rank& rank) {
    CHECK(ncclCommInitRankScalable(&scalable[rank], job.size, rank.index, 2, ids, nullptr));
  });
  useAndDestroy(job, scalable, AlltoAll);
}

void grow(Job& job) {
  Comm half = job.init(job.size / 2), grown = firstRanks(job.size);
  step("ncclCommGrow");
  ncclUniqueId id = job.shareId([&](ncclUniqueId* made) { return ncclCommGetUniqueId(half.handles[0], made); });
  job.call(grown, [&](Rank& rank) {
    bool isNew = half.rankOf(rank) < 0;
    const ncclUniqueId* given = isNew || rank.index == 0 ? &id : nullptr;
    CHECK(ncclCommGrow(half[rank], job.size, given, isNew ? rank.index : -1, &grown[rank], nullptr));
  });
  job.destroy(half);
  useAndDestroy(job, grown, AllReduce);
}

// A rank that is in none of `children` has no colour.
static void split(Job& job, const Comm& parent, const std::vector<Comm*>& children) {
  step("ncclCommSplit");
  std::vector<ncclComm_t> left(job.size);
  job.call(parent, [&](Rank& rank) {
    for (int color = 0; color < int(children.size()); color++) {
      Comm& child = *children[color];
      int key = child.rankOf(rank);
      if (key >= 0) return CHECK(ncclCommSplit(parent[rank], color, key, &child[rank], nullptr));
    }
    left[rank.index] = parent[rank];
    CHECK(ncclCommSplit(parent[rank], NCCL_SPLIT_NOCOLOR, 0, &left[rank.index], nullptr));
  });
  if (std::count(left.begin(), left.end(), nullptr) < job.size) fail("a rank with no colour has got a communicator");
  for (Comm* child : children) {
    // A non-blocking split writes the handle in the background.
    job.each(*child, [&](Rank& rank) {
      while (!__atomic_load_n(&(*child)[rank], __ATOMIC_ACQUIRE)) std::this_thread::yield();
    });
    job.settle(*child);
  }
}

static Comm reversed(const Comm& comm) { return Comm(std::vector<int>(comm.members.rbegin(), comm.members.rend())); }

void splitAndShrink(Job& job) {
  Comm world = job.init(job.size), backwards = reversed(world);
  split(job, world, {&backwards});
  useAndDestroy(job, backwards, AllGather);

  Comm even(std::vector<int>{}), odd = even;
  for (int member : world.members) (member % 2 ? odd : even).members.push_back(member);
  job.use(Driver::Threads);
  split(job, world, {&even, &odd});
  useAndDestroy(job, even, ReduceScatter);
  useAndDestroy(job, odd, Scatter);

  Comm allButLast = firstRanks(job.size - 1);
  split(job, world, {&allButLast});
  useAndDestroy(job, allButLast, Broadcast);
  run(job, {Call(world, AllReduce, 1000)});

  step("ncclCommShrink");
  Comm allButFirst(std::vector<int>(world.members.begin() + 1, world.members.end()));
  job.use(Driver::Threads);
  job.call(allButFirst, [&](Rank& rank) {
    int excluded = 0;
    CHECK(ncclCommShrink(world[rank], &excluded, 1, &allButFirst[rank], nullptr, NCCL_SHRINK_DEFAULT));
  });
  // A child outlives its parent.
  job.destroy(world);
  useAndDestroy(job, allButFirst, AlltoAll);
}

void nonBlocking(Job& job) {
  job.allowNonBlocking();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  Comm world = job.init(job.size, &config), backwards = reversed(world);
  run(job, {Call(world, AllReduce, 1000)});
  run(job, {Call(world, AllReduce, 1000, ncclInt32, ncclMax)});
  run(job, {Call::message(world, 0, 1, 1000), Call(world, ReduceScatter, 100'001)});
  split(job, world, {&backwards});
  useAndDestroy(job, backwards, AllGather);

  step("ncclCommFinalize");
  job.call(world, [&](Rank& rank) { CHECK(ncclCommFinalize(world[rank])); });
  job.destroy(world);

  job.use(Driver::Threads);
  useAndDestroy(job, job.init(job.size, &config), Broadcast);
}

// As in a pipeline that creates its communicators on first use. The send comes only after the second one exists.
void initBesideAReceive(Job& job) {
  Comm first = job.init(job.size);
  Calls message = {Call::message(first, 1, 0, 1000)};
  run(job, message);
  upload(job, message);
  auto enqueueOn = [&](int index) {
    job.each(first, [&](Rank& rank) { CHECK(rank.index == index ? enqueue(rank, message[0]) : ncclSuccess); });
  };
  enqueueOn(0);
  Comm second = job.init(job.size);
  enqueueOn(1);
  download(job, message);
  verify(job, message);
  useAndDestroy(job, second, AllReduce);
  job.destroy(first);
}

void resetWithoutDestroy(Job& job) {
  Comm world = job.init(job.size);
  run(job, {Call(world, AllReduce, 1000)});
  step("cudaDeviceReset");
  CHECK(cudaDeviceReset());
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
}
