// Runs an op now, if its inputs are known. No device is ever baked in: a folded tensor either moves
// with the model, or is marked to stay on the host.
#include <algorithm>

#include "ops/weights/digest.h"
#include "passes/analysis/aliases.h"
#include "passes/rules/effects.h"
#include "passes/specializer/specializer.h"

namespace recfuse {

// With `settle`, the samples may pin run-time ints.
std::optional<IValue> Specializer::toConstant(const Abstract& given, bool settle,
                                              bool& onModelDevice) {
  const Abstract value = given.kind == Kind::Cell ? current(given) : given;
  if (value.isConstant()) {
    onModelDevice |= value.constant.isTensor() && !value.onHost;
    return value.constant;
  }
  if (value.kind == Kind::Runtime) {
    if (const auto number = settle ? facts_.settledInt(value.value) : std::nullopt)
      return IValue(*number);
    if (value.type->kind() != c10::TypeKind::DeviceObjType || !facts_.isOnModelDevice(value.value))
      return std::nullopt;
    return IValue(c10::Device(c10::kCPU));
  }
  const bool isKnownList = value.type->kind() == c10::TypeKind::ListType &&
                           value.kind != Kind::Unset && state_.trusts(value.constant);
  if (!isKnownList && value.kind != Kind::Tuple) return std::nullopt;
  std::vector<IValue> items;
  for (const Abstract& item : isKnownList ? contentsOf(value)->items : *value.elements) {
    auto each = toConstant(item, settle, onModelDevice);
    if (!each) return std::nullopt;
    items.push_back(std::move(*each));
  }
  if (!isKnownList) return IValue(c10::ivalue::Tuple::create(std::move(items)));
  c10::impl::GenericList list(value.type->containedType(0));
  for (IValue& item : items) list.push_back(std::move(item));
  return IValue(list);
}

bool Specializer::fold(Node* node, const Abstracts& inputs) {
  const auto isUnknown = [](const Abstract& input) {
    return input.kind == Kind::Runtime && input.type->kind() != c10::TypeKind::DeviceObjType;
  };
  const bool knownOp = node->maybeSchema() != nullptr || node->kind() == c10::prim::tolist;
  if (std::ranges::any_of(inputs, isUnknown) || !knownOp || options_.neverFold.contains(node) ||
      hasTrait(node, kAsksDevice) || !isRepeatable(node)) {
    return false;
  }
  // An op that is generic in its items might return one of them, which a copy cannot stand for.
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool isItself = inputs[i].type->containedTypes().empty();
    if (!isItself && std::ranges::any_of(inputs[i].type->containedTypes(), holdsContainer) &&
        mayReturnPartOf(node, i) && std::ranges::any_of(node->outputs(), [](const Value* output) {
          return holdsContainer(output->type());
        })) {
      return false;
    }
  }
  const bool makesTensors = std::ranges::any_of(
      node->outputs(), [](const Value* output) { return holdsTensor(output->type()); });
  bool onModelDevice = false;
  jit::Stack stack;
  for (size_t i = 0; i < inputs.size(); ++i) {
    // The model's device is the CPU only here and now.
    if (inputs[i].kind == Kind::Runtime && !makesTensors) return false;
    auto value = toConstant(inputs[i], isOp(node, "aten::tensor"), onModelDevice);
    if (!value) return false;
    stack.push_back(std::move(*value));
  }
  bool namesHost = std::ranges::any_of(inputs, &Abstract::onHost);
  for (size_t i = 0; makesTensors && i < inputs.size(); ++i) {
    if (!stack[i].isDevice()) continue;
    if (!stack[i].toDevice().is_cpu()) return false;
    onModelDevice = inputs[i].kind == Kind::Runtime;
    namesHost |= !onModelDevice;
  }
  if (isOp(node, "aten::to") && argument(node, "other") != nullptr)
    onModelDevice = !inputs[1].onHost;
  std::unordered_set<const void*> givenStorages;
  for (const at::Tensor& given : tensorsIn(stack)) givenStorages.insert(storageOf(given));
  if (!recipes_.run(node, stack, namesHost)) return false;

