// Chooses the steps for each op of the IR.
#include <ATen/core/functional.h>
#include <ATen/ops/arange.h>

#include <cmath>
#include <map>

#include "ops/rows/cpu/schedule/draft.h"

namespace recfuse::rows {
namespace {

using enum Operation;

class StepSelector {
 public:
  StepSelector(const Program& program, std::span<const int64_t> variables)
      : program_(program), variables_(variables) {}

  Schedule run() {
    for (const Value& value : program_.values) {
      value_ = &value;
      layouts_.push_back(std::visit([&](const auto& own) { return select(own); }, value.op));
      if (value.limit > 0 && !value.is<op::Softmax>())
        layouts_.back() = draft_.inspected(step::Guard{value.limit}, layouts_.back());
    }
    for (int i = 0; i < std::ssize(program_.outputs); ++i)
      draft_.addOutput(layouts_[program_.outputs[i].value], i);
    for (int i = 0; i < std::ssize(program_.histories); ++i) {
      const History& history = program_.histories[i];
      if (history.windowedBatch != kNone) addBoundary(i, {});
      for (const Change& change : history.changes) addBoundary(i, change);
    }
    draft_.schedule.laidOutFor.assign(laidOutFor_.begin(), laidOutFor_.end());
    return makeStages(std::move(draft_), program_.histories.size());
  }

 private:
  // From now on, the schedule holds only for this size.
  int64_t sizeOf(const Axis& axis) {
    return axis.isFixed() ? axis.width : laidOutFor_[axis.variable] = variables_[axis.variable];
  }
  Layout::Dimension dimensionOf(const Axis& axis) {
    return {axis, axis.isInRow() ? sizeOf(axis) : 1};
  }
  // Of the value at hand. A history that `begins` in it still lies in one row.
  Layout shape(int begins = kNone) {
    Layout layout;
    for (Axis axis : value_->axes) {
      if (layout.rank() == begins) axis.history = kNone;
      layout.dimensions.push_back(dimensionOf(axis));
    }
    return layout;
  }
  Layout withOwnAxis(Layout layout, int i) {
    if (layout[i].places && !value_->axes[i].isInRow())
      layout = draft_.dense(layout, layout.inOrder());
    layout[i].axis = value_->axes[i];
    layout[i].size = dimensionOf(value_->axes[i]).size;
    return layout;
  }
  const Layout& input(size_t i = 0) const { return layouts_[value_->inputs[i]]; }
  std::vector<Layout> inputs() const {
    return c10::fmap(value_->inputs, [&](ValueId id) { return layouts_[id]; });
  }
  int addPack(Pack pack) {
    draft_.schedule.packs.push_back(std::move(pack));
    return static_cast<int>(draft_.schedule.packs.size()) - 1;
  }

  Layout select(const op::Input& own) {
    Layout layout = shape();
    layout.count();  // it declines a row that is too large
    Register source{Register::Home::Source, value_->type, {layout.domain().batch}, 1, own.source};
    for (int i = layout.rank() - 1; i >= 0 && !layout[i].axis.isBatch; --i) {
      if (layout[i].axis.isOne()) continue;
      // Only the last of these sizes need not be known.
      source.width *= sizeOf(std::exchange(source.times, layout[i].axis));
      layout[i].stride = source.width;
    }
    layout.registerId = draft_.addRegister(source);
    return layout;
  }
  Layout select(const op::Literal& own) {
    const auto history = std::ranges::find_if_not(value_->axes, &Axis::isInRow);
    if (history == value_->axes.end()) return draft_.literal(own.values, shape());
    const auto begins = static_cast<int>(history - value_->axes.begin());
    return withOwnAxis(draft_.literal(own.values, shape(begins)), begins);
  }
  Layout select(const op::SizeOf& own) {
    return {draft_.addRegister({Register::Home::Variable, Number::I64, {}, 1, own.size.variable})};
  }
  Layout select(const op::Positions& /*own*/) {
    Layout layout = shape();
    if (layout[0].axis.isInRow())
      return draft_.literal(at::arange(layout[0].size, c10::kLong), layout);
    layout.registerId =
        draft_.addRegister({Register::Home::Position, Number::I64, layout.domain()});
    return layout;
  }

