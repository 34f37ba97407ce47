// Ties a program to one request: its sizes, and where its tensors lie.
#pragma once

#include <ATen/core/ivalue.h>

#include <list>

#include "ops/rows/ir/program.h"

namespace recfuse::rows {

// A value for each source of a plan.
using SourceValues = c10::ArrayRef<const c10::IValue*>;

// The tensor itself, or the table of one of torch.ao's bags. `rows` is null for anything else.
struct TensorOrTable {
  const at::Tensor* rows = nullptr;
  int64_t quantizedBits = 0;
};
TensorOrTable tensorIn(const c10::IValue& value);

// The packed weights of a layer that torch quantized.
bool isQuantizedLayer(const c10::IValue& value);
// A tensor as it is, or the weights of such a layer as floats. Its bias may be undefined.
at::Tensor weightsIn(const c10::IValue& value);
at::Tensor biasIn(const c10::IValue& layer);

// Why a request that has a program's signature is still left to torch. Null if it is not.
using Obstacle = const char*;
inline constexpr Obstacle kBadId = "an id is not in its table";
inline constexpr Obstacle kBadPosition = "a position or a length is out of range";
inline constexpr Obstacle kBadCast = "a float is too large for an integer";

class Binding {
 public:
  // False if the request has another signature. It copies nothing.
  bool match(const Signature& signature, SourceValues values);
  // Makes the tensors contiguous, and finds where the items of each jagged row start.
  Obstacle prepare(const Signature& signature);

  int64_t sizeOf(const Axis& axis) const { return axis.sizeFor(variables); }

  c10::SmallVector<int64_t, 8> variables;
  // For each source, if it is a tensor.
  c10::SmallVector<const at::Tensor*, 64> tensors;
  c10::SmallVector<char*, 64> data;
  // For each jagged tensor, where each row's items start, and their end.
  std::vector<std::vector<int64_t>> starts;

 private:
  bool agreeOn(const Axis& size, int64_t value);
  bool matchTensor(const ExpectedTensor& expected, const c10::IValue& value);
  Obstacle checkItems(const Signature& signature) const;

  c10::SmallVector<bool, 8> isSet_;
  bool hasStrides_ = false;
  std::list<at::Tensor> copies_;
};

}  // namespace recfuse::rows
