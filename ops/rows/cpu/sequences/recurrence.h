#pragma once

#include "ops/rows/cpu/sequences/tracks.h"

namespace recfuse::rows {

struct Recurring {
  // At the first position to compute. Each next one is a stride further, in bytes.
  const char* gates;
  int64_t gateStride;
  char* out;
  int64_t outStride;
  const float* start;
  int64_t positions;
};

// All advance together, the longest first, so each product has as many rows as are still running.
// `alone` is as for a product.
void recur(const step::Recur& own, const float* packed, const float* bias, std::span<Recurring> all,
           bool alone);

}  // namespace recfuse::rows
