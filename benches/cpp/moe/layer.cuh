// The layer that both sides move tokens for.

#pragma once

#include "../shared/common.cuh"

constexpr int HIDDEN = 7168, TOP_K = 8, EXPERTS = 256, MOST_TOKENS = 2048;

// One rank's tokens, with their routes and the room for their sums. A shorter batch is the start of it.
struct Batch {
  bf16 *tokens, *output;
  int* ids;
  float* weights;
};

// Where a rank receives, with a run of rows for each rank. The experts leave the rows as they are.
struct Rows {
  bf16* data;
  int* ids;
  float* weights;
};
