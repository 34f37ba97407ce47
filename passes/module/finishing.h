// The last steps on each graph. They make it safe to save and to run, and cannot be skipped.
#pragma once

#include "passes/ir/constant_pool.h"

namespace recfuse {

void keepChecks(Graph& graph);
void separateResults(Graph& graph);
void poolConstants(Graph& graph, ConstantPool& constants);

}  // namespace recfuse
