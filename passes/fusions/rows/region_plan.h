#pragma once

#include "ops/rows/compile.h"
#include "passes/fusions/rows/region.h"

namespace recfuse {

// A region as the op takes it. Its weights have no place in the pool yet.
struct RegionPlan {
  rows::RowsPlan plan;
  std::vector<Node*> calls;
  // For each source: where it is in the graph, and what the importer is shown of it.
  std::vector<Value*> sources;
  std::vector<IValue> outlines;
  std::vector<Value*> outputs;
  // Those of them for which the program returns a stand-in.
  std::unordered_set<Value*> measured;
  // The region's dependents that stay in the graph, in order.
  std::vector<Node*> staying;
};

RegionPlan planRegion(const Region& region, Rewriter& rewriter);

// Notes in the plan the sizes of a request that gives this program, so that serving starts with the
// program that was checked.
void keepSamples(RegionPlan& planned, const rows::Program& program);

// Gives the plan and its program the precisions of the settings. The layers come after those that
// the remarks have so far.
std::vector<Layer> roundLayers(RegionPlan& planned, rows::Program& program,
                               const Rewriter& rewriter);

// What the program fuses, computes once and skips, and what ends it.
void describeRegion(const Region& region, const RegionPlan& planned,
                    const rows::OptimizedProgram& optimized, Rewriter& rewriter);

}  // namespace recfuse
