#include "runtime/blank_requests.h"

#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include <set>

#include "ops/core/tensors.h"
#include "passes/analysis/module_state.h"
#include "passes/ir/inlining.h"
#include "runtime/requests.h"

namespace recfuse {
namespace {

constexpr const char* kAttribute = "recfuse_blanks";
constexpr int64_t kMostKeptIntegers = int64_t{1} << 16;

// A copy in depth, with change(leaf) for each value that holds no other.
IValue mapLeaves(const IValue& value, const std::function<IValue(const IValue&)>& change) {
  const auto inner = [&](const IValue& item) { return mapLeaves(item, change); };
  if (value.isTuple()) {
    return c10::ivalue::Tuple::createNamed(c10::fmap(value.toTupleRef().elements().vec(), inner),
                                           value.type()->expect<c10::TupleType>());
  }
  if (value.isList()) {
    const c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, inner(list.get(i)));
    return list;
  }
  if (value.isGenericDict()) {
    const c10::impl::GenericDict dict = value.toGenericDict().copy();
    for (const auto& entry : dict) entry.setValue(inner(entry.value()));
    return dict;
  }
  if (!value.isObject() || isTorchBind(value)) return change(value);
  const auto object = value.toObjectRef().copy();
  for (size_t i = 0; i < object->slots().size(); ++i) object->setSlot(i, inner(object->getSlot(i)));
  return object;
}

Request mapLeaves(const Request& request, const std::function<IValue(const IValue&)>& change) {
  return c10::fmap(request, [&](const IValue& argument) { return mapLeaves(argument, change); });
}

bool isRepeated(const at::Tensor& tensor) {
  return tensor.dim() > 0 && std::ranges::count(tensor.strides(), 0) == tensor.dim();
}

// Lengths add up to one of the request's sizes. Offsets rise from 0 to no more than one.
bool dividesOthers(const at::Tensor& tensor, const std::set<int64_t>& sizes) {
  if (!isIndexType(tensor.scalar_type()) || tensor.numel() == 0 || sizes.empty() ||
      tensor.min().item<int64_t>() < 0 || tensor.max().item<int64_t>() > *sizes.rbegin())
    return false;
  return sizes.contains(tensor.sum().item<int64_t>()) ||
         (tensor.dim() == 1 && tensor[0].item<int64_t>() == 0 &&
          tensor.slice(0, 1).ge(tensor.slice(0, 0, -1)).all().item<bool>());
}

int64_t countElements(const Request& request, bool withRepeated) {
  int64_t count = 0;
  forEachTensor(c10::ivalue::Tuple::create(request), [&](const at::Tensor& tensor) {
    count += withRepeated || !isRepeated(tensor) ? tensor.numel() : 0;
  });
  return count;
}

}  // namespace

std::optional<Request> blankOf(const Request& request) {
  const PlainModes modes;
  std::set<int64_t> sizes;
  bool canSave = true;
  mapLeaves(request, [&](const IValue& leaf) {
    canSave &= !leaf.isObject() &&
               (!leaf.isTensor() ||
                (leaf.toTensor().defined() && isPlain(leaf.toTensor(), leaf.toTensor().device())));
    if (canSave && leaf.isTensor() && leaf.toTensor().dim() > 0)
      sizes.insert(leaf.toTensor().size(0));
    return leaf;
  });
  if (!canSave) return std::nullopt;
  std::map<c10::ScalarType, at::Tensor> zeros;
  return mapLeaves(request, [&](const IValue& leaf) -> IValue {
    if (!leaf.isTensor()) return leaf;
    const at::Tensor& tensor = leaf.toTensor();
    if (dividesOthers(tensor, sizes))
      return at::zeros(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
    at::Tensor& zero = zeros[tensor.scalar_type()];
    if (!zero.defined()) zero = at::zeros({}, tensor.scalar_type());
    return zero.as_strided(tensor.sizes(), std::vector<int64_t>(tensor.dim()));
  });
}

Request filledIn(const Request& blank, int filler, c10::Device device) {
  return mapLeaves(blank, [&](const IValue& leaf) -> IValue {
    if (leaf.isDevice() && !device.is_cpu()) return device;
    if (!leaf.isTensor()) return leaf;
    const at::Tensor& tensor = leaf.toTensor();
    return isRepeated(tensor) ? at::full(tensor.sizes(), filler, tensor.options().device(device))
                              : tensor.to(device, tensor.scalar_type(), false, /*copy=*/true);
  });
}

void saveBlanks(jit::Module& module, const std::vector<Request>& samples) {
  if (samples.empty() || module.hasattr(kAttribute) || !module.find_method("forward")) return;
  const auto& parameters = module.get_method("forward").function().getSchema().arguments();
  const auto type = c10::TupleType::create(
      c10::fmap(c10::ArrayRef(parameters).slice(1),
                [](const c10::Argument& each) { return plainType(each.type()); }));
  // torch allows no attribute of such a type.
  if (holdsType(type, [](const TypePtr& inner) { return inner->kind() == c10::TypeKind::AnyType; }))
    return;
  std::multimap<int64_t, Request> bySize;
  for (const Request& sample : samples) {
    try {
      const auto blank = blankOf(fitRequest(sample, module));
      if (blank && countElements(*blank, false) <= kMostKeptIntegers)
        bySize.emplace(countElements(*blank, true), *blank);
    } catch (const Error&) {
      continue;  // a rewrite takes samples that do not fit, too
    }
  }
  // An empty request would not reach the kernels.
  if (bySize.size() > bySize.count(0)) bySize.erase(0);
  if (bySize.empty()) return;
  c10::impl::GenericList blanks(type);
  blanks.push_back(c10::ivalue::Tuple::createNamed(bySize.begin()->second, type));
  if (bySize.rbegin()->first > bySize.begin()->first)
    blanks.push_back(c10::ivalue::Tuple::createNamed(bySize.rbegin()->second, type));
  module.register_attribute(kAttribute, c10::ListType::create(type), blanks);
}

std::vector<Request> savedBlanks(const jit::Module& module) {
  if (!module.hasattr(kAttribute)) return {};
  const IValue blanks = module.attr(kAttribute);
  return c10::fmap(blanks.toListRef(),
                   [](const IValue& each) { return each.toTupleRef().elements().vec(); });
}

}  // namespace recfuse