  Layout select(const op::Transpose& own) {
    Layout layout = input();
    for (int i = 0; i < layout.rank(); ++i) layout[i] = input()[own.order[i]];
    return layout;
  }
  Layout select(const op::Reshape& /*own*/) {
    const auto groups = regroupingsOf(program_[value_->inputs[0]].axes, value_->axes);
    Layout from = input();
    const auto isEven = [&](const Regrouping& group) {
      if (from[group.from].places)
        return group.fromEnd == group.from + 1 && group.toEnd == group.to + 1 &&
               value_->axes[group.to].isInRow();
      for (int i = group.fromEnd - 1, inner = i; --i >= group.from;) {
        if (from[i].size == 1) continue;
        if (from[inner].places || !from[i].hasStride(from[inner].stride * from[inner].size))
          return false;
        inner = i;
      }
      return true;
    };
    if (!std::ranges::all_of(groups, isEven)) from = draft_.dense(from, from.inOrder());
    Layout layout{from.registerId, from.offset, shape().dimensions, from.writers};
    for (const Regrouping& group : groups) {
      layout[group.to].places = from[group.from].places;
      int64_t stride = from[group.fromEnd - 1].stride;
      for (int i = group.toEnd - 1; i >= group.to; --i)
        layout[i].stride = std::exchange(stride, stride * layout[i].axis.width);
    }
    return layout;
  }
  Layout select(const op::Repeat& /*own*/) { return input().repeatedAs(shape()); }
  Layout select(const op::Slice& own) {
    Layout layout = input()[own.axis].places ? draft_.dense(input(), input().inMemory()) : input();
    layout.offset += sizeOf(own.start) * layout[own.axis].stride;
    layout[own.axis].stride *= own.stride;
    return withOwnAxis(layout, own.axis);
  }
  Layout select(const op::Pick& own) {
    return withOwnAxis(draft_.settled(input().picked(own.axis, own.positions), own.axis), own.axis);
  }
  Layout select(const op::Concat& own) {
    return withOwnAxis(draft_.concat(inputs(), own.axis, shape(own.axis)), own.axis);
  }

  Layout select(const op::Take& own) {
    return withOwnAxis(draft_.take(input(0), input(1), own.axis, shape(own.axis)), own.axis);
  }
  Layout select(const op::Scatter& own) { return draft_.scatter(own.value, inputs(), shape()); }
  Layout select(const op::Check& /*own*/) { return draft_.inspected(step::Check{}, input()); }
  Layout select(const op::Attend& own) { return draft_.attend(own, inputs(), shape()); }
  Layout select(const op::Recur& own) {
    return draft_.recur(own, addPack(own.matrix), inputs(), shape());
  }
  Layout select(const op::Best& own) { return draft_.best(own, inputs(), shape()); }
  Layout select(const op::Unpack& /*own*/) { return draft_.unpack(input(), value_->type); }

