// What the two launches of a jagged gather take. Segment s of the output is `step` items from
// s * step on, and holds as many values as their lengths sum to.
#pragma once

#include "ops/offsets/scan_cuda.h"

namespace recfuse::cuda {

// Tensors that are read as if they lay end to end.
struct Parts {
  static constexpr int kCapacity = 256;

  int32_t count;
  int32_t elementSize;
  int64_t starts[kCapacity + 1];
  char* data[kCapacity];
};

// Where each of `items` lengths starts, with an entry for the end. The first launch finds that
// within each chunk, and each block of the second adds up the chunks before.
struct Starts {
  int64_t items;
  Chunks chunks;
  int64_t* inChunk;
  int64_t* chunkSums;  // -1 for a chunk with a bad length
};

// Output segment s is input segment order[s].
struct KeyOrder {
  const int32_t* keys;
  int64_t stride;
  int64_t inputKeys;
};

// Sums the lengths as they are and as they will be, and writes the latter.
struct PermuteLengths {
  KeyOrder order;
  int64_t step;
  Starts input;
  Starts output;
  Integers permuted;
  Parts lengths;
};

// Sums the lengths of (start, length) pairs.
struct SumRanges {
  Integers ranges;
  int64_t maxLength;
  int64_t dataSize;
  Starts output;
};

// Values past the last segment become zero.
struct GatherValues {
  static constexpr int kPerThread = 8;

  Starts output;
  int64_t step;
  int64_t segments;
  int64_t outputSize;
  // Where the segments come from: the ranges, if they have data, or else the order and the input.
  Integers ranges;
  KeyOrder order;
  Starts input;
  // Each of the op's lengths is the sum of so many items. These two may have no data.
  int64_t itemsPerLength;
  int64_t lengthCount;
  Integers lengths;
  ScanJob offsets;
  // Values, and weights if they have parts.
  char* to[2];
  Parts from[2];
};

inline Kernel<PermuteLengths> permuteLengthsKernel;
inline Kernel<SumRanges> sumRangesKernel;
inline Kernel<GatherValues> gatherValuesKernel;

}  // namespace recfuse::cuda
