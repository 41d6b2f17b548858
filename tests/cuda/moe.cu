// Dispatch, combine and the all-to-all with counts, against values from the host. One thread drives all ranks.

#include <algorithm>
#include <cmath>

#include "library.cuh"

constexpr int size = 3, maxTokens = 5, hidden = 200, groups = 2, experts = 7, topK = 3, alignment = 4;
constexpr int tokensOf[size] = {maxTokens, 0, 3}, firstExpert[size + 1] = {0, 3, 5, experts};
constexpr int untouched = 127;

// Each group of 128 has a largest magnitude of 7 times a power of two, so it is quantised exactly.
float element(int rank, int token, int column) {
  return float((column * 7 + rank * maxTokens + token) % 15 - 7) * float(1 << column / 128);
}

float fromE4m3(uint8_t bits) {
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  return (bits & 128 ? -1.0f : 1.0f) * std::ldexp(float(fraction + (exponent ? 8 : 0)), std::max(exponent, 1) - 10);
}

// A route of any rank, by the number that `origins` gives it.
struct Route {
  int rank, token, pick;

  explicit Route(int number) : rank(number / topK / maxTokens), token(number / topK % maxTokens), pick(number % topK) {}

  float weight() const { return 0.25f * float(1 + rank + pick); }

  // Some are -1.
  int expert(int round = 0) const {
    return token < tokensOf[rank] ? (2 * rank + 3 * token + pick * (1 + token % 3) + round) % (experts + 1) - 1 : -1;
  }

  int owner() const { return expert() < 0 ? -1 : expert() * size / experts; }
};

// With no elements it is null.
template <typename T> Symmetric<T> plain(const Rank& rank, size_t count) {
  Symmetric<T> buffer;
  buffer.count = count, buffer.stream = rank.stream;
  if (count > 0) CHECK(cudaMalloc(&buffer.data, buffer.bytes()));
  return buffer;
}

// One rank's handle and buffers.
struct Part {
  int rank;
  cudaStream_t stream;
  symfuseMoe_t moe;
  Symmetric<float> data, weights, output, rows, rowWeights, scales;
  Symmetric<int64_t> ids;
  Symmetric<int32_t> labels, counts, offsets;
  Symmetric<uint8_t> quantised;
  symfuseMoeTokens_t tokens = SYMFUSE_MOE_TOKENS_INITIALIZER;
  symfuseMoeRoutes_t routes = SYMFUSE_MOE_ROUTES_INITIALIZER;
  symfuseMoeRows_t received = SYMFUSE_MOE_ROWS_INITIALIZER;

  void setUp(const Rank& own, symfuseComm_t comm, bool isByRank, bool inWindows) {
    size_t first, local, count = tokensOf[own.index], room;
    rank = own.index, stream = own.stream;
    check(symfuseMoeGetLocalExperts(moe, &first, &local));
    if (int(first) != firstExpert[rank] || int(first + local) != firstExpert[rank + 1]) fail("other local experts");
    check(symfuseMoeGetRows(moe, maxTokens, &room));
    auto shared = [&](auto zero, size_t length) {
      auto buffer = inWindows ? Symmetric<decltype(zero)>(own, length) : plain<decltype(zero)>(own, length);
      if (inWindows) check(symfuseCommAddWindow(comm, buffer.data, buffer.bytes(), buffer.window));
      return buffer;
    };
    rows = shared(0.0f, room * hidden);
    labels = shared(0, room * (isByRank ? topK : 1));
    rowWeights = shared(0.0f, labels.count);
    data = plain<float>(own, count * hidden), output = plain<float>(own, count * hidden);
    ids = plain<int64_t>(own, count * topK), weights = plain<float>(own, count * topK);
    counts = plain<int32_t>(own, local), offsets = plain<int32_t>(own, local + 1);
    quantised = plain<uint8_t>(own, room * hidden), scales = plain<float>(own, room * groups);

    tokens.data = data.data, tokens.dataType = received.dataType = symfuseFloat32;
    routes.tokens = count, routes.ids = ids.data, routes.idType = symfuseInt64;
    routes.weights = weights.data, routes.hasWeights = received.hasWeights = 1;
    received.rows = room, received.data = rows.data, received.weights = rowWeights.data;
    received.counts = counts.data, received.offsets = offsets.data;
    (isByRank ? received.rowIds : received.origins) = labels.data;
  }

