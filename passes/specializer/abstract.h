// What the specializer knows of a value of the original graph.
#pragma once

#include <memory>

#include "passes/analysis/module_state.h"

namespace recfuse {

using CellId = size_t;

struct Abstract {
  enum class Kind : uint8_t {
    Unset,     // no path that runs can read it
    Constant,  // a number, a string, None or a tensor: `constant`
    Runtime,   // `value`, in the new graph
    Tuple,     // `elements`
    Cell,      // a list, dict or object that the graph built: `cell`, on the heap
    State,     // a list, dict or object of the module: `constant`, at `path`
  };

  Kind kind = Kind::Unset;
  TypePtr type;
  IValue constant;
  Value* value = nullptr;
  std::shared_ptr<const std::vector<Abstract>> elements;
  std::shared_ptr<const StatePath> path;
  CellId cell = 0;
  // For a constant tensor, see Mark::OnHost.
  bool onHost = false;

  static Abstract unset(TypePtr type) { return {.type = std::move(type)}; }
  static Abstract of(IValue constant) {
    TypePtr type = constant.isTensor() ? TypePtr(c10::TensorType::get()) : constant.type();
    return {Kind::Constant, std::move(type), std::move(constant)};
  }
  static Abstract runtime(Value* value) {
    return {.kind = Kind::Runtime, .type = value->type(), .value = value};
  }
  static Abstract tuple(TypePtr type, std::vector<Abstract> elements) {
    return {.kind = Kind::Tuple,
            .type = std::move(type),
            .elements = std::make_shared<const std::vector<Abstract>>(std::move(elements))};
  }

  bool isConstant() const { return kind == Kind::Constant; }
  bool isNone() const { return isConstant() && constant.isNone(); }
  std::optional<int64_t> asInt() const {
    return isConstant() && constant.isInt() ? std::optional(constant.toInt()) : std::nullopt;
  }
};

using Abstracts = std::vector<Abstract>;

// Equal for constants that are the same in every bit, or for tensors, the same object.
std::string fingerprint(const IValue& constant);

// The two are one and the same value, whichever path was taken.
bool areIdentical(const Abstract& a, const Abstract& b);

}  // namespace recfuse
