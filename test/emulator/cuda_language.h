// The part of CUDA C++ that lets the host's compiler take a .cu file as it is.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstring>

#include "test/emulator/memory.h"
#include "test/emulator/threads.h"

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
#define __global__
#define __device__
// Inlined, so that each access has an address in the code.
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads, blocks)
// Blocks run one after another.
#define __shared__ static
// Written after the type, it makes the argument a reference.
#define __grid_constant__ &  // NOLINT(bugprone-macro-parentheses)
#define __assert_fail(text, what, number, function) recfuse::emulator::failAssert(what, number)
#define threadIdx recfuse::emulator::thisThread
#define blockIdx recfuse::emulator::thisBlock

#define RECFUSE_UNROLL
#define RECFUSE_OBSERVE(access, address, bytes) \
  recfuse::emulator::observe(recfuse::emulator::Access::access, address, bytes)
#define RECFUSE_ENTRY(kernel, ...) (kernel).onHost = recfuse::emulator::entryOf<__VA_ARGS__>(kernel)

namespace recfuse::emulator {

[[noreturn]] inline void failAssert(const char* what, unsigned number) {
  stop("device assert: " + std::string(what) + " " + std::to_string(static_cast<int>(number)));
}

template <auto kFunction, template <class> class Kernel, class Arguments>
auto entryOf(const Kernel<Arguments>&) {
  return +[](const void* arguments) { kFunction(*static_cast<const Arguments*>(arguments)); };
}

inline int thisLane() { return static_cast<int>(thisThread.x % 32); }

template <class T>
T shuffleAny(unsigned mask, T value, int sourceLane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = shuffle(mask, bits, sourceLane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

}  // namespace recfuse::emulator

using __half = c10::Half;
using __nv_bfloat16 = c10::BFloat16;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

template <class T>
T __ldg(const T* from) {
  return *from;
}

inline void __syncthreads() { recfuse::emulator::syncBlock(false); }
inline int __syncthreads_or(int vote) { return recfuse::emulator::syncBlock(vote != 0) ? 1 : 0; }
inline void __syncwarp(unsigned mask = ~0U) { recfuse::emulator::syncWarp(mask); }

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return recfuse::emulator::ballot(mask, vote != 0);
}
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) == mask ? 1 : 0; }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0 ? 1 : 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const int first = recfuse::emulator::thisLane() & -width;
  return recfuse::emulator::shuffleAny(mask, value, first + (source & (width - 1)));
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  const int own = recfuse::emulator::thisLane() % width;
  return __shfl_sync(mask, value, own >= distance ? own - distance : own, width);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int own = recfuse::emulator::thisLane() % width;
  return __shfl_sync(mask, value, own + distance < width ? own + distance : own, width);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, recfuse::emulator::thisLane() ^ bits);
}
// NOLINTEND(bugprone-reserved-identifier)
