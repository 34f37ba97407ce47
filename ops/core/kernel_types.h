// What the ops hand to their kernels: plain data, free of torch, so that the SIMD and CUDA sources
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

// Columns to copy in every row. Between two of F32, F16 and BF16 the copy converts.
struct CopyRun {
  int32_t source;
  int32_t sourceColumn;
  int32_t destination;
  int32_t destinationColumn;
  int32_t width;
};

// int32 or int64 elements.
struct Integers {
  char* data;
  bool wide;
};

enum class ScanKind : uint8_t { Complete, Exclusive, Inclusive };

// Running sums along each of `rows` dense rows. They wrap at 32 bits unless `wideSum`.
struct ScanJob {
  Integers input;
  Integers output;
  int64_t rows;
  int64_t length;
  ScanKind kind;
  bool wideSum;
};

// How the ids of a feature divide into bags.
enum class Bounds : uint8_t {
  Lengths,
  Offsets,    // one more entry than there are bags
  Starts,     // the last bag ends with the ids
  OnePerBag,  // aten::embedding
};

// Pools `width` columns of one table into `output`, a row for each bag.
struct PoolJob {
  Matrix table;
  Matrix output;
  Integers ids;
  Integers bounds;
  const char* weights;  // of the table's type, or null
  int64_t tableRows;
  int64_t idStep;  // in elements
  int64_t idCount;
  int64_t bags;
  int32_t width;
  int32_t feature;
  Bounds boundsKind;
  bool mean;
};

}  // namespace recfuse
