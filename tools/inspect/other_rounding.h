// Runs the calls of one request with another rounding than their own. Tensors keep their dtypes and
// their memory, so views, casts, writes and state work as they did.
#pragma once

#include "runtime/compare/interception.h"

namespace recfuse {

// How one call rounds.
struct Behaviour {
  enum class Kind : uint8_t {
    Exact,
    Pointwise,
    // The same, but it also makes exact whole numbers, which may be ids or masks.
    PartlyExact,
    // It may add up many terms.
    Mixing,
    // It cannot be run in float64, or not twice.
    Opaque,
  };
  Kind kind = Kind::Exact;
  // How many terms it may add up that come from its operands, and that it makes itself.
  int64_t givenTerms = 1;
  int64_t ownTerms = 1;
};

class OtherRounding {
 public:
  // Computes each call in float64, and rounds its result once. This run comes first, since it also
  // finds which calls round at all. The others only copy, or compute with ids, counts and masks.
  OpHandler precise();

  // Adds noise to the calls that round.
  OpHandler noisy(uint64_t seed) const;

 private:
  // In the order of the precise run.
  std::vector<std::pair<c10::OperatorHandle, Behaviour>> calls_;
};

}  // namespace recfuse
