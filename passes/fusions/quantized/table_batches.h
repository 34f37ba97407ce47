// Recognizes a call of FBGEMM's table-batched lookup, with the steps that lead up to it.
#pragma once

#include "ops/quantized/quantized_plan.h"
#include "passes/fusions/rewriter.h"

namespace recfuse {

struct BatchMatch {
  TableBatch batch;
  std::vector<Value*> tables;
  std::vector<Value*> bags;
  std::vector<Value*> warnings;
  Value* size = nullptr;
  // Its first check or pruning, or else the lookup.
  Node* first = nullptr;
  Node* lookup = nullptr;
  std::unordered_set<Node*> absorbed;
  // Tiles that it no longer reads, and whose errors it raises.
  std::vector<Node*> bypassed;
};

// If `remarks` is given, it is told why a lookup does not match.
std::optional<BatchMatch> matchTableBatch(Node* lookup, Rewriter& rewriter, Remarks* remarks);

// Whether a bounds check may run after the node instead of before it: the node does nothing that
// could be noticed, cannot raise, and reads nothing that a check might repair.
bool checkCanPass(Node* node, Rewriter& rewriter);

// The nodes after `first` and before `last`, in their block.
std::vector<Node*> nodesBetween(Node* first, Node* last);

}  // namespace recfuse
