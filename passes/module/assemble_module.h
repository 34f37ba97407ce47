#pragma once

#include "passes/analysis/module_state.h"
#include "passes/ir/constant_pool.h"

namespace recfuse {

struct RewrittenMethod {
  c10::FunctionSchema schema;
  std::shared_ptr<Graph> graph;
};

// A new module of these methods, the constants, and a copy of each attribute that they still use.
jit::Module assembleModule(const ModuleState& state, const ConstantPool& constants,
                           const std::vector<RewrittenMethod>& methods);

}  // namespace recfuse
