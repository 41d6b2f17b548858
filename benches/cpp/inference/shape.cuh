// The sizes and the buffers of a call.

#pragma once

#include "../shared/common.cuh"

constexpr int MOST_RANKS = 8, MOST_TOKENS = 2048, MOST_HIDDEN = 8192;
constexpr size_t MOST_ELEMENTS = size_t(MOST_TOKENS) * MOST_HIDDEN;
constexpr float EPSILON = 1e-6f;

// One call. With `is_norm`, the residual and the RMSNorm follow the all-reduce.
struct Shape {
  bool is_norm;
  int hidden, tokens;

  __host__ __device__ size_t elements() const { return size_t(tokens) * hidden; }
};

struct Operands {
  bf16 *input, *output, *residual, *weight;
};
