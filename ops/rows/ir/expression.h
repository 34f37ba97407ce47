// What attention and scoring do to each of their dot products. Those are too many to keep, so the
// op computes this for a block of them at a time. Its nodes are elementwise, but for a softmax.
#pragma once

#include <optional>
#include <vector>

#include "ops/core/kernel_types.h"
#include "ops/rows/ir/axis.h"
#include "ops/rows/ir/interval.h"
#include "ops/rows/ir/operation.h"

namespace recfuse::rows {

struct Table {
  int source = kNone;
  Number type = Number::F32;
  // If not 0, the source is bytes, and each row has this many columns as FBGEMM lays them out. Else
  // a quantized row ends with its scale and its bias, as in torch.ao.
  int64_t fbgemmWidth = 0;
};

struct ExpressionNode {
  enum class Kind : uint8_t {
    Dot,
    Operand,
    Map,
    Cast,
    Lookup,       // in a table of one column
    Softmax,      // over the keys
    SafeSoftmax,  // zeros if all keys are hidden
    BestInterest,
  };
  Kind kind = Kind::Dot;
  Number type = Number::F32;
  std::vector<int> inputs;
  Operation operation = Operation::Add;
  Table table;
  // For an operand: which input of the op it is, and whether it has both queries and keys.
  int operand = kNone;
  bool isPair = false;
  // What is known of it where the key comes after the query, and where the two are one position.
  std::optional<Interval> ifLater;
  std::optional<Interval> ifSame;
  // It has one value up to a diagonal, and another past it.
  bool isTriangle = false;

  bool isSoftmax() const { return kind == Kind::Softmax || kind == Kind::SafeSoftmax; }
};

// Each node comes after its inputs, and the last is the result.
using Expression = std::vector<ExpressionNode>;

}  // namespace recfuse::rows
