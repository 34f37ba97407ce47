// Checks what the passes and the schedule take for granted.
#include <algorithm>

#include "ops/rows/ir/program.h"

namespace recfuse::rows {
namespace {

class Verifier {
 public:
  Verifier(const Program& program, ValueId id) : program_(program), id_(id), value_(program[id]) {}

  void run() const {
    for (const ValueId input : value_.inputs)
      check(input >= 0 && input < id_, "reads a later value");
    checkAxes();
    checkInputCount();
    for (size_t i = 0; i < value_.operands().size(); ++i) checkOperand(i);
    std::visit([&](const auto& own) { checkOp(own); }, value_.op);
  }

 private:
  void check(bool holds, const char* otherwise) const {
    TORCH_INTERNAL_ASSERT(holds, "%", id_, " ", otherwise, ", in\n", toText(program_));
  }
  const Value& input(size_t i) const { return program_[value_.inputs[i]]; }

  void checkAxes() const {
    const auto isHistory = [](const Axis& axis) { return axis.history != kNone; };
    check(std::ranges::count_if(value_.axes, &Axis::isBatch) <= 1, "has two batches");
    check(std::ranges::count_if(value_.axes, isHistory) <= 1, "has two histories");
    for (const Axis& axis : value_.axes) {
      check(axis.isFixed() ? axis.width > 0 && !axis.isBatch
                           : axis.variable < std::ssize(program_.signature.variables),
            "has an axis with no size");
      check(!isHistory(axis) || (axis.history < std::ssize(program_.histories) &&
                                 program_.histories[axis.history].size == axis),
            "has an unknown history");
    }
  }

  void checkInputCount() const {
    const auto count = std::ssize(value_.operands());
    const auto* map = value_.as<op::Map>();
    const bool isLeaf =
        value_.is<op::Input, op::Literal, op::SizeOf, op::Positions, op::Pad, op::Pool>();
    check(map != nullptr            ? count == operandsOf(map->operation)
          : value_.is<op::Concat>() ? count > 1
          : value_.is<op::Product>()
              ? count >= 1 && value_.inputs.size() <= op::Product::kMostInputs
          : value_.is<op::Contract, op::Take, op::Scatter>() ? count == 2
          : value_.is<op::Attend>()                          ? count >= op::Attend::FirstOperand
          : value_.is<op::Recur>()                           ? count == op::Recur::Lengths + 1
          : value_.is<op::Best>()                            ? count >= 1
                                                             : count == (isLeaf ? 0 : 1),
          "has the wrong number of inputs");
  }

  void checkOperand(size_t i) const {
    const bool looksUp = value_.is<op::Lookup>();
    const bool readsPositions = looksUp || (value_.is<op::Take, op::Scatter>() && i == 1) ||
                                (value_.is<op::Recur>() && i == op::Recur::Lengths);
    check(value_.is<op::Cast, op::Attend, op::Best, op::Unpack, op::MapIds>() ||
              input(i).type == (readsPositions ? Number::I64 : value_.type),
          "reads another type");
    check(value_.is<op::Reshape>() || input(i).rank() + (looksUp ? 1 : 0) == value_.rank(),
          "reads another rank");
    const bool repeats = value_.is<op::Repeat, op::Map, op::Concat, op::Contract, op::Product,
                                   op::Take, op::Scatter, op::Attend, op::Recur, op::Best>();
    const std::vector<AxisUse> uses = usesOf(program_, value_, i);
    for (size_t at = 0; at < uses.size(); ++at) {
      const Axis& axis = input(i).axes[at];
      const auto [kind, result, needsRow] = uses[at];
      check(!needsRow || axis.history == kNone || axis.isOne(), "reads a history within a row");
      if (kind == AxisUse::Kind::Each) {
        // An op that reads an axis within the row may be where it becomes a history.
        const auto isAlike = [&](const Axis& own) {
          return needsRow ? axis.width == own.width && axis.variable == own.variable : axis == own;
        };
        check(result == kNone || isAlike(value_.axes[result]) || (repeats && axis.isOne()),
              "reads another axis than it has");
      } else {
        check(!axis.isBatch, "mixes the rows of a batch");
        check(kind != AxisUse::Kind::Rearranges || axis.history == kNone, "rearranges a history");
      }
    }
  }

