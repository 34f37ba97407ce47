// The nodes of a graph, as the calls and sources of a row program.
#pragma once

#include "ops/lowering/op_table.h"
#include "passes/fusions/rows/rehearsal.h"

namespace recfuse {

// Null if no row program can hold the node.
const rows::OpLowering* loweringOf(Node* node);

bool isLookup(const Node* node);
bool isProduct(const Node* node);
// It pads or pools its first input, which is jagged.
bool dividesItems(const Node* node);

// With bad lengths or offsets, it may read out of bounds instead of raising.
bool trustsBounds(const Node* node);

// A list that is unpacked counts as its items.
c10::ArrayRef<Value*> resultsOf(Node* node);
Node* makerOf(Value* value);

// The operands number `read`, to which this appends. Raises Declined.
rows::OpCall callOf(Node* node, std::vector<Value*>& read, Rewriter& rewriter);

struct RowSource {
  rows::Source source;
  // A weight itself, or else what the rehearsal saw.
  IValue value;
};

// Raises Declined. A matrix that no sample reached is guessed to have `rows`.
RowSource sourceOf(Value* value, const Rehearsal& rehearsal, int64_t rows, Rewriter& rewriter);

}  // namespace recfuse
