// The nodes of a graph, as the calls and sources of a row program.
#pragma once

#include "ops/rows/import/op_table.h"
#include "passes/fusions/rows/rehearsal.h"

namespace recfuse {

// Null if no row program can hold the node.
const rows::OpRow* opRowOf(Node* node);

// By its row in the importer's table, whether or not a program can hold this node.
bool hasRowTrait(const Node* node, uint32_t anyOf);
inline bool isLookup(const Node* node) { return hasRowTrait(node, rows::kLooksUp); }
inline bool isProduct(const Node* node) { return hasRowTrait(node, rows::kMultiplies); }
inline bool dividesItems(const Node* node) { return hasRowTrait(node, rows::kDividesItems); }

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
  bool isGuess = false;
};

// For a value of which the rehearsal has no shape.
std::string whyUnseen(const Value* value, const Rehearsal& rehearsal, const Rewriter& rewriter);

// Raises Declined. A matrix that no sample reached is guessed to have `rows`.
RowSource sourceOf(Value* value, const Rehearsal& rehearsal, int64_t rows, Rewriter& rewriter);

}  // namespace recfuse
