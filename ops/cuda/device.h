// What all kernels share. Only .cu files include this.
//
// Kernels reach memory through load(), store(), loadShared() and storeShared(). On a GPU each is
// one instruction. The tests' emulator also checks and counts each of them.
#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>

// <cassert> declares it only without NDEBUG.
extern "C" __host__ __device__ void __assert_fail(const char* text, const char* file, unsigned line,
                                                  const char* function) noexcept;
#endif

#include <cstring>
#include <type_traits>

#include "ops/core/kernel_types.h"
#include "ops/cuda/kernel.h"

#define RECFUSE_DEVICE __device__ __forceinline__
// With no count of blocks, ptxas aims at more of them than the registers allow, and spills.
#define RECFUSE_BOUNDS __launch_bounds__(kBlockThreads, 3)

#ifdef __CUDACC__
#define RECFUSE_UNROLL _Pragma("unroll")
#define RECFUSE_OBSERVE(access, address, bytes)
#define RECFUSE_ENTRY(kernel, ...) (kernel).onDevice = reinterpret_cast<const void*>(__VA_ARGS__)
#endif

#define RECFUSE_JOIN(a, b) a##b
#define RECFUSE_UNIQUE(count) RECFUSE_JOIN(kBound, count)
// Makes the __global__ function, which takes one struct, the code of a Kernel.
#define RECFUSE_KERNEL(kernel, ...)                                \
  [[maybe_unused]] static const bool RECFUSE_UNIQUE(__COUNTER__) = \
      (RECFUSE_ENTRY(kernel, __VA_ARGS__)) != nullptr

namespace recfuse::cuda {

inline constexpr unsigned kAllLanes = 0xffffffffU;
// The most that a thread can move at once.
inline constexpr int kVectorBytes = 16;

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T items[kCount];
};

// The type that moves so many bytes in one instruction.
template <size_t kBytes>
using Bits = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, unsigned long long,
                       std::conditional_t<kBytes == 4, uint32_t,
                                          std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

template <class To, class From>
RECFUSE_DEVICE To bitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

// Of memory that this launch does not write.
template <class T>
RECFUSE_DEVICE T load(const void* from) {
  RECFUSE_OBSERVE(Load, from, sizeof(T));
  return bitCast<T>(__ldg(static_cast<const Bits<sizeof(T)>*>(from)));
}

template <class T>
RECFUSE_DEVICE void store(void* to, const T& value) {
  RECFUSE_OBSERVE(Store, to, sizeof(T));
  *static_cast<Bits<sizeof(T)>*>(to) = bitCast<Bits<sizeof(T)>>(value);
}

template <class T>
RECFUSE_DEVICE T loadShared(const void* from) {
  RECFUSE_OBSERVE(SharedLoad, from, sizeof(T));
  return bitCast<T>(*static_cast<const Bits<sizeof(T)>*>(from));
}

template <class T>
RECFUSE_DEVICE void storeShared(void* to, const T& value) {
  RECFUSE_OBSERVE(SharedStore, to, sizeof(T));
  *static_cast<Bits<sizeof(T)>*>(to) = bitCast<Bits<sizeof(T)>>(value);
}

// A device-side assert, as in torch's own kernels: the next synchronization raises. It prints
// "what:number", and unlike printf needs no local memory.
RECFUSE_DEVICE void fail(const char* what, int64_t number) {
  __assert_fail("recfuse", what, static_cast<unsigned>(number), "");
}

RECFUSE_DEVICE int laneIndex() { return static_cast<int>(threadIdx.x % kWarpLanes); }
RECFUSE_DEVICE int warpIndex() { return static_cast<int>(threadIdx.x / kWarpLanes); }

template <class T>
RECFUSE_DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}

// Whether every row starts at a multiple of `bytes`, a power of two.
RECFUSE_DEVICE bool isAligned(const char* first, int64_t stride, int bytes) {
  return ((reinterpret_cast<uintptr_t>(first) | static_cast<uintptr_t>(stride)) & (bytes - 1)) == 0;
}

RECFUSE_DEVICE int64_t loadInteger(Integers items, int64_t i) {
  return items.wide ? load<int64_t>(items.data + i * 8) : load<int32_t>(items.data + i * 4);
}

RECFUSE_DEVICE void storeInteger(Integers items, int64_t i, int64_t value) {
  if (items.wide) return store(items.data + i * 8, value);
  store(items.data + i * 4, static_cast<int32_t>(value));
}

RECFUSE_DEVICE float widen(uint16_t bits, Number type) {
  return type == Number::F16 ? static_cast<float>(bitCast<__half>(bits))
                             : static_cast<float>(bitCast<__nv_bfloat16>(bits));
}

RECFUSE_DEVICE uint16_t narrow(float value, Number type) {
  return type == Number::F16 ? bitCast<uint16_t>(__half(value))
                             : bitCast<uint16_t>(__nv_bfloat16(value));
}

RECFUSE_DEVICE float loadFloat(const char* from, Number type) {
  return type == Number::F32 ? load<float>(from) : widen(load<uint16_t>(from), type);
}

// The last i in [0, count) whose start(i) is at most `position`; 0 if there is none.
template <class Index, class Position, class Start>
RECFUSE_DEVICE Index findSegment(Index count, Position position, const Start& start) {
  Index low = 0;
  while (count - low > 1) {
    const Index middle = low + ((count - low) >> 1);
    if (start(middle) <= position) {
      low = middle;
    } else {
      count = middle;
    }
  }
  return low;
}

// The job of this block. Sets `block` to its place among that job's.
template <class Batch>
RECFUSE_DEVICE const typename Batch::Job& findJob(const Batch& batch, uint32_t& block) {
  const int index =
      findSegment(batch.count, blockIdx.x, [&](int i) { return batch.firstBlocks[i]; });
  block = blockIdx.x - batch.firstBlocks[index];
  return batch.jobs[index];
}

}  // namespace recfuse::cuda
