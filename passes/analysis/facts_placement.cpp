// Where a tensor's elements lie: on which device, and whether side by side.
#include <algorithm>

#include "passes/analysis/facts.h"

namespace recfuse {

bool Facts::isOnModelDevice(Value* value) {
  if (!assumptions_.enabled()) return false;
  const bool known = remember(
      onModelDevice_, value, [&] { return computeIsOnModelDevice(value); }, [] { return false; });
  if (known) assumptions_.assumeDevice();
  return known;
}

bool Facts::computeIsOnModelDevice(Value* value) {
  Node* node = value->node();
  const auto modelIsOnCpu = [&] { return assumptions_.assumeDevice() == DeviceRule::Cpu; };
  const auto isHere = [&](Value* each) { return isOnModelDevice(each); };
  if (node->kind() == c10::prim::Constant) {
    if (isTensor(value)) return !hasMark(node, Mark::OnHost);
    const auto device = jit::toIValue(value);
    return device && device->isDevice() && device->toDevice() == c10::Device(c10::kCPU) &&
           modelIsOnCpu();
  }
  if (node->kind() == c10::prim::GetAttr) return hasMark(node, Mark::OnModelDevice);
  if (const auto part = partOf(value)) {
    if (value->type()->kind() == c10::TypeKind::DeviceObjType)
      return assumptions_.assumeNamesModelDevice(*part);
    return isTensor(value) && assumptions_.assumePresent(*part);
  }
  if (const auto elements = listElements(value)) return std::ranges::all_of(*elements, isHere);
  if (node->kind() == c10::prim::ListUnpack)
    return unpackedFrom(value) != nullptr && isHere(node->input());
  if (node->kind() == c10::prim::If) {
    return isTensor(value) && std::ranges::all_of(node->blocks(), [&](Block* block) {
             return isHere(block->outputs()[value->offset()]);
           });
  }
  if (node->kind() == c10::prim::unchecked_cast || isOp(node, "prim::device"))
    return isHere(node->input());
  if (hasTrait(node, kToHost)) return modelIsOnCpu();

  // Other ops put their results where they are told, or else where their inputs are. Private ones
  // have ways of their own, and the items of a container may have changed.
  if (!isTrusted(node) || node->kind().is_prim() || node->maybeSchema() == nullptr ||
      nameOf(node).starts_with("aten::_") || hasTrait(node, kToGpu) ||
      !holdsTensor(value->type()) || node->schema().returns()[0].type()->hasFreeVariables()) {
    return false;
  }
  if (isGiven(argument(node, "device"))) return isHere(argument(node, "device"));
  bool hasTensors = false;
  for (Value* input : node->inputs()) {
    if (!holdsTensor(input->type())) continue;
    if (!isHere(input) || (isContainer(input->type()) && !listElements(input))) return false;
    hasTensors = true;
  }
  return hasTensors || modelIsOnCpu();
}

bool Facts::isContiguous(Value* tensor) {
  if (isShapeIgnored(tensor)) return false;
  measured_.insert(tensor->unique());
  if (const auto constant = constantTensor(tensor)) return constant->is_contiguous();
  if (const auto part = partOf(tensor)) return assumptions_.assumeContiguous(*part);
  return askMaker(&Rule::contiguous, tensor);
}

}  // namespace recfuse
