#include "calls.h"

#include <algorithm>
#include <cstring>

// Inputs repeat, so that the host can fill and check large buffers at the speed of memory. No tile is a multiple of it.
constexpr size_t period = 1021;
// Not all ones, which is what a failed call leaves.
constexpr int filler = 0xA5;

size_t sizeOf(ncclDataType_t type) {
  return type == ncclUint8 ? 1 : type == ncclFloat16 || type == ncclBfloat16 ? 2 : type == ncclFloat64 ? 8 : 4;
}

void store(ncclDataType_t type, float value, char* to) {
  auto write = [&](auto element) { std::memcpy(to, &element, sizeof element); };
  switch (type) {
    case ncclUint8: return write(uint8_t(value));
    case ncclInt32: return write(int32_t(value));
    case ncclFloat16: return write(__half_raw(__float2half(value)).x);
    case ncclBfloat16: return write(__nv_bfloat16_raw(__float2bfloat16(value)).x);
    case ncclFloat32: return write(value);
    case ncclFloat64: return write(double(value));
    default: fail("there are no inputs of type " + std::to_string(type));
  }
}

static size_t chunks(const Call& call, Side side) {
  bool isChunked = side == SendSide ? call.kind == ReduceScatter || call.kind == Scatter
                                    : call.kind == AllGather || call.kind == Gather;
  return isChunked || call.kind == AlltoAll ? call.comm->size() : 1;
}

static size_t mostChunks(const Call& call) { return std::max(chunks(call, SendSide), chunks(call, RecvSide)); }

static size_t chunkBytes(const Call& call) { return call.count * sizeOf(call.type); }

// In place, both sides are in the receiving buffer.
static bool sharesBuffer(const Call& call) { return call.isInPlace || call.kind == Bcast; }

static Side bufferOf(const Call& call, Side side) { return sharesBuffer(call) ? RecvSide : side; }

// How much of a buffer is the call's, with the guards.
static size_t extent(const Call& call, Side buffer) {
  if (!sharesBuffer(call)) return chunks(call, buffer) * chunkBytes(call) + 2 * guardBytes;
  return buffer == RecvSide ? mostChunks(call) * chunkBytes(call) + 2 * guardBytes : 0;
}

// Where a side begins in that part.
static size_t startOf(const Call& call, Side side, int rank) {
  return guardBytes + (sharesBuffer(call) && chunks(call, side) < mostChunks(call) ? rank * chunkBytes(call) : 0);
}

Call Call::ofBytes(const Comm& comm, Kind kind, size_t bytes) {
  Call call(comm, kind, 0);
  call.count = bytes / sizeof(float) / mostChunks(call) - 4;
  return call;
}

Call Call::message(const Comm& comm, int from, int to, size_t count) {
  return Call(comm, SendRecv, count).from(from).with(&Call::peer, to);
}

static std::string describe(const Call& call) {
  const char* names[] = {"AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce",
                         "AlltoAll",  "Gather",    "Scatter",       "Bcast",     "Send"};
  using std::to_string;
  return std::string("nccl") + names[call.kind] + "(count " + to_string(call.count) + ", type " + to_string(call.type) +
         ", op " + to_string(call.op) + ", root " + to_string(call.root) + " of " + to_string(call.comm->size()) +
         ", stream " + to_string(call.stream) + (call.isInPlace ? ", in place)" : ")");
}

// Whole numbers from 1 to 16, whose sums are exact in any order and any type.
static float input(const Call& call, int rank, size_t chunk, size_t index) {
  uint32_t hash = uint32_t(((call.seed * 8 + rank) * 8 + chunk) * period + index) * 0x9E3779B1u;
  return float(1 + ((hash ^ hash >> 15) * 0x85EBCA6Bu >> 28));
}

static float reduction(const Call& call, size_t chunk, size_t index) {
  float result = 0;
  for (int rank = 0; rank < call.comm->size(); rank++) {
    float value = input(call, rank, chunk, index) * (call.op == preMulSum ? scalarOf(rank) : 1);
    result = call.op == ncclMax ? std::max(result, value) : result + value;
  }
  return call.op == ncclAvg ? result / float(call.comm->size()) : result;
}

static bool hasOutput(const Call& call, int rank) {
  if (call.kind == SendRecv) return rank == call.peer;
  return rank == call.root || (call.kind != Reduce && call.kind != Gather);
}

static float output(const Call& call, int rank, size_t chunk, size_t index) {
  switch (call.kind) {
    case AllReduce:
    case Reduce: return reduction(call, 0, index);
    case ReduceScatter: return reduction(call, rank, index);
    case AllGather:
    case Gather: return input(call, int(chunk), 0, index);
    case AlltoAll: return input(call, int(chunk), rank, index);
    case Scatter: return input(call, call.root, rank, index);
    default: return input(call, call.root, 0, index);
  }
}

static void writeSide(const Call& call, Side side, int rank, char* part) {
  size_t size = sizeOf(call.type), bytes = chunkBytes(call);
  for (size_t chunk = 0; chunk < chunks(call, side); chunk++) {
    char* to = part + startOf(call, side, rank) + chunk * bytes;
    for (size_t index = 0; index < std::min(call.count, period); index++) {
      store(call.type, (side == SendSide ? input : output)(call, rank, chunk, index), to + index * size);
    }
    for (size_t done = period * size; done < bytes; done += period * size) {
      std::memcpy(to + done, to, std::min(period * size, bytes - done));
    }
  }
}

// What the call's part of a buffer holds before it.
static void writeBefore(const Call& call, Side buffer, int rank, char* part) {
  std::memset(part, filler, extent(call, buffer));
  if (buffer == bufferOf(call, SendSide)) writeSide(call, SendSide, rank, part);
}

