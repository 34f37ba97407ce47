#include "ops/rows/import/views.h"

#include <ATen/core/functional.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <deque>
#include <numeric>

namespace recfuse::rows {
namespace {

constexpr int64_t kFewestSharedColumns = 8;
constexpr const char* kMovesElements = "it moves elements from one row to another";

Axes axesIn(std::span<const Extent> sizes) {
  Axes axes;
  for (const Extent& size : sizes) axes.append(size.begin(), size.end());
  return axes;
}

Extent onesLike(const Extent& size) { return Extent(size.size(), Axis{}); }

// Other than a number, such as the filler of a pad.
bool repeatsFloats(const Program& program, ValueId id) {
  bool repeats = false;
  for (; program[id].is<op::Reshape, op::Transpose, op::Repeat, op::Slice>();
       id = program[id].inputs[0])
    repeats |= program[id].is<op::Repeat>();
  return repeats && program[id].type == Number::F32 && !program[id].is<op::Literal, op::Cast>();
}

// Takes the axes that make up `size` from the front.
Extent takeAxes(Sizes& sizes, std::deque<Axis>& rest, int64_t size) {
  const auto pop = [&] {
    require(!rest.empty(), kMovesElements);
    const Axis next = rest.front();
    rest.pop_front();
    return next;
  };
  Extent taken;
  for (int64_t left = size; left > 1; left /= sizes.valueOf(taken.back())) {
    Axis next = pop();
    while (left % sizes.valueOf(next) != 0 && sizes.valueOf(next) % left != 0)
      next = {sizes.fix(next, kMovesElements) * sizes.fix(pop(), kMovesElements)};
    if (sizes.valueOf(next) > left) {
      rest.push_front({sizes.fix(next, kMovesElements) / left});
      next = {left};
    }
    taken.push_back(next);
  }
  return sizes.resolve(taken);
}

}  // namespace

int View::axisOf(int64_t dimension) const {
  return static_cast<int>(axesIn(std::span(sizes).first(dimension)).size());
}

std::vector<int> View::axesOf(const std::vector<int64_t>& dimensions) const {
  std::vector<int> axes;
  for (const int64_t dimension : dimensions) {
    for (int i = 0; i < std::ssize(sizes.at(dimension)); ++i) axes.push_back(axisOf(dimension) + i);
  }
  return axes;
}

View ViewBuilder::add(Op op, std::vector<ValueId> inputs, Number type, std::vector<Extent> own) {
  return {program.add({std::move(op), std::move(inputs), type, axesIn(own)}), std::move(own)};
}

View ViewBuilder::regrouped(const View& view, std::vector<Extent> own) {
  return {program.reshape(view.value, axesIn(own)), std::move(own)};
}

View ViewBuilder::repeated(const View& view, std::vector<Extent> own) {
  return {program.repeat(view.value, axesIn(own)), std::move(own)};
}

View ViewBuilder::literal(const at::Tensor& values) {
  const int64_t count = values.numel();
  require(count > 0, "a tensor is empty");
  const auto own = c10::fmap(values.sizes(), [](int64_t size) { return Extent{{size}}; });
  const bool isFloat = values.scalar_type() == c10::kFloat;
  if (!isFloat && count > 1 && values.flatten().equal(at::arange(count, c10::kLong)))
    return regrouped(add(op::Positions{}, {}, Number::I64, {{{count}}}), own);
  return add(op::Literal{values.clone(c10::MemoryFormat::Contiguous)}, {},
             isFloat ? Number::F32 : Number::I64, own);
}

View ViewBuilder::number(double value) {
  return literal(at::scalar_tensor(value, c10::kDouble).to(c10::kFloat));
}

View ViewBuilder::valueOfSize(const Extent& size) {
  return add(op::SizeOf{sizes.product(size)}, {}, Number::I64, {});
}

View ViewBuilder::permuted(const View& view, const std::vector<int64_t>& order) {
  return {program.transpose(view.value, view.axesOf(order)),
          c10::fmap(order, [&](int64_t from) { return view.sizes[from]; })};
}

View ViewBuilder::transposed(const View& view, int64_t a, int64_t b) {
  std::vector<int64_t> order(view.rank());
  std::iota(order.begin(), order.end(), 0);
  if (!order.empty()) std::swap(order.at(a), order.at(b));
  return permuted(view, order);
}

View ViewBuilder::unsqueezed(const View& view, int64_t dimension) {
  std::vector<Extent> own = view.sizes;
  own.insert(own.begin() + dimension, Extent{Axis{}});
  return regrouped(view, std::move(own));
}

View ViewBuilder::squeezed(const View& view, int64_t dimension) {
  TORCH_INTERNAL_ASSERT(isOne(view.sizes.at(dimension)));
  std::vector<Extent> own = view.sizes;
  own.erase(own.begin() + dimension);
  return regrouped(view, std::move(own));
}

View ViewBuilder::flattened(const View& view, int64_t first, int64_t last) {
  if (view.rank() == 0) return unsqueezed(view, 0);
  std::vector<Extent> own = view.sizes;
  own[first] = sizes.resolve(axesIn(std::span(own).subspan(first, last - first + 1)));
  own.erase(own.begin() + first + 1, own.begin() + last + 1);
  return regrouped(view, std::move(own));
}

Extent ViewBuilder::withFewestAxes(const Extent& size) {
  Extent fewest;
  for (const Axis& axis : sizes.resolve(size)) {
    if (fewest.empty() || axis.isBatch || fewest.back().isBatch) {
      fewest.push_back(axis);
    } else {
      fewest.back() = {sizes.fix(fewest.back()) * sizes.fix(axis)};
      require(fewest.back().width > 0, "a tensor is empty");
    }
  }
  return fewest;
}

View ViewBuilder::merged(const View& view, int64_t dimension) {
  std::vector<Extent> own = view.sizes;
  for (const Axis& axis : own.at(dimension)) sizes.span(axis);
  own[dimension] = withFewestAxes(own[dimension]);
  return regrouped(view, std::move(own));
}

std::vector<Extent> ViewBuilder::split(const Extent& all, const std::vector<Extent>& wanted) {
  const Extent axes = sizes.resolve(all);
  require(sizes.valueOf(axes) > 0, "a tensor is empty");
  std::deque<Axis> rest(axes.begin(), isOne(axes) ? axes.begin() : axes.end());
  const auto inferred = std::ranges::find(wanted, Extent{{-1}}) - wanted.begin();
  std::vector<Extent> own(wanted.size());
  for (int64_t i = 0; i < inferred; ++i) own[i] = takeAxes(sizes, rest, sizes.valueOf(wanted[i]));
  std::ranges::reverse(rest);
  for (int64_t i = std::ssize(wanted) - 1; i > inferred; --i) {
    own[i] = takeAxes(sizes, rest, sizes.valueOf(wanted[i]));
    std::ranges::reverse(own[i]);
  }
  require(rest.empty() || inferred < std::ssize(wanted), kMovesElements);
  for (int64_t i = 0; i < std::ssize(wanted); ++i) {
    i == inferred ? void(own[i] = sizes.resolve(Extent(rest.rbegin(), rest.rend())))
                  : sizes.equate(own[i], wanted[i]);
    // torch infers no size beside a 0.
    if (i != inferred && inferred < std::ssize(wanted)) {
      sizes.forbidZero(own[i]);
    }
  }
  return own;
}

View ViewBuilder::reshaped(const View& view, const std::vector<Extent>& wanted) {
  if (sizes.valueOf(axesIn(view.sizes)) > 0)
    return regrouped(view, split(axesIn(view.sizes), wanted));
  // There is no element to move.
  std::vector<Extent> own = wanted;
  std::ranges::replace(own, Extent{{-1}}, Extent{sizes.asSize({0})});
  for (const Axis& axis : axesIn(wanted)) {
    if (sizes.valueOf(axis) > 0) sizes.restrict(axis, {.least = 1});
  }
  return expanded(converted(number(0), typeOf(view)), own);
}

View ViewBuilder::expanded(View view, const std::vector<Extent>& wanted) {
  while (view.rank() < std::ssize(wanted)) view = unsqueezed(view, 0);
  std::vector<Extent> before = view.sizes;
  std::vector<Extent> after = view.sizes;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i] == Extent{{-1}}) continue;
    require(sizes.valueOf(wanted[i]) >= 0, "a size is negative");
    if (isOne(before[i])) {
      after[i] = sizes.resolve(wanted[i]);
      before[i] = onesLike(after[i]);
    } else {
      sizes.equate(before[i], wanted[i]);
    }
  }
  return repeated(regrouped(view, std::move(before)), std::move(after));
}

