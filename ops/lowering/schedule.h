// From a draft to a program.
#pragma once

#include "ops/lowering/draft.h"

namespace recfuse::rows {

// Drops the steps that nothing needs, lets products take in the steps after them, and tells them
// of the masks that hide their rows. Returns the steps that are left, each after those that it
// reads.
std::vector<int> simplify(Draft& draft, bool skipsMaskedRows);

// Puts the steps in stages, and gives the registers their memory.
Program schedule(Draft& draft, const std::vector<int>& order, bool skipsPadding);

}  // namespace recfuse::rows
