// The passes, one to a file. pipeline.cpp has their order.
#pragma once

#include "passes/analysis/aliases.h"
#include "passes/analysis/facts.h"
#include "passes/analysis/module_state.h"
#include "passes/ir/remarks.h"

namespace recfuse {

// One specialized version of a method.
struct PassContext {
  Graph& graph;
  Facts& facts;
  Aliases& aliases;  // of the graph as the pass receives it
  Remarks& remarks;
  const ModuleState& state;
  ConstantPool& constants;
};

// Runs on the original graph, before the specializer.
void dropProfilerRanges(Graph& graph, Remarks& remarks);

void mergeDuplicates(PassContext& context);
void hoistInvariants(PassContext& context);
void fuseRanges(PassContext& context);
void fuseJaggedPermute(PassContext& context);
void fuseOffsets(PassContext& context);
void exposeLookups(PassContext& context);
void fuseRegroup(PassContext& context);
void cacheKeyedRegroup(PassContext& context);
void fuseLookups(PassContext& context);
void groupOffsets(PassContext& context);
void gatherDictReads(PassContext& context);
void wrapMethodCalls(PassContext& context);

// These are part of being right, and cannot be skipped.
void removeDeadCode(Graph& graph, Facts& facts);
void keepChecks(Graph& graph);
void separateResults(Graph& graph);
void poolConstants(Graph& graph, ConstantPool& constants);

}  // namespace recfuse
