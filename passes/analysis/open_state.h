// The parts of a module that something other than its own methods may change.
#pragma once

#include "passes/analysis/module_state.h"

namespace recfuse {

// Has the named attributes, such as "head.temperature", read on each request. So are the plain
// values that freezing was told to preserve. Raises Error for an unknown name.
void preserveAttributes(ModuleState& state, const std::vector<std::string>& names);

// Whether the module has methods that a host might call between requests.
bool hasOtherMethods(const c10::ClassType& type);

// Notes the tensors of each submodule that might write to them through `.data`.
void findUncountedWrites(ModuleState& state);

}  // namespace recfuse
