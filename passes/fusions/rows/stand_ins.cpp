#include "passes/fusions/rows/stand_ins.h"

#include "passes/fusions/rows/row_nodes.h"

namespace recfuse {

bool onlyMeasures(Node* user) {
  if (!isOp(user, "aten::size")) return isOp(user, "prim::device") || isOp(user, "prim::dtype");
  if (user->inputs().size() > 1) return constantInt(user->input(1)).value_or(-1) >= 0;
  return !resultsOf(user).empty() && resultsOf(user)[0]->node() != user;
}

size_t addStandIn(rows::RowsPlan& plan, size_t entry, size_t& next) {
  const auto add = [&](const char* op, size_t count, const Operand& other) {
    std::vector operands(count + 1, other);
    operands[0] = {Operand::Kind::Entry, static_cast<int64_t>(std::exchange(entry, next++))};
    plan.calls.push_back({op, "", std::move(operands)});
  };
  const Operand zero{Operand::Kind::Int};
  add("aten::unsqueeze", 1, zero);
  add("aten::narrow", 3, zero);
  add("aten::zeros_like", 5, {});
  return entry;
}

at::Tensor standInFor(const at::Tensor& outline) { return outline.unsqueeze(0).narrow(0, 0, 0); }

void skipFirstSize(Value* standIn) {
  for (const jit::Use& use : standIn->uses()) {
    Node* user = use.user;
    if (!isOp(user, "aten::size")) continue;
    if (user->inputs().size() > 1) {
      user->replaceInput(1, Builder(user).constant(constantInt(user->input(1)).value_or(0) + 1));
    } else {
      resultsOf(user)[0]->node()->insertOutput(0)->setType(c10::IntType::get());
    }
  }
}

}  // namespace recfuse
