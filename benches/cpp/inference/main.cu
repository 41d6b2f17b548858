// Times symfuse's C API and FlashInfer as an inference server calls them: on bf16, on the caller's stream, in a graph,
// and behind a kernel that writes the input. It prints a line of JSON for each measurement.

#include <optional>
#include <thread>

#include "../shared/timing.cuh"
#include "arguments.cuh"
#include "buffers.cuh"
#include "flashinfer.cuh"
#include "kernels.cuh"

struct Contender {
  const char* name;
  Operands operands;
  std::function<void()> enqueue;
};

class Benchmark {
 public:
  explicit Benchmark(const Arguments& arguments)
      : arguments(arguments),
        shapes(arguments.shapes()),
        ranks(create_ranks(arguments.ranks)),
        buffers(create_buffers(ranks)),
        clock(arguments.ranks) {
    sources.ranks = arguments.ranks;
    for (const Rank& rank : ranks) sources.of_rank[rank.index] = buffers[rank.index].source;
    if (arguments.wants("flashinfer")) flashinfer.emplace(arguments.ranks);
    CUDA(cudaDeviceSynchronize());
  }

  void run() {
    on_each(ranks, [this](const Rank& rank) {
      for (Shape shape : shapes) {
        for (const Contender& contender : contenders(rank, shape)) measure(rank, shape, contender);
      }
    });
  }

 private:
  Arguments arguments;
  std::vector<Shape> shapes;
  std::vector<Rank> ranks;
  std::vector<Buffers> buffers;
  Clock clock;
  Sources sources{};
  std::optional<FlashInfer> flashinfer;

  static void call_symfuse(const Rank& rank, Shape shape, Operands operands) {
    const auto [input, output, residual, weight] = operands;
    if (shape.is_norm) {
      SYMFUSE(symfuseAllReduceRmsNorm(input, residual, weight, output, shape.tokens, shape.hidden, EPSILON,
                                      symfuseBfloat16, rank.comm, rank.stream));
    } else {
      SYMFUSE(symfuseAllReduce(input, output, shape.elements(), symfuseBfloat16, symfuseSum, rank.comm, rank.stream));
    }
  }

  std::vector<Contender> contenders(const Rank& rank, Shape shape) const {
    const Operands plain = buffers[rank.index].plain;
    std::vector<Contender> all;
    const auto add_ours = [&](const char* name, Operands operands) {
      if (arguments.wants(name)) all.push_back({name, operands, [=] { call_symfuse(rank, shape, operands); }});
    };
    const auto add_rival = [&](const char* name, FlashInfer::Mode mode) {
      const auto enqueue = [=, this] { flashinfer->enqueue(mode, shape, plain, rank.index, rank.stream); };
      if (flashinfer && flashinfer->can_run(mode, shape)) all.push_back({name, plain, enqueue});
    };
    add_ours("windows", buffers[rank.index].windows);
    add_ours("plain", plain);
    add_rival("flashinfer_one_shot", FlashInfer::ONE_SHOT);
    add_rival("flashinfer_one_shot_early", FlashInfer::ONE_SHOT_EARLY);
    add_rival("flashinfer_two_shot", FlashInfer::TWO_SHOT);
    return all;
  }

  void produce_input(const Rank& rank, Shape shape, bf16* input) const {
    constexpr int THREADS = 512;
    const size_t packs = shape.elements() * sizeof(bf16) / sizeof(uint4);
    const int blocks = std::min<size_t>(block_budget(arguments.ranks), packs / THREADS);
    uint4 *from = reinterpret_cast<uint4*>(buffers[rank.index].source), *to = reinterpret_cast<uint4*>(input);
    produce<<<blocks, THREADS, 0, rank.stream>>>(from, to, packs);
    CUDA(cudaGetLastError());
  }

  // The members of a JSON object that say what is measured.
  std::string describe(Shape shape, const Contender& contender) const {
    char text[200];
    std::snprintf(text, sizeof text, R"("op": "%s", "ranks": %d, "hidden": %d, "tokens": %d, "contender": "%s")",
                  shape.is_norm ? "norm" : "all_reduce", arguments.ranks, shape.hidden, shape.tokens, contender.name);
    return text;
  }

  // One call outside a graph, into a poisoned output.
  void check(const Rank& rank, Shape shape, const Contender& contender) {
    const size_t bytes = shape.elements() * sizeof(bf16);
    produce_input(rank, shape, contender.operands.input);
    CUDA(cudaMemsetAsync(contender.operands.residual, 0, bytes, rank.stream));
    CUDA(cudaMemsetAsync(contender.operands.output, 0xff, bytes, rank.stream));
    clock.settle(rank);
    contender.enqueue();
    clock.settle(rank);
    unsigned* wrong_elements = buffers[rank.index].wrong_elements;
    count_wrong<<<shape.tokens, 256, 0, rank.stream>>>(sources, shape, contender.operands, wrong_elements);
    CUDA(cudaGetLastError());
    unsigned wrong;
    CUDA(cudaMemcpyAsync(&wrong, wrong_elements, sizeof wrong, cudaMemcpyDeviceToHost, rank.stream));
    clock.settle(rank);
    if (wrong == 0) return;
    fail(std::to_string(wrong) + " wrong elements on rank " + std::to_string(rank.index) + ": " +
         describe(shape, contender));
  }

  // `micros` is the time behind the producer, less the producer's own.
  void measure(const Rank& rank, Shape shape, const Contender& contender) {
    const int calls = shape.tokens > 256 ? 8 : 40;
    const auto producer = [&] { produce_input(rank, shape, contender.operands.input); };
    check(rank, shape, contender);
    const float back_to_back = clock.time(rank, calls, contender.enqueue).median;
    const Micros both = clock.time(rank, calls, [&] { producer(); contender.enqueue(); });
    const float alone = clock.time(rank, calls, producer).median;
    // The replays may have left something behind that spoils a later call.
    check(rank, shape, contender);
    if (rank.index != 0) return;
    std::printf(R"({%s, "micros": {"median": %.3f, "min": %.3f, "max": %.3f}, )", describe(shape, contender).c_str(),
                both.median - alone, both.min - alone, both.max - alone);
    std::printf(R"("producer": %.3f, "back_to_back": %.3f})" "\n", alone, back_to_back);
    std::fflush(stdout);
  }
};

int main(int count, char** words) {
  const Arguments arguments({words + 1, words + count});
  prepare_shared_gpu(arguments.ranks);
  // FlashInfer's kernels have no deadline, so the program has one.
  std::thread([] {
    std::this_thread::sleep_for(std::chrono::minutes(2));
    fail("the measurements did not end within two minutes; check that nothing else uses the GPU");
  }).detach();
  Benchmark(arguments).run();
  // That is quicker than ending NCCL.
  std::_Exit(0);
}
