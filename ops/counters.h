// What a model has served, and why any of it was slow. See docs/serving.md.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace recfuse {

struct Counters {
  using ByReason = std::map<std::string, int64_t>;

  int64_t requests = 0;
  int64_t updates = 0;
  // For how long updates have held requests back, in all.
  double heldSeconds = 0;
  ByReason errors;
  // Requests that could not take the fast path.
  ByReason misses;
  // Calls of a fused op that were left to torch.
  ByReason fallbacks;
};

}  // namespace recfuse