  Route route(int index) const { return Route(rank * maxTokens * topK + index); }

  // Writes the inputs, and marks the outputs.
  void prepare(int round = 0) const {
    auto mark = [](size_t) { return untouched; };
    rows.fill(mark), labels.fill(mark), rowWeights.fill(mark), quantised.fill(mark), scales.fill(mark);
    if (routes.tokens == 0) return;
    data.fill([&](int at) { return element(rank, at / hidden, at % hidden); });
    ids.fill([&](int at) { return route(at).expert(round); });
    weights.fill([&](int at) { return route(at).weight(); });
    output.fill(mark);
  }

  // Each token is to come back times the sum of `factor` over its picks.
  template <typename Factor> void expectOutput(Factor factor) const {
    CHECK(cudaStreamSynchronize(stream));
    if (routes.tokens == 0) return;
    output.expect("the output", [&](int at) {
      float sum = 0;
      for (int pick = 0; pick < topK; pick++) sum += factor(at / hidden * topK + pick);
      return sum * element(rank, at / hidden, at % hidden);
    });
  }
};

struct Layer {
  Job job;
  std::vector<Part> parts{size};

  Layer(symfuseMoeLayoutCode layout, bool inWindows, bool recoverable = false) : job(size, configOf(recoverable)) {
    symfuseMoeOptions_t options = SYMFUSE_MOE_OPTIONS_INITIALIZER;
    options.maxTokens = maxTokens, options.hidden = hidden, options.experts = experts, options.topK = topK;
    options.dataType = symfuseFloat32, options.layout = layout;
    options.alignment = layout == symfuseMoeByExpert ? alignment : 0;
    symfuseMoe_t moes[size];
    check(symfuseMoeCreateAll(moes, job.comms.data(), size, &options));
    job.ranks.each([&](Rank& rank) {
      parts[rank.index].moe = moes[rank.index];
      parts[rank.index].setUp(rank, job.comms[rank.index], layout == symfuseMoeByRank, inWindows);
    });
  }

  void dispatch(bool isSplit) {
    for (Part& own : parts) own.prepare();
    for (Part& own : parts) {
      check(isSplit ? symfuseMoeSendTokens(&own.tokens, &own.routes, own.moe, own.stream)
                    : symfuseMoeDispatch(&own.tokens, &own.routes, &own.received, own.moe, own.stream));
      if (isSplit) check(symfuseMoeReceiveTokens(&own.received, own.moe, own.stream));
    }
  }

  // The results are in `rows`.
  void combine(bool isSplit, bool isWeighted) {
    for (Part& own : parts) {
      symfuseMoeRows_t results = own.received;
      symfuseMoeRoutes_t routes = own.routes;
      results.data = own.rows.data, results.dataType = symfuseFloat32;
      if (!isWeighted) routes.weights = nullptr, routes.hasWeights = 0;
      check(isSplit ? symfuseMoeSendResults(&results, own.moe, own.stream)
                    : symfuseMoeCombine(&results, &routes, own.output.data, own.moe, own.stream));
      if (isSplit) check(symfuseMoeReceiveResults(&routes, own.output.data, 0, symfuseFloat32, own.moe, own.stream));
    }
  }

  void destroy() {
    for (Part& own : parts) check(symfuseMoeDestroy(own.moe));
    job.destroy();
  }
};

// A rank's experts multiply by one more than its number.
void byRank(bool inWindows) {
  Layer layer(symfuseMoeByRank, inWindows);
  for (bool isSplit : {false, true, false}) {
    layer.dispatch(isSplit);
    for (const Part& own : layer.parts) {
      auto isHere = [&](int route) { return Route(route).owner() == own.rank; };
      auto row = [&](int at) {
        int first = at / hidden * topK;
        bool isSent = false;
        for (int pick = 0; pick < topK; pick++) isSent |= isHere(first + pick);
        return isSent ? element(Route(first).rank, Route(first).token, at % hidden) : untouched;
      };
      own.labels.expect("the ids", [&](int at) { return isHere(at) ? Route(at).expert() - firstExpert[own.rank] : -1; });
      own.rowWeights.expect("the weights", [&](int at) { return isHere(at) ? Route(at).weight() : 0; });
      own.rows.expect("the rows", row);
      own.rows.fill([&](int at) { return row(at) * float(1 + own.rank); });
    }
    layer.combine(isSplit, false);
    for (const Part& own : layer.parts) {
      own.expectOutput([&](int route) {
        for (int earlier = route - route % topK; earlier < route; earlier++) {
          if (own.route(earlier).owner() == own.route(route).owner()) return 0.0f;
        }
        return float(1 + own.route(route).owner());
      });
    }
  }
  layer.destroy();
}

