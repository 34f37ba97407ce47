// The specializer makes constants of values that the original only knew at run time. torch's loader
// mistreats two kinds: it takes -0.0 for 0.0, and refuses an index outside a tuple, even where no
// request gets. Its executor would share a constant result among requests. These are computed from
// a zero that it cannot see.
#include <cmath>

#include "passes/analysis/aliases.h"
#include "passes/module/finishing.h"

namespace recfuse {
namespace {

bool isNegativeZero(double number) { return number == 0 && std::signbit(number); }

Value* hiddenFloat(double number, Node* before) {
  const Builder here(before);
  if (!isNegativeZero(number)) return here.constant(number);
  return here.op("aten::neg", here.op("aten::Float", hiddenZero(before), c10::FloatType::get()),
                 c10::FloatType::get());
}

void hideNegativeZero(Node* constant) {
  const auto value = jit::toIValue(constant->output());
  Value* hidden = nullptr;
  if (value && value->isDouble() && isNegativeZero(value->toDouble()))
    hidden = hiddenFloat(value->toDouble(), constant);
  if (value && value->isComplexDouble()) {
    const auto number = value->toComplexDouble();
    if (!isNegativeZero(number.real()) && !isNegativeZero(number.imag())) return;
    hidden = Builder(constant).op(
        "aten::Complex",
        {hiddenFloat(number.real(), constant), hiddenFloat(number.imag(), constant)},
        c10::ComplexType::get());
  }
  if (hidden == nullptr) return;
  constant->output()->replaceAllUsesWith(hidden);
  constant->destroy();
}

void hideBadIndex(Node* read) {
  const int64_t size = std::ssize(read->input(0)->type()->containedTypes());
  const auto index = constantInt(read->input(1));
  if (!index || (*index >= -size && *index < size)) return;
  read->replaceInput(
      1, Builder(read).op("aten::add", {read->input(1), hiddenZero(read)}, c10::IntType::get()));
}

// Such as torch.zeros(1), which the executor would make once for all requests.
bool makesConstantTensor(Node* node) {
  const auto isConstant = [](Value* value) {
    return !holdsTensor(value->type()) && jit::toIValue(value);
  };
  return node->kind().is_aten() && node->outputs().size() == 1 && isTensor(node->output()) &&
         !node->inputs().empty() && std::ranges::all_of(node->inputs(), [&](Value* input) {
           const auto items = listElements(input);
           return items ? std::ranges::all_of(*items, isConstant) : isConstant(input);
         });
}

}  // namespace

// When torch inlines a method, as it does a general path, it removes any simpler way to say this.
Value* sameAgain(Value* value, Node* before) {
  const Builder here(before);
  Value* list = here.list(value->type(), value);
  return here.op("aten::__getitem__", {list, hiddenZero(before)}, value->type());
}

Value* hiddenZero(Node* before) {
  Value* list = ConstantPool::listIn(*before->owningGraph());
  const Builder here(before);
  Value* empty = here.op("aten::__getitem__", {list, here.constant(0)}, c10::TensorType::get());
  return here.op("aten::numel", empty, c10::IntType::get());
}

void hideConstants(Graph& graph) {
  std::optional<Aliases> aliases;
  for (Node* node : allNodes(graph.block())) {
    if (makesConstantTensor(node) &&
        (aliases ? *aliases : aliases.emplace(graph)).escapes(node->output()))
      node->replaceInput(0, sameAgain(node->input(0), node));
    if (node->kind() == c10::prim::TupleIndex) hideBadIndex(node);
    if (node->kind() == c10::prim::Constant) hideNegativeZero(node);
  }
}

}  // namespace recfuse