template <typename Work> static void eachPart(Job& job, const Calls& calls, Work work) {
  for (const Call& call : calls) {
    job.each(*call.comm, [&](Rank& rank) {
      if (!sharesBuffer(call)) work(call, rank, SendSide);
      work(call, rank, RecvSide);
    });
  }
}

void upload(Job& job, Calls& calls) {
  // Every process comes here as often as the others, even for calls in which it has no part.
  static unsigned seed = 0;
  size_t end = 0;
  for (Call& call : calls) {
    step(describe(call));
    call.seed = seed++;
    call.offset = (end + 255) / 256 * 256 + (call.isAligned ? 0 : sizeOf(call.type));
    end = call.offset + std::max(extent(call, SendSide), extent(call, RecvSide));
  }
  if (end > job.bytes) fail("the calls do not fit the job's buffers");
  eachPart(job, calls, [](const Call& call, Rank& rank, Side buffer) {
    char *host = rank.pinned[buffer] + call.offset, *device = rank.buffers[buffer] + call.offset;
    writeBefore(call, buffer, call.comm->rankOf(rank), host);
    CHECK(cudaMemcpyAsync(device, host, extent(call, buffer), cudaMemcpyDefault, rank.streams[call.stream]));
  });
}

ncclResult_t enqueue(const Rank& rank, const Call& call) {
  int own = call.comm->rankOf(rank), root = call.root;
  if (own < 0) return ncclSuccess;
  auto address = [&](Side side) { return rank.buffers[bufferOf(call, side)] + call.offset + startOf(call, side, own); };
  char *send = address(SendSide), *recv = address(RecvSide);
  // A buffer that only the root uses may be null elsewhere.
  if (!call.isInPlace && own != root && call.kind == Scatter) send = nullptr;
  if (!call.isInPlace && !hasOutput(call, own)) recv = nullptr;
  ncclRedOp_t op = call.op == preMulSum ? rank.preMulSum : call.op;
  ncclComm_t comm = (*call.comm)[rank];
  cudaStream_t stream = rank.streams[call.stream];
  switch (call.kind) {
    case AllReduce: return ncclAllReduce(send, recv, call.count, call.type, op, comm, stream);
    case AllGather: return ncclAllGather(send, recv, call.count, call.type, comm, stream);
    case ReduceScatter: return ncclReduceScatter(send, recv, call.count, call.type, op, comm, stream);
    case Broadcast: return ncclBroadcast(send, recv, call.count, call.type, root, comm, stream);
    case Reduce: return ncclReduce(send, recv, call.count, call.type, op, root, comm, stream);
    case AlltoAll: return ncclAlltoAll(send, recv, call.count, call.type, comm, stream);
    case Gather: return ncclGather(send, recv, call.count, call.type, root, comm, stream);
    case Scatter: return ncclScatter(send, recv, call.count, call.type, root, comm, stream);
    case Bcast: return ncclBcast(recv, call.count, call.type, root, comm, stream);
    default:
      if (own == root) return ncclSend(send, call.count, call.type, call.peer, comm, stream);
      return own == call.peer ? ncclRecv(recv, call.count, call.type, root, comm, stream) : ncclSuccess;
  }
}

void download(Job& job, const Calls& calls) {
  eachPart(job, calls, [](const Call& call, Rank& rank, Side buffer) {
    char *host = rank.pinned[buffer] + call.offset, *device = rank.buffers[buffer] + call.offset;
    CHECK(cudaMemcpyAsync(host, device, extent(call, buffer), cudaMemcpyDefault, rank.streams[call.stream]));
  });
  eachPart(job, calls, [](const Call& call, Rank& rank, Side) {
    CHECK(cudaStreamSynchronize(rank.streams[call.stream]));
  });
}

void verify(Job& job, const Calls& calls) {
  static std::vector<char> right(job.bytes);
  eachPart(job, calls, [](const Call& call, Rank& rank, Side buffer) {
    int own = call.comm->rankOf(rank);
    writeBefore(call, buffer, own, right.data());
    if (buffer == RecvSide && hasOutput(call, own)) writeSide(call, RecvSide, own, right.data());
    const char *found = rank.pinned[buffer] + call.offset, *end = found + extent(call, buffer);
    if (std::memcmp(found, right.data(), end - found) == 0) return;
    auto [wrong, wanted] = std::mismatch(found, end, right.data());
    fail(describe(call) + ": in rank " + std::to_string(own) + "'s " + (buffer == SendSide ? "sendbuff" : "recvbuff") +
         ", byte " + std::to_string(wrong - found - long(guardBytes)) + " is " + std::to_string(uint8_t(*wrong)) +
         ", not " + std::to_string(uint8_t(*wanted)));
  });
}

void launch(Job& job, const Calls& calls) {
  job.call(*calls[0].comm, [&](Rank& rank) {
    if (calls.size() > 1) CHECK(ncclGroupStart());
    // In a group, a receive need not be where its send is among the collectives.
    for (bool receives : {false, true}) {
      for (const Call& call : calls) {
        if (receives == (call.kind == SendRecv && call.comm->rankOf(rank) == call.peer)) CHECK(enqueue(rank, call));
      }
    }
    if (calls.size() > 1) CHECK(ncclGroupEnd());
  });
}

void run(Job& job, Calls calls) {
  upload(job, calls);
  launch(job, calls);
  download(job, calls);
  verify(job, calls);
}

void runEach(Job& job, const Comm& comm, size_t count) {
  for (Kind kind : collectives) run(job, {Call(comm, kind, count)});
}
