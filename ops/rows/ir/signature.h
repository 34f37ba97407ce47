// The requests that a program serves, and how they give its variables their values.
#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <vector>

#include "ops/core/kernel_types.h"
#include "ops/rows/ir/axis.h"

namespace recfuse::rows {

struct Range {
  int64_t least = INT64_MIN;
  int64_t most = INT64_MAX;
  bool mayBeOne = true;

  bool holds(int64_t value) const {
    return value >= least && value <= most && (mayBeOne || value != 1);
  }
};

struct ExpectedTensor {
  int source = kNone;
  c10::ScalarType dtype = c10::kFloat;
  Axes sizes;
  uint64_t layout = 0;
  bool isTable = false;  // its rows may lie apart
  bool isRead = false;   // if not, it is only packed, scored or measured
};

struct ExpectedNumber {
  int source = kNone;
  Axis value;
};

// A size that follows from earlier ones.
struct Formula {
  struct Term {
    int64_t factor;
    Axis size;

    auto operator<=>(const Term&) const = default;
  };
  std::vector<Term> terms;
  bool multiplies = false;  // if not, it adds
  int64_t divisor = 1;
  Axis result;

  // Empty if it overflows.
  std::optional<int64_t> valueFor(std::span<const int64_t> variables) const;
};

// Items, such as ids, and the lengths or offsets that divide them among the rows.
struct Jagged {
  int items = kNone;
  int bounds = kNone;
  Bounds kind = Bounds::Lengths;
  Axis rows;

  bool operator==(const Jagged&) const = default;
};

// Ids, and another source that each of them must fit.
struct CheckedIds {
  int ids;
  int other;
};

struct Signature {
  std::vector<Range> variables;
  // Their values in the request that the program was made for.
  std::vector<int64_t> example;
  std::vector<ExpectedTensor> tensors;
  std::vector<ExpectedNumber> numbers;
  // By source. A layer that torch quantized never changes, but another may take its place.
  std::map<int, c10::IValue> layers;
  std::vector<Formula> formulas;
  std::vector<Jagged> jaggeds;
  // With their table. The original looks up the ids past the padded size too.
  std::vector<CheckedIds> padded;
  // With a weight for each.
  std::vector<CheckedIds> weighted;
};

// Strides that take as little memory as can be, of which torch allows the same views.
c10::DimVector compactStrides(const at::Tensor& tensor);
// The same for all tensors whose dimensions have one order in memory, and gaps in the same places.
// 0 if the tensor is contiguous.
uint64_t layoutOf(const at::Tensor& tensor);

}  // namespace recfuse::rows
