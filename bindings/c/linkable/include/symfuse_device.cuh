// symfuse's primitives for CUDA C++ kernels. Compile with -rdc=true, and link symfuse_device.ptx.
// With CUDA 12, link symfuse_device_cuda12.ptx instead, and assemble it with -maxrregcount=128.
//
// Each template has the arguments of NCCL's function of the same name, with `symfuse` for `nccl`.
// NCCL's overloads that take a lambda or an operator have no counterpart: linked code cannot inline them.
//
// The caller ensures that:
// 1. Every thread of the group makes the call, with the same arguments.
// 2. Each side has at least one pointer, and a team holds the calling rank. Otherwise the kernel traps.
// 3. Every pointer is aligned for its element and valid for `count` elements.
// 4. A destination is either exactly a source, or overlaps no source and no other destination.
// 5. Nobody else writes a source, or touches a destination, during the call, which does not synchronise.
// 6. A multicast destination starts and ends on a 4-byte boundary. Otherwise the kernel traps.
//
// Window offsets count bytes. Strides count elements, as in NCCL's code.

#ifndef SYMFUSE_DEVICE_CUH
#define SYMFUSE_DEVICE_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <nccl.h>
#include <nccl_device.h>

#include <cassert>
#include <cstddef>
#include <cstdint>
#include <cuda/std/type_traits>

// A call by ncclCoopWarp or ncclCoopCta takes up to 128 registers, which limits a block to 512 threads.
// By one of these, or by ncclCoopThread, it takes up to 64 and has half as many loads in flight.
struct symfuseLeanWarp : ncclCoopWarp {};
struct symfuseLeanCta : ncclCoopCta {};

// The functions are symfuse_FUNCTION_TYPE_SCOPE, such as symfuse_lsa_reduce_sum_copy_bf16_block.

// Every architecture has these, for every type.
#define SYMFUSE_ORDINARY_FUNCTIONS(F, T, ...)                                                                      \
  F(lsa_reduce_sum, (ncclWindow_t src, size_t offset, ncclTeam team, T* dst, size_t count), __VA_ARGS__)           \
  F(lsa_copy, (const T* src, ncclWindow_t dst, size_t offset, ncclTeam team, size_t count), __VA_ARGS__)           \
  F(lsa_reduce_sum_copy, (ncclWindow_t src, size_t srcOffset, ncclTeam srcTeam,                                    \
                          ncclWindow_t dst, size_t dstOffset, ncclTeam dstTeam, size_t count), __VA_ARGS__)        \
  F(local_reduce_sum, (int sources, const T* src, size_t stride, T* dst, size_t count), __VA_ARGS__)               \
  F(local_copy, (const T* src, int destinations, T* dst, size_t stride, size_t count), __VA_ARGS__)                \
  F(local_reduce_sum_copy, (int sources, const T* src, size_t srcStride,                                           \
                            int destinations, T* dst, size_t dstStride, size_t count), __VA_ARGS__)

// From sm_90 on, for every type.
#define SYMFUSE_MULTICAST_FUNCTIONS(F, T, ...)                                                                     \
  F(multimem_copy, (const T* src, T* multicastDst, size_t count), __VA_ARGS__)                                     \
  F(lsa_reduce_sum_multimem_copy,                                                                                  \
    (ncclWindow_t src, size_t offset, ncclTeam team, T* multicastDst, size_t count), __VA_ARGS__)

// From sm_90 on, for the types that the switch adds. For fp8, only sm_100f has them.
#define SYMFUSE_SWITCH_SUM_FUNCTIONS(F, T, ...)                                                                    \
  F(multimem_reduce_sum, (const T* multicastSrc, T* dst, size_t count), __VA_ARGS__)                               \
  F(multimem_reduce_sum_copy, (const T* multicastSrc, T* multicastDst, size_t count), __VA_ARGS__)                 \
  F(multimem_reduce_sum_lsa_copy,                                                                                  \
    (const T* multicastSrc, ncclWindow_t dst, size_t offset, ncclTeam team, size_t count), __VA_ARGS__)

#define SYMFUSE_WIDE_TYPES(FUNCTIONS, F)                                                                           \
  FUNCTIONS(F, float, f32) FUNCTIONS(F, double, f64) FUNCTIONS(F, __half, f16) FUNCTIONS(F, __nv_bfloat16, bf16)   \
  FUNCTIONS(F, int32_t, i32) FUNCTIONS(F, uint32_t, u32) FUNCTIONS(F, int64_t, i64) FUNCTIONS(F, uint64_t, u64)
