// Follows the ids of a lookup back to what the model calls them.
#pragma once

#include "passes/specializer/specializer.h"

namespace recfuse {

// The value that the tensor is a cast, a copy or a reshaping of. Null if there is none.
Value* sameIdsBefore(Value* ids);

// A name for each of the `count` features that the ids hold in turn. Empty if they have none.
std::vector<std::string> featuresOf(Value* ids, size_t count, const Labels& labels);

}  // namespace recfuse
