#pragma once

#include "ops/rows/cpu/sequences/tracks.h"

namespace recfuse::rows {

// One row of the batch.
struct AttentionJob {
  const Step& step;
  const Binding& binding;
  c10::ArrayRef<Track> tracks;
  // The queries to answer, and the keys that have been computed.
  Window queries;
  Window keys;
  // Whether the row keeps to the limits that the proofs need.
  bool maySkip;
};

// Keeps the scores of a few queries at a time. May return kNeedsAll.
Obstacle attend(const AttentionJob& job);

}  // namespace recfuse::rows