#define SYMFUSE_FP8_TYPES(FUNCTIONS, F) FUNCTIONS(F, __nv_fp8_e4m3, e4m3) FUNCTIONS(F, __nv_fp8_e5m2, e5m2)
#define SYMFUSE_ALL_TYPES(FUNCTIONS, F)                                                                            \
  SYMFUSE_WIDE_TYPES(FUNCTIONS, F) SYMFUSE_FP8_TYPES(FUNCTIONS, F)                                                 \
  FUNCTIONS(F, int8_t, i8) FUNCTIONS(F, uint8_t, u8) FUNCTIONS(F, int16_t, i16) FUNCTIONS(F, uint16_t, u16)

// The functions keep few of the caller's registers, so that they need not save them on every call.
// The linker refuses a declaration that disagrees with the PTX on this.
#if __CUDACC_VER_MAJOR__ >= 13
#define SYMFUSE_EXTERN _Pragma("nv_abi preserve_n_data(4) preserve_n_control(2)") extern "C" __device__ void
#else
#define SYMFUSE_EXTERN extern "C" __device__ void
#endif

#define SYMFUSE_DECLARE(function, parameters, type)                                                                \
  SYMFUSE_EXTERN symfuse_##function##_##type##_thread parameters;                                                  \
  SYMFUSE_EXTERN symfuse_##function##_##type##_warp parameters;                                                    \
  SYMFUSE_EXTERN symfuse_##function##_##type##_block parameters;                                                   \
  SYMFUSE_EXTERN symfuse_##function##_##type##_lean_warp parameters;                                               \
  SYMFUSE_EXTERN symfuse_##function##_##type##_lean_block parameters;

SYMFUSE_ALL_TYPES(SYMFUSE_ORDINARY_FUNCTIONS, SYMFUSE_DECLARE)
SYMFUSE_ALL_TYPES(SYMFUSE_MULTICAST_FUNCTIONS, SYMFUSE_DECLARE)
SYMFUSE_WIDE_TYPES(SYMFUSE_SWITCH_SUM_FUNCTIONS, SYMFUSE_DECLARE)
SYMFUSE_FP8_TYPES(SYMFUSE_SWITCH_SUM_FUNCTIONS, SYMFUSE_DECLARE)

