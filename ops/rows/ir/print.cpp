#include "ops/rows/ir/print.h"

#include <ATen/core/functional.h>

#include <map>
#include <set>

namespace recfuse::rows {
namespace {

std::string namesOf(const Axes& axes) {
  return fmt::format(
      "[{}]", fmt::join(c10::fmap(axes, [](const Axis& axis) { return nameOf(axis); }), ", "));
}

std::string idsOf(std::span<const ValueId> ids, const char* between = ", %") {
  return ids.empty() ? "" : fmt::format("%{}", fmt::join(ids, between));
}

// On lines of their own. The nodes are e0, e1 and so on.
std::string describe(const Expression& nodes, const Value& value) {
  using Kind = ExpressionNode::Kind;
  constexpr std::array kNames{"dot",    "",        "",        "cast",
                              "lookup", "softmax", "softmax", "best interest of"};
  const auto nameOfNode = [&](int at) {
    return nodes[at].kind == Kind::Operand ? fmt::format("%{}", value.inputs[nodes[at].operand])
                                           : fmt::format("e{}", at);
  };
  std::string text;
  for (int at = 0; at < std::ssize(nodes); ++at) {
    const ExpressionNode& node = nodes[at];
    if (node.kind == Kind::Operand) continue;
    text += fmt::format(
        "\n    e{} = {}{}{}{}", at,
        node.kind == Kind::Map ? nameOf(node.operation) : kNames.at(static_cast<size_t>(node.kind)),
        node.kind == Kind::Lookup ? fmt::format(" in s{}", node.table.source) : "",
        node.inputs.empty() ? "" : " ", fmt::join(c10::fmap(node.inputs, nameOfNode), ", "));
  }
  return text;
}

std::string describe(const Program& program, const Value& value) {
  const std::string inputs = idsOf(value.inputs);
  const auto along = [&](const char* name, const auto& axes) {
    return fmt::format("{} {} along {}", name, inputs, axes);
  };
  const auto items = [&](const Table& table, int jagged) {
    const Jagged& own = program.signature.jaggeds[jagged];
    return fmt::format("s{}{} by s{}", table.source,
                       own.items == table.source ? "" : fmt::format("[s{}]", own.items),
                       own.bounds);
  };
  return std::visit(
      c10::overloaded(
          [](const op::Input& own) { return fmt::format("s{}", own.source); },
          [](const op::Literal& own) {
            return own.values.numel() == 1 ? fmt::format("{:g}", own.values.item<double>())
                                           : std::string("literal");
          },
          [](const op::SizeOf& own) { return nameOf(own.size); },
          [](const op::Positions&) { return std::string("positions"); },
          [&](const op::Transpose& own) {
            return fmt::format("transpose {} {}", inputs, own.order);
          },
          [&](const op::Reshape&) { return "reshape " + inputs; },
          [&](const op::Repeat&) { return "repeat " + inputs; },
          [&](const op::Slice& own) {
            return along("slice", own.axis) + " from " + nameOf(own.start) +
                   (own.stride > 1 ? fmt::format(" by {}", own.stride) : "");
          },
          [&](const op::Pick& own) { return along("pick", own.axis); },
          [&](const op::Concat& own) { return along("concat", own.axis); },
          [&](const op::Take& own) { return along("take", own.axis); },
          [&](const op::Scatter& own) {
            return fmt::format("scatter {} into {}", own.value, inputs);
          },
          [&](const op::Check&) { return "check " + inputs; },
          [&](const op::Attend& own) {
            return fmt::format(
                "attend {}{}{}{}{}", idsOf(std::span(value.inputs).first(op::Attend::FirstOperand)),
                own.hidesLater ? ", without later keys" : "",
                own.hidesOutside ? ", within the window" : "",
                std::isnan(own.ifOutside) ? ", NaN outside it" : "", describe(own.weights, value));
          },
          [&](const op::Recur& own) {
            return fmt::format("{} {}, {}{}", own.isLstm ? "lstm" : "gru", inputs,
                               nameOf(own.matrix), own.reversed ? ", backwards" : "");
          },
          [&](const op::Best& own) {
            return fmt::format(
                "best of {} for %{}{}{}",
                own.items ? fmt::format("the items of s{}", own.items->source) : "the scores",
                value.inputs[0], own.ifSeen ? fmt::format(", who saw %{}", value.inputs[1]) : "",
                describe(own.scores, value));
          },
          [&](const op::Unpack&) { return "unpack " + inputs; },
          [&](const op::Cast&) { return "cast " + inputs; },
          [&](const op::Map& own) { return fmt::format("{} {}", nameOf(own.operation), inputs); },
          [&](const op::Reduce& own) {
            return "reduce " + along(nameOf(own.operation), own.axes) +
                   (own.part ? fmt::format(", from {} to {}", own.part->start, own.part->end) : "");
          },
          [&](const op::MapIds& own) {
            return fmt::format("{} s{}[{}]", own.kind == IdMap::At ? "entry" : "search", own.source,
                               inputs);
          },
          [&](const op::Contract& own) { return along("contract", own.axis); },
          [&](const op::Softmax& own) {
            return along(own.kind == op::Softmax::Kind::Log ? "log_softmax" : "softmax", own.axis);
          },
          [&](const op::LayerNorm& own) { return along("layer_norm", own.axes); },
          [&](const op::BatchNorm&) { return "batch_norm " + inputs; },
          [&](const op::Product& own) {
            const auto operands = value.operands();
            const std::string addends =
                idsOf(operands.subspan(1, operands.size() - (own.hasFactors ? 2 : 1)), " + %");
            return fmt::format(
                "product %{}{}, {}{}{}{}{}{}", value.inputs[0],
                own.hasFactors ? fmt::format(" with the factors %{}", operands.back()) : "",
                nameOf(own.matrix), suffixFor(own.precision),
                addends.empty() ? "" : " + " + addends, own.normalization ? ", batch_norm" : "",
                own.relu ? ", relu" : "",
                own.neededIf ? fmt::format(", only where {}%{}", *own.neededIf ? "" : "not ",
                                           value.inputs.back())
                             : "");
          },
          [&](const op::Lookup& own) {
            return fmt::format("lookup s{}[{}]", own.table.source, inputs);
          },
          [&](const op::Pad& own) { return "pad " + items(own.table, own.jagged); },
          [&](const op::Pool& own) {
            return fmt::format("pool {} {}", nameOf(own.pooling), items(own.table, own.jagged));
          }),
      value.op);
}

std::string describe(const Change& change) {
  switch (change.kind) {
    case Change::Kind::Everywhere: return "everywhere";
    case Change::Kind::Length: return fmt::format("within the lengths of %{}", change.value);
    case Change::Kind::Elements: return fmt::format("with %{}", change.value);
    case Change::Kind::Unlike:
      return fmt::format("where %{} is not {}", change.value, change.shift);
    case Change::Kind::Named: return fmt::format("those in %{}", change.value);
    case Change::Kind::Changing: return "those that change";
    case Change::Kind::Start: return "all before";
    default:
      return fmt::format("{} %{}{}",
                         change.kind == Change::Kind::Threshold ? "at"
                         : change.kind == Change::Kind::Before  ? "those before"
                                                                : "those from",
                         change.value, change.shift > 0 ? " + 1" : "");
  }
}

std::string describe(const Signature& signature, const std::set<int>& batches) {
  const auto name = [&](Axis axis) {
    axis.isBatch = batches.contains(axis.variable);
    return nameOf(axis);
  };
  std::map<int, std::string> sources;
  for (const ExpectedTensor& tensor : signature.tensors)
    sources[tensor.source] = fmt::format("{}[{}]", c10::getDtypeNames(tensor.dtype).first,
                                         fmt::join(c10::fmap(tensor.sizes, name), ", "));
  for (const ExpectedNumber& number : signature.numbers)
    sources[number.source] = "int " + name(number.value);
  std::string text;
  for (const auto& [source, kind] : sources) text += fmt::format("s{}: {}\n", source, kind);
  for (const Formula& formula : signature.formulas) {
    const auto terms = c10::fmap(formula.terms, [&](const Formula::Term& term) {
      return term.factor == 1 ? name(term.size)
                              : fmt::format("{} * {}", term.factor, name(term.size));
    });
    const std::string all =
        terms.empty() ? "0" : fmt::to_string(fmt::join(terms, formula.multiplies ? " * " : " + "));
    text +=
        fmt::format("{} = {}\n", name(formula.result),
                    formula.divisor == 1 ? all : fmt::format("({}) / {}", all, formula.divisor));
  }
  return text;
}

}  // namespace

const char* nameOf(Operation operation) {
  static constexpr std::array kNames{"add",           "add_in_order",
                                     "sub",           "mul",
                                     "div",           "remainder",
                                     "floor_div",     "bit_and",
                                     "bit_or",        "bit_xor",
                                     "max",           "first_max",
                                     "min",           "less",
                                     "at_most",       "equal",
                                     "unequal",       "prelu",
                                     "pow",           "where",
                                     "mul_add",       "normalize",
                                     "relu",          "abs",
                                     "round_to_half", "round_to_bfloat16",
                                     "sqrt",          "exp",
                                     "expm1",         "log",
                                     "log1p",         "tanh",
                                     "erf",           "gelu",
                                     "silu",          "sigmoid"};
  static_assert(kNames.size() == static_cast<size_t>(Operation::Sigmoid) + 1);
  return kNames[static_cast<size_t>(operation)];
}

const char* nameOf(Number type) {
  return std::array{"other", "f32", "f16",  "bf16", "i32", "i64",
                    "f64",   "u8",  "int8", "int4", "int2"}
      .at(static_cast<size_t>(type));
}

const char* nameOf(Pooling pooling) {
  return std::array{"sum", "mean", "max", "none"}.at(static_cast<size_t>(pooling));
}

std::string nameOf(const Axis& axis) {
  if (axis.history != kNone) return fmt::format("t{}", axis.history);
  if (axis.isFixed()) return std::to_string(axis.width);
  return fmt::format("{}{}", axis.isBatch ? "batch" : "n", axis.variable);
}

std::string nameOf(const WeightMatrix& matrix) {
  std::map<int64_t, int64_t> signs;
  for (const WeightMatrix::Term& term : matrix.terms) signs[term.from] = term.sign;
  std::string rows;
  for (auto at = signs.begin(); at != signs.end();) {
    const auto [first, sign] = *at;
    int64_t end = first;
    for (; at != signs.end() && at->first == end && at->second == sign; ++at) ++end;
    rows +=
        fmt::format("{}{}{}:{}", rows.empty() ? "" : ", ", sign < 0 ? "minus " : "", first, end);
  }
  if (matrix.rows > 0)
    rows = fmt::format("outputs {}:{}{}{}", matrix.firstRow, matrix.firstRow + matrix.rows,
                       rows.empty() ? "" : ", ", rows);
  if (matrix.stack != kNone)
    rows = fmt::format("matrix {}{}{}", matrix.layer, rows.empty() ? "" : ", ", rows);
  std::string name = fmt::format("s{}{}", matrix.source, rows.empty() ? "" : "[" + rows + "]");
  for (const WeightMatrix& next : matrix.then) name += " times " + nameOf(next);
  return name;
}

std::string toText(const Program& program) {
  std::set<int> batches;
  std::string values;
  for (ValueId id = 0; id < program.size(); ++id) {
    const Value& value = program[id];
    for (const Axis& axis : value.axes) {
      if (axis.isBatch) batches.insert(axis.variable);
    }
    values += fmt::format(
        "%{}: {}{} = {}{}\n", id, nameOf(value.type), namesOf(value.axes), describe(program, value),
        value.limit > 0 ? fmt::format(", expected within {:g}", value.limit) : "");
  }
  std::string text = describe(program.signature, batches);
  for (const History& history : program.histories) {
    std::vector<std::string> changes;
    std::vector<std::string> window;
    for (const Change& each : history.changes)
      (each.isOfWindow() ? window : changes).push_back(describe(each));
    text += fmt::format("{}: {} positions, which change {}{}{}\n", nameOf(history.size),
                        nameOf(Axis{history.size.width, history.size.variable}),
                        changes.empty() ? "nowhere" : fmt::to_string(fmt::join(changes, " and ")),
                        window.empty() ? "" : ". Its window: ", fmt::join(window, ", "));
  }
  return fmt::format(
      "{}{}return {}\n", text, values,
      idsOf(c10::fmap(program.outputs, [](const Output& each) { return each.value; })));
}

}  // namespace recfuse::rows
