// Recognizes the ways to write a regrouping of columns, and lowers each to a column plan.
#pragma once

#include "ops/regroup/column_plan.h"
#include "passes/passes.h"

namespace recfuse {

struct RegroupSource {
  Value* tensor = nullptr;
  ColumnSource spec;
  Value* repeat = nullptr;  // for a broadcast
};

struct Regrouping {
  std::vector<RegroupSource> sources;
  std::vector<ColumnOutput> outputs;
  std::optional<c10::ScalarType> cast;
  bool fbgemmRules = false;
  // What the outputs replace.
  std::vector<Value*> results;
  // Where the sources are read.
  Node* anchor = nullptr;
  // The nodes whose work it does. Those with other users stay.
  std::unordered_set<Node*> absorbed;

  // The index of the source, which is added unless it is there already. Empty if the two disagree
  // about its width.
  std::optional<size_t> addSource(const RegroupSource& source);

 private:
  std::unordered_multimap<const Value*, size_t> indices_;
};

// `node` is a cat or one of FBGEMM's ops. A cat that is plainly not part of a regrouping gives
// nothing.
std::optional<Regrouping> matchRegrouping(Node* node, PassContext& context);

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

// Every tensor has the same dtype and the same number of rows.
bool areUniform(const std::vector<Value*>& tensors, Facts& facts);

}  // namespace recfuse
