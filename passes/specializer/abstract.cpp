#include "passes/specializer/abstract.h"

#include <fmt/format.h>

#include <bit>

namespace recfuse {

std::string fingerprint(const IValue& constant) {
  if (constant.isString()) return "s" + constant.toStringRef();
  if (constant.isInt()) return "i" + std::to_string(constant.toInt());
  if (constant.isDouble())
    return "f" + std::to_string(std::bit_cast<uint64_t>(constant.toDouble()));
  if (constant.isNone()) return "n";
  if (constant.isBool()) return constant.toBool() ? "b1" : "b0";
  if (constant.isDevice()) return "d" + constant.toDevice().str();
  if (constant.isTensor())
    return fmt::format("t{}", fmt::ptr(constant.toTensor().unsafeGetTensorImpl()));
  if (constant.isPtrType()) return fmt::format("p{}", constant.internalToPointer());
  return c10::str("?", constant);
}

bool areIdentical(const Abstract& a, const Abstract& b) {
  if (a.kind != b.kind) return false;
  switch (a.kind) {
    case Abstract::Kind::Unset: return true;
    case Abstract::Kind::Runtime: return a.value == b.value;
    case Abstract::Kind::Tuple: return a.elements == b.elements;
    case Abstract::Kind::Cell: return a.cell == b.cell;
    default: return a.onHost == b.onHost && fingerprint(a.constant) == fingerprint(b.constant);
  }
}

}  // namespace recfuse
