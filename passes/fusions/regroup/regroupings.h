// Recognizes the ways to write a regrouping of columns, and lowers each to a column plan.
#pragma once

#include "ops/regroup/open_plan.h"
#include "passes/fusions/rewriter.h"

namespace recfuse {

using RegroupSource = OpenSource<Value*>;

// Its results are the values that the outputs replace.
struct Regrouping : OpenPlan<Value*> {
  // Where the sources are read.
  Node* anchor = nullptr;
  // The nodes whose work it does. Those with other users stay.
  std::unordered_set<Node*> absorbed;
};

// `node` is a cat or one of FBGEMM's ops. A cat that is plainly not part of a regrouping gives
// nothing.
std::optional<Regrouping> matchRegrouping(Node* node, Rewriter& rewriter);

// For FBGEMM's regrouping by keys: the node whose inputs 1 to 3 are keys, widths and groups. Else
// null.
Node* keysPlannerOf(Node* node);

// Whether `dimension` of `tensor` is the columns of a matrix, as far as the op must know.
bool isColumns(Value* tensor, const Value* dimension, Facts& facts);

// The widths of the pieces of a column split of a tensor of `width`, if known.
std::optional<std::vector<int64_t>> splitWidths(Node* split, std::optional<int64_t> width,
                                                Facts& facts);

// The embedding_bag or embedding whose result `value` is, perhaps through a cast. Else null.
Node* lookupBehind(Value* value);

// Whether a later pass may make the value right in the columns that a regrouping gives it.
bool canBePooledInPlace(Value* value);

// Every tensor has the same dtype and the same number of rows.
bool areUniform(const std::vector<Value*>& tensors, Facts& facts);

}  // namespace recfuse
