// Finds the sources of a plan among the arguments of recfuse::row_program.
#pragma once

#include "ops/core/fused_op.h"
#include "ops/rows/rows_plan.h"

namespace recfuse::rows {

class SourceValues {
 public:
  SourceValues(const RowsPlan& plan, const Arguments& arguments)
      : plan_(plan),
        weights_(arguments[0].toListRef()),
        request_(arguments[1].toListRef()),
        inputs_(arguments[2].toListRef()) {
    if (arguments[3].isTuple()) others_ = arguments[3].toTupleRef().elements().asArrayRef();
  }

  size_t size() const { return plan_.sources.size(); }
  const Source& source(size_t i) const { return plan_.sources[i]; }
  const c10::IValue& weight(size_t entry) const { return at(weights_, entry); }

  // Not for Integers.
  const c10::IValue& operator[](size_t i) const {
    const Source& own = source(i);
    return at(own.isWeight()                      ? weights_
              : own.kind == Source::Kind::Request ? request_
              : own.kind == Source::Kind::Input   ? inputs_
                                                  : others_,
              own.index);
  }

  std::vector<c10::IValue> all() const {
    std::vector<c10::IValue> values;
    for (size_t i = 0; i < size(); ++i)
      values.push_back(source(i).integers.defined() ? source(i).integers : (*this)[i]);
    return values;
  }

 private:
  static const c10::IValue& at(c10::ArrayRef<c10::IValue> items, size_t index) {
    TORCH_CHECK(index < items.size(), "recfuse::row_program: too few arguments for the plan");
    return items[index];
  }

  const RowsPlan& plan_;
  c10::ArrayRef<c10::IValue> weights_;
  c10::ArrayRef<c10::IValue> request_;
  c10::ArrayRef<c10::IValue> inputs_;
  c10::ArrayRef<c10::IValue> others_;
};

}  // namespace recfuse::rows