// Checks what a dispatch by expert has delivered. An expert then multiplies by one more than its number.
void runExperts(const Part& own) {
  std::vector<int> origins, counts, offsets{0};
  for (int expert = firstExpert[own.rank]; expert < firstExpert[own.rank + 1]; expert++) {
    for (int route = 0; route < size * maxTokens * topK; route++) {
      if (Route(route).expert() == expert) origins.push_back(route);
    }
    counts.push_back(int(origins.size()) - offsets.back());
    while (origins.size() % alignment != 0) origins.push_back(-1);
    offsets.push_back(int(origins.size()));
  }
  const int end = offsets.back();
  auto isFilled = [&](int row) { return row < end && origins[row] >= 0; };
  auto row = [&](int at) {
    if (!isFilled(at / hidden)) return float(untouched);
    return element(Route(origins[at / hidden]).rank, Route(origins[at / hidden]).token, at % hidden);
  };
  own.counts.expect("the counts", [&](int at) { return counts[at]; });
  own.offsets.expect("the offsets", [&](int at) { return offsets[at]; });
  own.labels.expect("the origins", [&](int at) { return at < end ? origins[at] : untouched; });
  own.rowWeights.expect("the weights", [&](int at) {
    return isFilled(at) ? Route(origins[at]).weight() : at < end ? 0 : untouched;
  });
  if (own.tokens.quantise) {
    auto scale = [](int group) { return float(1 << group) / 64; };
    own.scales.expect("the scales", [&](int at) { return isFilled(at / groups) ? scale(at % groups) : untouched; });
    std::vector<uint8_t> bits = own.quantised.read();
    for (int at = 0; at < int(bits.size()); at++) {
      float found = isFilled(at / hidden) ? fromE4m3(bits[at]) * scale(at % hidden / 128) : bits[at];
      if (found != row(at)) fail("quantised element " + std::to_string(at) + " is " + std::to_string(found));
    }
  } else {
    own.rows.expect("the rows", row);
  }
  own.rows.fill([&](int at) {
    return isFilled(at / hidden) ? row(at) * float(1 + Route(origins[at / hidden]).expert()) : NAN;
  });
}

void byExpert() {
  Layer layer(symfuseMoeByExpert, false);
  for (int turn = 0; turn < 4; turn++) {
    const bool isSplit = turn % 2, quantises = turn / 2;
    for (Part& own : layer.parts) {
      if (!quantises) break;
      own.tokens.quantise = 1, own.received.dataType = symfuseFloat8e4m3, own.received.data = own.quantised.data;
      own.received.scales = own.scales.data, own.received.scalesPerRow = groups;
    }
    layer.dispatch(isSplit);
    for (const Part& own : layer.parts) runExperts(own);
    layer.combine(isSplit, true);
    for (const Part& own : layer.parts) {
      own.expectOutput([&](int route) { return own.route(route).weight() * float(1 + own.route(route).expert()); });
    }
  }
  layer.destroy();
}

// The routes change between the replays, and the experts do nothing.
void inGraph() {
  Layer layer(symfuseMoeByExpert, false);
  std::vector<cudaGraphExec_t> graphs;
  for (Part& own : layer.parts) {
    CHECK(cudaSetDevice(layer.job.ranks[own.rank].device));
    graphs.push_back(capture(own.stream, [&] {
      check(symfuseMoeDispatch(&own.tokens, &own.routes, &own.received, own.moe, own.stream));
      check(symfuseMoeCombine(&own.received, &own.routes, own.output.data, own.moe, own.stream));
    }));
  }
  for (int round = 0; round < 5; round++) {
    for (const Part& own : layer.parts) own.prepare(round);
    for (const Part& own : layer.parts) CHECK(cudaGraphLaunch(graphs[own.rank], own.stream));
    for (const Part& own : layer.parts) {
      own.expectOutput([&](int route) { return own.route(route).expert(round) < 0 ? 0 : own.route(route).weight(); });
    }
  }
  for (cudaGraphExec_t graph : graphs) CHECK(cudaGraphExecDestroy(graph));
  layer.destroy();
}

