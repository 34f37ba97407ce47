#include "ops/request/request_probe.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/class_type.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <map>
#include <unordered_set>

#include "ops/core/tensors.h"
#include "ops/request/guard_words.h"

namespace recfuse {
namespace {

// Wraps on overflow, as TorchScript's integers do.
int64_t evaluateSum(const LinearSum& sum, c10::ArrayRef<int64_t> measures) {
  auto total = static_cast<uint64_t>(sum.constant);
  for (const auto& [measure, coefficient] : sum.terms) {
    total += static_cast<uint64_t>(measures[measure]) * static_cast<uint64_t>(coefficient);
  }
  return static_cast<int64_t>(total);
}

bool isStrided(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == c10::kStrided && !tensor.is_nested();
}

std::optional<int64_t> itemOf(const at::Tensor& tensor) {
  const bool readable =
      tensor.numel() == 1 && isIndexType(tensor.scalar_type()) && !tensor.is_meta();
  return readable ? std::optional(tensor.item<int64_t>()) : std::nullopt;
}

// Elements past 32 bits count as negative ones do, so that no sum overflows.
std::optional<int64_t> measureElements(const at::Tensor& tensor, Measure::Kind kind) {
  if (tensor.dim() != 1 || !isIndexType(tensor.scalar_type()) || !tensor.is_cpu() ||
      tensor.is_neg())
    return std::nullopt;
  const int64_t count = tensor.numel();
  const int64_t stride = tensor.strides()[0];
  return withTyped(integersOf(tensor), [=](const auto* elements) {
    uint64_t bits = 0;
    uint64_t total = 0;
    int32_t most = -1;
    for (int64_t i = 0; i < count; ++i) {
      const auto element = static_cast<uint64_t>(elements[i * stride]);
      bits |= element;
      total += element;
      most = std::max(most, static_cast<int32_t>(element));
    }
    const int64_t value =
        kind == Measure::Kind::Total ? static_cast<int64_t>(total) : int64_t{most} + 1;
    return bits <= INT32_MAX ? std::optional(value) : std::nullopt;
  });
}

const c10::IValue* fieldOf(const c10::IValue& object, const std::string& name) {
  const auto slot = object.toObjectRef().type()->findAttributeSlot(name);
  return slot ? &object.toObjectRef().getSlot(*slot) : nullptr;
}

const c10::IValue* itemAt(const c10::IValue& parent, int64_t index) {
  c10::ArrayRef<c10::IValue> items;
  if (parent.isList()) items = parent.toListRef();
  if (parent.isTuple()) items = parent.toTupleRef().elements().asArrayRef();
  return index >= 0 && static_cast<size_t>(index) < items.size() ? &items[index] : nullptr;
}

}  // namespace

std::optional<c10::IValue> findItem(const c10::IValue& parent, const c10::IValue& key,
                                    int64_t index) {
  if (key.isString() && parent.isGenericDict()) {
    const auto dict = parent.toGenericDict();
    const auto found = dict.find(key);
    return found == dict.end() ? std::nullopt : std::optional(found->value());
  }
  const c10::IValue* item = !key.isString()     ? itemAt(parent, index)
                            : parent.isObject() ? fieldOf(parent, key.toStringRef())
                                                : nullptr;
  return item != nullptr ? std::optional(*item) : std::nullopt;
}

std::optional<int64_t> takeMeasure(const Measure& measure, const c10::IValue& part,
                                   c10::ArrayRef<int64_t> operands) {
  const Measure::Kind kind = measure.kind;
  if (kind == Measure::Kind::Quotient) return floorDivide(operands[0], measure.parameter);
  if (kind == Measure::Kind::Product) {
    if (std::max(operands[0], operands[1]) > kMaxPlanValue) return std::nullopt;
    return std::max<int64_t>(operands[0], 0) * std::max<int64_t>(operands[1], 0);
  }
  if (kind == Measure::Kind::Length) {
    if (part.isList()) return part.toListRef().size();
    if (part.isGenericDict()) return part.toGenericDict().size();
  } else if (kind == Measure::Kind::Scalar) {
    if (part.isInt()) return part.toInt();
    if (part.isBool()) return part.toBool() ? 1 : 0;
  } else if (part.isTensor() && isStrided(part.toTensor())) {
    const at::Tensor& tensor = part.toTensor();
    if (kind == Measure::Kind::Rank) return tensor.dim();
    if (kind == Measure::Kind::Numel) return tensor.numel();
    if (kind == Measure::Kind::Item) return itemOf(tensor);
    if (kind >= Measure::Kind::Total) return measureElements(tensor, kind);
    if (measure.parameter < tensor.dim()) return tensor.size(measure.parameter);
  }
  return std::nullopt;
}

bool namesDevice(const c10::IValue& named, c10::Device device) {
  if (!named.isDevice()) return false;
  const bool meansCurrent = device.is_cuda() && named.toDevice() == c10::Device(c10::kCUDA);
  return device ==
         (meansCurrent ? c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice() : named.toDevice());
}

RequestMatcher::RequestMatcher(RequestPlan plan)
    : plan_(std::move(plan)), fields_(plan_.parts.size()) {
  std::map<size_t, std::map<std::string, size_t>> keyed;
  for (size_t i = 1; i < plan_.parts.size(); ++i) {
    const RequestPart& part = plan_.parts[i];
    TORCH_CHECK(!part.key || keyed[part.parent].emplace(*part.key, i).second,
                "recfuse: damaged plan (a key occurs twice)");
  }
  for (const auto& [parent, parts] : keyed) {
    fields_[parent] = std::make_unique<Fields>(
        DictReader(c10::fmap(parts, [](const auto& each) { return each.first; })),
        c10::fmap(parts, [](const auto& each) { return each.second; }));
  }
}

bool RequestMatcher::isFor(c10::Device modelDevice) const {
  return !modelDevice.is_meta() && (plan_.device != DeviceRule::Cpu || modelDevice.is_cpu()) &&
         (plan_.device != DeviceRule::Cuda || modelDevice.is_cuda());
}

std::shared_ptr<const std::string> RequestMatcher::reasonFor(size_t miss,
                                                             const c10::IValue& arguments) const {
  return reasons_.get(std::to_string(miss), [&] {
    const std::function<c10::IValue(size_t)> valueOf = [&](size_t index) {
      if (index == 0) return arguments;
      const RequestPart& part = plan_.parts[index];
      return findItem(valueOf(part.parent), part.key, part.index).value_or(c10::IValue());
    };
    const std::string line = guardInWords(
        plan_, [](int64_t index) { return c10::str("arguments[", index, "]"); },
        [&](size_t part) { return valueOf(part).isObject(); })[miss];
    return std::make_shared<const std::string>(
        line.empty() ? "an argument is of another kind than in the samples"
                     : "the guard expects that " + line);
  });
}

__attribute__((flatten)) std::optional<size_t> RequestMatcher::firstMiss(
    c10::Device modelDevice, const c10::IValue& arguments) const {
  static const c10::IValue kAbsent;
  c10::SmallVector<const c10::IValue*, 128> values(plan_.parts.size(), nullptr);
  values[0] = &arguments;
  std::unordered_set<const void*> objects;
  for (size_t i = 1; i < values.size(); ++i) {
    const RequestPart& part = plan_.parts[i];
    const c10::IValue& parent = *values[part.parent];
    // A dict has filled in its parts.
    if (!part.key) values[i] = itemAt(parent, part.index);
    if (part.key && parent.isObject()) values[i] = fieldOf(parent, *part.key);
    if ((values[i] != nullptr) == (part.presence == Presence::Absent)) return i;
    if (values[i] == nullptr) {
      values[i] = &kAbsent;
      continue;
    }
    const c10::IValue& value = *values[i];
    if (!partMatches(part, value, modelDevice))
      return value.isTensor() && plan_.device != DeviceRule::Any && value.toTensor().defined() &&
                     value.toTensor().device() != modelDevice
                 ? 0
                 : i;
    if (value.isObject() && !objects.insert(value.internalToPointer()).second) return i;
    if (const Fields* fields = value.isGenericDict() ? fields_[i].get() : nullptr)
      fields->reader.read(
          value, [&](size_t key, const c10::IValue& item) { values[fields->parts[key]] = &item; });
  }
  return firstMissOfSizes(values);
}

bool RequestMatcher::partMatches(const RequestPart& part, const c10::IValue& value,
                                 c10::Device device) const {
  if (value.isNone() != (part.presence == Presence::None)) return false;
  if (part.text) return value.isString() && value.toStringRef() == *part.text;
  if (part.namesModelDevice) return namesDevice(value, device);
  if (!value.isTensor()) return true;
  const at::Tensor& tensor = value.toTensor();
  return isStrided(tensor) && (part.dtypes & dtypeBit(tensor.scalar_type())) != 0 &&
         (!part.contiguous || tensor.is_contiguous()) &&
         (plan_.device == DeviceRule::Any || tensor.device() == device);
}

std::optional<size_t> RequestMatcher::firstMissOfSizes(
    c10::ArrayRef<const c10::IValue*> parts) const {
  std::vector<int64_t> measures;
  measures.reserve(plan_.measures.size());
  for (const Measure& measure : plan_.measures) {
    std::array<int64_t, 2> operands{};
    for (size_t i = 0; i < measure.operands.size(); ++i)
      operands.at(i) = evaluateSum(measure.operands[i], measures);
    const auto value = takeMeasure(measure, *parts[measure.part], operands);
    if (!value) break;
    measures.push_back(*value);
  }
  const auto isMissing = [&](const auto& term) { return term.first >= measures.size(); };
  const bool hasAll = measures.size() == plan_.measures.size();
  for (size_t i = 0; i < plan_.conditions.size(); ++i) {
    const auto& [sum, relation] = plan_.conditions[i];
    if (!hasAll && std::ranges::any_of(sum.terms, isMissing)) continue;
    if (!satisfies(evaluateSum(sum, measures), relation)) return parts.size() + i;
  }
  return hasAll ? std::nullopt : std::optional(plan_.measures[measures.size()].part);
}

}  // namespace recfuse
