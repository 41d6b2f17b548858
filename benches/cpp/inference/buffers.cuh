// Each rank's memory.

#pragma once

#include <random>

#include "../shared/ranks.cuh"
#include "shape.cuh"

struct Buffers {
  // What the producer copies to an input.
  bf16* source;
  // They differ in their input and output only.
  Operands plain, windows;
  unsigned* wrong_elements;
};

// Whole numbers from -8 to 8, whose sums are exact in any order.
inline std::vector<bf16> random_input(int rank) {
  std::minstd_rand random(rank + 1);
  std::vector<bf16> values(MOST_ELEMENTS);
  for (bf16& value : values) value = float(int(random() % 17) - 8);
  return values;
}

inline std::vector<Buffers> create_buffers(const std::vector<Rank>& ranks) {
  const auto inputs = create_windows<bf16>(ranks, MOST_ELEMENTS), outputs = create_windows<bf16>(ranks, MOST_ELEMENTS);
  std::vector<Buffers> all;
  for (const Rank& rank : ranks) {
    const Operands plain{zeros<bf16>(MOST_ELEMENTS), zeros<bf16>(MOST_ELEMENTS), zeros<bf16>(MOST_ELEMENTS),
                         upload(std::vector<bf16>(MOST_HIDDEN, 1.0f))};
    const Operands windows{inputs[rank.index], outputs[rank.index], plain.residual, plain.weight};
    all.push_back({upload(random_input(rank.index)), plain, windows, zeros<unsigned>(1)});
  }
  return all;
}
