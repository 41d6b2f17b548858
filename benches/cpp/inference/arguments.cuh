// The command line.

#pragma once

#include "../shared/command_line.cuh"
#include "shape.cuh"

constexpr char USAGE[] = R"(Usage: inference RANKS [FLAG LIST]...
RANKS is 2, 4 or 8. Each flag takes a list with commas, and these are the defaults:
  --ops all_reduce,norm
  --contenders windows,plain,flashinfer
  --hidden 4096,8192
  --tokens 1,4,16,64,256,2048    or any others up to 2048)";

struct Arguments {
  int ranks;
  Words ops, contenders;
  std::vector<int> hidden, tokens;

  explicit Arguments(const Words& words) {
    const CommandLine line(words, {"--ops", "--contenders", "--hidden", "--tokens"}, USAGE);
    ranks = line.ranks;
    ops = line.choices("--ops", {"all_reduce", "norm"});
    contenders = line.choices("--contenders", {"windows", "plain", "flashinfer"});
    for (const std::string& width : line.choices("--hidden", {"4096", "8192"})) hidden.push_back(std::stoi(width));
    tokens = line.numbers("--tokens", 1, MOST_TOKENS, {1, 4, 16, 64, 256, 2048});
  }

  bool wants(const std::string& contender) const { return std::ranges::count(contenders, contender); }

  std::vector<Shape> shapes() const {
    std::vector<Shape> all;
    for (int width : hidden) {
      for (int count : tokens) {
        for (const std::string& op : ops) all.push_back({op == "norm", width, count});
      }
    }
    return all;
  }
};
