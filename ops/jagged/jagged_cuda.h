#pragma once

#include "ops/cuda/threads.h"

namespace recfuse::cuda {

// Builds segment i of the outputs from segment order[i] of the inputs, a thread for each element.
// Segment s starts at starts[s * step]. Elements past the last segment become zero.
struct GatherKernel {
  struct Stream {
    const char* from;
    char* to;
    int32_t elementSize;
  };

  Stream streams[2];      // the second has no size if unused
  const int32_t* order;   // null for the identity
  Integers inputStarts;   // no data if each segment is inputStep long
  Integers outputStarts;  // likewise; has an entry for the end
  int64_t inputStep;
  int64_t outputStep;
  int64_t inputSegments;
  int64_t outputSegments;
  int64_t inputSize;
  int64_t outputSize;

  RECFUSE_EVERYWHERE int64_t workItems() const { return outputSize; }

  RECFUSE_EVERYWHERE static int64_t startOf(Integers starts, int64_t step, int64_t segment) {
    return starts.data == nullptr ? segment * step : integerAt(starts, segment * step);
  }

  template <class Memory>
  RECFUSE_EVERYWHERE void run(int64_t item) const {
    const auto outputStart = [&](int64_t i) { return startOf(outputStarts, outputStep, i); };
    const int64_t total = outputStart(outputSegments);
    if (total < 0 || total > outputSize) return Memory::fail("the lengths sum to", total);
    const uint64_t zero = 0;
    int64_t position = -1;
    if (item < total) {
      const int64_t segment = findSegment(outputSegments, item, outputStart);
      const int64_t source = order == nullptr ? segment : order[segment];
      if (source < 0 || source >= inputSegments) return Memory::fail("the order names key", source);
      position = startOf(inputStarts, inputStep, source) + (item - outputStart(segment));
      if (position < 0 || position >= inputSize) {
        return Memory::fail("the lengths reach value", position);
      }
    }
    RECFUSE_UNROLL
    for (const Stream& stream : streams) {
      if (stream.elementSize == 0) continue;
      const char* from = position < 0 ? reinterpret_cast<const char*>(&zero)
                                      : stream.from + position * stream.elementSize;
      copyElement<Memory>(stream.to + item * stream.elementSize, from, stream.elementSize);
    }
  }
};

}  // namespace recfuse::cuda