  Layout select(const op::Cast& /*own*/) {
    return draft_.dense(input(), input().inMemory(), value_->type);
  }
  Layout select(const op::Map& own) { return draft_.map(own.operation, inputs()); }
  Layout select(const op::Reduce& own) {
    return own.part ? draft_.sumPart(input(), own.axes[0], *own.part)
                    : draft_.reduce(own.operation, input(), own.axes);
  }
  Layout select(const op::MapIds& own) { return draft_.mapIds(own, input()); }
  Layout select(const op::Contract& own) { return draft_.contract(input(0), input(1), own.axis); }
  Layout select(const op::Softmax& own) {
    // Longer ones are summed in halves, which rounds less.
    constexpr int64_t kLongestLine = 2048;
    const Layout::Dimension& line = input()[own.axis];
    if (own.kind != op::Softmax::Kind::Log && line.size > 1 && line.size <= kLongestLine &&
        line.hasStride(1))
      return draft_.alongLines(step::Softmax{own.kind != op::Softmax::Kind::Plain}, input(),
                               own.axis);
    Layout most = draft_.reduce(Max, input(), {own.axis});
    if (value_->limit > 0) most = draft_.inspected(step::Guard{value_->limit}, most);
    const Layout below = draft_.map(Sub, {input(), most});
    const Layout powers = draft_.map(Exp, {below});
    const Layout total = draft_.reduce(Add, powers, {own.axis});
    if (own.kind == op::Softmax::Kind::Log)
      return draft_.map(Sub, {below, draft_.map(Log, {total})});
    Layout shares = draft_.map(Div, {powers, total});
    if (own.kind == op::Softmax::Kind::Plain) return shares;
    const Layout isHidden = draft_.map(Equal, {most, draft_.number(-INFINITY, most)});
    return draft_.map(Where, {isHidden, draft_.number(0, most), shares});
  }
  Layout select(const op::LayerNorm& own) {
    if (own.axes == std::vector{value_->rank() - 1} &&
        input().dimensions.back().size >= kShortGroup)
      return draft_.alongLines(step::LayerNorm{static_cast<float>(own.epsilon)}, input(),
                               own.axes[0]);
    const auto number = [&](double value) {
      return draft_.number(static_cast<float>(value), input());
    };
    double count = 1;
    for (const int i : own.axes) count *= static_cast<double>(sizeOf(value_->axes[i]));
    const auto meanOf = [&](const Layout& x) {
      return draft_.map(Div, {draft_.reduce(Add, x, own.axes), number(count)});
    };
    // The second mean takes out the rounding of the first, which a small spread would magnify.
    const Layout nearly = draft_.map(Sub, {input(), meanOf(input())});
    const Layout centred = draft_.map(Sub, {nearly, meanOf(nearly)});
    const Layout variance = meanOf(draft_.map(Mul, {centred, centred}));
    const Layout spread = draft_.map(Sqrt, {draft_.map(Add, {variance, number(own.epsilon)})});
    // NaN after an overflow, which must show and not give zeros.
    const Layout one = draft_.map(MulAdd, {variance, number(0), number(1)});
    return draft_.map(Mul, {centred, draft_.map(Div, {one, spread})});
  }
  Layout select(const op::BatchNorm& own) {
    const int64_t width = value_->axes.back().width;
    Layout part{draft_.addRegister(
        {Register::Home::Pack, Number::F32, {}, 3 * width, addPack(own.statistics)})};
    part.dimensions.resize(value_->rank());
    part.dimensions.back() = {{width}, width, 1};
    std::vector operands{input()};
    for (; part.offset < 3 * width; part.offset += width) operands.push_back(part);
    return draft_.map(Normalize, std::move(operands));
  }
  Layout select(const op::Product& own) {
    const int pack = addPack(own.matrix);
    const int64_t factors =
        own.hasFactors ? program_[value_->operands().back()].axes.back().width : 0;
    return draft_.multiply(
        {pack, input().dimensions.back().size + factors,
         own.normalization ? addPack(*own.normalization) : kNone, own.relu, own.neededIf,
         own.precision != Precision::Float32 ? addPack(RoundedMatrix{own.matrix, own.precision})
                                             : kNone,
         !own.matrix.then.empty(), factors},
        inputs(), shape());
  }

  Layout select(const op::Lookup& own) {
    const Layout result = shape();
    const Order order = input().inOrder();
    DraftStep step{
        {step::Lookup{own.table}, result.domain(), input().count(), result.dimensions.back().size}};
    step.read(input(), order);
    return draft_.add(std::move(step), draft_.fresh(Number::F32, result, result.inOrder()));
  }
  Layout select(const op::Pad& own) { return readJagged(own); }
  Layout select(const op::Pool& own) { return readJagged(own); }
  Layout readJagged(const Action& action) {
    const Layout result = shape();
    const int64_t width = result.dimensions.back().size;
    return draft_.add({{action, result.domain(), result.count() / width, width}},
                      draft_.fresh(Number::F32, result, result.inOrder()));
  }

  void addBoundary(int history, const Change& change) {
    Boundary boundary{change, history};
    Domain rows{change.isOfWindow() ? program_.histories[history].windowedBatch : kNone};
    if (change.value == kNone) return void(draft_.boundaries.emplace_back(rows, boundary));
    const Layout& layout = layouts_[change.value];
    if (const auto* pad = program_[change.value].as<op::Pad>()) {
      boundary.jagged = pad->jagged;
    } else {
      if (change.kind == Change::Kind::Elements &&
          (layout.positionStride() == 0 || layout.count() == 0))
        return;
      const Order order = layout.inMemory();
      const auto outer =
          c10::ArrayRef<int>(order).slice(0, order.size() - layout.adjacentIn(order));
      boundary.values = {layout.registerId, layout.offsetsOf(outer), false,
                         layout.positionStride()};
      boundary.width = layout.countOf(c10::ArrayRef<int>(order).slice(outer.size()));
    }
    if (!change.isOfWindow()) rows = {draft_.registers[layout.registerId].domain.batch};
    draft_.boundaries.emplace_back(rows, std::move(boundary));
  }

  const Program& program_;
  std::span<const int64_t> variables_;
  Draft draft_;
  std::vector<Layout> layouts_;
  std::map<int, int64_t> laidOutFor_;
  const Value* value_ = nullptr;
};

}  // namespace

Schedule makeSchedule(const Program& program, std::span<const int64_t> variables) {
  return StepSelector(program, variables).run();
}

}  // namespace recfuse::rows
