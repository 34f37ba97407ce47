#pragma once

#include "passes/rules/inference.h"

namespace recfuse {

// What a rule is asked about, with the helpers that rules share.
struct Call {
  Inference& facts;
  Node* node;
  // An output of the node, or an item of the list that it returns. Null if no result is asked
  // about.
  Value* result;

  size_t resultIndex() const { return result->offset(); }
  Value* input(size_t i) const { return node->input(i); }
  Value* named(std::string_view name) const { return argument(node, name); }
  Shape shape(size_t i) const { return facts.shape(input(i)); }
  Dtype dtype(size_t i) const { return facts.dtype(input(i)); }
  LinearSum integer(size_t i) const { return facts.integer(input(i)); }
  // The dimension of the first input that input i names.
  std::optional<int64_t> dimension(size_t i) const { return facts.dimension(input(0), input(i)); }

  // Shapes for the result.
  LinearSum unknownSize(size_t dimension) const {
    return facts.unknownSize(result, static_cast<int64_t>(dimension));
  }
  Shape ranked(const Sizes& sizes) const;
  // With the sizes in a list of ints.
  std::optional<Shape> ofSizes(Value* list) const;
  // As `base` but for one dimension, whose size is unknown if not given. If the dimension is not
  // given, only the rank is known.
  Shape resized(const Shape& base, std::optional<int64_t> dimension,
                const std::optional<LinearSum>& size) const;
  std::optional<Shape> without(const Shape& base, std::optional<int64_t> dimension) const;

  // Of a tensor, or of the int that stands for one.
  std::optional<Dtype> dtypeNamedBy(Value* value) const;
  // As cat would promote them.
  Dtype promoted(c10::ArrayRef<Value*> tensors) const;

  // These may assume what they ask. The first is about the first input, and input i.
  bool hasDimension(size_t i) const;
  bool areSizes(Value* list) const;
};

// Empty unless all but one of the sizes are numbers.
std::optional<LinearSum> productOf(const Sizes& sizes);

Dtype promote(const std::vector<Dtype>& dtypes);

}  // namespace recfuse
