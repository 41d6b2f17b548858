// The kernel of call_blocks.cu, linked by nvJitLink for the GPU at hand.
// Usage: link_at_run_time RANKS all_reduce_kernel.ptx symfuse_device.ptx

#include <nvJitLink.h>

#include "ranks.cuh"

std::vector<char> linkPtx(const char* kernel, const char* symfuse) {
  cudaDeviceProp gpu;
  CHECK(cudaGetDeviceProperties(&gpu, 0));
  std::string arch = "-arch=sm_" + std::to_string(10 * gpu.major + gpu.minor);
  const char* options[] = {arch.c_str(), "-split-compile=0"};
  nvJitLinkHandle linker;
  CHECK(nvJitLinkCreate(&linker, 2, options));
  CHECK(nvJitLinkAddFile(linker, NVJITLINK_INPUT_PTX, kernel));
  CHECK(nvJitLinkAddFile(linker, NVJITLINK_INPUT_PTX, symfuse));
  CHECK(nvJitLinkComplete(linker));
  size_t bytes;
  CHECK(nvJitLinkGetLinkedCubinSize(linker, &bytes));
  std::vector<char> cubin(bytes);
  CHECK(nvJitLinkGetLinkedCubin(linker, cubin.data()));
  CHECK(nvJitLinkDestroy(&linker));
  return cubin;
}

int main(int argc, char** argv) {
  if (argc != 4) fail("usage: link_at_run_time RANKS all_reduce_kernel.ptx symfuse_device.ptx");
  size_t blocks = 8, share = 10'001;
  Ranks ranks(argc, argv);
  std::vector<char> cubin = linkPtx(argv[2], argv[3]);
  std::vector<CUfunction> kernels(ranks.size());
  std::vector<ncclDevComm> comms(ranks.size());
  std::vector<Symmetric<float>> data(ranks.size());
  ranks.each([&](Rank& rank) {
    CUmodule module;
    CHECK(cuModuleLoadData(&module, cubin.data()));
    CHECK(cuModuleGetFunction(&kernels[rank.index], module, "allReduce"));
    comms[rank.index] = rank.createDevComm(blocks);
    data[rank.index] = Symmetric<float>(rank, blocks * rank.size * share);
    data[rank.index].fill([&](size_t index) { return input(rank.index, index); });
  });

  ranks.each([&](Rank& rank) {
    void* arguments[] = {&comms[rank.index], &data[rank.index].window, &share};
    CHECK(cuLaunchKernel(kernels[rank.index], blocks, 1, 1, 512, 1, 1, 0, rank.stream, arguments, nullptr));
    data[rank.index].expect("the sum", [&](size_t index) { return sumOfInputs(rank.size, index); });
  });
  ranks.each([&](Rank& rank) { CHECK(ncclDevCommDestroy(rank.nccl, &comms[rank.index])); });
  std::printf("%zu ranks have the right sums, from a module of %zu bytes\n", ranks.size(), cubin.size());
}