  void checkOp(const op::Map& map) const {
    check(value_.type == Number::F32 ||
              (value_.type == Number::I64 && map.operation <= Operation::Where),
          "computes in a type that has no such op");
    check(value_.axes == program_.commonAxes(value_.inputs), "has axes that no input has");
  }
  void checkOp(const op::Reduce& reduce) const {
    check(value_.type == Number::F32, "reduces no floats");
    for (const int axis : reduce.axes) check(value_.axes[axis].isOne(), "keeps a reduced axis");
    check(!reduce.part || (reduce.operation == Operation::Add && reduce.axes.size() == 1),
          "takes a part of what is no sum along one axis");
  }
  void checkOp(const op::MapIds& map) const {
    check(value_.type == Number::I64 && (input(0).type == Number::I64 ||
                                         (input(0).type == Number::F32 && map.kind != IdMap::At)),
          "maps another type");
  }
  void checkOp(const op::Contract& contract) const {
    const Axis& left = input(0).axes[contract.axis];
    const Axis& right = input(1).axes[contract.axis];
    check(value_.axes[contract.axis].isOne() && (left == right || left.isOne() || right.isOne()),
          "sums over two axes");
  }
  void checkOp(const op::Slice& slice) const {
    const Axis& whole = input(0).axes[slice.axis];
    const Axis& part = value_.axes[slice.axis];
    check(!whole.isFixed() || !part.isFixed() || !slice.start.isFixed() ||
              (slice.start.width >= 0 &&
               slice.start.width + (part.width - 1) * slice.stride < whole.width),
          "reads past its input");
  }
  void checkOp(const op::Pick& pick) const {
    const auto [least, most] = std::ranges::minmax(pick.positions);
    check(least >= 0 && most < input(0).axes[pick.axis].width, "reads past its input");
  }
  void checkOp(const op::Product& product) const {
    check(input(0).axes.back().isFixed() && value_.axes.back().isFixed(), "has no fixed widths");
    const size_t factors = product.hasFactors ? 1 : 0;
    check(value_.operands().size() - factors <= 3, "has too many addends");
    check(!product.hasFactors ||
              program_[value_.operands().back()].axes.back().width <= input(0).axes.back().width,
          "has more factors than columns");
    if (!product.neededIf) return;
    for (const Axis& axis : program_[value_.inputs.back()].axes)
      check(axis.isOne() || (!axis.isInRow() && std::ranges::count(value_.axes, axis) == 1),
            "has a mask with other rows");
  }
  void checkOp(const op::Attend& attend) const {
    const int last = value_.rank() - 1;
    const Axes& keys = input(op::Attend::Keys).axes;
    check(input(op::Attend::Queries).axes[last] == keys[last] && keys[last].isFixed() &&
              input(op::Attend::Values).axes[last - 1] == keys[last - 1],
          "has queries, keys and values that do not fit");
    checkExpression(attend.weights);
  }
  void checkOp(const op::Best& best) const { checkExpression(best.scores); }
  void checkExpression(const Expression& nodes) const {
    for (int at = 0; at < std::ssize(nodes); ++at) {
      for (const int read : nodes[at].inputs) check(read < at, "reads a later node");
      check(nodes[at].kind != ExpressionNode::Kind::Operand ||
                (nodes[at].operand < std::ssize(value_.inputs) &&
                 input(nodes[at].operand).type == nodes[at].type),
            "lacks an operand");
    }
  }
  template <class Kind>
  void checkOp(const Kind& /*other*/) const {}

  const Program& program_;
  ValueId id_;
  const Value& value_;
};

}  // namespace

void verify(const Program& program) {
  for (ValueId id = 0; id < program.size(); ++id) Verifier(program, id).run();
  for (const Output& output : program.outputs) {
    TORCH_INTERNAL_ASSERT(output.value >= 0 && output.value < program.size(),
                          "an output is missing");
    int axes = 0;
    for (const Output::Dimension& dimension : output.dimensions) axes += dimension.count;
    TORCH_INTERNAL_ASSERT(axes == program[output.value].rank(), "an output has another rank");
  }
}

}  // namespace recfuse::rows
