// What all ops hand to their kernels: plain data, free of torch, so that the SIMD and CUDA sources
// compile in seconds. Strides are in bytes unless named otherwise.
#pragma once

#include <cstdint>

namespace recfuse {

// The type of an element. Those from Int8 on are the levels of a quantized row.
enum class Number : uint8_t { Other, F32, F16, BF16, I32, I64, F64, U8, Int8, Int4, Int2 };

constexpr bool isQuantized(Number type) { return type >= Number::Int8; }

inline constexpr uint8_t kBitsOfNumbers[] = {0, 32, 16, 16, 32, 64, 64, 8, 8, 4, 2};
constexpr int64_t bitsOf(Number type) { return kBitsOfNumbers[static_cast<int>(type)]; }
constexpr int64_t sizeOf(Number type) { return bitsOf(type) / 8; }

// The first three are numbered as the modes of aten::embedding_bag.
enum class Pooling : uint8_t { Sum, Mean, Max, None };

// How the ids of a feature divide into bags.
enum class Bounds : uint8_t {
  Lengths,
  Offsets,    // one more entry than there are bags
  Starts,     // the last bag ends with the ids
  OnePerBag,  // aten::embedding
};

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
