#include "ops/lowering/shapes.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include <numeric>

namespace recfuse::rows {
namespace {

std::vector<int64_t> fixedParts(const std::vector<Extent>& sizes) {
  return c10::fmap(sizes, [](const Extent& size) { return size.fixed; });
}

// For the batch and the axis, in their order: which it is, and the fixed elements around it. A
// reshape that keeps these keeps each element in its row.
std::vector<std::pair<bool, int64_t>> rowPositions(const std::vector<Extent>& sizes) {
  std::vector<std::pair<bool, int64_t>> positions;
  int64_t outer = 1;
  for (const Extent& size : sizes) {
    if (size.batch) positions.emplace_back(true, outer * size.outer);
    if (size.axis != kNoAxis) positions.emplace_back(false, outer * size.outer);
    outer *= size.fixed;
  }
  return positions;
}

std::optional<Rows> tryReshape(const Rows& rows, std::vector<Extent> sizes, int64_t inferred) {
  const Extent all = productOf(rows.sizes);
  if (inferred >= 0) {
    const Extent given = productOf(sizes);
    sizes[inferred] = {std::max<int64_t>(all.fixed / given.fixed, 1), all.batch && !given.batch,
                       given.axis == kNoAxis ? all.axis : kNoAxis};
  }
  if (productOf(sizes) != all) return std::nullopt;
  const auto positions = rowPositions(rows.sizes);
  int64_t outer = 1;
  for (Extent& size : sizes) {
    const auto own = std::ranges::find(positions, size.batch, &std::pair<bool, int64_t>::first);
    size.outer = size.isFixed() ? 1 : std::max<int64_t>(own->second / outer, 1);
    if (size.fixed % size.outer != 0) return std::nullopt;
    outer *= size.fixed;
  }
  if (rowPositions(sizes) != positions) return std::nullopt;
  return Rows{sizes, rows.places.reshape(fixedParts(sizes))};
}

bool countsSteps(const Draft& draft, const Rows& rows) {
  const Places places = rows.flat();
  for (int64_t step = 0; step < std::ssize(places); ++step) {
    const Register& own = draft.registers[registerOf(places[step])];
    if (own.home != Register::Home::Literal || own.storage != Storage::I64 ||
        draft.program.literals[own.index].const_data_ptr<int64_t>()[places[step] & UINT32_MAX] !=
            step)
      return false;
  }
  return true;
}

}  // namespace

Rows permuted(const Rows& rows, const std::vector<int64_t>& order) {
  return {c10::fmap(order, [&](int64_t from) { return rows.sizes.at(from); }),
          rows.places.permute(order)};
}

Rows transposed(const Rows& rows, int64_t a, int64_t b) {
  std::vector<int64_t> order(rows.rank());
  std::iota(order.begin(), order.end(), 0);
  if (!order.empty()) std::swap(order.at(a), order.at(b));
  return permuted(rows, order);
}

Rows unsqueezed(Rows rows, int64_t dimension) {
  rows.places = rows.places.unsqueeze(dimension);
  rows.sizes.insert(rows.sizes.begin() + dimension, Extent{});
  return rows;
}

Rows squeezed(Rows rows, int64_t dimension) {
  require(rows.sizes.at(dimension) == Extent{}, "it drops a size that is not 1");
  rows.places = rows.places.squeeze(dimension);
  rows.sizes.erase(rows.sizes.begin() + dimension);
  return rows;
}

Rows reshaped(Draft& draft, const Rows& rows, std::vector<Extent> sizes, int64_t inferred) {
  const int axis = rows.domain().axis;
  for (Extent& size : sizes) {
    size = draft.current(size);
    if (size.axis == kNoAxis || size.axis == axis) continue;
    if (axis != kNoAxis) {
      draft.mergeAxes(axis, size.axis);
    } else {
      draft.fixAxis(size.axis, draft.sizeOfAxis(size.axis));
      size.fixed *= draft.sizeOfAxis(size.axis);
    }
    size.axis = axis;
  }
  if (auto result = tryReshape(rows, sizes, inferred)) return *result;
  // A number may stand for the steps.
  const int64_t steps = axis != kNoAxis ? draft.sizeOfAxis(axis) : 0;
  for (size_t i = 0; steps > 0 && productOf(sizes).axis == kNoAxis && i < sizes.size(); ++i) {
    if (sizes[i].fixed % steps != 0) continue;
    std::vector<Extent> named = sizes;
    named[i] = {sizes[i].fixed / steps, sizes[i].batch, axis};
    if (auto result = tryReshape(rows, named, inferred)) {
      draft.fixAxis(axis, steps);
      return *result;
    }
  }
  throw Declined("it moves elements from one row to another");
}

Rows flattened(Draft& draft, const Rows& rows, int64_t first, int64_t last) {
  if (rows.rank() == 0) return unsqueezed(rows, 0);
  std::vector<Extent> sizes(rows.sizes.begin(), rows.sizes.begin() + first);
  sizes.push_back(productOf(std::span(rows.sizes).subspan(first, last - first + 1)));
  sizes.insert(sizes.end(), rows.sizes.begin() + last + 1, rows.sizes.end());
  return reshaped(draft, rows, sizes);
}

Rows positionsOf(Draft& draft, int axis) {
  return draft.rowsOf(draft.addRegister({Register::Home::Position, Storage::I64, {false, axis}}),
                      {{.axis = axis}});
}

Rows asSteps(Draft& draft, Rows rows, int64_t dimension, int axis) {
  require(rows.sizes[dimension].isFixed() && !rows.domain().hasSteps(),
          "it mixes the steps of a history");
  const int64_t steps = rows.sizes[dimension].fixed;
  draft.fixAxis(axis, steps);
  Rows result = rows;
  result.sizes[dimension] = {.axis = axis};
  result.places = rows.places.narrow(dimension, 0, 1);
  if (rows.places.numel() == steps && countsSteps(draft, rows))
    return rowsAt(result.sizes, positionsOf(draft, axis).flat());
  if (rows.places.equal(result.places.expand_as(rows.places))) return result;

  Places all = transposed(rows, 0, dimension).flat();
  const size_t width = all.size() / steps;
  const auto distance = [&](size_t i) {
    return draft.locate(all[i]).column - draft.locate(all[i - width]).column;
  };
  bool isEven = draft.areRuns(all, 1) && distance(width) > 0;
  for (size_t i = width; i < all.size(); ++i) isEven = isEven && distance(i) == distance(width);
  if (!isEven) all = draft.adjoin(all);
  DraftStep unfold{{.domain = {draft.domainOf(all).batch, axis}}};
  draft.read(unfold, all, 1);
  unfold.operands[0].offsets.resize(width);
  unfold.operands[0].stepStride = distance(width);
  result = transposed(result, 0, dimension);
  return transposed(draft.rowsOf(draft.addCopy(std::move(unfold)), result.sizes), 0, dimension);
}

void broadcast(Draft& draft, std::span<Rows> all, int64_t except) {
  int64_t rank = 0;
  int axis = kNoAxis;
  for (Rows& rows : all) {
    rank = std::max(rank, rows.rank());
    for (Extent& size : rows.sizes) {
      size = draft.current(size);
      if (size.axis == kNoAxis) continue;
      if (axis != kNoAxis) draft.mergeAxes(axis, size.axis);
      axis = size.axis = axis != kNoAxis ? axis : size.axis;
    }
  }
  for (Rows& rows : all) {
    while (rows.rank() < rank) rows = unsqueezed(rows, 0);
  }
  for (int64_t i = 0; i < rank; ++i) {
    if (i == except) continue;
    Extent common;
    for (const Rows& rows : all) {
      if (common == Extent{} || (common.isFixed() && !rows.sizes[i].isFixed()))
        common = rows.sizes[i];
    }
    for (Rows& rows : all) {
      if (rows.sizes[i] == common) continue;
      // Unlike the others, a cat refuses to stretch one step.
      if (common == Extent{.axis = axis} && (rows.sizes[i] != Extent{} || except >= 0)) {
        rows = asSteps(draft, rows, i, axis);
        continue;
      }
      require(rows.sizes[i] == Extent{} && except < 0, "its operands have different rows");
      rows.sizes[i] = common;
      productOf(rows.sizes);
      rows.places = rows.places.expand(fixedParts(rows.sizes));
    }
  }
}

Rows expanded(Draft& draft, Rows rows, const std::vector<Extent>& sizes) {
  const at::Tensor repeated = at::zeros({}, c10::kLong).expand(fixedParts(sizes));
  std::array both{std::move(rows), Rows{sizes, repeated}};
  broadcast(draft, both);
  return both[0];
}

Rows tiled(Rows rows, const std::vector<Extent>& given) {
  while (rows.rank() < std::ssize(given)) rows = unsqueezed(rows, 0);
  std::vector<Extent> counts(rows.sizes.size() - given.size());
  counts.insert(counts.end(), given.begin(), given.end());
  for (size_t i = 0; i < counts.size(); ++i) {
    require(counts[i] == Extent{} || rows.sizes[i].isFixed(), "it repeats several rows");
    if (counts[i] != Extent{}) rows.sizes[i] = productOf(std::array{counts[i], rows.sizes[i]});
  }
  productOf(rows.sizes);
  rows.places = rows.places.repeat(fixedParts(counts));
  return rows;
}

Rows concatenated(Draft& draft, std::vector<Rows> pieces, int64_t dimension) {
  broadcast(draft, pieces, dimension);
  Rows whole{pieces[0].sizes};
  whole.sizes[dimension].fixed = 0;
  for (const Rows& piece : pieces) {
    require(piece.sizes[dimension].isFixed(), "it joins rows of the batch, or steps of a history");
    whole.sizes[dimension].fixed += piece.sizes[dimension].fixed;
  }
  productOf(whole.sizes);
  whole.places =
      at::cat(c10::fmap(pieces, [](const Rows& piece) { return piece.places; }), dimension);
  return whole;
}

}  // namespace recfuse::rows