View ViewBuilder::tiled(View view, const std::vector<Extent>& counts) {
  while (view.rank() < std::ssize(counts)) view = unsqueezed(view, 0);
  for (int64_t i = view.rank() - std::ssize(counts); const Extent& count : counts) {
    require(sizes.valueOf(count) >= 0, "a size is negative");
    if (!isOne(count)) {
      std::vector<Extent> wanted(view.rank() + 1, Extent{{-1}});
      wanted[i] = count;
      view = flattened(expanded(unsqueezed(view, i), wanted), i, i + 1);
    }
    ++i;
  }
  return view;
}

View ViewBuilder::sliced(View view, int64_t dimension, Axis start, Axis length, int64_t stride) {
  length = sizes.asSize(length);
  sizes.span(length);
  view.sizes[dimension] = {length};
  view.value = program.slice(view.value, {view.axisOf(dimension), start, stride}, length);
  return view;
}

View ViewBuilder::concatenated(std::vector<View> pieces, int64_t dimension) {
  if (pieces.size() == 1) return pieces[0];
  std::vector<Formula::Term> lengths;
  for (View& piece : pieces) {
    require(piece.rank() == pieces[0].rank() && dimension < piece.rank(),
            "its pieces differ in rank");
    piece = merged(piece, dimension);
    lengths.push_back({1, piece.sizes[dimension][0]});
  }
  const auto isWideRepeat = [&](const View& piece) {
    return sizes.valueOf(piece.sizes[dimension]) >= kFewestSharedColumns &&
           repeatsFloats(program, piece.value);
  };
  // A product multiplies such columns once only if it knows which they are.
  if (dimension + 1 == pieces[0].rank() && std::ranges::any_of(pieces, isWideRepeat)) {
    for (const Formula::Term& length : lengths) sizes.fix(length.size);
  }
  std::vector<Extent> own = align(pieces, dimension);
  own[dimension] = {sizes.asSize(sizes.sum(lengths))};
  sizes.span(own[dimension][0]);
  return add(op::Concat{pieces[0].axisOf(dimension)},
             c10::fmap(pieces, [](const View& each) { return each.value; }), typeOf(pieces[0]),
             std::move(own));
}

