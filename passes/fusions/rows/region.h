// Finds the calls that one row program can make.
#pragma once

#include "passes/fusions/rows/row_nodes.h"

namespace recfuse {

// What the searches in one block share.
struct RegionSearch {
  Rewriter& rewriter;
  Rehearsal& rehearsal;
  // The nodes that do more than compute, in order.
  std::vector<Node*> effects;
  // No region starts with these, or takes them in.
  std::unordered_set<Node*> leftOut;
};

struct Region {
  // The calls whose results the program makes, in order. It takes the place of the last.
  std::vector<Node*> computing;
  // Those, and the views and sizes that they may read through, each after what it reads.
  std::vector<Node*> calls;
  // All that needs a result of the program, in order.
  std::vector<Node*> dependents;
  std::unordered_map<Value*, RowSource> sources;
  // If there are no calls, why the first could not be imported.
  std::string obstacle;
  // The calls that need its results and could not be imported, and why.
  std::vector<std::pair<Node*, std::string>> cuts;
};

// For a remark. A failure that is not Declined also warns.
std::string reasonFor(const std::exception& failure);

// Whether the node may start a region.
bool computesRows(Node* node, const Rewriter& rewriter);
// More than raising, here or in its blocks.
bool hasLastingEffect(Node* node);

Region growRegion(Node* first, RegionSearch& search);

}  // namespace recfuse
