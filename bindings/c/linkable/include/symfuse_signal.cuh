// Drives symfuse's signals from a CUDA C++ kernel, such as a GEMM's epilogue. It needs no linking.
//
// `signal` is in a window, on this rank or a peer: ncclGetLsaPointer gives it, or the Rust host's `sym_ptr().peer(..)`.
// One thread makes a call, after a __syncthreads() with the threads whose writes it publishes. A Rust kernel that has
// waited for the signal then sees those writes.

#ifndef SYMFUSE_SIGNAL_CUH
#define SYMFUSE_SIGNAL_CUH

#include <cuda/atomic>

#include "symfuse_parameters.h"

__device__ inline void symfuseSignalAdd(symfuseSignal* signal, uint32_t amount = 1) {
  cuda::atomic_ref<uint32_t, cuda::thread_scope_system>(signal->value).fetch_add(amount, cuda::memory_order_release);
}

// A signal that is set has one sender.
__device__ inline void symfuseSignalSet(symfuseSignal* signal, uint32_t value) {
  cuda::atomic_ref<uint32_t, cuda::thread_scope_system>(signal->value).store(value, cuda::memory_order_release);
}

#endif
