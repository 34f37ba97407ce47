#include "passes/specializer/trial_run.h"

#include <ATen/ops/empty_strided.h>

#include "ops/weights/digest.h"
#include "passes/analysis/aliases.h"
#include "passes/rules/rule.h"

namespace recfuse {
namespace {

// Most results have no more elements than the product of all the counts among the inputs.
double productOfCounts(c10::ArrayRef<IValue> values) {
  double product = 1;
  for (const IValue& value : values) {
    double count = 1;
    if (value.isTensor() && value.toTensor().defined())
      count = static_cast<double>(value.toTensor().numel());
    if (value.isScalar() && !value.isComplexDouble()) count = value.toScalar().toDouble();
    if (value.isList()) count = productOfCounts(value.toListRef());
    product *= std::max(std::abs(count), 1.0);
  }
  return product;
}

IValue withoutData(const IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_quantized() || !tensor.has_storage()) return value;
    return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
  }
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(withoutData(item));
  return list;
}

}  // namespace

bool tryRun(Node* node, jit::Stack& stack) {
  const jit::Operator* op = node->maybeOperator();
  if (op == nullptr) return false;
  const c10::FunctionSchema* schema = node->maybeSchema();
  // tolist has a fixed number of arguments, whatever its schema says.
  if (schema != nullptr && schema->is_vararg() && node->kind() != c10::prim::tolist)
    stack.emplace_back(std::ssize(node->inputs()));
  try {
    op->getOperation(node)(stack);
    return true;
  } catch (const std::exception&) {
    // The node stays, and raises if a request reaches it.
    return false;
  }
}

size_t newBytesIn(c10::ArrayRef<IValue> values, std::unordered_set<const void*>& counted) {
  size_t bytes = 0;
  for (const at::Tensor& tensor : tensorsIn(values)) {
    if (!tensor.defined()) continue;
    if (!tensor.has_storage() || tensor.is_nested()) return SIZE_MAX / 4;
    if (counted.insert(storageOf(tensor)).second) bytes += tensor.storage().nbytes();
  }
  return bytes;
}

bool mayAllocateOver(Node* node, const jit::Stack& stack, size_t bytes) {
  constexpr double kHarmlessElements = 1 << 22;
  if (isOp(node, "aten::tensor") || hasTrait(node, kView) || isCat(node) ||
      productOfCounts(stack) <= kHarmlessElements)
    return false;
  const c10::FunctionSchema* schema = node->maybeSchema();
  jit::Stack outline = c10::fmap(stack, withoutData);
  if (const auto device =
          schema != nullptr ? schema->argumentIndexWithName("device") : std::nullopt)
    outline[static_cast<size_t>(*device)] = c10::Device(c10::kMeta);
  const auto hasData = [](const at::Tensor& each) { return each.defined() && !each.is_meta(); };
  if (std::ranges::any_of(tensorsIn(outline), hasData)) return true;
  const jit::Stack inputs = outline;
  std::unordered_set<const void*> counted;
  newBytesIn(inputs, counted);
  return !tryRun(node, outline) || newBytesIn(outline, counted) > bytes;
}

}  // namespace recfuse
