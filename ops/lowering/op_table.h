// The ops that a row program can hold, and how each becomes steps. The rows are in lower_*.cpp.
#pragma once

#include <torch/csrc/jit/runtime/operator.h>

#include "ops/core/tensors.h"
#include "ops/lowering/lowering.h"

namespace recfuse::rows {

// NOLINTBEGIN(google-explicit-constructor)
struct Results {
  Results(Rows rows) : values{{{}, std::move(rows)}} {}
  Results(Tracked value) : values{std::move(value)} {}
  Results(std::vector<Tracked> values) : values(std::move(values)) {}

  std::vector<Tracked> values;
};
// NOLINTEND(google-explicit-constructor)

// One call, whose arguments torch has accepted.
struct Call {
  Lowering& lowering;
  Draft& draft;
  const torch::jit::Operator& op;
  size_t resultCount;
  std::vector<Tracked> arguments;
  std::vector<c10::IValue> twins;  // of the results

  const Tracked& operator[](size_t i) const { return arguments.at(i); }
  // Null if the overload has no such argument, or it is None.
  const Tracked* given(std::string_view name) const;
  // None if there is no such argument. Declines if it depends on the request.
  c10::IValue constant(std::string_view name) const;
  int64_t dimension(std::string_view name, int64_t rank) const;
  // One, several, or if the argument names none, all.
  std::vector<int64_t> dimensions(std::string_view name, int64_t rank) const;
  const std::vector<Tracked>& items(size_t i) const;
  // For a list of sizes. A size of -1 stays.
  std::vector<Extent> sizes(size_t i) const;

  c10::ScalarType dtype() const { return twins.at(0).toTensor().scalar_type(); }
  Rows rows(size_t i) const { return lowering.rowsOf((*this)[i]); }
  // For an op that only computes in float32.
  Rows floats(const Tracked& value) const;
  template <class... Operands>
  Rows map(Operation operation, const Operands&... operands) const {
    return mapped(draft, operation, {asRows(operands)...});
  }

 private:
  static Rows asRows(const Rows& rows) { return rows; }
  Rows asRows(double value) const { return lowering.number(value); }
};

Extent extentOf(const Tracked& size);
int64_t twinSize(const Draft& draft, Extent size);
// For a float table.
Tracked lookUpIn(const Call& call, const Tracked& table, const Tracked& ids);
Rows softmaxOf(const Call& call, const Rows& rows, int64_t dimension);

struct OpLowering {
  enum class Role : uint8_t {
    // It shows, repeats or measures. A program takes it in only for the sake of a later call.
    Prepares,
    // Its results are new tensors.
    Computes,
  };
  Role role;
  std::function<Results(Call&)> lower;
  // The op would raise on the twins of its arguments, so `lower` checks those, and makes its own.
  bool makesTwin = false;
  // It takes sizes, which may be those of its first argument.
  bool opensFirst = false;
};

// Defining one adds its rows to the table.
struct OpLowerings {
  OpLowerings(std::initializer_list<std::pair<std::vector<std::string>, OpLowering>> rows);
};

// Null for an op that no program holds. An op that works in place has the row of its plain form.
const OpLowering* findLowering(std::string_view op);

const torch::jit::Operator& operatorOf(const OpCall& call);
// Lists among the results are unpacked. An op that works in place gets a copy.
std::vector<c10::IValue> invoke(const torch::jit::Operator& op, torch::jit::Stack stack,
                                size_t results);

// The table of one of torch.ao's bags. `rows` is null for anything else.
struct PackedRows {
  const at::Tensor* rows = nullptr;
  int64_t bits = 0;
};
PackedRows packedRowsOf(const c10::IValue& value);

}  // namespace recfuse::rows