namespace symfuse_detail {

template <typename> constexpr bool never = false;

// Picks the function for a type and a group.
#define SYMFUSE_PICK(function, parameters, type)                                                                   \
  template <typename Coop, typename... Args>                                                                       \
  __device__ __forceinline__ void function(type##_tag, Coop, Args... args) {                                       \
    if constexpr (cuda::std::is_same_v<Coop, ncclCoopThread>) symfuse_##function##_##type##_thread(args...);       \
    else if constexpr (cuda::std::is_same_v<Coop, ncclCoopWarp>) symfuse_##function##_##type##_warp(args...);      \
    else if constexpr (cuda::std::is_same_v<Coop, ncclCoopCta>) symfuse_##function##_##type##_block(args...);      \
    else if constexpr (cuda::std::is_same_v<Coop, symfuseLeanWarp>)                                                \
      symfuse_##function##_##type##_lean_warp(args...);                                                            \
    else if constexpr (cuda::std::is_same_v<Coop, symfuseLeanCta>)                                                 \
      symfuse_##function##_##type##_lean_block(args...);                                                           \
    else static_assert(never<Coop>, "symfuse: use ncclCoopThread, ncclCoopWarp, ncclCoopCta or a lean group");     \
  }

// A program for several architectures may hold a kernel that only the newer ones launch.
#define SYMFUSE_TRAP(function, parameters, type)                                                                   \
  template <typename... Args>                                                                                      \
  __device__ __forceinline__ void function(type##_tag, Args...) {                                                  \
    assert(!"symfuse: multimem needs sm_90, and its fp8 sums sm_100f; use the Lsa functions");                     \
    __trap();                                                                                                      \
  }

template <typename T> struct Element {
  static_assert(never<T>, "symfuse: an element is float, double, __half, __nv_bfloat16, fp8, or int8_t to uint64_t");
};

#define SYMFUSE_TAG(F, T, type) template <> struct Element<T> {}; using type##_tag = Element<T>;
SYMFUSE_ALL_TYPES(SYMFUSE_TAG, )

SYMFUSE_ALL_TYPES(SYMFUSE_ORDINARY_FUNCTIONS, SYMFUSE_PICK)
#if __CUDA_ARCH__ >= 900
SYMFUSE_ALL_TYPES(SYMFUSE_MULTICAST_FUNCTIONS, SYMFUSE_PICK)
SYMFUSE_WIDE_TYPES(SYMFUSE_SWITCH_SUM_FUNCTIONS, SYMFUSE_PICK)
#else
SYMFUSE_ALL_TYPES(SYMFUSE_MULTICAST_FUNCTIONS, SYMFUSE_TRAP)
SYMFUSE_WIDE_TYPES(SYMFUSE_SWITCH_SUM_FUNCTIONS, SYMFUSE_TRAP)
#endif
#if __CUDA_ARCH_FAMILY_SPECIFIC__ / 100 == 10
SYMFUSE_FP8_TYPES(SYMFUSE_SWITCH_SUM_FUNCTIONS, SYMFUSE_PICK)
#else
SYMFUSE_FP8_TYPES(SYMFUSE_SWITCH_SUM_FUNCTIONS, SYMFUSE_TRAP)
#endif

template <typename T> __device__ __forceinline__ Element<T> added_by_switch() {
  static_assert(sizeof(T) >= 4 || !cuda::std::is_integral_v<T>,
                "symfuse: the switch cannot add 8- or 16-bit integers; use the Lsa functions");
  return {};
}

// A negative count moves nothing.
template <typename Count> __device__ __forceinline__ size_t elements(Count count) {
  return count > 0 ? static_cast<size_t>(count) : 0;
}

template <typename T>
__device__ __forceinline__ T* multicast(ncclWindow_t window, size_t offset, ncclMultimemHandle handle) {
  return static_cast<T*>(ncclGetMultimemPointer(window, offset, handle));
}

// The linked code traps too, but cannot say why.
template <typename T> __device__ __forceinline__ T* whole_words(T* multicastDst, size_t count) {
  assert((count == 0 || (reinterpret_cast<uintptr_t>(multicastDst) | count * sizeof(T)) % 4 == 0) &&
         "symfuse: a multicast destination must be whole 4-byte words; pad it, or use the Lsa functions");
  return multicastDst;
}

}  // namespace symfuse_detail

// The unroll is accepted so that calls written for NCCL compile, and is ignored.
#define SYMFUSE_BLOCK \
  template <typename T, typename Coop, typename IntCount, int UNROLL = 0> __device__ __forceinline__ void
#define SYMFUSE_CALL(function, element, ...) \
  symfuse_detail::function(symfuse_detail::element<T>(), coop, __VA_ARGS__, symfuse_detail::elements(count))
#define SYMFUSE_WORDS(multicastDst) symfuse_detail::whole_words(multicastDst, symfuse_detail::elements(count))

// ReduceSum

SYMFUSE_BLOCK symfuseLsaReduceSum(Coop coop, ncclWindow_t src, size_t offset, T* dst, IntCount count, ncclTeam team) {
  SYMFUSE_CALL(lsa_reduce_sum, Element, src, offset, team, dst);
}

SYMFUSE_BLOCK symfuseLsaReduceSum(Coop coop, ncclWindow_t src, size_t offset, T* dst, IntCount count,
                                  const ncclDevComm& comm) {
  symfuseLsaReduceSum(coop, src, offset, dst, count, ncclTeamLsa(comm));
}

SYMFUSE_BLOCK symfuseLsaReduceSum(Coop coop, ncclSymPtr<T> src, T* dst, IntCount count, ncclTeam team) {
  symfuseLsaReduceSum(coop, src.window, src.offset, dst, count, team);
}

SYMFUSE_BLOCK symfuseLsaReduceSum(Coop coop, ncclSymPtr<T> src, T* dst, IntCount count, const ncclDevComm& comm) {
  symfuseLsaReduceSum(coop, src, dst, count, ncclTeamLsa(comm));
}

SYMFUSE_BLOCK symfuseLocalReduceSum(Coop coop, int sources, const T* src, size_t stride, T* dst, IntCount count) {
  SYMFUSE_CALL(local_reduce_sum, Element, sources, src, stride, dst);
}

