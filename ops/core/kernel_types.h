// What all ops hand to their kernels: plain data, free of torch, so that the SIMD and CUDA sources
// compile in seconds. Strides are in bytes unless named otherwise.
#pragma once

#include <cstdint>

namespace recfuse {

enum class Number : uint8_t { Other, F32, F16, BF16, I32, I64 };

// Rows of adjacent elements. A stride of zero repeats one row.
struct Matrix {
  char* data;
  int64_t rowStride;
  int32_t elementSize;
  Number type;
};

// int32 or int64 elements.
struct Integers {
  char* data;
  bool wide;
};

}  // namespace recfuse
