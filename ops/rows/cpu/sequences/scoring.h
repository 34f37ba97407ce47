#pragma once

#include "ops/rows/cpu/sequences/item_codes.h"
#include "ops/rows/cpu/sequences/tracks.h"

namespace recfuse::rows {

struct ScoringJob {
  const Step& step;
  const Binding& binding;
  // Those of all the operands, row after row.
  c10::ArrayRef<Track> tracks;
  // In the whole request. It chooses the kernel, so that no tile rounds in another way.
  int64_t allQueries;
  ItemCodes& itemCodes;
};

// Scores a block of items at a time, where they lie, and keeps the best for each query.
Obstacle chooseBest(const ScoringJob& job);

}  // namespace recfuse::rows
