#include "passes/fusions/rows/row_nodes.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include "passes/analysis/writes.h"

namespace recfuse {
namespace {

using rows::require;

// Our ops are called by their names without a number.
std::string opNameOf(const Node* node) {
  const std::string_view name = nameOf(node);
  for (const char* family : {"regroup", "offsets"}) {
    if (isFused(node, family)) return std::string(name.substr(0, name.rfind('_')));
  }
  return std::string(name);
}

Operand operandFor(Value* value, std::vector<Value*>& read, Rewriter& rewriter) {
  if (const auto items = listElements(value)) {
    Operand list{Operand::Kind::List};
    for (Value* item : *items) list.items.push_back(operandFor(item, read, rewriter));
    return list;
  }
  if (value->type()->kind() == c10::TypeKind::DeviceObjType) {
    require(rewriter.facts.tentatively([&] { return rewriter.facts.isOnModelDevice(value); }) ||
                isOp(value->node(), "prim::device"),
            "it names another device");
    if (!isOp(value->node(), "prim::device")) return {Operand::Kind::ModelDevice};
  }
  const auto constant = jit::toIValue(value);
  if (const auto literal = constant ? literalOperand(*constant) : std::nullopt) return *literal;
  read.push_back(value);
  return {Operand::Kind::Entry, std::ssize(read) - 1};
}

// Through the copies that tracing puts around a constant.
template <class Test>
bool reaches(const Value* value, const Test& test) {
  return std::ranges::any_of(value->uses(), [&](const jit::Use& use) {
    const bool passesOn =
        hasRowTrait(use.user, rows::kPassesOn) || use.user->kind() == c10::prim::ListConstruct;
    return test(use) || (passesOn && reaches(use.user->output(), test));
  });
}

// Integers that pick columns or count positions shape the program, so it must know them.
bool shapesProgram(Value* value, const at::Tensor& tensor, Rewriter& rewriter) {
  constexpr int64_t kMostIntegers = 1 << 16;
  if (!isIndexType(tensor.scalar_type()) || tensor.numel() == 0 || tensor.numel() > kMostIntegers)
    return false;
  const auto picks = [](const jit::Use& use) {
    return use.offset > 0 && hasRowTrait(use.user, rows::kPicks | rows::kDividesItems);
  };
  // A map of ids is read where it lies, so that an update may change it.
  const auto maps = [](const jit::Use& use) {
    return hasRowTrait(use.user, rows::kSearches | (use.offset == 0 ? rows::kPicks : 0));
  };
  if (tensor.dim() == 1 && reaches(value, maps)) return false;
  const bool isOwn =
      rewriter.state.pathOf(tensor) == nullptr && !rewriter.recipes.isComputedFromWeights(tensor);
  const bool counts = tensor.numel() > 1 &&
                      tensor.flatten().equal(at::arange(tensor.numel(), tensor.scalar_type()));
  return (isOwn || counts || reaches(value, picks)) && rewriter.recipes.relyOnElements(tensor);
}

// Only a layer's weights tell the shape of its input.
std::optional<IValue> guessedInput(const Value* value, int64_t rows) {
  for (const jit::Use& use : value->uses()) {
    const auto weight = hasTrait(use.user, kLayer) && use.offset == 0
                            ? constantTensor(use.user->input(1))
                            : std::nullopt;
    if (weight && weight->dim() == 2)
      return at::empty({rows, weight->size(1)}, weight->options().device(c10::kMeta));
  }
  return std::nullopt;
}

}  // namespace

const rows::OpRow* opRowOf(Node* node) {
  const rows::OpRow* row = rows::findOpRow(opNameOf(node));
  const bool isPure = row != nullptr && node->maybeSchema() != nullptr &&
                      (!hasEffect(node) || writesOnlyTemporary(node));
  return isPure ? row : nullptr;
}

bool hasRowTrait(const Node* node, uint32_t anyOf) {
  const rows::OpRow* row = rows::findOpRow(opNameOf(node));
  return row != nullptr && row->has(anyOf);
}

bool trustsBounds(const Node* node) {
  const rows::OpRow* row = rows::findOpRow(opNameOf(node));
  return row != nullptr ? row->has(rows::kTrustsBounds)
                        : !node->kind().is_aten() && !node->kind().is_prim();
}

c10::ArrayRef<Value*> resultsOf(Node* node) {
  Node* unpack = node->outputs().size() == 1 ? onlyUser(node->output()) : nullptr;
  const bool isUnpacked = unpack != nullptr && unpack->kind() == c10::prim::ListUnpack &&
                          unpack->owningBlock() == node->owningBlock();
  return (isUnpacked ? unpack : node)->outputs();
}

Node* makerOf(Value* value) {
  Node* node = value->node();
  Node* list = node->kind() == c10::prim::ListUnpack ? node->input()->node() : nullptr;
  return list != nullptr && !resultsOf(list).empty() && resultsOf(list)[0]->node() == node ? list
                                                                                           : node;
}

rows::OpCall callOf(Node* node, std::vector<Value*>& read, Rewriter& rewriter) {
  rows::OpCall call{opNameOf(node), node->schema().overload_name(), {}, resultsOf(node).size()};
  require(call.results > 0 && !isContainer(resultsOf(node)[0]->type()),
          "it returns a list of unknown length");
  for (Value* input : node->inputs()) call.operands.push_back(operandFor(input, read, rewriter));
  // Some overloads have no name to tell them apart.
  const auto named = jit::findOperatorFor({call.op, call.overload});
  require(call.op != nameOf(node) || (named && named->schema() == node->schema()),
          "its overload has no name");
  return call;
}

std::string whyUnseen(const Value* value, const Rehearsal& rehearsal, const Rewriter& rewriter) {
  if (rewriter.settings.samples.empty()) return "no sample shows the shape of its input";
  if (const char* hider = rehearsal.hiderOf(value))
    return fmt::format("its input follows from {}, which the rewrite does not run", hider);
  return rehearsal.reaches(value)
             ? fmt::format("its input from {} is no int or dense tensor", nameOf(value->node()))
             : "no sample gets as far as its input";
}

RowSource sourceOf(Value* value, const Rehearsal& rehearsal, int64_t rows, Rewriter& rewriter) {
  using Kind = rows::Source::Kind;
  if (const auto weight = constantTensor(value)) {
    require(weight->defined() && isPlain(*weight, c10::kCPU),
            "it reads what is no dense tensor of numbers");
    if (shapesProgram(value, *weight, rewriter)) return {{Kind::Integers, 0, *weight}, *weight};
    return {{rewriter.state.isVolatile(*weight) ? Kind::Weight : Kind::PackedWeight}, *weight};
  }
  const IValue* seen = rehearsal.find(value);
  const std::optional<IValue> outline =
      seen != nullptr ? std::optional<IValue>(*seen) : guessedInput(value, rows);
  if (!outline || outline->isTensor() != isTensor(value) || outline->isInt() != isInt(value))
    throw rows::Declined(whyUnseen(value, rehearsal, rewriter));
  if (isTensor(value)) {
    // Each batch size would need a program of its own, for rows that grow with it.
    const c10::IntArrayRef sizes = outline->toTensor().sizes();
    const int64_t batch = rehearsal.batch();
    require(batch < 2 || sizes.size() < 3 || sizes[0] % batch == 0 || sizes[1] != batch,
            "the batch is not the first dimension of its input");
    const Node* read = value->node();
    const bool isNamed = read->kind() == c10::aten::__getitem__ && constantString(read->input(1));
    return {{isNamed ? Kind::Request : Kind::Input}, *outline, seen == nullptr};
  }
  return {{Kind::Other}, *outline};
}

}  // namespace recfuse
