// The calls that NCCL accepts: their shapes, operators, groups, streams and buffers.

#include <array>

#include "cases.h"

void everyShape(Job& job) {
  Comm world = job.init(job.size);
  for (Kind kind : collectives) {
    for (bool inPlace : {false, true}) {
      if (inPlace && kind == AlltoAll) continue;
      run(job, {Call(world, kind, 1).inPlace(inPlace)});
      run(job, {Call(world, kind, 1024, ncclFloat16).inPlace(inPlace).from(0)});
      run(job, {Call(world, kind, 70'001, ncclBfloat16).inPlace(inPlace).unaligned().from(1)});
      run(job, {Call::ofBytes(world, kind, 18 * MiB).inPlace(inPlace)});
    }
  }
  for (size_t count : {size_t(3), 2 * MiB + 1}) run(job, {Call(world, Bcast, count)});
  for (Kind kind : {AllGather, Broadcast, AlltoAll, Gather, Scatter}) {
    run(job, {Call(world, kind, 333, ncclUint8).unaligned()});
    run(job, {Call(world, kind, 333, ncclFloat64)});
  }
  for (Kind kind : {AllReduce, ReduceScatter, Reduce}) {
    for (ncclDataType_t type : {ncclFloat32, ncclBfloat16}) run(job, {Call(world, kind, 1001, type, ncclAvg)});
  }
  job.destroy(world);
}

// For variables that change what NCCL makes of the machine.
void eachOnce(Job& job) {
  Comm world = job.init(job.size);
  runEach(job, world);
  run(job, {Call::ofBytes(world, AllReduce, 4 * MiB).inPlace()});
  job.destroy(world);
}

// They alternate with sums of floats, as two libraries then take turns on a stream.
void otherReductions(Job& job) {
  Comm world = job.init(job.size);
  for (Kind kind : {AllReduce, ReduceScatter, Reduce}) {
    run(job, {Call(world, kind, 1001, ncclInt32)});
    run(job, {Call(world, kind, 1001)});
    run(job, {Call(world, kind, 1001, ncclFloat32, ncclMax)});
    run(job, {Call(world, kind, 1001, ncclFloat64).inPlace()});
    run(job, {Call(world, kind, 0)});
  }
  job.destroy(world);
}

void withPreMulSum(Job& job, const Comm& comm, ncclScalarResidence_t residence, const std::function<void()>& work) {
  std::vector<float*> scalars(job.size);
  job.each(comm, [&](Rank& rank) {
    float scalar = scalarOf(comm.rankOf(rank)), *&onDevice = scalars[rank.index];
    CHECK(cudaMalloc(&onDevice, sizeof scalar));
    CHECK(cudaMemcpyAsync(onDevice, &scalar, sizeof scalar, cudaMemcpyDefault, rank.streams[OwnStream]));
    CHECK(cudaStreamSynchronize(rank.streams[OwnStream]));
    float* given = residence == ncclScalarDevice ? onDevice : &scalar;
    CHECK(ncclRedOpCreatePreMulSum(&rank.preMulSum, given, ncclFloat32, residence, comm[rank]));
  });
  work();
  job.each(comm, [&](Rank& rank) {
    CHECK(ncclRedOpDestroy(rank.preMulSum, comm[rank]));
    CHECK(cudaFree(scalars[rank.index]));
  });
}

void preMultipliedSums(Job& job) {
  Comm world = job.init(job.size);
  for (ncclScalarResidence_t residence : {ncclScalarHostImmediate, ncclScalarDevice}) {
    withPreMulSum(job, world, residence, [&] {
      for (Kind kind : {AllReduce, ReduceScatter, Reduce}) run(job, {Call(world, kind, 5001, ncclFloat32, preMulSum)});
      run(job, {Call(world, AllReduce, 5001)});
    });
  }
  job.destroy(world);
}

void allToAllInPlace(Job& job) {
  Comm world = job.init(job.size);
  for (size_t count : {size_t(1), size_t(70'001), 9 * MiB / job.size}) {
    Calls calls = {Call(world, AlltoAll, count).inPlace()};
    upload(job, calls);
    launch(job, calls);
    download(job, calls);
    // NCCL accepts the call, but may overwrite a chunk before it has sent it.
    if (hasLibrary()) verify(job, calls);
  }
  job.destroy(world);
}

void mixedGroups(Job& job) {
  Comm world = job.init(job.size), second = job.init(job.size), pair = job.init(2);
  int last = job.size - 1;
  step("groups with sends and receives, in the first of which NCCL connects");
  run(job, {Call::message(world, 0, 1, 5000), Call(world, AllReduce, 3001)});
  run(job, {Call(world, AllGather, 777), Call::message(world, last, 0, 300'000), Call(world, AllReduce, 100'000)});
  run(job, {Call::message(world, 0, last, 10), Call::message(world, last, 0, 20), Call(world, Broadcast, 30)});
  step("groups of collectives");
  run(job, {Call(world, AllReduce, 500, ncclInt32, ncclMax), Call(world, ReduceScatter, 500),
            Call(world, AllReduce, 500).inPlace()});
  run(job, {Call(world, AllReduce, 2000), Call(world, AllGather, 2000).on(SecondStream)});
  step("groups that span communicators");
  run(job, {Call(world, AllReduce, 4000), Call(second, AlltoAll, 4000), Call(pair, Gather, 4000)});
  run(job, {Call(second, AllReduce, 4000).on(SecondStream), Call(world, AllGather, 4000),
            Call::message(second, 1, 0, 4000).on(SecondStream)});
  for (Comm* comm : {&pair, &second, &world}) job.destroy(*comm);
}

void anyStream(Job& job) {
  Comm world = job.init(job.size);
  for (Stream stream : {DefaultStream, PerThreadStream, PriorityStream}) {
    run(job, {Call(world, AllReduce, 1000).on(stream)});
    run(job, {Call::ofBytes(world, AllGather, 4 * MiB).on(stream)});
  }
  Calls calls = {Call(world, AllReduce, 200'000).on(DefaultStream), Call(world, Broadcast, 1000).on(PriorityStream),
                 Call(world, ReduceScatter, 1000).on(PerThreadStream), Call(world, AllReduce, 1000)};
  step("several streams in a group");
  run(job, calls);
  step("several streams, with no group and no wait between them");
  upload(job, calls);
  for (const Call& call : calls) launch(job, {call});
  download(job, calls);
  verify(job, calls);
  job.destroy(world);
}

// NCCL connects ranks in its first call of each kind. These calls all go to it, so symfuse's first is still to come.
static void connect(Job& job, const Comm& comm) {
  Calls messages;
  for (int from = 0; from < comm.size(); from++) {
    for (int to = 0; to < comm.size(); to++) {
      if (from != to) messages.push_back(Call::message(comm, from, to, 1000));
    }
  }
  run(job, messages);
  for (size_t count : {size_t(1000), MiB}) run(job, {Call(comm, AllReduce, count, ncclInt32, ncclMax)});
  run(job, {Call(comm, ReduceScatter, 1000, ncclInt32, ncclMax)});
}

void graphs(Job& job) {
  Comm world = job.init(job.size);
  connect(job, world);
  Calls calls = {Call(world, AllReduce, MiB).inPlace(), Call(world, AllReduce, 1000, ncclInt32, ncclMax)};
  for (Kind kind : collectives) calls.emplace_back(world, kind, 1000);
  upload(job, calls);
  download(job, calls);

  step("capture");
  std::vector<cudaGraph_t> captured(job.size);
  std::vector<cudaGraphExec_t> executables(job.size);
  job.each(world, [](Rank& rank) {
    CHECK(cudaStreamBeginCapture(rank.streams[OwnStream], cudaStreamCaptureModeThreadLocal));
  });
  for (const Call& call : calls) launch(job, {call});
  job.each(world, [&](Rank& rank) { CHECK(cudaStreamEndCapture(rank.streams[OwnStream], &captured[rank.index])); });
  // A first launch would upload the graph, and may wait for the GPU then.
  job.each(world, [&](Rank& rank) {
    CHECK(cudaGraphInstantiate(&executables[rank.index], captured[rank.index]));
    CHECK(cudaGraphUpload(executables[rank.index], rank.streams[OwnStream]));
    CHECK(cudaStreamSynchronize(rank.streams[OwnStream]));
  });
  for (int replay = 0; replay < 3; replay++) {
    upload(job, calls);
    step("replay");
    job.each(world, [&](Rank& rank) { CHECK(cudaGraphLaunch(executables[rank.index], rank.streams[OwnStream])); });
    download(job, calls);
    verify(job, calls);
    if (replay == 1) run(job, {Call(world, AllReduce, 777)});
  }
  // ncclCommDestroy waits until they are gone.
  job.each(world, [&](Rank& rank) {
    CHECK(cudaGraphExecDestroy(executables[rank.index]));
    CHECK(cudaGraphDestroy(captured[rank.index]));
  });
  job.destroy(world);
}

void registeredBuffers(Job& job) {
  Comm world = job.init(job.size);
  std::vector<std::array<void*, 2>> handles(job.size);
  std::vector<std::array<ncclWindow_t, 2>> windows(job.size);
  auto eachBuffer = [&](auto work) {
    job.barrier();
    for (Side side : {SendSide, RecvSide}) job.each(world, [&](Rank& rank) { work(rank, side); });
  };
  auto reallocate = [&](auto release) {
    eachBuffer([&](Rank& rank, Side side) {
      CHECK(release(rank.buffers[side]));
      CHECK(ncclMemAlloc(reinterpret_cast<void**>(&rank.buffers[side]), job.bytes));
    });
  };
  auto runLarge = [&](bool inPlace) {
    for (Kind kind : {AllReduce, AllGather, ReduceScatter}) {
      run(job, {Call::ofBytes(world, kind, 8 * MiB).inPlace(inPlace)});
    }
  };
  auto inWindows = [&](std::initializer_list<Side> sides, bool inPlace) {
    step("ncclCommWindowRegister");
    for (Side side : sides) {
      job.call(world, [&](Rank& rank) {
        ncclWindow_t* window = &windows[rank.index][side];
        CHECK(ncclCommWindowRegister(world[rank], rank.buffers[side], job.bytes, window, NCCL_WIN_COLL_SYMMETRIC));
      });
    }
    runLarge(inPlace);
    for (Kind kind : {AllReduce, Broadcast}) run(job, {Call(world, kind, 1000).inPlace(inPlace)});
    step("ncclCommWindowDeregister");
    eachBuffer([&](Rank& rank, Side side) { CHECK(ncclCommWindowDeregister(world[rank], windows[rank.index][side])); });
  };

  reallocate(cudaFree);
  inWindows({SendSide, RecvSide}, false);
  runLarge(false);
  inWindows({RecvSide, SendSide}, true);
  // New memory is likely to get the old addresses.
  reallocate(ncclMemFree);
  inWindows({SendSide, RecvSide}, false);

  step("ncclCommRegister");
  eachBuffer([&](Rank& rank, Side side) {
    CHECK(ncclCommRegister(world[rank], rank.buffers[side], job.bytes, &handles[rank.index][side]));
  });
  runLarge(false);
  eachBuffer([&](Rank& rank, Side side) { CHECK(ncclCommDeregister(world[rank], handles[rank.index][side])); });
  run(job, {Call(world, AllReduce, 1000)});
  job.destroy(world);
}
