// Holds the results of a model to its tolerance.
#pragma once

#include "runtime/compare/pairing.h"

namespace recfuse {

struct Judgement {
  Changes changes;
  // A line for each result that breaks the tolerance.
  std::vector<std::string> differences;
  // The mean squares of the changes, each over that of its limit.
  double strain = 0;
};

// The first of each pair is the reference. A result that has no limit yet gets one from its spread.
RECFUSE_API Judgement judgeChanges(const Pairing& pairing, Tolerance& tolerance);

}  // namespace recfuse