// Its handles also outlive their communicators.
void badId() {
  Layer layer(symfuseMoeByRank, false, true);
  for (const Part& own : layer.parts) own.prepare();
  layer.parts[2].ids.fill([](int at) { return at == topK + 1 ? experts : 0; });
  for (Part& own : layer.parts) check(symfuseMoeDispatch(&own.tokens, &own.routes, &own.received, own.moe, own.stream));
  for (const Part& own : layer.parts) {
    own.labels.expect("the ids", [](int) { return -1; });
    own.rows.expect("the rows", [](int) { return untouched; });
    if (symfuseCommGetAsyncError(layer.job.comms[own.rank]) == symfuseSuccess) fail("a rank has missed the failure");
  }
  for (const char* words : {"rank 2", "token 1 picks expert 7, and there are 7 experts"}) {
    expectError(symfuseCommGetAsyncError(layer.job.comms[2]), symfuseInvalidArgument, words);
  }
  for (symfuseComm_t comm : layer.job.comms) symfuseCommDestroy(comm);
  for (Part& own : layer.parts) {
    expectError(symfuseMoeReceiveTokens(&own.received, own.moe, own.stream), symfuseInvalidArgument, "destroyed");
    check(symfuseMoeDestroy(own.moe));
  }
}

void allToAll() {
  constexpr int width = 33, room = 12;
  auto count = [](int from, int to) { return from == 1 ? 0 : (from + 2 * to) % 5; };
  auto value = [](int from, int at) { return float(1000 * from + at); };
  Job job(size, configOf(false));
  symfuseInboxOptions_t options = SYMFUSE_INBOX_OPTIONS_INITIALIZER;
  options.maxBytes = 4 * width * sizeof(float);
  symfuseInbox_t inboxes[size];
  Symmetric<float> send[size], recv[size];
  Symmetric<int32_t> sendCounts[size], recvCounts[size];
  job.ranks.each([&](Rank& rank) {
    int own = rank.index;
    check(symfuseInboxCreate(&inboxes[own], job.comms[own], &options));
    send[own] = plain<float>(rank, room * width), recv[own] = plain<float>(rank, room * width);
    sendCounts[own] = plain<int32_t>(rank, size), recvCounts[own] = plain<int32_t>(rank, size);
    send[own].fill([&](int at) { return value(own, at); });
    recv[own].fill([](int) { return -1; });
    sendCounts[own].fill([&](int to) { return count(own, to); });
  });
  for (int own = 0; own < size; own++) {
    check(symfuseAlltoAllv(send[own].data, room, sendCounts[own].data, recv[own].data, room, recvCounts[own].data,
                           width * sizeof(float), symfuseInt32, inboxes[own], job.ranks[own].stream));
  }
  for (int own = 0; own < size; own++) {
    std::vector<float> right;
    for (int from = 0; from < size; from++) {
      int start = 0;
      for (int to = 0; to < own; to++) start += count(from, to);
      for (int at = 0; at < count(from, own) * width; at++) right.push_back(value(from, start * width + at));
    }
    right.resize(room * width, -1);
    recvCounts[own].expect("the counts", [&](int from) { return count(from, own); });
    recv[own].expect("the rows", [&](int at) { return right[at]; });
  }
  for (symfuseInbox_t inbox : inboxes) check(symfuseInboxDestroy(inbox));
  job.destroy();
}

int main(int argc, char** argv) {
  return play(argc, argv,
              {{"by_rank", [] { byRank(false); }},
               {"by_rank_in_windows", [] { byRank(true); }},
               {"by_expert", byExpert},
               {"graph", inGraph},
               {"bad_id", badId},
               {"all_to_all", allToAll}});
}
