#pragma once

#include "passes/specializer/recipes.h"

namespace recfuse {

struct RewrittenMethod {
  c10::FunctionSchema schema;
  std::shared_ptr<Graph> graph;
};

// A new module of these methods, the constants, and all the attributes of the original. What is
// computed from the weights is left out of the constants.
jit::Module assembleModule(const ModuleState& state, const Recipes& recipes,
                           const ConstantPool& constants,
                           const std::vector<RewrittenMethod>& methods);

}  // namespace recfuse
