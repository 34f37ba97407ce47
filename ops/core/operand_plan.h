// The arguments of a call of one of torch's ops, as a plan holds them.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>

#include "ops/core/plan_text.h"

namespace recfuse {

struct Operand {
  enum class Kind : uint8_t { None, Bool, Int, Float, Text, Entry, ModelDevice, List };
  Kind kind = Kind::None;
  int64_t number = 0;  // for a Float, its bits; for an Entry, which of the plan's values
  std::string text;
  std::vector<Operand> items;
};

// For None, a bool, an int, a float, a string or a Device.
std::optional<Operand> literalOperand(const c10::IValue& value);

void writeOperands(PlanWriter& writer, const std::vector<Operand>& operands);
std::vector<Operand> readOperands(PlanReader& reader, size_t entryCount,
                                  Operand::Kind last = Operand::Kind::List);

// An empty list that an argument of this type accepts.
c10::impl::GenericList listFor(const c10::TypePtr& formal);

c10::IValue valueOfOperand(const Operand& operand, const c10::TypePtr& formal, c10::Device device,
                           const std::function<c10::IValue(size_t entry)>& entry);

// Calls `visit` with each entry that the operands read.
template <class Visit>
void forEachEntry(const std::vector<Operand>& operands, const Visit& visit) {
  for (const Operand& operand : operands) {
    if (operand.kind == Operand::Kind::Entry) visit(static_cast<size_t>(operand.number));
    forEachEntry(operand.items, visit);
  }
}

}  // namespace recfuse
