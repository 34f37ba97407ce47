#pragma once

#include "ops/rows/binding.h"

namespace recfuse::rows {

// False for a request that the program cannot answer, such as one with a bad id.
bool execute(const Program& program, const Binding& binding);

}  // namespace recfuse::rows
