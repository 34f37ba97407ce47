// What all GPU kernels share. Everything here compiles for the host too, where the tests run
// each thread of the grid in turn.
//
// A kernel is a plain struct of arguments with workItems() and run<Memory>(item). Memory gives it
// store(pointer, value) and fail(what, number).
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define RECFUSE_EVERYWHERE __host__ __device__ __forceinline__
#define RECFUSE_UNROLL _Pragma("unroll")
#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#define RECFUSE_EVERYWHERE inline
#define RECFUSE_UNROLL
#endif

#include "ops/core/kernel_types.h"

namespace recfuse::cuda {

#ifdef __CUDACC__
using Half = __half;
using BFloat16 = __nv_bfloat16;
#else
using Half = c10::Half;
using BFloat16 = c10::BFloat16;
#endif

inline constexpr int64_t kBlockThreads = 256;
// The grid has one dimension, and strides over whatever does not fit.
inline constexpr int64_t kMaxBlocks = int64_t{1} << 20;

RECFUSE_EVERYWHERE int64_t blocksFor(int64_t items, int64_t maxBlocks = kMaxBlocks) {
  const int64_t blocks = (items + kBlockThreads - 1) / kBlockThreads;
  return blocks < maxBlocks ? blocks : maxBlocks;
}

template <class Memory, class Kernel>
RECFUSE_EVERYWHERE void runThread(const Kernel& kernel, int64_t blocks, int64_t block,
                                  int64_t thread) {
  const int64_t items = kernel.workItems();
  for (int64_t item = block * kBlockThreads + thread; item < items;
       item += blocks * kBlockThreads) {
    kernel.template run<Memory>(item);
  }
}

template <class T>
RECFUSE_EVERYWHERE T read(const char* from) {
  return *reinterpret_cast<const T*>(from);
}

RECFUSE_EVERYWHERE int64_t integerAt(Integers items, int64_t i) {
  return items.wide ? read<int64_t>(items.data + i * 8) : read<int32_t>(items.data + i * 4);
}

template <class Memory>
RECFUSE_EVERYWHERE void storeInteger(Integers items, int64_t i, int64_t value) {
  if (items.wide) return Memory::store(items.data + i * 8, value);
  Memory::store(items.data + i * 4, static_cast<int32_t>(value));
}

RECFUSE_EVERYWHERE float readFloat(const char* from, Number type) {
  if (type == Number::F32) return read<float>(from);
  if (type == Number::F16) return static_cast<float>(read<Half>(from));
  return static_cast<float>(read<BFloat16>(from));
}

RECFUSE_EVERYWHERE float roundFloat(float value, Number type) {
  if (type == Number::F32) return value;
  return type == Number::F16 ? static_cast<float>(Half(value))
                             : static_cast<float>(BFloat16(value));
}

template <class Memory>
RECFUSE_EVERYWHERE void storeFloat(char* to, Number type, float value) {
  if (type == Number::F32) return Memory::store(to, value);
  if (type == Number::F16) return Memory::store(to, Half(value));
  Memory::store(to, BFloat16(value));
}

template <class Memory>
RECFUSE_EVERYWHERE void copyElement(char* to, const char* from, int32_t size) {
  if (size == 8) return Memory::store(to, read<uint64_t>(from));
  if (size == 4) return Memory::store(to, read<uint32_t>(from));
  if (size == 2) return Memory::store(to, read<uint16_t>(from));
  Memory::store(to, read<uint8_t>(from));
}

// The last i in [0, count) whose start(i) is at most `position`; 0 if there is none.
template <class Start>
RECFUSE_EVERYWHERE int64_t findSegment(int64_t count, int64_t position, const Start& start) {
  int64_t low = 0;
  while (count - low > 1) {
    const int64_t middle = low + (count - low) / 2;
    (start(middle) <= position ? low : count) = middle;
  }
  return low;
}

}  // namespace recfuse::cuda
