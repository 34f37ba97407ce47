// The passes that only remove or move nodes.
#pragma once

#include "passes/fusions/rewriter.h"

namespace recfuse {

// Runs on the original graph, before the specializer.
void dropProfilerRanges(Graph& graph, Remarks& remarks);

void mergeDuplicates(Rewriter& rewriter);
void hoistInvariants(Rewriter& rewriter);
void dropInPlace(Rewriter& rewriter);

// Runs after each pass, and cannot be skipped.
void removeDeadCode(Graph& graph, Facts& facts);

}  // namespace recfuse
