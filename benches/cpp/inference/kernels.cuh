// The kernel before a call, and the one that checks its result.

#pragma once

#include "shape.cuh"

// It stands for a layer's GEMM: it writes the call's input, and does not let the call start early.
__global__ void produce(const uint4* source, uint4* input, size_t packs) {
  for (size_t pack = blockIdx.x * blockDim.x + threadIdx.x; pack < packs; pack += gridDim.x * blockDim.x) {
    input[pack] = source[pack];
  }
}

struct Sources {
  const bf16* of_rank[MOST_RANKS];
  int ranks;

  __device__ float sum(size_t element) const {
    float total = 0;
    for (int rank = 0; rank < ranks; rank++) total += float(of_rank[rank][element]);
    return total;
  }
};

// A block for each token of a call whose residual was zero and whose weights are one. Sums must be exact.
__global__ void count_wrong(Sources sources, Shape shape, Operands operands, unsigned* wrong) {
  const size_t start = size_t(blockIdx.x) * shape.hidden, end = start + shape.hidden;
  __shared__ int squares;
  if (threadIdx.x == 0) squares = 0;
  __syncthreads();
  for (size_t element = start + threadIdx.x; element < end; element += blockDim.x) {
    const int sum = sources.sum(element);
    atomicAdd(&squares, sum * sum);
  }
  __syncthreads();
  const float scale = rsqrtf(float(squares) / shape.hidden + EPSILON);
  for (size_t element = start + threadIdx.x; element < end; element += blockDim.x) {
    const float sum = sources.sum(element), normed = sum * scale, output = operands.output[element];
    const bool is_right = shape.is_norm
                              ? float(operands.residual[element]) == sum && fabsf(output - normed) <= fabsf(normed) / 100
                              : output == sum;
    if (!is_right) atomicAdd(wrong, 1);
  }
}
