// The ops that a row program can hold: what each is, and how it becomes IR. The rows of the table
// are in import_*.cpp.
#pragma once

#include <fmt/format.h>
#include <torch/csrc/jit/runtime/operator.h>

#include "ops/core/tensors.h"

#include "ops/rows/import/importer.h"

namespace recfuse::rows {

// NOLINTBEGIN(google-explicit-constructor)
struct Results {
  Results(View view) : values{{{}, std::move(view)}} {}
  Results(Tracked value) : values{std::move(value)} {}
  Results(std::vector<Tracked> values) : values(std::move(values)) {}

  std::vector<Tracked> values;
};
// NOLINTEND(google-explicit-constructor)

// One call, whose arguments torch has accepted.
struct Call {
  Importer& to;
  const torch::jit::Operator& op;
  std::vector<Tracked> arguments;
  std::vector<c10::IValue> twins;  // of the results

  const Tracked& operator[](size_t i) const;
  // Null if the overload has no such argument, or it is None.
  const Tracked* given(std::string_view name) const;
  // None if there is no such argument. Declines if it depends on more than sizes.
  c10::IValue constant(std::string_view name) const;
  double setting(std::string_view name, double otherwise = 0) const;
  int64_t dimension(std::string_view name, int64_t rank) const;
  // One, several, or if the argument names none, all.
  std::vector<int64_t> dimensions(std::string_view name, int64_t rank) const;
  const std::vector<Tracked>& items(size_t i) const;
  // An int, or the tensor in which a traced model holds one.
  Extent integer(const Tracked& value) const;
  // The same, for a size. A size of -1 stays.
  Extent size(const Tracked& value) const;
  std::vector<Extent> sizes(size_t i) const;

  const at::Tensor& result() const;
  c10::ScalarType dtype() const { return result().scalar_type(); }
  View view(size_t i) const { return to.viewOf((*this)[i]); }
  // For an op that only computes in float32, as torch does for halves too.
  View floats(const Tracked& value) const;
  template <class... Operands>
  View map(Operation operation, const Operands&... operands) const {
    return to.mapped(operation, {asView(operands)...});
  }

 private:
  static View asView(const View& view) { return view; }
  View asView(double value) const { return to.number(value); }
};

// An int, or an int64 tensor with no dimensions.
bool isInteger(const c10::IValue& twin);
inline Declined computesIn(c10::ScalarType dtype) {
  return Declined{fmt::format("it computes in {}", c10::toString(dtype))};
}

enum OpTrait : uint16_t {
  // It shows, repeats or measures. A program takes it in only for the sake of a later call. The
  // results of other ops are new tensors.
  kPrepares = 1U << 0,
  // Its result is its first argument, as tracing passes a number on.
  kPassesOn = 1U << 1,
  // It also computes sizes from sizes.
  kCounts = 1U << 2,
  kJoins = 1U << 3,
  // Its later arguments are positions in its first.
  kPicks = 1U << 4,
  kMultiplies = 1U << 5,
  // Its first two arguments are a table and ids.
  kLooksUp = 1U << 6,
  // It pads or pools its first argument, which is jagged.
  kDividesItems = 1U << 7,
  // It pools bags of ids.
  kPoolsIds = 1U << 8,
  // With bad lengths or offsets, it may read out of bounds instead of raising.
  kTrustsBounds = 1U << 9,
  // It would raise on the twins of its arguments, so `import` checks those, and makes its own.
  kMakesTwin = 1U << 10,
  // It raises for a bad position in a later argument, so the twin of that is zeros.
  kTakesPositions = 1U << 11,
  // The same for a length of 0 in its second argument, whose twin is ones.
  kTakesLengths = 1U << 12,
  // It searches a vector of weights.
  kSearches = 1U << 13,
};

struct OpRow {
  std::function<Results(Call&)> import;
  uint32_t traits = 0;

  bool has(uint32_t anyOf) const { return (traits & anyOf) != 0; }
};

// Defining one adds its rows to the table.
struct OpRows {
  OpRows(std::initializer_list<std::pair<std::vector<std::string>, OpRow>> rows);
};

// Null for an op that no program holds. An op that works in place has the row of its plain form.
const OpRow* findOpRow(std::string_view op);
std::vector<std::string> opsInTable();

const torch::jit::Operator& operatorOf(const OpCall& call);
// Lists among the results are unpacked. An op that works in place gets a copy.
std::vector<c10::IValue> invoke(const torch::jit::Operator& op, torch::jit::Stack stack,
                                size_t results);

}  // namespace recfuse::rows
