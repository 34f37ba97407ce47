// Runs an op now, if its inputs are known. No device is ever baked in: a folded tensor either moves
// with the model, or is marked to stay on the host.
#include <algorithm>

#include "passes/analysis/aliases.h"
#include "passes/rules/effects.h"
#include "passes/specializer/specializer.h"

namespace recfuse {
namespace {

// A folded tensor is saved with the model. It may be this large, or as large as those it replaces.
constexpr size_t kFreeBytes = size_t{64} << 10;
// Sizes that multiply to more are not even tried.
constexpr double kMaxFoldedElements = 1 << 26;

size_t bytesIn(const IValue& value, std::unordered_set<const void*>& counted) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) return 0;
    if (!tensor.has_storage()) return SIZE_MAX / 4;
    return counted.insert(storageOf(tensor)).second ? tensor.storage().nbytes() : 0;
  }
  size_t bytes = 0;
  forEachChild(value, [&](const IValue& child) { bytes += bytesIn(child, counted); });
  return bytes;
}

bool asksForHugeTensor(Node* node, const jit::Stack& stack) {
  if (isOp(node, "aten::tensor") || std::ranges::none_of(node->outputs(), isTensor)) return false;
  return std::ranges::any_of(stack, [&](const IValue& value) {
    double elements =
        value.isInt() && !isOp(node, "aten::slice") ? static_cast<double>(value.toInt()) : 1;
    if (value.isIntList()) {
      for (const IValue& size : value.toListRef()) elements *= static_cast<double>(size.toInt());
    }
    return elements > kMaxFoldedElements;
  });
}

}  // namespace

bool Specializer::tryRun(Node* node, jit::Stack& stack) {
  const jit::Operator* op = node->maybeOperator();
  if (op == nullptr) return false;
  const c10::FunctionSchema* schema = node->maybeSchema();
  if (schema != nullptr && schema->is_vararg()) stack.emplace_back(std::ssize(node->inputs()));
  try {
    const c10::NoGradGuard noGradient;
    op->getOperation(node)(stack);
    return true;
  } catch (const std::exception&) {
    // The node stays, and raises if a request reaches it.
    return false;
  }
}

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
  for (size_t i = 0; makesTensors && i < inputs.size(); ++i) {
    if (!stack[i].isDevice()) continue;
    if (!stack[i].toDevice().is_cpu()) return false;
    onModelDevice = inputs[i].kind == Kind::Runtime;
  }
  if (isOp(node, "aten::to") && argument(node, "other") != nullptr)
    onModelDevice = !inputs[1].onHost;
  if (asksForHugeTensor(node, stack)) return false;

  std::unordered_set<const void*> storages;
  const size_t bytesBefore = bytesIn(c10::ivalue::Tuple::create(stack), storages);
  const std::unordered_set<const void*> givenStorages = storages;
  if (!isOp(node, "aten::pin_memory") && !tryRun(node, stack)) return false;
  stack.resize(node->outputs().size());
  if (bytesIn(c10::ivalue::Tuple::create(stack), storages) > std::max(kFreeBytes, bytesBefore))
    return false;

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
          if (leaf.isTensor() && !givenStorages.contains(storageOf(leaf.toTensor()))) {
            result_.foldedBy.try_emplace(storageOf(leaf.toTensor()), node);
          }
          if (leaf.isTensor()) foldedTensors_.push_back(leaf);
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
    return constantBool(node->input(2)) == false && rate && rate->toDouble() >= 0 &&
           rate->toDouble() <= 1;
  }
  if (isOp(node, "aten::cpu"))
    return facts_.isOnModelDevice(self) && facts_.isOnModelDevice(node->output());
  if (!isOp(node, "aten::to") || constantBool(argument(node, "copy")) != false) return false;
  return facts_.castTarget(node) != nullptr && facts_.keepsDtype(node);
}

}  // namespace recfuse
