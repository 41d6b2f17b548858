// NCCL's calls as data, with their inputs and the check of every byte in and around their buffers.

#pragma once

#include "job.h"

enum Kind { AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, AlltoAll, Gather, Scatter, Bcast, SendRecv };

constexpr Kind collectives[] = {AllReduce, AllGather, ReduceScatter, Broadcast, Reduce, AlltoAll, Gather, Scatter};

// Stands for each rank's own `preMulSum`, whose scalar is `scalarOf` its rank.
constexpr ncclRedOp_t preMulSum = ncclNumOps;
inline float scalarOf(int rank) { return 0.5f * float(rank + 1); }

// As far as this on both sides of a buffer, nothing may be written.
constexpr size_t guardBytes = 256;

struct Call {
  const Comm* comm;
  Kind kind;
  // As NCCL takes it: that of one rank's chunk, where there are chunks.
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  bool isInPlace = false, isAligned = true;
  // `SendRecv` goes from `root` to `peer`.
  int root, peer = 0;
  Stream stream = OwnStream;
  // `upload` sets these. The offset is that of the first guard.
  size_t offset = 0;
  unsigned seed = 0;

  Call(const Comm& comm, Kind kind, size_t count, ncclDataType_t type = ncclFloat32, ncclRedOp_t op = ncclSum)
      : comm(&comm), kind(kind), count(count), type(type), op(op), root(comm.size() - 1) {}

  // Of f32, with just under `bytes` in its larger buffer.
  static Call ofBytes(const Comm& comm, Kind kind, size_t bytes);
  static Call message(const Comm& comm, int from, int to, size_t count);

  Call inPlace(bool value = true) const { return with(&Call::isInPlace, value); }
  Call unaligned() const { return with(&Call::isAligned, false); }
  Call from(int rank) const { return with(&Call::root, rank); }
  Call on(Stream value) const { return with(&Call::stream, value); }

  template <typename T> Call with(T Call::*field, T value) const {
    Call changed = *this;
    changed.*field = value;
    return changed;
  }
};

using Calls = std::vector<Call>;

size_t sizeOf(ncclDataType_t type);
void store(ncclDataType_t type, float value, char* to);

// Gives each call its own part of the buffers, and copies new inputs there on its stream.
void upload(Job& job, Calls& calls);
ncclResult_t enqueue(const Rank& rank, const Call& call);
// Copies the buffers back on each call's stream, and waits. All ranks' calls must have been enqueued.
void download(Job& job, const Calls& calls);
void verify(Job& job, const Calls& calls);

// Makes them for all members of the first call's communicator, and in a group if there are several.
void launch(Job& job, const Calls& calls);
// Uploads, launches, downloads and verifies.
void run(Job& job, Calls calls);
// Runs each of the collectives once.
void runEach(Job& job, const Comm& comm, size_t count = 1000);
