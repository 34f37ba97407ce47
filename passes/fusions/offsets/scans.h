// Recognizes the ways to write lengths-to-offsets.
#pragma once

#include "ops/offsets/scan_plan.h"
#include "passes/fusions/rewriter.h"

namespace recfuse {

struct ScanMatch {
  Value* lengths = nullptr;
  ScanSpec spec;
  Value* offsets = nullptr;
  // Where the lengths are as the scan saw them, and the offsets are not yet used.
  Node* anchor = nullptr;
  std::vector<Node*> nodes;
};

// `anchor` is a scan op, fused or not, or the last node of a plain spelling. Casts on either side
// are taken in. Near matches get a remark if `remarks` is given.
std::optional<ScanMatch> matchScan(Node* anchor, Rewriter& rewriter, Remarks* remarks = nullptr);

// A scan of `lengths`, or of a cast of them, that can move up to the node that makes them.
std::optional<ScanMatch> findScanOf(Value* lengths, Node* maker, Rewriter& rewriter);

// Jagged lengths as [keys, batch], in the graph's `matrix.sum(1).tolist()`. Null if it is no such
// list.
Value* summedMatrixOf(Value* list, Facts& facts);

// Both are the same tensor, or views of one with the same constant number of rows.
bool areSameMatrix(Value* a, Value* b, Facts& facts);

}  // namespace recfuse
