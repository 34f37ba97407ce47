// What the kernel of a quantized lookup takes.
#pragma once

#include "ops/lookup/pool_job.h"

namespace recfuse {

// A quantized row starts with a float16 scale and bias.
constexpr int64_t headerBytesOf(Number type) { return isQuantized(type) ? 4 : 0; }

// The bags of one feature. Their bounds are in order and cover the ids. Offsets may start anywhere.
struct FeatureBags {
  Integers ids;
  const float* weights;  // beside the ids, or null
  Integers bounds;
  int64_t idCount;
  int64_t count;
  Bounds boundsKind;   // any but Starts
  int64_t copies = 0;  // of a single bag, in the rows after it
};

// Pools one feature into `output`, a row for each bag.
struct QuantizedJob {
  FeatureBags bags;
  const char* rows;
  int64_t rowBytes;
  int64_t rowCount;
  Matrix output;
  int32_t width;
  Number rowType;
  // What FBGEMM's op would have returned. The output may have a wider type, or be a cast of it.
  Number resultType;
  bool mean;
};

// False if an id is neither in the table nor -1, or only FBGEMM knows how a sum rounds.
RECFUSE_SIMD_FUNCTION(poolQuantized, bool(const QuantizedJob& job));

}  // namespace recfuse
