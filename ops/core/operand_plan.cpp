#include "ops/core/operand_plan.h"

#include <ATen/core/jit_type.h>

#include <bit>

namespace recfuse {

std::optional<Operand> literalOperand(const c10::IValue& value) {
  using Kind = Operand::Kind;
  if (value.isBool()) return Operand{Kind::Bool, value.toBool() ? 1 : 0};
  if (value.isInt()) return Operand{Kind::Int, value.toInt()};
  if (value.isDouble()) return Operand{Kind::Float, std::bit_cast<int64_t>(value.toDouble())};
  if (value.isString()) return Operand{Kind::Text, 0, value.toStringRef()};
  if (value.isDevice()) return Operand{Kind::ModelDevice};
  return value.isNone() ? std::optional(Operand{}) : std::nullopt;
}

void writeOperands(PlanWriter& writer, const std::vector<Operand>& operands) {
  writer.count(operands.size());
  for (const Operand& operand : operands) {
    writer.choice(operand.kind);
    if (operand.kind == Operand::Kind::List) {
      writeOperands(writer, operand.items);
    } else if (operand.kind == Operand::Kind::Text) {
      writer.text(operand.text);
    } else {
      writer.integer(operand.number);
    }
  }
}

std::vector<Operand> readOperands(PlanReader& reader, size_t entryCount, Operand::Kind last) {
  std::vector<Operand> operands(reader.count("operand count"));
  for (Operand& operand : operands) {
    operand.kind = reader.choice("operand kind", last);
    if (operand.kind == Operand::Kind::List) {
      operand.items = readOperands(reader, entryCount, Operand::Kind::ModelDevice);
    } else if (operand.kind == Operand::Kind::Text) {
      operand.text = reader.text("operand");
    } else if (operand.kind == Operand::Kind::Entry) {
      operand.number = static_cast<int64_t>(reader.index("operand", entryCount));
    } else {
      operand.number = reader.integer("operand", INT64_MIN, INT64_MAX);
    }
  }
  return operands;
}

c10::impl::GenericList listFor(const c10::TypePtr& formal) {
  if (formal->kind() == c10::TypeKind::OptionalType) return listFor(formal->containedType(0));
  return c10::impl::GenericList(formal->expect<c10::ListType>()->getElementType());
}

c10::IValue valueOfOperand(const Operand& operand, const c10::TypePtr& formal, c10::Device device,
                           const std::function<c10::IValue(size_t)>& entry) {
  switch (operand.kind) {
    case Operand::Kind::None: return {};
    case Operand::Kind::Bool: return operand.number != 0;
    case Operand::Kind::Int: return operand.number;
    case Operand::Kind::Float: return std::bit_cast<double>(operand.number);
    case Operand::Kind::Text: return operand.text;
    case Operand::Kind::Entry: return entry(static_cast<size_t>(operand.number));
    case Operand::Kind::ModelDevice: return device;
    case Operand::Kind::List: break;
  }
  c10::impl::GenericList list = listFor(formal);
  for (const Operand& item : operand.items) {
    list.push_back(valueOfOperand(item, formal, device, entry));
    TORCH_CHECK(list.get(list.size() - 1).type()->isSubtypeOf(*list.elementType()),
                "recfuse: damaged plan (an item of another type than its list)");
  }
  return list;
}

}  // namespace recfuse