  bool onHost = false;
  if (makesTensors && !onModelDevice) {
    // On a GPU, a host tensor is copied back each time it is used. That pays only for index
    // tensors, which fusion or a move to the device will take.
    const auto isIndices = [](const IValue& value) {
      return value.isTensor() && value.toTensor().dim() > 0 &&
             c10::isIntegralType(value.toTensor().scalar_type(), false);
    };
    const DeviceRule device = facts_.assumptions().assumeDevice();
    onHost = device == DeviceRule::Cuda;
    if (device == DeviceRule::Any || (onHost && !std::ranges::all_of(stack, isIndices)))
      return false;
  }
  Abstracts results;
  for (size_t i = 0; i < stack.size(); ++i) {
    results.push_back(fromValue(
        stack[i], plainType(node->output(i)->type()), [&](const IValue& leaf, const TypePtr&) {
          Abstract result = Abstract::of(leaf);
          result.onHost = onHost && leaf.isTensor();
          if (leaf.isTensor() && !givenStorages.contains(storageOf(leaf.toTensor())))
            result_.foldedBy[storageOf(leaf.toTensor())].push_back(node);
          return result;
        }));
  }
  return bind(node, results);
}

bool Specializer::foldDeviceQuery(Node* node, const Abstracts& inputs) {
  if (inputs.empty()) return false;
  const auto isHere = [&](const Abstract& value) {
    return (value.kind == Kind::Runtime || value.isConstant()) &&
           facts_.isOnModelDevice(use(value));
  };
  const auto modelIsOnCpu = [&] { return facts_.assumptions().assumeDevice() == DeviceRule::Cpu; };
  const auto answer = [&](IValue value) { return bind(node, Abstract::of(std::move(value))); };
  const std::string_view name = nameOf(node);
  if (name == "prim::device") return inputs[0].onHost && answer(c10::Device(c10::kCPU));
  if (name == "prim::is_meta") return (inputs[0].onHost || isHere(inputs[0])) && answer(false);
  if (name == "prim::is_cpu" || name == "prim::is_cuda")
    return isHere(inputs[0]) && answer(modelIsOnCpu() == (name == "prim::is_cpu"));

  const auto isDevice = [](const Abstract& value) {
    return value.type->kind() == c10::TypeKind::DeviceObjType;
  };
  if (!std::ranges::all_of(inputs, isDevice) || std::ranges::all_of(inputs, &Abstract::isConstant))
    return false;
  const bool compares = name == "aten::eq" || name == "aten::ne";
  if ((name != "prim::type" && !compares) || !std::ranges::all_of(inputs, isHere)) return false;
  // A request may leave out the index of its GPU, and then names another Device than a tensor does.
  const auto isRequests = [&](const Abstract& value) {
    return facts_.partOf(use(value)).has_value();
  };
  if (compares && !modelIsOnCpu() && std::ranges::any_of(inputs, isRequests)) return false;
  return compares ? answer(name == "aten::eq") : answer(modelIsOnCpu() ? "cpu" : "cuda");
}

// For a node just written: whether it returns its first input itself.
bool Specializer::foldIdentity(Node* node) {
  if (node->inputs().empty() || node->outputs().size() != 1 || !isTensor(node->input(0)))
    return false;
  Value* self = node->input(0);
  if (isOp(node, "aten::dropout")) {
    const auto rate = jit::toIValue(node->input(1));
    return rate && (rate->toDouble() == 0 || (constantBool(node->input(2)) == false &&
                                              rate->toDouble() > 0 && rate->toDouble() <= 1));
  }
  if (isOp(node, "aten::cpu"))
    return facts_.isOnModelDevice(self) && facts_.isOnModelDevice(node->output());
  if (!isOp(node, "aten::to") || constantBool(argument(node, "copy")) != false) return false;
  return facts_.castTarget(node) != nullptr && facts_.keepsDtype(node);
}

}  // namespace recfuse
