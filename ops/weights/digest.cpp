#include "ops/weights/digest.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/class_type.h>
#include <c10/util/ConstexprCrc.h>
#include <fmt/ranges.h>

#include <bit>

namespace recfuse {
namespace {

int64_t checksum(std::string_view bytes) {
  return static_cast<int64_t>(c10::util::crc64(bytes).checksum() >> 16) + 1;
}

void spellOut(const c10::IValue& value, std::string& text) {
  const auto out = std::back_inserter(text);
  if (value.isString()) {
    fmt::format_to(out, "s{}:{}", value.toStringRef().size(), value.toStringRef());
  } else if (value.isInt() || value.isBool()) {
    fmt::format_to(out, "i{}", value.isInt() ? value.toInt() : int64_t{value.toBool()});
  } else if (value.isDouble()) {
    fmt::format_to(out, "f{}", std::bit_cast<int64_t>(value.toDouble()));
  } else if (value.isComplexDouble()) {
    spellOut(value.toComplexDouble().real(), text);
    spellOut(value.toComplexDouble().imag(), text);
  } else if (value.isEnum()) {
    spellOut(value.toEnumHolder()->name(), text);
  } else if (value.isDevice()) {
    text += value.toDevice().str();
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) spellOut(entry.key(), text);
  }
  text += value.isNone() ? "n(" : "(";
  for (const c10::IValue& item : itemsIn(value)) spellOut(item, text);
  text += ')';
}

void spellOutClass(const c10::ClassType& type, std::string& text) {
  // Saving renumbers the classes of one name.
  for (const std::string& atom : type.name().value().atoms())
    text += atom.starts_with("___torch_mangle_") ? "" : atom + ".";
  for (const c10::IValue& constant : type.constantValues()) spellOut(constant, text);
  for (const c10::TypePtr& attribute : type.containedTypes()) {
    if (const auto inner = attribute->cast<c10::ClassType>()) spellOutClass(*inner, text);
  }
}

}  // namespace

int64_t digestOf(const c10::IValue& value) {
  std::string text;
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().has_storage() &&
      !value.toTensor().is_nested()) {
    const at::Tensor& tensor = value.toTensor();
    text = fmt::format("t{} {} {}", static_cast<int>(tensor.scalar_type()),
                       fmt::join(tensor.sizes(), ","), fmt::join(tensor.strides(), ","));
  } else if (value.isObject()) {
    spellOutClass(*value.toObjectRef().type(), text);
  } else {
    spellOut(value, text);
  }
  return checksum(text);
}

int64_t digestOfElements(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.cpu().contiguous();
  return checksum({static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()});
}

std::vector<c10::IValue> itemsIn(const c10::IValue& container) {
  if (container.isList()) return container.toListRef().vec();
  if (container.isTuple()) return container.toTupleRef().elements().vec();
  std::vector<c10::IValue> values;
  if (!container.isGenericDict()) return values;
  for (const auto& entry : container.toGenericDict()) values.push_back(entry.value());
  return values;
}

std::vector<at::Tensor> tensorsIn(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    for (at::Tensor& inner : tensorsIn(itemsIn(value))) tensors.push_back(std::move(inner));
  }
  return tensors;
}

}  // namespace recfuse
