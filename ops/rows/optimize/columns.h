// The columns of a product's input, traced through the concats that join them.
#pragma once

#include <map>

#include "ops/rows/ir/program.h"

namespace recfuse::rows {

// A column of the left operand, with the rows of the weights that it is multiplied by.
struct Column {
  ValueId piece;
  int64_t index;
  std::vector<WeightMatrix::Term> terms;
};

// Of a matrix with a row for each.
std::vector<WeightMatrix::Term> termsOf(const std::vector<Column>& columns);

class ColumnFinder {
 public:
  explicit ColumnFinder(Program& to) : to_(to) {}

  // The value is these side by side, along its last axis.
  const std::vector<ValueId>& piecesOf(ValueId id);
  // These two have no terms.
  std::vector<Column> columnsOf(ValueId id);
  const Column& operandOf(const Column& ofMap, size_t operand);
  // Several products often read the same columns, and then get the same value.
  ValueId joined(const std::vector<Column>& columns);

 protected:
  Program& to_;

 private:
  std::vector<ValueId> reshapedPieces(const Value& reshape);

  std::map<ValueId, std::vector<ValueId>> pieces_;
  std::map<ValueId, std::vector<Column>> operands_;
  std::map<std::vector<std::pair<ValueId, std::vector<int64_t>>>, ValueId> joined_;
};

}  // namespace recfuse::rows
