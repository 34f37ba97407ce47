// The specializer makes constants of values that the original only knew at run time. torch's loader
// mistreats two kinds: it takes -0.0 for 0.0, and refuses an index outside a tuple, even where no
// request gets. These are computed from a zero that it cannot see.
#include <cmath>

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

}  // namespace

Value* hiddenZero(Node* before) {
  Value* list = ConstantPool::listIn(*before->owningGraph());
  const Builder here(before);
  Value* empty = here.op("aten::__getitem__", {list, here.constant(0)}, c10::TensorType::get());
  return here.op("aten::numel", empty, c10::IntType::get());
}

void hideConstants(Graph& graph) {
  for (Node* node : allNodes(graph.block())) {
    if (node->kind() == c10::prim::TupleIndex) hideBadIndex(node);
    if (node->kind() == c10::prim::Constant) hideNegativeZero(node);
  }
}

}  // namespace recfuse