SYMFUSE_BLOCK symfuseMultimemReduceSum(Coop coop, const T* multicastSrc, T* dst, IntCount count) {
  SYMFUSE_CALL(multimem_reduce_sum, added_by_switch, multicastSrc, dst);
}

SYMFUSE_BLOCK symfuseMultimemReduceSum(Coop coop, ncclWindow_t src, size_t offset, T* dst, IntCount count,
                                       ncclMultimemHandle handle) {
  symfuseMultimemReduceSum(coop, symfuse_detail::multicast<T>(src, offset, handle), dst, count);
}

SYMFUSE_BLOCK symfuseMultimemReduceSum(Coop coop, ncclSymPtr<T> src, T* dst, IntCount count,
                                       ncclMultimemHandle handle) {
  symfuseMultimemReduceSum(coop, src.window, src.offset, dst, count, handle);
}

// Copy

SYMFUSE_BLOCK symfuseLsaCopy(Coop coop, const T* src, ncclWindow_t dst, size_t offset, IntCount count, ncclTeam team) {
  SYMFUSE_CALL(lsa_copy, Element, src, dst, offset, team);
}

SYMFUSE_BLOCK symfuseLsaCopy(Coop coop, const T* src, ncclWindow_t dst, size_t offset, IntCount count,
                             const ncclDevComm& comm) {
  symfuseLsaCopy(coop, src, dst, offset, count, ncclTeamLsa(comm));
}

SYMFUSE_BLOCK symfuseLsaCopy(Coop coop, const T* src, ncclSymPtr<T> dst, IntCount count, ncclTeam team) {
  symfuseLsaCopy(coop, src, dst.window, dst.offset, count, team);
}

SYMFUSE_BLOCK symfuseLsaCopy(Coop coop, const T* src, ncclSymPtr<T> dst, IntCount count, const ncclDevComm& comm) {
  symfuseLsaCopy(coop, src, dst, count, ncclTeamLsa(comm));
}

SYMFUSE_BLOCK symfuseLocalCopy(Coop coop, const T* src, int destinations, T* dst, size_t stride, IntCount count) {
  SYMFUSE_CALL(local_copy, Element, src, destinations, dst, stride);
}

SYMFUSE_BLOCK symfuseMultimemCopy(Coop coop, const T* src, T* multicastDst, IntCount count) {
  SYMFUSE_CALL(multimem_copy, Element, src, SYMFUSE_WORDS(multicastDst));
}

SYMFUSE_BLOCK symfuseMultimemCopy(Coop coop, const T* src, ncclWindow_t dst, size_t offset, IntCount count,
                                  ncclMultimemHandle handle) {
  symfuseMultimemCopy(coop, src, symfuse_detail::multicast<T>(dst, offset, handle), count);
}

SYMFUSE_BLOCK symfuseMultimemCopy(Coop coop, const T* src, ncclSymPtr<T> dst, IntCount count,
                                  ncclMultimemHandle handle) {
  symfuseMultimemCopy(coop, src, dst.window, dst.offset, count, handle);
}

// ReduceSumCopy

SYMFUSE_BLOCK symfuseLsaReduceSumCopy(Coop coop, ncclSymPtr<T> src, ncclTeam srcTeam, ncclSymPtr<T> dst,
                                      ncclTeam dstTeam, IntCount count) {
  SYMFUSE_CALL(lsa_reduce_sum_copy, Element, src.window, src.offset, srcTeam, dst.window, dst.offset, dstTeam);
}

SYMFUSE_BLOCK symfuseLsaReduceSumCopy(Coop coop, ncclSymPtr<T> src, ncclSymPtr<T> dst, IntCount count, ncclTeam team) {
  symfuseLsaReduceSumCopy(coop, src, team, dst, team, count);
}

SYMFUSE_BLOCK symfuseLsaReduceSumCopy(Coop coop, ncclSymPtr<T> src, ncclSymPtr<T> dst, IntCount count,
                                      const ncclDevComm& comm) {
  symfuseLsaReduceSumCopy(coop, src, dst, count, ncclTeamLsa(comm));
}

SYMFUSE_BLOCK symfuseLsaReduceSumCopy(Coop coop, ncclWindow_t src, size_t srcOffset, ncclWindow_t dst, size_t dstOffset,
                                      IntCount count, ncclTeam team) {
  symfuseLsaReduceSumCopy(coop, ncclSymPtr<T>(src, srcOffset), ncclSymPtr<T>(dst, dstOffset), count, team);
}

