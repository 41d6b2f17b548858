// Times a mixture of experts' dispatch and combine through symfuse's C API and through FlashInfer: on bf16, with rows
// by source rank and experts that do nothing, in a graph. It prints a line of JSON for each measurement.

#include "arguments.cuh"
#include "ceiling.cuh"
#include "flashinfer.cuh"

constexpr int ROUND_TRIPS = 20;

// What a line is about. The copy has no tokens.
struct Point {
  const char* contender;
  int tokens;
  Grid grid;
};

class Benchmark {
 public:
  explicit Benchmark(const Arguments& arguments)
      : arguments(arguments),
        ranks(create_ranks(arguments.ranks)),
        workload(ranks, std::ranges::max(arguments.tokens)),
        clock(arguments.ranks) {}

  void run() {
    if (arguments.wants("copy")) print({"copy", 0, {}}, 2 * COPIED_BYTES, time_copy(ranks[0]));
    for (int tokens : arguments.tokens) {
      if (arguments.wants("flashinfer")) measure_flashinfer(tokens);
      if (!arguments.wants("windows") && !arguments.wants("plain")) continue;
      for (Grid grid : arguments.grids(tokens)) measure_symfuse(tokens, grid);
    }
  }

 private:
  Arguments arguments;
  std::vector<Rank> ranks;
  Workload workload;
  Clock clock;

  void measure_flashinfer(int tokens) {
    for (bool starts_early : {false, true}) {
      if (!flashinfer_fits(arguments.ranks, tokens, starts_early)) continue;
      measure({starts_early ? "flashinfer_early" : "flashinfer", tokens, {}}, workload.plain,
              set_up_flashinfer(workload.batches, workload.plain, tokens, starts_early));
    }
  }

  void measure_symfuse(int tokens, Grid grid) {
    symfuseMoeOptions_t options = SYMFUSE_MOE_OPTIONS_INITIALIZER;
    options.maxTokens = tokens, options.hidden = HIDDEN, options.experts = EXPERTS, options.topK = TOP_K;
    options.layout = symfuseMoeByRank, options.blocks = grid.blocks, options.blockThreads = grid.block_threads;
    std::vector<symfuseComm_t> comms;
    for (const Rank& rank : ranks) comms.push_back(rank.comm);
    std::vector<symfuseMoe_t> moes(ranks.size());
    const symfuseResult_t status = symfuseMoeCreateAll(moes.data(), comms.data(), arguments.ranks, &options);
    const bool is_refused = status == symfuseInvalidArgument || status == symfuseInvalidUsage;
    if (is_refused && (grid.blocks || grid.block_threads)) {
      // A sweep goes on past a grid that does not fit.
      std::fprintf(stderr, "Skipped %s: %s\n", describe({"symfuse", tokens, grid}).c_str(), symfuseGetLastError());
      return;
    }
    SYMFUSE(status);

    const auto measure_on = [&](const char* name, const std::vector<Rows>& rows) {
      if (!arguments.wants(name)) return;
      measure({name, tokens, grid}, rows, [&](int rank, cudaStream_t stream) {
        round_trip(moes[rank], workload.batches[rank], rows[rank], tokens, stream);
      });
    };
    measure_on("windows", workload.windows);
    measure_on("plain", workload.plain);
    for (symfuseMoe_t moe : moes) SYMFUSE(symfuseMoeDestroy(moe));
  }

  void round_trip(symfuseMoe_t moe, Batch batch, Rows buffers, int count, cudaStream_t stream) const {
    symfuseMoeTokens_t tokens = SYMFUSE_MOE_TOKENS_INITIALIZER;
    tokens.data = batch.tokens;
    symfuseMoeRoutes_t routes = SYMFUSE_MOE_ROUTES_INITIALIZER;
    routes.tokens = count, routes.ids = batch.ids;
    symfuseMoeRoutes_t weighted = routes;
    weighted.weights = batch.weights, weighted.hasWeights = 1;
    symfuseMoeRows_t rows = SYMFUSE_MOE_ROWS_INITIALIZER;
    rows.rows = arguments.ranks * count, rows.data = buffers.data, rows.rowIds = buffers.ids;
    rows.weights = buffers.weights, rows.hasWeights = 1;
    SYMFUSE(symfuseMoeDispatch(&tokens, &weighted, &rows, moe, stream));
    SYMFUSE(symfuseMoeCombine(&rows, &routes, batch.output, moe, stream));
  }

  void measure(Point point, const std::vector<Rows>& rows, const RoundTrip& enqueue) {
    workload.poison(rows, point.tokens);
    Micros micros;
    on_each(ranks, [&](const Rank& rank) {
      const Micros slowest = clock.time(rank, ROUND_TRIPS, [&] { enqueue(rank.index, rank.stream); });
      if (rank.index == 0) micros = slowest;
    });
    const unsigned wrong = workload.wrong_elements(point.tokens);
    if (wrong > 0) fail(std::to_string(wrong) + " wrong elements: " + describe(point));
    print(point, workload.bytes_moved(point.tokens), micros);
  }

  // The members of a JSON object that say what is measured.
  std::string describe(Point point) const {
    char text[200];
    std::snprintf(text, sizeof text, R"("ranks": %d, "tokens": %d, "contender": "%s", "blocks": %d, "block_threads": %d)",
                  arguments.ranks, point.tokens, point.contender, point.grid.blocks, point.grid.block_threads);
    return text;
  }

  // `bytes` are those read plus those written.
  void print(Point point, size_t bytes, Micros micros) const {
    std::printf(R"({%s, "micros": {"median": %.3f, "min": %.3f, "max": %.3f}, )", describe(point).c_str(), micros.median,
                micros.min, micros.max);
    std::printf(R"("bytes": %zu, "gigabytes_per_second": %.0f})" "\n", bytes, bytes / micros.median / 1e3);
    std::fflush(stdout);
  }
};

int main(int count, char** words) {
  const Arguments arguments({words + 1, words + count});
  prepare_shared_gpu(arguments.ranks);
  Benchmark(arguments).run();
  // That is quicker than ending NCCL.
  std::_Exit(0);
}
