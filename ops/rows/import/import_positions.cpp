// Ops that depend on positions: triangles, and what a request's own positions pick or replace.
#include "ops/rows/import/layers.h"

namespace recfuse::rows {
namespace {

using enum Operation;

// With fewer items, ties are likely to be real ones, as among experts, and torch may break them in
// another way.
constexpr int64_t kFewestItems = 128;

bool repeatsAlong(const Importer& to, ValueId id, int axis) {
  const auto axesOf = [&](ValueId each) {
    Axes axes = to.program[each].axes;
    for (Axis& own : axes) own = to.sizes.resolve(own);
    return axes;
  };
  const Value& value = to.program[id];
  if (axesOf(id)[axis].isOne()) return true;
  if (value.is<op::Repeat, op::Cast>()) return repeatsAlong(to, value.inputs[0], axis);
  if (const auto* transpose = value.as<op::Transpose>())
    return repeatsAlong(to, value.inputs[0], transpose->order[axis]);
  if (!value.is<op::Reshape>()) return false;
  return std::ranges::any_of(
      regroupingsOf(axesOf(value.inputs[0]), axesOf(id)), [&](const Regrouping& group) {
        return group.to <= axis && axis < group.toEnd && group.fromEnd == group.from + 1 &&
               repeatsAlong(to, value.inputs[0], group.from);
      });
}

// All but one dimension of the index are those of the tensor.
void matchOtherSizes(const Call& call, const View& view, const View& index, int64_t dimension) {
  require(view.rank() == index.rank(), "its index has another rank");
  for (int64_t i = 0; i < view.rank(); ++i) {
    if (i != dimension) call.to.sizes.equate(view.sizes[i], index.sizes[i]);
  }
}

View elementsOf(const Call& call) { return call.to.operand(call[0], call[0].dtype()); }

Results importGather(Call& call) {
  const View view = elementsOf(call);
  const View index = call.to.converted(call.view(2), Number::I64);
  const int64_t dimension = call.dimension("dim", view.rank());
  matchOtherSizes(call, view, index, dimension);
  return takenFrom(call, view, dimension, index);
}

Results importScatter(Call& call) {
  const Tracked* value = call.given("value");
  View view = call.floats(call[0]);
  const int64_t last = view.rank() - 1;
  require(value != nullptr && call.given("reduce") == nullptr &&
              call.dimension("dim", view.rank()) == last,
          "it puts no number in the last dimension");
  std::array both{call.to.merged(view, last),
                  call.to.merged(call.to.converted(call.view(2), Number::I64), last)};
  matchOtherSizes(call, both[0], both[1], last);
  call.to.align(both, last);
  checkRange(call, both[1], 0, both[0].sizes[last]);
  return call.to.add(op::Scatter{static_cast<float>(call.setting("value"))},
                     {both[0].value, both[1].value}, Number::F32, both[0].sizes);
}

template <bool Lower>
Results importTriangle(Call& call) {
  const View view = elementsOf(call);
  const auto diagonal = static_cast<int64_t>(call.setting("diagonal"));
  const Number type = call.to.typeOf(view);
  const View isLower =
      call.to.converted(lowerTriangleOf(call, view, Lower ? diagonal : diagonal - 1), type);
  const View zero = call.to.converted(call.to.number(0), type);
  return Lower ? call.map(Where, isLower, view, zero) : call.map(Where, isLower, zero, view);
}

Results importTopK(Call& call) {
  call.to.rounds();
  // Halves tie too often, and torch would order those otherwise.
  if (call.dtype() != c10::kFloat) throw computesIn(call.dtype());
  View view = call.floats(call[0]);
  const int64_t last = view.rank() - 1;
  require(call.dimension("dim", view.rank()) == last && call.setting("largest") != 0 &&
              call.setting("sorted") != 0,
          "it sorts no largest of the last dimension");
  view = call.to.merged(view, last);
  const Axis items = call.to.sizes.resolve(view.sizes[last][0]);
  const auto count = static_cast<int64_t>(call.setting("k"));
  require(items.isFixed() && items.width >= kFewestItems && items.width <= INT32_MAX && count > 0,
          "it chooses among few, or among a number that the request sets");
  std::vector<Extent> sizes = view.sizes;
  sizes[last] = {{count}};
  const View best = call.to.add(op::Best{items.width}, {view.value}, Number::I64, sizes);
  return std::vector<Tracked>{{{}, call.to.add(op::Unpack{}, {best.value}, Number::F32, sizes)},
                              {{}, call.to.add(op::Unpack{}, {best.value}, Number::I64, sizes)}};
}

const OpRows kPositionRows{
    {{"gather"}, {importGather, kTakesPositions}},
    {{"scatter"}, {importScatter, kTakesPositions}},
    {{"tril"}, {importTriangle<true>}},
    {{"triu"}, {importTriangle<false>}},
    {{"topk"}, {importTopK}},
};

}  // namespace

View positionsAlong(const Call& call, const Extent& size, int64_t dimension, int64_t rank) {
  const Extent axes = call.to.sizes.resolve(size);
  require(axes.size() == 1, "it counts the positions of several axes");
  call.to.sizes.span(axes[0]);
  std::vector<Extent> sizes(rank, {Axis{}});
  sizes[dimension] = axes;
  return call.to.regrouped(call.to.add(op::Positions{}, {}, Number::I64, {axes}), sizes);
}

// In floats, which the kernels compare a vector at a time.
View lowerTriangleOf(const Call& call, const View& view, int64_t diagonal) {
  constexpr int64_t kExactInFloats = 1 << 23;
  const auto along = [&](int64_t dimension) {
    const Extent& size = view.sizes[view.rank() - 2 + dimension];
    call.to.sizes.restrict(call.to.sizes.product(size), {.most = kExactInFloats});
    return call.to.converted(positionsAlong(call, size, dimension, 2), Number::F32);
  };
  const View rows = along(0);
  const auto shift = static_cast<double>(std::clamp(diagonal, -kExactInFloats, kExactInFloats));
  return call.map(AtMost, along(1), diagonal == 0 ? rows : call.map(Add, rows, shift));
}

void checkRange(const Call& call, const View& integers, int64_t least, const Extent& end) {
  const View holds = call.map(Min, call.map(AtMost, integer(call, least), integers),
                              call.map(Less, integers, call.to.valueOfSize(end)));
  call.to.add(op::Check{}, {holds.value}, Number::I64, holds.sizes);
}

View takenFrom(const Call& call, const View& view, int64_t dimension, const View& positions) {
  Importer& to = call.to;
  std::array both{to.merged(view, dimension), to.merged(positions, dimension)};
  std::vector<Extent> sizes = to.align(both, dimension);
  sizes[dimension] = both[1].sizes[dimension];
  to.sizes.forbidZero(both[0].sizes[dimension]);
  View& index = both[1];
  for (int64_t i = 0; i < index.rank(); ++i) {
    for (size_t at = 0; i != dimension && at < index.sizes[i].size(); ++at) {
      Axis& size = index.sizes[i][at];
      const int axis = index.axisOf(i) + static_cast<int>(at);
      if (to.sizes.resolve(size).isBatch || size.isOne()) continue;
      require(repeatsAlong(to, index.value, axis), "its index differs among the columns");
      to.sizes.forbidZero({size});
      index.value = to.program.slice(index.value, {axis, {0}}, size = Axis{});
    }
  }
  checkRange(call, index, 0, both[0].sizes[dimension]);
  return to.add(op::Take{both[0].axisOf(dimension)}, {both[0].value, index.value}, to.typeOf(view),
                std::move(sizes));
}

View takenForEachRow(const Call& call, const Tracked& rows, const Tracked& positions) {
  const View view = elementsOf(call);
  View index = call.to.converted(call.to.viewOf(positions), Number::I64);
  const EvenOffsets& even = *rows.as<EvenOffsets>();
  require(call.to.isOne(even.length) && index.rank() == 1, "what it picks depends on the request");
  call.to.sizes.equate(even.total, view.sizes[0]);
  call.to.sizes.equate(index.sizes[0], view.sizes[0]);
  index = call.map(Where, call.map(Less, index, integer(call, 0)),
                   call.map(Add, index, call.to.valueOfSize(view.sizes[1])), index);
  while (index.rank() < view.rank()) index = call.to.unsqueezed(index, 1);
  return call.to.squeezed(takenFrom(call, view, 1, index), 1);
}

}  // namespace recfuse::rows
