// The command line.

#pragma once

#include "../shared/command_line.cuh"
#include "layer.cuh"

constexpr char USAGE[] = R"(Usage: moe RANKS [FLAG LIST]...
RANKS is 2, 4 or 8. Each flag takes a list with commas, and these are the defaults:
  --contenders windows,plain,flashinfer,copy
  --tokens 1,8,32,64,128,2048    on each rank, or any others up to 2048
  --blocks 0                     symfuse's, where 0 is its own choice; at 2048 tokens the default is 0,16
  --block-threads 0              the same)";

// Zero leaves either to symfuse.
struct Grid {
  int blocks, block_threads;
};

struct Arguments {
  int ranks;
  Words contenders;
  std::vector<int> tokens, blocks, block_threads;

  explicit Arguments(const Words& words) {
    const CommandLine line(words, {"--contenders", "--tokens", "--blocks", "--block-threads"}, USAGE);
    ranks = line.ranks;
    contenders = line.choices("--contenders", {"windows", "plain", "flashinfer", "copy"});
    tokens = line.numbers("--tokens", 1, MOST_TOKENS, {1, 8, 32, 64, 128, MOST_TOKENS});
    blocks = line.numbers("--blocks", 0, 1024, {});
    block_threads = line.numbers("--block-threads", 0, 1024, {0});
  }

  bool wants(const std::string& contender) const { return std::ranges::count(contenders, contender); }

  std::vector<Grid> grids(int token_count) const {
    const std::vector<int> usual = token_count == MOST_TOKENS ? std::vector{0, 16} : std::vector{0};
    std::vector<Grid> all;
    for (int block_count : blocks.empty() ? usual : blocks) {
      for (int threads : block_threads) all.push_back({block_count, threads});
    }
    return all;
  }
};
