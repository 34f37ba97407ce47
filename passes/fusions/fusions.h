// The passes that emit our ops, one to a file. pipeline.cpp has their order.
#pragma once

#include "passes/fusions/rewriter.h"

namespace recfuse {

void dropMasks(Rewriter& rewriter);
void exposeFeatures(Rewriter& rewriter);
void exposeSplitFeatures(Rewriter& rewriter);
void exposePermutedFeatures(Rewriter& rewriter);
void undoJoins(Rewriter& rewriter);
void exposeLookups(Rewriter& rewriter);
void fuseRegroup(Rewriter& rewriter);
void cacheKeyedRegroup(Rewriter& rewriter);
void fuseRanges(Rewriter& rewriter);
void fuseJaggedPermute(Rewriter& rewriter);
void fuseOffsets(Rewriter& rewriter);
void fuseLookups(Rewriter& rewriter);
void fuseQuantizedLookups(Rewriter& rewriter);
void sinkRepeats(Rewriter& rewriter);
void exposeRecurrences(Rewriter& rewriter);
void exposeItems(Rewriter& rewriter);
void exposeSizes(Rewriter& rewriter);
void exposeTakes(Rewriter& rewriter);
void fuseRows(Rewriter& rewriter);
void fuseRemainingLookups(Rewriter& rewriter);
void foldBatchNorm(Rewriter& rewriter);
void groupLookups(Rewriter& rewriter);
void groupOffsets(Rewriter& rewriter);
void gatherDictReads(Rewriter& rewriter);
void wrapMethodCalls(Rewriter& rewriter);

}  // namespace recfuse