std::vector<Extent> ViewBuilder::align(std::span<View> all, int64_t except) {
  const int64_t rank = std::ranges::max(all, {}, &View::rank).rank();
  std::vector<std::vector<Extent>> own;
  for (const View& view : all) {
    own.emplace_back(rank - view.rank(), Extent{Axis{}});
    for (const Extent& size : view.sizes) own.back().push_back(sizes.resolve(size));
  }
  std::vector<Extent> common = own[0];
  const auto value = [&](const Axis& axis) { return sizes.valueOf(axis); };
  for (int64_t i = 0; i < rank; ++i) {
    const auto full = std::ranges::find_if(own, [&](const auto& each) { return !isOne(each[i]); });
    if (i == except || full == own.end()) continue;
    const auto fits = [&](const std::vector<Extent>& each) {
      return isOne(each[i]) || std::ranges::equal(each[i], (*full)[i], {}, value, value);
    };
    if (!std::ranges::all_of(own, fits)) {
      for (std::vector<Extent>& each : own) each[i] = withFewestAxes(each[i]);
    }
    require(std::ranges::all_of(own, fits), "its operands have different rows");
    common[i] = (*full)[i];
    for (std::vector<Extent>& each : own) {
      if (isOne(each[i])) {
        each[i] = onesLike(common[i]);
        continue;
      }
      for (size_t at = 0; at < common[i].size(); ++at) sizes.equate(each[i][at], common[i][at]);
    }
  }
  for (size_t i = 0; i < all.size(); ++i) all[i] = regrouped(all[i], std::move(own[i]));
  return common;
}

View ViewBuilder::mapped(Operation operation, std::vector<View> operands) {
  std::vector<Extent> common = align(operands);
  return add(op::Map{operation}, c10::fmap(operands, [](const View& each) { return each.value; }),
             typeOf(operands[0]), std::move(common));
}

std::vector<int> ViewBuilder::across(const View& view, const std::vector<int64_t>& dimensions) {
  for (const int64_t i : dimensions) {
    for (const Axis& axis : view.sizes.at(i)) sizes.span(axis);
  }
  return view.axesOf(dimensions);
}

View ViewBuilder::reduced(Operation operation, const View& view,
                          const std::vector<int64_t>& dimensions) {
  if (std::ranges::all_of(dimensions, [&](int64_t i) { return isOne(view.sizes[i]); })) return view;
  std::vector<Extent> own = view.sizes;
  for (const int64_t i : dimensions) {
    // Of no elements, there is only a sum.
    if (operation != Operation::Add) sizes.forbidZero(own[i]);
    own[i] = onesLike(own[i]);
  }
  return add(op::Reduce{operation, across(view, dimensions)}, {view.value}, Number::F32,
             std::move(own));
}

View ViewBuilder::contracted(View left, View right, int64_t first, int64_t last) {
  std::array both{std::move(left), std::move(right)};
  std::vector<Extent> summed = align(both);
  for (int64_t i = 0; i < std::ssize(summed); ++i) {
    if (i < first || i > last) {
      summed[i] = {{-1}};
    } else if (isOne(both[0].sizes[i]) || isOne(both[1].sizes[i])) {
      // torch multiplies after it sums, so even an empty sum would show a NaN.
      sizes.forbidZero(summed[i]);
    }
  }
  for (View& view : both) view = merged(flattened(expanded(view, summed), first, last), first);
  std::vector<Extent> own = align(both);
  const Op sum =
      isOne(own[first]) ? Op(op::Map{Operation::Mul}) : op::Contract{both[0].axisOf(first)};
  own[first] = {Axis{}};
  return squeezed(add(sum, {both[0].value, both[1].value}, Number::F32, std::move(own)), first);
}

}  // namespace recfuse::rows
