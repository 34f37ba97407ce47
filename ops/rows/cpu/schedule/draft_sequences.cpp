// The steps that walk along an axis.
#include "ops/rows/cpu/schedule/draft.h"

namespace recfuse::rows {
namespace {

// The dimensions in the row, before the last `count`.
Order outerOf(const Layout& layout, int count) {
  Order outer = layout.inOrder();
  while (!outer.empty() && outer.back() >= layout.rank() - count) outer.pop_back();
  return outer;
}

Domain along(const Layout& result, std::initializer_list<Axis> axes) {
  Domain domain = result.domain();
  for (const Axis& axis : axes) domain.history = std::max(domain.history, axis.history);
  return domain;
}

}  // namespace

Layout Draft::walkable(const Layout& layout, int count, bool hasColumns) {
  const auto isUneven = [](const Layout::Dimension& each) { return each.places != nullptr; };
  const bool isReady =
      std::none_of(layout.dimensions.end() - count, layout.dimensions.end(), isUneven) &&
      (!hasColumns || layout.isDense(layout.rank() - 1));
  return isReady ? layout : dense(layout, layout.inOrder());
}

void Draft::readAlong(DraftStep& step, const Layout& layout, int dimension, const Layout& like,
                      c10::ArrayRef<int> outer) {
  step.read(layout.repeatedAs(like), outer);
  step.operands.back().positionStride = layout[dimension].stride;
}

Layout Draft::take(Layout source, const Layout& positions, int dimension, const Layout& result) {
  if (source[dimension].places) source = dense(source, source.inOrder());
  const Order others = without(source.inOrder(), dimension);
  const auto outer = c10::ArrayRef<int>(others).slice(0, others.size() - source.adjacentIn(others));
  DraftStep step{{step::Take{source[dimension].axis, result[dimension].size},
                  along(result, {source[dimension].axis}), source.countOf(outer),
                  source.countOf(c10::ArrayRef<int>(others).slice(outer.size()))}};
  const Layout target = fresh(typeOf(source), result, joined(dimension, others));
  readAlong(step, source, dimension, source, outer);
  readAlong(step, positions, dimension, positions, dimension);
  readAlong(step, target, dimension, target, outer);
  return add(std::move(step), target);
}

Layout Draft::scatter(float value, std::vector<Layout> inputs, const Layout& result) {
  const int last = result.rank() - 1;
  const Order outer = outerOf(result, 1);
  DraftStep step{{step::Scatter{value, inputs[1][last].size}, result.domain(),
                  result.countOf(outer), result[last].size}};
  const Layout target = fresh(Number::F32, result, result.inOrder());
  for (const Layout& each : {walkable(inputs[0], 1, true), walkable(inputs[1], 1, true), target})
    readAlong(step, each, last, result, outer);
  return add(std::move(step), target);
}

Layout Draft::attend(const op::Attend& own, std::vector<Layout> inputs, const Layout& result) {
  const int query = result.rank() - 3;
  const int key = query + 1;
  const int column = query + 2;
  const Order heads = outerOf(result, 3);
  const Layout keys = inputs[op::Attend::Keys];
  step::Attend action{own, result[query].axis, keys[key].axis, keys[column].size};
  DraftStep step{{{}, along(result, {keys[key].axis}), result.countOf(heads), result[column].size}};
  for (Layout& input : inputs) input = walkable(input, 3, true);
  inputs.push_back(fresh(Number::F32, result, joined(query, joined(heads, column))));
  for (const Layout& each : inputs) {
    readAlong(step, each, each[key].axis.isOne() ? query : key, result, heads);
    // Along a history, only the register knows the stride.
    action.strides.push_back({each[query].axis.isOne()     ? 0
                              : each[query].axis.isInRow() ? each[query].stride
                                                           : 1,
                              each[key].axis.isOne()     ? 0
                              : each[key].axis.isInRow() ? each[key].stride
                                                         : 1});
  }
  step.action = std::move(action);
  return add(std::move(step), inputs.back());
}

Layout Draft::recur(const op::Recur& own, int pack, std::vector<Layout> inputs,
                    const Layout& result) {
  const int position = result.rank() - 2;
  const int64_t width = result[position + 1].size;
  const Order outer = outerOf(result, 2);
  DraftStep step{{step::Recur{pack, own.isLstm, own.reversed, result[position].axis,
                              own.isLstm ? width / 2 : width},
                  result.domain(), result.countOf(outer), width}};
  Layout& bias = inputs[op::Recur::Bias];
  if (bias[position + 1].axis.isOne())
    bias[position + 1] = {inputs[op::Recur::Gates][position + 1].axis,
                          inputs[op::Recur::Gates][position + 1].size};
  for (Layout& input : inputs) input = walkable(input, 2, true);
  inputs.push_back(fresh(Number::F32, result, result.inOrder()));
  for (const Layout& each : inputs) readAlong(step, each, position, result, outer);
  return add(std::move(step), inputs.back());
}

Layout Draft::best(const op::Best& own, std::vector<Layout> inputs, const Layout& result) {
  const int last = result.rank() - 1;
  Layout like = result;
  for (const Layout& input : inputs) {
    if (own.items) like = like.repeatedAs(input);
  }
  const Order outer = outerOf(like, 1);
  DraftStep step{
      {step::Best{own, own.items ? like[last - 1].size : 1, inputs[op::Best::Queries][last].size,
                  own.ifSeen ? inputs[op::Best::Seen][last].size : 0},
       result.domain(), result.countOf(outerOf(result, 1)), result[last].size}};
  for (size_t i = 0; i < inputs.size(); ++i)
    inputs[i] = walkable(inputs[i], 1, i == op::Best::Queries);
  inputs.push_back(fresh(Number::I64, result, result.inOrder()));
  for (const Layout& each : inputs) readAlong(step, each, last, like, outer);
  return add(std::move(step), inputs.back());
}

}  // namespace recfuse::rows
