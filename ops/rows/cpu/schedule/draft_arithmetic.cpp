// The steps that compute.
#include <ATen/ops/scalar_tensor.h>

#include <numeric>

#include "ops/rows/cpu/kernels/product_jobs.h"
#include "ops/rows/cpu/schedule/draft.h"

namespace recfuse::rows {
namespace {

Layout withOnes(Layout layout, c10::ArrayRef<int> dimensions) {
  for (const int i : dimensions) layout[i] = {};
  return layout;
}

// The kernel reads a transposed input where it lies, if that stays within the first cache.
bool isReadAcross(const Layout::Dimension& depth) {
  constexpr int64_t kLongestStride = 64;
  return !depth.places && depth.stride > 1 && depth.stride <= kLongestStride;
}

// About how many elements a product must turn around, if its columns are those of `right`.
int64_t turnedFor(const Layout& left, const Layout& right, int dimension) {
  const Order own = without(right.inOrder(), left.inOrder());
  return (left[dimension].hasStride(1) ? 0 : left.count()) +
         (!own.empty() && right[own.back()].hasStride(1) ? 0 : right.count());
}

}  // namespace

Layout Draft::number(float value, const Layout& like) {
  Layout one;
  one.dimensions.resize(like.rank());
  return literal(at::scalar_tensor(value, c10::kFloat), one);
}

Order Draft::readElements(DraftStep& step, std::vector<Layout>& operands) {
  broadcast(operands);
  Order order = std::ranges::max_element(operands, {}, [](const Layout& each) {
                  return each.distinct().count();
                })->inMemory();
  const auto regularIn = [&](const Layout& each) {
    return std::max(each.adjacentIn(order), each.repeatedIn(order));
  };
  size_t inner = regularIn(*std::ranges::min_element(operands, {}, regularIn));
  const auto widthOf = [&] {
    return operands[0].countOf(c10::ArrayRef<int>(order).slice(order.size() - inner));
  };
  const auto isShort = [&] {
    return widthOf() < kShortGroup && operands[0].count() > 4 * widthOf();
  };
  if (isShort()) {
    // It may be enough to put an operand in order, without writing out its repeats.
    for (Layout& operand : operands) {
      if (regularIn(operand) == 0) operand = dense(operand.distinct(), order).repeatedAs(operand);
    }
    inner = regularIn(*std::ranges::min_element(operands, {}, regularIn));
  }
  if (isShort()) inner = order.size();
  const auto outer = c10::ArrayRef<int>(order).slice(0, order.size() - inner);
  step.domain = operands[0].domain();
  step.groups = operands[0].countOf(outer);
  step.width = widthOf();
  for (Layout& operand : operands) {
    if (regularIn(operand) < inner) operand = dense(operand, order);
    step.read(operand, outer, operand.repeatedIn(order) >= inner);
  }
  return order;
}

Layout Draft::map(Operation operation, std::vector<Layout> operands) {
  DraftStep step{{step::Map{operation}}};
  const Order order = readElements(step, operands);
  return add(std::move(step), fresh(typeOf(operands[0]), operands[0], order));
}

Layout Draft::reduceWithinRows(Operation operation, Layout layout, const Order& summed) {
  const int64_t depth = layout.countOf(summed);
  if (depth == 0) return number(0, layout).repeatedAs(withOnes(layout, summed));
  const Order kept = without(layout.inMemory(), summed);
  const auto outer = c10::ArrayRef<int>(kept).slice(0, kept.size() - layout.adjacentIn(kept));
  const int64_t width = layout.countOf(c10::ArrayRef<int>(kept).slice(outer.size()));
  const bool anyOrder = operation != Operation::AddInOrder && operation != Operation::FirstMax;
  DraftStep step{{.domain = layout.domain()}};
  if (anyOrder && width < kShortGroup && depth > width) {
    const Order inner = without(layout.inMemory(), kept);
    if (!layout.isDense(inner)) layout = dense(layout, joined(kept, inner));
    step.action = step::ReduceAdjacent{operation, depth};
    step.groups = layout.countOf(kept);
    step.read(layout, kept);
  } else {
    step.action = step::ReduceGroups{operation, depth};
    step.groups = layout.countOf(outer);
    step.width = width;
    step.read(layout, joined(outer, summed));
  }
  return add(std::move(step), fresh(Number::F32, withOnes(layout, summed), kept));
}

Layout Draft::reduceRuns(step::ReduceRuns action, std::vector<Layout> operands, int dimension) {
  DraftStep step{{action}};
  const Order order = readElements(step, operands);
  return add(std::move(step), fresh(Number::F32, withOnes(operands[0], dimension), order));
}

Layout Draft::reduce(Operation operation, Layout layout, const std::vector<int>& dimensions) {
  Order summed;
  std::ranges::copy_if(dimensions, std::back_inserter(summed),
                       [&](int i) { return layout[i].size != 1; });
  if (!summed.empty()) layout = reduceWithinRows(operation, layout, summed);
  for (const int i : dimensions) {
    if (layout[i].axis.history != kNone) layout = reduceRuns({operation}, {layout}, i);
    layout[i] = {};
  }
  return layout;
}

Layout Draft::sumPart(Layout layout, int dimension, op::Reduce::Part part) {
  if (layout[dimension].axis.history != kNone)
    return reduceRuns({Operation::Add, part}, {std::move(layout)}, dimension);
  const int64_t count = std::min(part.end, layout[dimension].size) - part.start;
  if (count <= 0) return number(0, layout).repeatedAs(withOnes(layout, dimension));
  std::vector<int64_t> positions(count);
  std::iota(positions.begin(), positions.end(), part.start);
  return reduce(Operation::Add, layout.picked(dimension, positions), {dimension});
}

Layout Draft::mapIds(const op::MapIds& own, const Layout& ids) {
  const Order order = ids.inOrder();
  DraftStep step{{own, ids.domain(), ids.count()}};
  step.read(ids, order);
  return add(std::move(step), fresh(Number::I64, ids, order));
}

// The columns of the result are those of `right`. Empty unless that makes good use of the vectors.
std::optional<Layout> Draft::multiplyWithinRows(Layout left, Layout right, int dimension) {
  constexpr int64_t kFewestRows = 4;
  const Order height = without(left.inOrder(), right.inOrder());
  const Order own = without(right.inOrder(), left.inOrder());
  if (own.empty()) return std::nullopt;
  const int column = own.back();
  const int64_t width = right[column].size;
  if (left.countOf(height) < kFewestRows && (width < kNarrowProduct || !right[column].hasStride(1)))
    return std::nullopt;
  const Order matrices = without(right.inOrder(), {dimension, column});
  if (!left[dimension].hasStride(1) && !isReadAcross(left[dimension]))
    left = dense(left, joined(without(left.inOrder(), dimension), dimension));
  if (!right[column].hasStride(1) || right[dimension].places || width % kPaddedColumns != 0) {
    std::vector<int64_t> positions((width + kPaddedColumns - 1) / kPaddedColumns * kPaddedColumns,
                                   width - 1);
    std::iota(positions.begin(), positions.begin() + width, 0);
    const Axis axis = right[column].axis;
    right = dense(right.picked(column, positions), joined(matrices, {dimension, column}));
    right[column] = {axis, width, 1};
  }
  const Layout all = left.repeatedAs(right);
  const Order rows = joined(matrices, height);
  DraftStep step{{step::MultiplyWithin{left[dimension].size, all.countOf(matrices),
                                       right[dimension].stride, left[dimension].stride},
                  all.domain(), all.countOf(rows), width}};
  step.read(all, rows);
  step.read(right, matrices);
  return add(std::move(step), fresh(Number::F32, withOnes(all, dimension), joined(rows, column)));
}

Layout Draft::contract(Layout left, Layout right, int dimension) {
  const Layout all = left.repeatedAs(right);
  if (all[dimension].axis.history != kNone)
    return reduceRuns({Operation::Add}, {std::move(left), std::move(right)}, dimension);
  const auto isEmpty = [](const Layout::Dimension& each) { return each.size == 0; };
  if (std::ranges::none_of(all.dimensions, isEmpty) && left[dimension].size > 1 &&
      right[dimension].size > 1) {
    if (2 * turnedFor(right, left, dimension) < turnedFor(left, right, dimension))
      std::swap(left, right);
    if (auto product = multiplyWithinRows(left, right, dimension)) return *product;
    if (auto product = multiplyWithinRows(right, left, dimension)) return *product;
  }
  return reduce(Operation::Add, map(Operation::Mul, {std::move(left), std::move(right)}),
                {dimension});
}

Layout Draft::alongLines(Action action, const Layout& layout, int dimension) {
  const Layout lines = layout.isDense(dimension)
                           ? layout
                           : dense(layout, joined(without(layout.inOrder(), dimension), dimension));
  const Order outer = without(lines.inMemory(), dimension);
  DraftStep step{{std::move(action), lines.domain(), lines.countOf(outer), lines[dimension].size}};
  step.read(lines, outer);
  return add(std::move(step), fresh(Number::F32, lines, joined(outer, dimension)));
}

Layout Draft::inspected(Action action, Layout layout) {
  DraftStep step{{std::move(action)}};
  std::vector operands{layout.distinct()};
  readElements(step, operands);
  return add(std::move(step), std::move(layout));
}

Layout Draft::unpack(const Layout& best, Number type) {
  const Order order = best.inOrder();
  DraftStep step{{step::Unpack{}, best.domain(), 1, best.count()}};
  step.read(dense(best, order), {});
  return add(std::move(step), fresh(type, best, order));
}

Layout Draft::multiply(step::Multiply action, std::vector<Layout> operands, const Layout& result) {
  const int last = result.rank() - 1;
  const Order outer = without(result.inOrder(), last);

  const Layout::Dimension& depth = operands[0][last];
  if (action.rounded == kNone && result.countOf(outer) > 1 && result[last].size >= kNarrowProduct &&
      isReadAcross(depth))
    action.inStride = depth.stride;
  DraftStep step{{action, result.domain(), result.countOf(outer), result[last].size}};
  for (Layout& operand : operands) {
    if (action.neededIf && &operand == &operands.back()) {
      step.read(operand, {});
      continue;
    }
    const bool isStrided = action.inStride > 1 && &operand == &operands[0];
    if (!isStrided && !operand.isDense(last)) operand = dense(operand, operand.inOrder());
    step.read(operand.repeatedAs(result), outer);
  }
  return add(std::move(step), fresh(Number::F32, result, result.inOrder()));
}

}  // namespace recfuse::rows