SYMFUSE_BLOCK symfuseLsaReduceSumCopy(Coop coop, ncclWindow_t src, size_t srcOffset, ncclWindow_t dst, size_t dstOffset,
                                      IntCount count, const ncclDevComm& comm) {
  symfuseLsaReduceSumCopy<T>(coop, src, srcOffset, dst, dstOffset, count, ncclTeamLsa(comm));
}

SYMFUSE_BLOCK symfuseLocalReduceSumCopy(Coop coop, int sources, const T* src, size_t srcStride, int destinations,
                                        T* dst, size_t dstStride, IntCount count) {
  SYMFUSE_CALL(local_reduce_sum_copy, Element, sources, src, srcStride, destinations, dst, dstStride);
}

SYMFUSE_BLOCK symfuseMultimemReduceSumCopy(Coop coop, const T* multicastSrc, T* multicastDst, IntCount count) {
  SYMFUSE_CALL(multimem_reduce_sum_copy, added_by_switch, multicastSrc, SYMFUSE_WORDS(multicastDst));
}

SYMFUSE_BLOCK symfuseMultimemReduceSumCopy(Coop coop, ncclWindow_t src, size_t srcOffset, ncclMultimemHandle srcHandle,
                                           ncclWindow_t dst, size_t dstOffset, ncclMultimemHandle dstHandle,
                                           IntCount count) {
  symfuseMultimemReduceSumCopy(coop, symfuse_detail::multicast<T>(src, srcOffset, srcHandle),
                               symfuse_detail::multicast<T>(dst, dstOffset, dstHandle), count);
}

SYMFUSE_BLOCK symfuseMultimemReduceSumCopy(Coop coop, ncclSymPtr<T> src, ncclMultimemHandle srcHandle,
                                           ncclSymPtr<T> dst, ncclMultimemHandle dstHandle, IntCount count) {
  symfuseMultimemReduceSumCopy<T>(coop, src.window, src.offset, srcHandle, dst.window, dst.offset, dstHandle, count);
}

SYMFUSE_BLOCK symfuseLsaReduceSumMultimemCopy(Coop coop, ncclSymPtr<T> src, ncclTeam srcTeam, T* multicastDst,
                                              IntCount count) {
  SYMFUSE_CALL(lsa_reduce_sum_multimem_copy, Element, src.window, src.offset, srcTeam, SYMFUSE_WORDS(multicastDst));
}

SYMFUSE_BLOCK symfuseLsaReduceSumMultimemCopy(Coop coop, ncclSymPtr<T> src, ncclTeam srcTeam, ncclSymPtr<T> dst,
                                              ncclMultimemHandle dstHandle, IntCount count) {
  symfuseLsaReduceSumMultimemCopy(coop, src, srcTeam, symfuse_detail::multicast<T>(dst.window, dst.offset, dstHandle),
                                  count);
}

SYMFUSE_BLOCK symfuseMultimemReduceSumLsaCopy(Coop coop, const T* multicastSrc, ncclSymPtr<T> dst, ncclTeam dstTeam,
                                              IntCount count) {
  SYMFUSE_CALL(multimem_reduce_sum_lsa_copy, added_by_switch, multicastSrc, dst.window, dst.offset, dstTeam);
}

SYMFUSE_BLOCK symfuseMultimemReduceSumLsaCopy(Coop coop, ncclSymPtr<T> src, ncclMultimemHandle srcHandle,
                                              ncclSymPtr<T> dst, ncclTeam dstTeam, IntCount count) {
  symfuseMultimemReduceSumLsaCopy(coop, symfuse_detail::multicast<T>(src.window, src.offset, srcHandle), dst, dstTeam,
                                  count);
}

#undef SYMFUSE_ORDINARY_FUNCTIONS
#undef SYMFUSE_MULTICAST_FUNCTIONS
#undef SYMFUSE_SWITCH_SUM_FUNCTIONS
#undef SYMFUSE_WIDE_TYPES
#undef SYMFUSE_FP8_TYPES
#undef SYMFUSE_ALL_TYPES
#undef SYMFUSE_EXTERN
#undef SYMFUSE_DECLARE
#undef SYMFUSE_PICK
#undef SYMFUSE_TRAP
#undef SYMFUSE_TAG
#undef SYMFUSE_BLOCK
#undef SYMFUSE_CALL
#undef SYMFUSE_WORDS

#endif
