// recfuse::row_program: calls of torch's ops that treat each row of a batch by itself.
//
// The plan holds the model's own calls, and no shape. The kernel lowers them to a program for the
// shapes and dtypes that it meets (ops/lowering), and makes the calls as they are for a request
// that no program covers.
#pragma once

#include "ops/core/operand_plan.h"

namespace recfuse::rows {

struct Source {
  enum class Kind : uint8_t {
    Weight,
    PackedWeight,  // the cache is made anew when this one changes
    Request,
    Input,
    Other,     // an int, or the table of one of torch.ao's bags
    Steps,     // an int among the others, to which a history is padded
    Integers,  // a tensor that the plan itself holds
  };
  Kind kind = Kind::Input;
  size_t index = 0;  // in the op's argument for that kind
  at::Tensor integers;

  bool isWeight() const { return kind <= Kind::PackedWeight; }
};

// Its operands name sources, and after those, the results of earlier calls.
struct OpCall {
  std::string op;
  std::string overload;
  std::vector<Operand> operands;
  // A list counts as its items.
  size_t results = 1;
  std::string feature;  // for errors
};

struct RowsPlan {
  static constexpr int64_t kVersion = 1;

  std::vector<Source> sources;
  std::vector<OpCall> calls;
  std::vector<size_t> outputs;
  // The weight that recfuse::row_cache made, or 0 if nothing is packed.
  size_t cache = 0;
  bool computesOnce = true;
  bool skipsPadding = true;

  void write(PlanWriter& writer) const;
  static RowsPlan read(PlanReader& reader);
};

}  // namespace recfuse::rows
