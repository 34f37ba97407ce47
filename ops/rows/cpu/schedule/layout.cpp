#include "ops/rows/cpu/schedule/layout.h"

#include <ranges>

namespace recfuse::rows {

Domain Layout::domain() const {
  Domain domain;
  for (const Dimension& each : dimensions) {
    if (each.axis.isBatch) domain.batch = each.axis.variable;
    domain.history = std::max(domain.history, each.axis.history);
  }
  return domain;
}

int64_t Layout::positionStride() const {
  const auto found = std::ranges::find_if(
      dimensions, [](const Dimension& each) { return each.axis.history != kNone; });
  return found != dimensions.end() ? found->stride : 0;
}

Order Layout::inOrder() const {
  Order order;
  for (int i = 0; i < rank(); ++i) {
    if (dimensions[i].size != 1) order.push_back(i);
  }
  return order;
}

Order Layout::inMemory() const {
  Order order = inOrder();
  // A dimension that repeats keeps its place.
  Order moving = distinct().inOrder();
  std::ranges::sort(moving, {}, [&](int i) { return std::pair(-dimensions[i].stride, i); });
  for (auto* next = moving.begin(); int& i : order) {
    if (dimensions[i].size == 0 || !dimensions[i].hasStride(0)) i = *next++;
  }
  return order;
}

int64_t Layout::countOf(c10::ArrayRef<int> order) const {
  constexpr int64_t kMostElements = int64_t{1} << 29;
  int64_t count = 1;
  for (const int i : order) {
    require(dimensions[i].size <= kMostElements / std::max<int64_t>(count, 1),
            "a row has over 2^29 elements");
    count *= dimensions[i].size;
  }
  return count;
}

size_t Layout::adjacentIn(c10::ArrayRef<int> order) const {
  size_t count = 0;
  for (int64_t stride = 1; const int i : std::views::reverse(order)) {
    if (dimensions[i].size != 1 && !dimensions[i].hasStride(stride)) break;
    stride *= dimensions[i].size;
    ++count;
  }
  return count;
}

size_t Layout::repeatedIn(c10::ArrayRef<int> order) const {
  const auto moves = [&](int i) { return !dimensions[i].hasStride(0); };
  return std::find_if(order.rbegin(), order.rend(), moves) - order.rbegin();
}

std::vector<int32_t> Layout::offsetsOf(c10::ArrayRef<int> order) const {
  countOf(order);
  std::vector offsets{static_cast<int32_t>(offset)};
  for (const int i : order) {
    std::vector<int32_t> inner;
    inner.reserve(offsets.size() * dimensions[i].size);
    for (const int32_t start : offsets) {
      for (int64_t at = 0; at < dimensions[i].size; ++at)
        inner.push_back(static_cast<int32_t>(start + dimensions[i].placeOf(at)));
    }
    offsets = std::move(inner);
  }
  return offsets;
}

Layout Layout::placed(int dimension, std::vector<int64_t> places) const {
  Layout layout = *this;
  const int64_t size = std::ssize(places);
  // With no position, there is none to repeat.
  const int64_t stride = size > 1 ? places[1] - places[0] : 1 - size;
  const auto jumps = [&](int64_t a, int64_t b) { return b - a != stride; };
  if (stride >= 0 && std::ranges::adjacent_find(places, jumps) == places.end()) {
    layout.offset += size > 0 ? places[0] : 0;
    layout[dimension] = {{size}, size, stride};
  } else {
    const auto [least, most] = std::ranges::minmax(places);
    layout[dimension] = {
        {size},
        size,
        dimensions[dimension].stride > 0 ? dimensions[dimension].stride : most - least,
        std::make_shared<const std::vector<int64_t>>(std::move(places))};
  }
  return layout;
}

Layout Layout::picked(int dimension, std::span<const int64_t> positions) const {
  std::vector<int64_t> places;
  for (const int64_t position : positions)
    places.push_back(dimensions[dimension].placeOf(position));
  return placed(dimension, std::move(places));
}

Layout Layout::distinct() const {
  Layout layout = *this;
  for (Dimension& each : layout.dimensions) {
    if (each.size > 1 && each.hasStride(0)) each = {};
  }
  return layout;
}

Layout Layout::repeatedAs(const Layout& other) const {
  Layout repeated = *this;
  for (int i = 0; i < rank(); ++i) {
    if (repeated[i].axis.isOne()) repeated[i] = {other[i].axis, other[i].size};
  }
  return repeated;
}

Order joined(c10::ArrayRef<int> outer, c10::ArrayRef<int> inner) {
  Order order(outer.begin(), outer.end());
  order.append(inner.begin(), inner.end());
  return order;
}

Order without(c10::ArrayRef<int> order, c10::ArrayRef<int> dropped) {
  Order rest;
  std::ranges::copy_if(order, std::back_inserter(rest),
                       [&](int i) { return std::ranges::count(dropped, i) == 0; });
  return rest;
}

void broadcast(std::span<Layout> all) {
  for (const Layout& each : all) all[0] = all[0].repeatedAs(each);
  for (Layout& each : all) each = each.repeatedAs(all[0]);
}

}  // namespace recfuse::rows
